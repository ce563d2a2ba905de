"""Transposed convolutions that other tools have got wrong."""

import math

import numpy as np
import pytest
from onnx import helper
from support.arrays import assert_strictly_close
from support.conv_transpose_cases import CASES, case_model, counting
from support.onnx_models import load_model, make_model, run_onnxruntime

import kohaku_ir as kir
from kohaku_ir.passes.pipelines import TENSOR_PASSES


@pytest.mark.parametrize("pipeline", [(), ("conv-grad-to-phases",), (*TENSOR_PASSES, "conv-grad-to-phases")])
@pytest.mark.parametrize("name", CASES)
def test_known_results(name, pipeline, tmp_path):
    model, inputs, expected = case_model(name)
    result = kir.compile(load_model(model, tmp_path), "reference", pipeline=pipeline).run(inputs)
    np.testing.assert_array_equal(result["y"], expected, strict=True)


def test_channels_that_do_not_divide_into_groups(tmp_path):
    node = helper.make_node("ConvTranspose", ["x", "w"], ["y"], group=3)
    with pytest.raises(kir.KohakuError, match=r"ConvTranspose.*32 channels .* 3 groups"):
        load_model(make_model([node], {"x": (1, 32, 2, 2)}, weights={"w": counting(32, 2, 1, 1)}), tmp_path)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_random_attributes_match_onnxruntime(op_type, tmp_path):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        rank, groups = rng.integers(1, 3, 2).tolist()
        kernel, strides = rng.integers(1, 4, (2, rank)).tolist()
        attributes = {"kernel_shape": kernel, "strides": strides}
        if seed % 2:
            attributes["pads"] = [int(rng.integers(k)) for k in kernel * 2]
            if op_type != "AveragePool":
                attributes["dilations"] = rng.integers(1, 3, rank).tolist()
        else:
            attributes["auto_pad"] = ("VALID", "SAME_UPPER", "SAME_LOWER")[seed % 3]
            # onnxruntime departs from the specification's size when a stride skips elements.
            attributes["strides"] = strides = list(map(min, kernel, strides))
        weights = {}
        if "Conv" in op_type:
            attributes["group"] = groups
            weights = {"w": counting(4, 4 // groups, *kernel) / math.prod(kernel), "b": counting(4)}
        elif seed % 2:
            attributes["ceil_mode"] = int(rng.integers(2))
        if op_type == "ConvTranspose":
            attributes["output_padding"] = [int(rng.integers(stride)) for stride in strides]
        if op_type == "AveragePool":
            attributes["count_include_pad"] = int(rng.integers(2))
        inputs = {"x": rng.standard_normal((2, 4, *rng.integers(5, 10, rank)), np.float32)}
        node = helper.make_node(op_type, ["x", *weights], ["y"], **attributes)
        model = make_model([node], inputs, weights=weights, opset=22)
        result = kir.compile(load_model(model, tmp_path), "reference").run(inputs)["y"]
        (expected,) = run_onnxruntime(model, inputs)
        assert_strictly_close(result, expected, atol=1e-4, rtol=1e-5, err_msg=str(attributes))
