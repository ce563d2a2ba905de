"""ONNX's own node tests, and its Backend interface."""

import numpy as np
import pytest
from onnx import helper
from support.lowered import error
from support.onnx_backend import known_difference, run_node_tests
from support.onnx_models import load_model, make_model

import kohaku_ir as kir
from kohaku_ir.frontends.onnx import Backend
from kohaku_ir.passes.pipelines import TENSOR_PASSES


def test_each_case_passes_or_is_refused():
    outcomes = run_node_tests(pipeline=TENSOR_PASSES)
    wrong = [name for name, outcome in outcomes.items() if isinstance(outcome, AssertionError)]
    assert [name for name in wrong if not known_difference(name)] == []
    assert sum(outcome is None for outcome in outcomes.values()) >= 0.88 * len(outcomes) > 1000


def test_a_prepared_model_is_compiled_for_each_shape_that_it_is_given():
    nodes = [helper.make_node("Reshape", ["x", "shape"], ["y"])]
    model = make_model(nodes, {"x": ("n",), "shape": np.zeros(2, np.int64)})
    prepared, executables = Backend.prepare(model), []
    for shape in ((2, 3), (3, 2), (2, 2), (2, 3)):
        x = np.random.default_rng(len(executables)).random(np.prod(shape), np.float32)
        assert np.array_equal(prepared.run({"shape": shape, "x": x})["y"], x.reshape(shape))
        executables.append(prepared.executable)
    assert len(set(executables)) == 3 and executables[0] is executables[3]


def test_the_backend_on_the_tpu():
    x, node = (
        np.random.default_rng(0).standard_normal((8, 32), np.float32),
        helper.make_node("Tanh", ["x"], ["y"]),
    )
    prepared = Backend.prepare(make_model([node], {"x": x}), "TPU", machine="2+2")
    assert error(prepared.run([x])[0], np.tanh(x)) < 1e-3 and prepared.report.total_cycles
    assert Backend.run_node(node, [x.astype(np.float16)]).y.dtype == np.float16


def test_what_the_backend_refuses():
    model = make_model([helper.make_node("Relu", ["x"], ["y"])], {"x": (2,)})
    assert Backend.is_compatible(model) and not Backend.is_compatible(model, "CUDA")
    for inputs, message in (([], "takes the inputs"), ({"z": 1}, "unknown input"), ([np.ones(3)], "shape")):
        with pytest.raises(kir.KohakuError, match=message):
            Backend.run_model(model, inputs)
    with pytest.raises(kir.KohakuError, match="Det"):
        Backend.prepare(make_model([helper.make_node("Det", ["x"], ["y"])], {"x": (2, 2)}))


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
