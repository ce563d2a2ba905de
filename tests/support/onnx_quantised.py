"""Models as onnxruntime's quantiser writes them."""

import logging
import warnings

import onnx
import torch

FORMS = ("qdq", "operator", "dynamic")


def exported(model, example, path):
    """The file of a torch model whose input is "x" and whose first output is "y"."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (example,), path, input_names=["x"], output_names=["y"], dynamo=False)
    return path


def quantised(path, form, samples, signed=False, **options):
    """A file beside the given one. `samples` are the inputs that calibrate the static forms."""
    from onnxruntime import quantization as q

    class Samples(q.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self):
            return next(self.remaining, None)

    # Without VNNI, onnxruntime's products of unsigned with signed bytes saturate. So both are of one kind.
    kind, result = q.QuantType.QInt8 if signed else q.QuantType.QUInt8, path.with_suffix(f".{form}.onnx")
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            q.quantize_dynamic(onnx.load(path), result, weight_type=kind, reduce_range=signed, **options)
        else:
            options["quant_format"] = q.QuantFormat.QDQ if form == "qdq" else q.QuantFormat.QOperator
            q.quantize_static(
                onnx.load(path), result, Samples(), activation_type=kind, weight_type=kind, **options
            )
    finally:
        logging.disable(logging.NOTSET)
    return result
