import math

import numpy as np
import pytest
from support.random_graphs import relative_error

import kohaku_ir as kir
from kohaku_ir.dialects import tensor
from kohaku_ir.passes.analysis.host_values import host_values
from kohaku_ir.passes.pipelines import TENSOR_PASSES
from kohaku_ir.passes.tensor.fuse_elementwise import FuseElementwise


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def optimised(module, pipeline=TENSOR_PASSES):
    """The module after the passes, which must not have changed its results."""
    inputs = {name: normal(*kind.shape).astype(kind.dtype) for name, kind in module.inputs.items()}
    exe = kir.compile(module, "reference", pipeline=pipeline)
    expected, actual = kir.compile(module, "reference").run(inputs), exe.run(inputs)
    for name in expected:
        assert relative_error(actual[name], expected[name]) < 1e-5
    return exe.module


def built(function, *shapes):
    b = kir.Builder()
    result = function(b, *(b.input(f"x{i}", shape) for i, shape in enumerate(shapes)))
    return b.finish(result if isinstance(result, dict) else {"y": result})


def work(module):
    names = [op.name.partition(".")[2] for op in module.walk()]
    return " ".join(name for name in names if name not in ("input", "constant", "output"))


def normed(b, x):
    channels = x.shape[1]
    return b.batch_norm(
        x, normal(channels), 1 + normal(channels) ** 2, normal(channels) + 2, -normal(channels)
    )


@pytest.mark.parametrize(
    "function, left",
    [
        (lambda b, x: normed(b, b.conv2d(x, normal(6, 2, 3, 3), normal(6), groups=2)), "conv2d add"),
        (
            lambda b, x: normed(b, b.conv_transpose2d(x, normal(4, 3, 2, 2), groups=2)),
            "conv2d_input_grad add",
        ),
        (lambda b, x: normed(b, b.linear(b.flatten(x, 1), normal(3, 120), normal(3))), "reshape matmul add"),
        (lambda b, x: b.mul(b.conv2d(x, normal(6, 4, 1, 1)), normal(6)), "conv2d mul"),
        (lambda b, x: b.matmul(b.mul(x, normal(6)), normal(6, 2)), "mul matmul"),
        (lambda b, x: b.add(x, b.exp(b.matmul(normal(5, 2), normal(2, 6)))), "add"),
        (lambda b, x: [b.exp(x), b.relu(x)][1], "relu"),
        (lambda b, x: b.matmul(b.transpose(b.relu(x), 2, 3), b.relu(x)), "relu transpose matmul"),
        (lambda b, x: b.reshape(b.flatten(b.mul(b.add(x, 0), 1)), x.shape), ""),
        (lambda b, x: b.permute(b.permute(x, (1, 2, 3, 0)), (3, 0, 1, 2)), ""),
        (lambda b, x: b.transpose(x, 0, 1), "reshape"),
        (lambda b, x: b.slice(b.slice(x, 3, 1, step=2), 3, step=-1), "slice"),
        (lambda b, x: b.index_select(x, 3, [4, 2, 0]), "slice"),
        (lambda b, x: b.index_select(x, 1, [0, 0, 1, 1, 2, 2, 3, 3]), "reshape broadcast_to reshape"),
        (lambda b, x: b.cat([b.slice(x, 1, 0, 0), x], 1), ""),
        (lambda b, x: b.conv2d(b.pad(x, (1, 0, 2, 1)), normal(2, 4, 3, 3)), "conv2d"),
        (lambda b, x: b.avg_pool2d(x, (5, 6)), "reduce_mean"),
        (lambda b, x: b.mul(b.exp(b.broadcast_to(b.sum(x, 3, True), x.shape)), x), "reduce_sum exp mul"),
        (
            lambda b, x: b.reshape(b.linear(b.reshape(x, (20, 6)), normal(3, 6), normal(3)), (1, 4, 5, 3)),
            "matmul add",
        ),
        (lambda b, x: b.where(b.gt(x, 0), b.mul(x, b.sigmoid(x)), b.div(x, 3)), "fused"),
        (lambda b, x: b.mul(b.mul(x, 0.5), b.add(b.erf(b.div(x, math.sqrt(2))), 1)), "gelu"),
        (lambda b, x: b.mul(b.mul(x, b.add(b.erf(b.mul(x, 0.5**0.5)), 1)), 0.5), "gelu"),
        (
            lambda b, x: b.mul(
                b.mul(x, 0.5), b.add(b.tanh(b.mul(b.add(x, b.mul(b.pow(x, 3), 0.044715)), 0.7978845608)), 1)
            ),
            "gelu",
        ),
        (lambda b, x: b.mul(b.mul(x, 0.5), b.add(b.tanh(b.mul(x, 0.8)), 1)), "fused"),
    ],
)
def test_what_is_left(function, left):
    assert work(optimised(built(function, (1, 4, 5, 6)))) == left


