"""Models that have broken other tools, and models as people save them, on every target."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from support.conv_transpose_cases import CASES, case_model, counting
from support.lowered import runs_in_dirty_memory
from support.onnx_models import load_model, make_model, run_onnxruntime

import kohaku_ir as kir

X, W = np.float32([-1, 2]), np.float32([10, 20])


def assert_close(actual, expected, target):
    """The machine rounds the operands of a product to seven bits."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = 0.04 if target in ("interp", "tpu") and expected.dtype.kind == "f" else 1e-5
    actual, expected = actual.astype(float), expected.astype(float)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


def run(module, target, **inputs):
    return {name: array.tolist() for name, array in kir.compile(module, target).run(inputs).items()}


@pytest.mark.parametrize("name", CASES)
def test_transposed_convolutions(name, target, tmp_path):
    model, inputs, expected = case_model(name)
    executable = kir.compile(load_model(model, tmp_path), target)
    actual = executable.run(inputs)["y"]
    assert_close(actual, expected, target)
    np.testing.assert_array_equal(actual == 0, expected == 0)
    assert target != "tpu" or not expected.size or runs_in_dirty_memory(executable, inputs, tmp_path)


def test_a_phase_without_taps_is_zero_in_recycled_host_memory(target, tmp_path):
    model, inputs, expected = case_model("phases without taps")
    executable = kir.compile(load_model(model, tmp_path), target)
    for _ in range(3):
        actual = executable.run(inputs)["y"]
        assert_close(actual, expected, target)
        actual[...] = np.nan
        del actual


@pytest.mark.parametrize("element_type", [TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE])
def test_external_weights_of_any_float_that_are_also_inputs(element_type, target, tmp_path):
    model = make_model([node("Add", ["x", "w"], ["y"])], {"x": ("N", 2), "w": W}, weights={"w": W})
    weight = onnx.numpy_helper.to_array(helper.make_tensor("w", element_type, [2], [10, 20]))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight, "w"))
    for value in model.graph.input:
        value.type.tensor_type.elem_type = element_type
    path = tmp_path / "mes modèles" / "A MODEL.ONNX"
    path.parent.mkdir()
    onnx.save(model, path, "protobuf", save_as_external_data=True, size_threshold=0)
    assert run(kir.load(path, {"N": 1}), target, x=[X]) == {"y": [[9, 22]]}


def test_nodes_out_of_order(target, tmp_path):
    model = make_model([node("Relu", ["t"], ["y"]), node("Add", ["x", "x"], ["t"])], {"x": X})
    assert run(load_model(model, tmp_path), target, x=X) == {"y": [0, 4]}


@pytest.mark.parametrize("a, b, y", [("a/b", "a:b", "y"), ("0", "a-b", "onnx::Conv_5"), ('"', "é\\", "<y>")])
def test_names_survive_lowering_printing_and_saving(a, b, y, target, tmp_path):
    module = load_model(make_model([node("Sub", [a, b], [y])], {a: (), b: ()}, [y]), tmp_path)
    executable = kir.compile(module, target)
    executable.save(tmp_path / "m.kexe")
    reparsed = kir.compile(kir.parse(str(executable.module)), target)
    for each in (executable, reparsed, kir.load_executable(tmp_path / "m.kexe")):
        assert each.run({a: 5, b: 3})[y] == 2


def test_unusual_signatures(target, tmp_path):
    nodes = [node("Clip", ["x", "", "top"], ["t"]), node("Dropout", ["t", "", ""], ["y", ""])]
    inputs = {"x": X, "empty": (0, 3), "unused": (2,), "ids": np.int64([0])}
    model = make_model(nodes, inputs, ["y", "x", "top", "y", "t", "empty"], {"top": np.float32(1)})
    result = run(load_model(model, tmp_path), target, x=X, empty=np.zeros((0, 3)), unused=W, ids=[70_001])
    assert result == {"y": [-1, 1], "x": [-1, 2], "top": 1, "t": [-1, 1], "empty": []}


# The op, its input's shape, its weights, and its attributes.
SMALL = {
    "conv1d": ("Conv", (2, 3, 9), [counting(4, 3, 3), counting(4)], {"strides": [2], "pads": [1, 0]}),
    "transposed conv1d": ("ConvTranspose", (1, 3, 5), [counting(3, 2, 3)], {"strides": [2]}),
    "one pixel": ("Conv", (1, 1, 1, 1), [counting(1, 1, 3, 3)], {"pads": [1] * 4}),
    "empty batch": ("Conv", (0, 2, 4, 4), [counting(3, 2, 3, 3)], {}),
    "one by one": ("MatMul", (1, 1), [counting(1, 1)], {}),
    "two vectors": ("MatMul", (5,), [counting(5)], {}),
    "no rows": ("MatMul", (0, 4), [counting(4, 3)], {}),
    "no columns": ("MatMul", (2, 4), [counting(4, 0)], {}),
    "nothing to sum": ("MatMul", (2, 0), [counting(0, 3)], {}),
    "a scalar": ("Sigmoid", (), [], {}),
    "a scalar times a matrix": ("Mul", (), [counting(2, 3)], {}),
    "softmax of one": ("Softmax", (3, 1), [], {}),
    "softmax of none": ("Softmax", (0, 4), [], {}),
    "sum to a scalar": ("ReduceSum", (2, 3), [], {"keepdims": 0}),
    "sum of none": ("ReduceSum", (2, 0), [np.int64([1])], {}),
    "pool of one": ("GlobalAveragePool", (1, 3, 1, 1), [], {}),
    "pool1d": ("MaxPool", (1, 2, 7), [], {"kernel_shape": [2], "strides": [2]}),
    "joined to none": ("Concat", (0, 3), [counting(2, 3)], {"axis": 0}),
    "none joined": ("Concat", (2, 3), [counting(0, 3)], {"axis": 0}),
    "none padded": ("Pad", (0, 3), [np.int64([1, 0, 1, 0])], {}),
    "sliced to none": ("Slice", (4, 3), [np.int64([2]), np.int64([2])], {}),
    "ones transposed": ("Transpose", (1, 5, 1), [], {}),
}


@pytest.mark.parametrize("name", SMALL)
def test_scalars_and_sizes_of_one_and_zero(name, target, tmp_path):
    op, shape, arrays, attributes = SMALL[name]
    weights, inputs = dict(zip("wb", arrays, strict=False)), {"x": counting(*shape)}
    model = make_model([node(op, ["x", *weights], ["y"], **attributes)], inputs, weights=weights)
    (expected,) = run_onnxruntime(model, inputs)
    assert_close(kir.compile(load_model(model, tmp_path), target).run(inputs)["y"], expected, target)


def test_a_model_without_inputs(target, tmp_path):
    model = make_model([node("Relu", ["w"], ["y"])], {}, weights={"w": X})
    assert run(load_model(model, tmp_path), target) == {"y": [0, 2]}
