"""ONNX's own node tests on the simulated TPU."""

import numpy as np

import kohaku_ir as kir
from kohaku_ir.dialects.tensor.contraction import Contraction
from support.onnx_models import load_node_case

BEYOND_THE_FORMATS = {
    "test_attention_4d_softcap_neginf_mask_poison": "values of 1000 share a block's scale with those below 1",
    "test_softmax_large_number": "FP16 cannot tell 10001 from 10002",
    "test_logsoftmax_large_number": "FP16 cannot tell 10001 from 10002",
    "test_matmul_1d_3d": "its few sums cancel",
    "test_reduce_prod_default_axes_keepdims_example": "12! is beyond FP16",
    "test_tan": "next to a pole, rounding the input to FP16 moves the result",
    **{
        f"test_{name}_float{bits}": "FP16 cannot tell the inputs from 0 or -1"
        for name in ("expm1_small_inputs", "log1p_small_inputs", "log1p_near_negative_one")
        for bits in (32, 64)
    },
}


def worst_error(actual, expected):
    """The largest error over the largest element, so that one wrong element among many shows."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return np.abs(actual - expected.astype(float)).max(initial=0) / np.abs(expected).max(initial=1e-3)


def check_node_cases(cases, folder):
    """Raise `AssertionError` if any is wrong. Else say how many pass, and how many are refused."""
    passed, refused = 0, 0
    for case in cases:
        if "expanded" in case.name or case.name in BEYOND_THE_FORMATS:
            continue
        try:
            module, inputs, expected = load_node_case(case, folder)
        except kir.KohakuError:
            continue
        if any(kind.dtype != "float32" for kind in module.outputs.values()):
            continue
        if not all(np.isfinite(array.astype(float)).all() for array in expected.values()):
            continue
        try:
            result = kir.compile(module).run(inputs)
        except kir.KohakuError as error:
            assert any(why in str(error) for why in ("compute integers", "for a number", "beyond FP16")), (
                case.name
            )
            refused += 1
            continue
        # A vector kernel rounds to FP16 once. A contraction rounds both its operands to seven bits.
        tolerance = 0.05 if any(isinstance(op, Contraction) for op in module.body) else 0.004
        for key, array in expected.items():
            assert worst_error(result[key], array.astype(np.float32)) < tolerance, case.name
        passed += 1
    return passed, refused
