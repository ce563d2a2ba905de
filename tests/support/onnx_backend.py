"""ONNX's node tests, run by ONNX's own backend runner."""

import re
import warnings

import onnx.backend.test

import kohaku_ir as kir
from kohaku_ir.frontends.onnx import Backend

_DIFFERENCES = {
    r"_FLOAT(16)?_to_U?INT[24]": "floats out of range, for which the specification fixes no result",
    r"(near_negative_one|small_log_probability|small_loss)_float64": "needs more than float32",
    r"^test_dft_inverse(_opset19)?$": "zeros are 2e-7 off, since the transform is a matrix in float32",
    r"^test_dynamicquantizelinear(_expanded)?$": "0.5 / (5 / 255) is a tie until the scale is rounded",
}


def known_difference(name):
    """Why a test that runs gives other numbers than ONNX expects, if that is known."""
    return next((why for pattern, why in _DIFFERENCES.items() if re.search(pattern, name)), None)


def run_node_tests(**options):
    """By name, each test's exception: None if it passes, and a `KohakuError` if it is refused."""

    class WithOptions(Backend):
        @classmethod
        def prepare(cls, model, device="CPU", **more):
            return super().prepare(model, device, **options, **more)

    with warnings.catch_warnings(action="ignore"):
        tests = onnx.backend.test.BackendTest(WithOptions).test_cases["OnnxBackendNodeModelTest"]
    outcomes = {}
    for method in dir(tests):
        name = method.removesuffix("_cpu")
        if name != method:
            try:
                outcomes[name] = getattr(tests(method), method)()
            except (kir.KohakuError, AssertionError) as error:
                outcomes[name] = error
    return outcomes
