import inspect

import numpy as np
import pytest

import kohaku_ir as kir
from kohaku_ir.autodiff import gradient
from kohaku_ir.dialects import tensor
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.passes.pipelines import TENSOR_PASSES


def test_ops_know_their_line_and_layer():
    b = kir.Builder()
    with b.layer("stem"), b.layer("act"):
        y, line = b.relu(b.input("x", (2,))), inspect.currentframe().f_lineno
    (relu,) = b.finish({"y": y}).walk(tensor.Relu)
    assert (relu.origin, relu.location) == ("stem.act", f"test_builder_and_grad.py:{line}")
    assert {op.origin for op in kir.grad(b.finish({"y": y})).walk(tensor.Fused)} == {"stem.act.grad"}


def test_dtypes_promote_as_in_torch():
    b = kir.Builder()
    ids, mask = b.input("ids", (2,), np.int32), b.input("mask", (2,), bool)
    outputs = {
        "a": b.add(ids, 1),
        "b": b.mul(ids, 0.5),
        "c": b.div(ids, 2),
        "d": b.sum(mask),
        "e": b.lt(ids, 4),
    }
    result = kir.compile(b.finish(outputs), "reference").run({"ids": [3, 4], "mask": [True, True]})
    assert [str(array.dtype) for array in result.values()] == ["int32", "float32", "float32", "int64", "bool"]
    assert [array.tolist() for array in result.values()] == [[4, 5], [1.5, 2], [1.5, 2], 2, [True, False]]


def test_results_share_no_memory_with_inputs_or_constants():
    b, x, weights = kir.Builder(), np.ones(2, np.float32), np.ones(2)
    exe = kir.compile(b.finish({"x": b.input("x", (2,)), "w": weights}), "reference")
    weights[:] = 5
    for array in exe.run({"x": x}).values():
        array[:] = 7
    assert [array.tolist() for array in exe.run({"x": x}).values()] == [[1, 1], [1, 1]]


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda b, x: b.add(x, np.ones(3)), "do not broadcast"),
        (lambda b, x: b.conv2d(x, np.ones((2, 3, 1, 1))), "are for 3 channels, not 2"),
        (lambda b, x: b.conv2d(x, np.ones((2, 2, 5, 5))), "does not fit"),
        (lambda b, x: b.conv2d(x, np.ones((2, 2, 1, 1)), stride=0), "must be positive"),
        (lambda b, x: b.conv2d(x, np.ones((2, 2, 1, 1)), stride=1.5), "whole number"),
        (lambda b, x: b.conv2d(x, np.ones((2, 2, 1, 1)), np.ones(3)), "one number for each channel"),
        (
            lambda b, x: b.conv2d_input_grad(x, np.ones((2, 2, 1, 1)), (1, 2, 9, 9), 2),
            r"gives \(1, 2, 5, 5\)",
        ),
        (lambda b, x: b.max_pool2d(x, 2, padding=2), "nothing but padding"),
        (lambda b, x: b.matmul(x, np.ones((3, 3))), "matrix product"),
        (lambda b, x: b.reshape(x, (5, -1)), "cannot reshape"),
        (lambda b, x: b.sum(x, 4), "no axis 4"),
        (lambda b, x: b.input("x", (1,)), "name of its own"),
        (lambda b, x: b.input("z", 3), "sequence of whole numbers"),
        (lambda b, x: b.input("z", (1,), "complex64"), "not supported"),
        (lambda b, x: b.add(x, "one"), "array of numbers"),
        (lambda b, x: kir.Builder().relu(x), "did not come from this builder"),
        (lambda b, x: b.finish(x), "outputs by name"),
        (lambda b, x: b.finish({"y": b.index_select(x, 1, [2])}), "index 2 is outside"),
        (lambda b, x: kir.grad(b.finish({"y": x}), wrt=["z"]), "unknown input 'z'"),
        (lambda b, x: kir.grad(b.finish({"y": b.gt(x, 0)})), "no output of floats"),
        (lambda b, x: kir.grad(b.finish({"d_x": x})), "already has an output named 'd_x'"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    b = kir.Builder()
    x = b.input("x", (1, 2, 4, 4))
    with pytest.raises(kir.KohakuError, match=message):
        mistake(b, x)


def test_a_relu_is_differentiated_by_its_stored_output():
    b = kir.Builder()
    module = kir.grad(b.finish({"y": b.relu(b.input("x", (2,)))}))
    (backward,) = module.walk(tensor.Fused)
    assert [used.name for used in backward.operands] == ["tensor.relu", "tensor.input"]


def test_grad_chooses_outputs_and_gives_zeros_where_nothing_flows():
    b = kir.Builder()
    x, other = b.input("x", (2,)), b.input("other", (2,))
    module = b.finish({"y": b.mul(x, x), "z": b.mul(x, other)})
    before = str(module)
    exe = kir.compile(kir.grad(module, of=["y"]), "reference")
    result = exe.run({"x": [1, 2], "other": [3, 4], "d_y": [1, 10]})
    assert {name: a.tolist() for name, a in result.items()} == {
        "y": [1, 4],
        "z": [3, 8],
        "d_x": [2, 40],
        "d_other": [0, 0],
    }
    assert str(module) == before


@op("test.reverse")
class Reverse(tensor.TensorOp):
    """An op of a user's own that is not elementwise."""

    value: Op = operand()

    def infer(self):
        return self.value.type

    def evaluate(self, x):
        return x[::-1]


def test_an_op_of_ones_own_brings_its_meaning_and_gradient():
    b = kir.Builder()
    module = b.finish({"y": b.emit(Reverse(b.input("x", (2,)), origin="mirror"))})
    with pytest.raises(kir.KohakuError, match=r"cannot differentiate .*test\.reverse in 'mirror'"):
        kir.grad(module)
    gradient.register(Reverse, lambda op, d, index: Reverse(d))
    result = kir.compile(kir.grad(module), "reference").run({"x": [1, 2], "d_y": [3, 4]})
    assert (result["y"].tolist(), result["d_x"].tolist()) == ([2, 1], [4, 3])


@pytest.mark.parametrize("pipeline", [(), (*TENSOR_PASSES, "conv-grad-to-phases")])
def test_empty_tensors_and_scalars(pipeline):
    b = kir.Builder()
    x, s = b.input("x", (0, 2, 4, 4)), b.input("s", ())
    empty = b.softmax(b.max_pool2d(b.conv2d(b.mul(x, s), np.ones((3, 2, 3, 3)), stride=2, padding=1), 2), 1)
    module = kir.grad(b.finish({"empty": empty, "y": b.add(b.sum(empty), b.sum(b.mul(s, s), 0))}))
    inputs = {"x": np.zeros(x.shape), "s": 3, "d_empty": np.zeros(empty.shape), "d_y": 2}
    result = kir.compile(module, "reference", pipeline=pipeline).run(inputs)
    assert (result["empty"].shape, result["d_x"].shape) == ((0, 3, 1, 1), x.shape)
    assert (result["y"].tolist(), result["d_s"].tolist()) == (9, 12)
