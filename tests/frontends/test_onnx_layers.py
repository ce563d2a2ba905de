"""ONNX's Einsum and the forms of Resize that its node tests leave out."""

import numpy as np
import pytest
from onnx.helper import make_node
from support.arrays import assert_strictly_close
from support.onnx_models import load_model, make_model, run_onnxruntime

import kohaku_ir as kir

RNG = np.random.default_rng(0)


def einsum(equation, shapes, folder):
    inputs = {f"x{at}": RNG.standard_normal(shape, np.float32) for at, shape in enumerate(shapes)}
    return load_model(
        make_model([make_node("Einsum", inputs, ["y"], equation=equation)], inputs), folder
    ), inputs


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ab,bc,cdA,a->Ad", [(2, 3), (3, 4), (4, 5, 6), (2,)]),
        ("iji,k...->j...k", [(3, 2, 3), (4, 5)]),
        ("ij,ij->i", [(3, 1), (3, 4)]),
        ("ba,", [(2, 3), ()]),
    ],
)
def test_einsum(equation, shapes, tmp_path):
    module, inputs = einsum(equation, shapes, tmp_path)
    y = kir.compile(module, "reference").run(inputs)["y"]
    assert_strictly_close(y, np.einsum(equation, *inputs.values()), atol=1e-5)


@pytest.mark.parametrize("equation", ["ij->i", "ij,jk->ii", "ij,jk->z", "ijk,jk", "ij,kj", "ii,jk", "i?,jk"])
def test_a_bad_equation_is_refused(equation, tmp_path):
    with pytest.raises(kir.KohakuError, match="Einsum"):
        einsum(equation, [(2, 3), (3, 4)], tmp_path)


@pytest.mark.parametrize("scales", [(1, 1, 2, 1.5), (1, 1, 0.6, 0.5), (1, 1, 0.6, 1.7)])
@pytest.mark.parametrize("opset, mode", [(10, "nearest"), (10, "linear"), (13, "cubic")])
def test_resize(opset, mode, scales, tmp_path):
    inputs, names = (
        {"x": RNG.standard_normal((1, 2, 7, 9), np.float32)},
        ["x", "", "scales"] if opset > 10 else ["x", "scales"],
    )
    model = make_model(
        [make_node("Resize", names, ["y"], mode=mode)],
        inputs,
        weights={"scales": np.float32(scales)},
        opset=opset,
    )
    y = kir.compile(load_model(model, tmp_path), "reference").run(inputs)["y"]
    assert_strictly_close(y, run_onnxruntime(model, inputs)[0], atol=1e-5)
