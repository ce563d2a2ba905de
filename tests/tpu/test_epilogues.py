"""What the cores finish on a convolution's tiles: pools, means, winners and masks."""

import functools

import numpy as np
import pytest
from support import soak
from support.lowered import error, model, residual_block, runs_in_dirty_memory
from support.lowering_judge import check_lowering

import kohaku_ir as kir
from kohaku_ir.dialects import plan, tensor
from kohaku_ir.layouts import Flat
from kohaku_ir.passes.lowering.vector import nests, pools, words

pytestmark = pytest.mark.filterwarnings("error::kohaku_ir.KohakuWarning")


def stem(b, weights, x):
    hidden = b.relu(b.add(b.conv2d(x, weights(64, 3, 7, 7), stride=2, padding=3), weights(64, 1, 1)))
    return b.conv2d(b.max_pool2d(hidden, 3, 2, 1), weights(16, 64, 3, 3), padding=1)


def block_and_convolution(b, weights, x):
    return b.conv2d(residual_block(b, weights, x), weights(16, x.shape[1], 3, 3), padding=1)


def with_gradient(module, inputs):
    seed = np.random.default_rng(1).standard_normal(module.outputs["y"].shape, np.float32)
    return kir.grad(module), inputs | {"d_y": seed}


def plan_of(module):
    return kir.default_pipeline().until("insert-relayouts").run(module)


def op_names(group):
    return [op.name for op in group.fusions[1].ops]


def test_a_stem_makes_each_row_once_and_never_stores_it():
    module, inputs = with_gradient(*model(stem, x=(1, 3, 96, 96)))
    first = next(iter(plan_of(module).walk(plan.Group)))
    rows = first.fusions[0].arguments[0].type.layout.inner.stacks.rows
    assert rows.height == rows.step == 2
    assert {"tensor.max_pool", "tensor.max_pool_argmax"} <= set(op_names(first)) and len(first.results) == 2
    assert len(list(plan_of(module).walk(tensor.Conv2d))) == 2
    check_lowering(module, inputs)


@pytest.mark.parametrize("seed", range(3))
def test_random_stems_are_right(seed):
    assert soak.judge_stem(seed) < 0.5


def test_the_first_tap_wins_on_a_flat_image_and_the_judge_sees_padding_win(monkeypatch):
    def build(b, weights, x):
        hidden = b.relu(b.conv2d(x, b.abs(weights(64, 3, 1, 1))))
        return b.conv2d(b.max_pool2d(hidden, 3, 2, 1), weights(16, 64, 1, 1))

    module, inputs = with_gradient(*model(build, x=(1, 3, 48, 48)))
    inputs["x"] = np.ones_like(inputs["x"])
    expected = kir.compile(module, "reference").run(inputs)["d_x"]
    assert "stack2" in "".join(
        op.type.layout.key for op in plan_of(module).walk(plan.Argument) if op.type.layout
    )
    assert error(check_lowering(module, inputs)["d_x"], expected) < 0.03
    monkeypatch.setattr(pools, "_REPEAT", 1.0)
    assert error(kir.compile(module).run(inputs)["d_x"], expected) > 0.1


@pytest.mark.parametrize("shape", [(1, 64, 14, 14), (2, 48, 11, 13), (4, 24, 10, 10)])
def test_a_backward_pass_reads_masks_as_bits(shape, tmp_path):
    module, inputs = with_gradient(*model(block_and_convolution, x=shape))
    masks = [op for op in plan_of(module).body if isinstance(op, plan.Result) and op.index]
    assert [op.type.layout.count for op in masks] == [4 if shape[3] % 2 else 8] * 2
    check_lowering(module, inputs)
    assert runs_in_dirty_memory(kir.compile(module), inputs, tmp_path)


def test_masks_save_cycles():
    module = kir.grad(model(block_and_convolution, x=(1, 32, 28, 28))[0])
    packed = kir.compile(module).estimate()
    plain = kir.compile(module, pipeline=kir.default_pipeline().without("store-masks")).estimate()
    assert packed.total_cycles < plain.total_cycles


def test_the_judge_catches_a_wrong_bit(monkeypatch):
    # Formulas that were traced before would hide the fault, and those with it must not be kept.
    monkeypatch.setattr(nests, "_traces", functools.cache(nests._traces.__wrapped__))
    bit_of = words.bit_of
    monkeypatch.setattr(words, "bit_of", lambda number, position, count: bit_of(number, position ^ 1, count))
    with pytest.raises(AssertionError, match="out of bounds"):
        check_lowering(*with_gradient(*model(block_and_convolution, x=(1, 64, 14, 14))))


def test_a_plan_with_several_results_parses_back_and_runs_on_every_target(tmp_path):
    module, inputs = with_gradient(*model(block_and_convolution, x=(1, 64, 14, 14)))
    plan_of(module).save(tmp_path / "plan.kir")
    parsed, expected = kir.load(tmp_path / "plan.kir"), kir.compile(module, "reference").run(inputs)
    for target in ("reference", "cpu"):
        assert error(kir.compile(parsed, target).run(inputs)["d_x"], expected["d_x"]) < 1e-5
    on_tpu = kir.compile(parsed)
    assert str(on_tpu.module) == str(kir.compile(module).module)
    assert error(kir.compile(on_tpu.module, "interp").run(inputs)["d_x"], on_tpu.run(inputs)["d_x"]) < 0.02


@pytest.mark.parametrize("index", [0, 1])
def test_either_result_can_be_pinned(index):
    def pin(module, ctx):
        result = next(op for op in module.walk(plan.Result) if op.index == index)
        ctx.rewriter.update(result, type=result.type.with_layout(Flat()))

    module, inputs = with_gradient(*model(block_and_convolution, x=(1, 32, 16, 16)))
    pipeline = kir.default_pipeline().insert_after("form-fusions", pin)
    assert Flat() in [
        op.type.layout for op in kir.compile(module, pipeline=pipeline).module.walk("choreo.tensor")
    ]
    check_lowering(module, inputs, pipeline)


@pytest.mark.parametrize("reduce", ["mean", "amax"])
@pytest.mark.parametrize("shape", [(1, 32, 7, 7), (1, 32, 5, 6)])
def test_a_reduction_over_planes_takes_the_tiles(reduce, shape):
    def build(b, weights, x):
        hidden = b.conv2d(b.relu(x), weights(256, 32, 1, 1))
        return getattr(b, reduce)(b.relu(b.add(hidden, weights(256, 1, 1))), (2, 3))

    module, inputs = model(build, x=shape)
    (group,) = plan_of(module).walk(plan.Group)
    assert op_names(group)[-1].startswith("tensor.reduce")
    check_lowering(module, inputs)


@pytest.mark.parametrize(("kernel", "stride", "images"), [(3, 1, 1), (5, 2, 1), (3, 1, 3)])
def test_tiles_that_slide_are_right(kernel, stride, images):
    def build(b, weights, x):
        return b.conv2d(b.relu(x), weights(16, 40, kernel, kernel), stride=stride, padding=kernel // 2)

    def slide(module, ctx):
        for fusion in module.walk(plan.Fusion):
            if fusion.kind == "gemm":
                schedules = (each.schedule for each in kir.candidates(fusion, ctx))
                ctx.rewriter.update(fusion, schedule=next(each for each in schedules if each.slides))

    module, inputs = model(build, x=(images, 40, 28, 17))
    check_lowering(module, inputs, kir.default_pipeline().insert_after("form-fusions", slide))
