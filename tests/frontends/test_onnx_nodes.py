"""ONNX's own node tests."""

import numpy as np
import pytest
from onnx import helper
from support.onnx_models import has_plain_dtypes, load_model, load_node_case, node_cases

import kohaku_ir as kir
from kohaku_ir.passes.pipelines import TENSOR_PASSES

# These cases were rounded to a narrow float at every step, and we round to none.
ROUNDING = {"float16": 4e-3, "bfloat16": 3e-2}


def test_each_case_passes_or_is_refused(tmp_path):
    passed, refused = [], []
    for case in node_cases():
        try:
            module, inputs, expected = load_node_case(case, tmp_path)
        except kir.KohakuError:
            refused.append(case)
            continue
        for pipeline in ((), TENSOR_PASSES):
            result = kir.compile(module, "reference", pipeline=pipeline).run(inputs)
            for name, value in expected.items():
                assert result[name].shape == np.shape(value), case.name
                rounding = ROUNDING.get(value.dtype.name, 0)
                tolerances = {"rtol": max(case.rtol, rounding), "atol": max(1e-5, rounding)}
                if result[name].dtype != np.float32:
                    np.testing.assert_array_equal(result[name], value, err_msg=case.name)
                np.testing.assert_allclose(result[name], value.astype(float), **tolerances, err_msg=case.name)
        passed.append(case)
    assert len(passed) >= 0.9 * (len(passed) + len(refused))
    plain_passed, plain_refused = (sum(map(has_plain_dtypes, cases)) for cases in (passed, refused))
    assert plain_passed >= 0.95 * (plain_passed + plain_refused) > 200


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize(
    ("op_type", "function"), [("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply)]
)
def test_narrow_integers_wrap(dtype, op_type, function, tmp_path):
    limits, element_type = np.iinfo(dtype), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 50), dtype, endpoint=True)
    values = [helper.make_tensor_value_info(name, element_type, (50,)) for name in "aby"]
    graph = helper.make_graph([helper.make_node(op_type, ["a", "b"], ["y"])], "wrap", values[:2], values[2:])
    module = load_model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), tmp_path)
    assert np.array_equal(kir.compile(module, "reference").run({"a": a, "b": b})["y"], function(a, b))
