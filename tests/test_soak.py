"""A share of the soak, and proof that its judge catches faults."""

import numpy as np
import pytest
from support import soak
from support.fp32_judge import check_fp32
from support.lowered import model
from support.lowering_judge import check_lowering

import kohaku_ir as kir
from kohaku_ir.runtime import packing


# The later seeds have computed grouped weights, many inputs, several RUNs, and too few registers.
@pytest.mark.parametrize("seed", [*range(16), 41, 93, 243, 1558])
def test_random_models_are_right_on_all_targets(seed):
    assert soak.judge_built(seed) < soak.FAR


@pytest.mark.parametrize("seed", range(6))
def test_random_torch_models_agree_with_torch(seed):
    assert soak.judge_torch(seed) < soak.FAR


@pytest.mark.parametrize("seed", [2, 10])
def test_random_transformers_agree_with_torch(seed):
    assert soak.judge_transformer(seed) < soak.FAR


MODELS = {
    "matmul": (lambda b, weights, x: b.matmul(x, weights(96, 40)), (24, 96)),
    "convolution": (lambda b, weights, x: b.relu(b.conv2d(x, weights(8, 40, 3, 3))), (1, 40, 9, 9)),
    "attention": (
        lambda b, weights, x: b.matmul(b.softmax(b.matmul(x, weights(8, 20)), -1), weights(20, 8)),
        (9, 8),
    ),
    "gate": (
        lambda b, weights, x: b.mul(b.sigmoid(b.matmul(x, weights(40, 32))), b.matmul(x, weights(40, 32))),
        (9, 40),
    ),
    "vector": (lambda b, weights, x: b.mul(b.tanh(x), weights(33)), (5, 33)),
}


def built(name):
    build, shape = MODELS[name]
    return model(build, x=shape)


@pytest.mark.parametrize("factor", [1 / 1024, 1.03, -1])
@pytest.mark.parametrize("name", MODELS)
def test_the_judge_catches_weights_packed_at_the_wrong_scale(name, factor, monkeypatch):
    module, inputs = built(name)
    check_lowering(module, inputs)
    contents = packing.contents

    def misscaled(tensor, values):
        return contents(tensor, values) * (factor if tensor.role == "constant" else 1)

    monkeypatch.setattr(packing, "contents", misscaled)
    with pytest.raises(AssertionError, match="out of bounds"):
        check_lowering(module, inputs)


@pytest.mark.parametrize("name", MODELS)
def test_the_judge_catches_one_word_of_zeros(name, monkeypatch):
    unpack = packing.unpack
    monkeypatch.setattr(packing, "unpack", lambda op, raw, scale: unpack(op, bytes(32) + raw[32:], scale))
    with pytest.raises(AssertionError, match="out of bounds"):
        check_lowering(*built(name))


def test_the_judge_catches_a_lost_output_that_no_fusion_stores(monkeypatch):
    module, inputs = model(lambda b, weights, x: b.transpose(x, 0, 1), x=(5, 33))
    check_lowering(module, inputs)
    unpack = packing.unpack
    monkeypatch.setattr(packing, "unpack", lambda op, raw, scale: unpack(op, bytes(len(raw)), scale))
    with pytest.raises(AssertionError, match="the output 'y' is out of bounds"):
        check_lowering(module, inputs)


def test_the_judge_catches_a_pass_that_changes_the_model():
    def drop_tanh(module, ctx):
        for op in module.walk("tensor.tanh"):
            ctx.rewriter.replace(op, op.value)

    with pytest.raises(AssertionError, match="the plan is wrong"):
        check_lowering(*built("vector"), pipeline=[drop_tanh, *kir.default_pipeline()])


@pytest.mark.parametrize("name", MODELS)
def test_the_judge_of_fp32_catches_one_element_that_is_a_thousandth_off(name):
    module, inputs = built(name)
    expected = dict(kir.compile(module, "reference").run(inputs))
    actual = expected["y"].copy()
    actual.flat[np.abs(actual).argmax()] *= 1.001
    with pytest.raises(AssertionError, match="cpu is wrong in 1 of"):
        check_fp32(module, inputs, {"y": actual}, expected, "cpu")