def test_a_batch_norm_folds_out_of_the_gradient_too():
    module = built(lambda b, x: b.relu(normed(b, b.conv2d(x, normal(6, 4, 3, 3), stride=2))), (1, 4, 5, 6))
    module = optimised(kir.grad(module))
    assert work(module) == "conv2d fused fused conv2d_input_grad"
    (forward,), (backward,) = module.walk(tensor.Conv2d), module.walk(tensor.Conv2dInputGrad)
    assert forward.w.data == backward.w.data


def test_a_result_that_is_also_needed_unscaled_is_not_folded():
    def twice(b, x):
        product = b.matmul(x, normal(3, 3))
        return {"plain": product, "scaled": b.mul(product, normal(3))}

    assert work(optimised(built(twice, (2, 3)))) == "matmul mul"


def test_fusion_keeps_within_its_limits():
    def chain(b, *xs):
        total = xs[0]
        for x in xs[1:]:
            total = b.tanh(b.add(total, x))
        return total

    module = built(chain, *[(3,)] * 10)
    for options in (FuseElementwise(), FuseElementwise(max_primitives=99, max_operands=3)):
        ops = list(optimised(module, [options]).walk(tensor.Elementwise))
        assert 1 < len(ops) < 18
        for op in ops:
            assert len(op.operands) <= options.max_operands
            assert sum(bool(step.args) for step in op.formula.expanded().steps) <= options.max_primitives


def test_masks_stay_apart_from_the_arithmetic_that_uses_them():
    b = kir.Builder()
    x, mask = b.input("x", (4,)), b.input("mask", (4,), "int64")
    y = b.relu(b.add(b.add(x, b.mul(b.sub(1.0, mask), -3.4e38)), b.embedding(mask, normal(9))))
    module = optimised(b.finish({"y": y}))
    assert work(module) == "cast sub mul gather fused"
    assert [op.name for op in host_values(module)] == [f"tensor.{n}" for n in ("input", "cast", "sub", "mul")]


@pytest.mark.parametrize(
    "words, more_layers, centred", [(64, False, True), (9, False, False), (64, True, False)]
)
def test_only_a_wide_last_product_is_a_head(words, more_layers, centred):
    def model(b, x):
        hidden = b.layer_norm(x, 8, normal(8) + 3, 5 * normal(8))
        logits = b.matmul(b.select(hidden, 1, -1), normal(8, words) + 2)
        return b.matmul(logits, normal(words, 2)) if more_layers else logits

    head = next(optimised(built(model, (2, 3, 8))).walk(tensor.Matmul))
    assert (abs(head.b.data.array.mean(1)).max() < 1e-5) == centred


def test_equal_layers_come_out_equal():
    def blocks(b, x):
        for layer in range(4):
            with b.layer(f"block{layer}"):
                hidden = b.gelu(
                    b.linear(b.layer_norm(x, 8, normal(8) + layer), normal(8, 8) * (layer + 1), normal(8))
                )
                x = b.add(x, b.softmax(hidden))
        return x

    ops = [op for op in optimised(built(blocks, (3, 8))).walk(tensor.TensorOp) if op.operands]
    layers = [[(op.name, op.attributes) for op in ops if op.origin == f"block{layer}"] for layer in range(4)]
    assert layers[0] and layers == [layers[0]] * 4
