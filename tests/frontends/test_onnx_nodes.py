"""ONNX's own node tests."""

import numpy as np
from support.onnx_models import has_plain_dtypes, load_node_case, node_cases

import kohaku_ir as kir
from kohaku_ir.passes import TENSOR_PASSES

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
    plain_passed, plain_refused = (sum(map(has_plain_dtypes, cases)) for cases in (passed, refused))
    assert plain_passed >= 0.95 * (plain_passed + plain_refused) > 200
