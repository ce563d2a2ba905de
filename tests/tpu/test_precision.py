"""What clusters do for a convolution besides its sum, at both precisions."""

import json

import numpy as np
import pytest
from support import soak
from support.lowered import error, error_of, model, residual_block, runs_in_dirty_memory
from support.lowering_judge import check_lowering
from support.shell import kohaku_ir

import kohaku_ir as kir
from kohaku_ir.layouts.digits import Digits, Exact
from kohaku_ir.passes.lowering.selector.schedule import SelectorSchedule

pytestmark = pytest.mark.filterwarnings("error::kohaku_ir.KohakuWarning")
SHAPE = (1, 64, 14, 14)


def two_blocks(b, weights, x):
    return residual_block(b, weights, residual_block(b, weights, x))


def activated(activate):
    def build(b, weights, x):
        hidden = b.add(b.conv2d(x, weights(64, 64, 3, 3), padding=1), weights(64, 1, 1))
        return b.conv2d(activate(b, hidden), weights(32, 64, 3, 3), padding=1)

    return build


RELU, RELU6 = activated(lambda b, x: b.relu(x)), activated(lambda b, x: b.clamp(x, 0, 6))


def fusions(module, precision):
    return [
        *kir.default_pipeline().until("insert-relayouts").run(module, precision=precision).walk("plan.fusion")
    ]


def selectors(module, precision="fast"):
    return sum(isinstance(fusion.schedule, SelectorSchedule) for fusion in fusions(module, precision))


def test_fast_is_faster_and_only_fast_rounds_again():
    module, inputs = model(two_blocks, x=SHAPE)
    high, fast = (check_lowering(module, inputs, precision=precision) for precision in ("high", "fast"))
    assert fast.report.total_cycles < 0.85 * high.report.total_cycles
    assert error_of(high, module, inputs) < error_of(fast, module, inputs) < 0.04
    assert (selectors(module, "high"), selectors(module)) == (0, 3)


@pytest.mark.parametrize("build", [RELU, RELU6])
@pytest.mark.parametrize("size", [1e-3, 1, 5, 2000])
def test_clusters_apply_an_activation_at_any_size_and_its_saturation_is_no_loss(build, size):
    module, inputs = model(build, x=SHAPE)
    inputs["x"] *= size
    assert selectors(module) == 1
    result = check_lowering(module, inputs, precision="fast")
    assert error_of(result, module, inputs) < (0.03 if size < 100 else 0.12)
    assert result.report.saturated == 0


def test_a_sum_that_saturates_on_purpose_is_not_counted_where_the_cores_finish_it():
    def build(b, weights, x):
        hidden = b.clamp(b.conv2d(x, weights(576, 96, 1, 1)), 0, 6)
        hidden = b.clamp(b.conv2d(hidden, weights(576, 1, 3, 3), stride=2, padding=1, groups=576), 0, 6)
        return b.add(b.conv2d(hidden, weights(160, 576, 1, 1)), weights(160, 1, 1))

    def to_the_cores(module, ctx):
        gate = [fusion for fusion in module.walk("plan.fusion") if fusion.root.name == "tensor.gate"][-1]
        schedules = (each.schedule for each in kir.candidates(gate, ctx))
        ctx.rewriter.update(gate, schedule=next(s for s in schedules if not isinstance(s, SelectorSchedule)))

    module, inputs = model(build, x=(1, 96, 14, 14))
    pipeline = kir.default_pipeline().insert_after("form-fusions", to_the_cores)
    result = kir.compile(module, pipeline=pipeline, precision="fast").run({"x": 5 * inputs["x"]})
    assert result.report.saturated == 0


def test_a_real_overflow_before_a_relu_is_reported():
    def build(b, weights, x):
        hidden = b.relu(b.conv2d(x, b.mul(weights(64, 64, 3, 3), 100.0), padding=1))
        return b.conv2d(hidden, b.mul(weights(32, 64, 3, 3), 0.01), padding=1)

    module, inputs = model(build, x=SHAPE)
    assert selectors(module) == 1
    with pytest.warns(kir.KohakuWarning, match="saturate"):
        kir.compile(module, precision="fast").run({"x": 1000 * inputs["x"]})


def test_clusters_apply_stored_masks_to_a_gradient():
    forward, inputs = model(two_blocks, x=SHAPE)
    module = kir.grad(forward)
    inputs["d_y"] = 1e-5 * np.random.default_rng(1).standard_normal(SHAPE, np.float32)
    assert selectors(module) > selectors(forward)
    check_lowering(module, inputs, precision="fast")


def test_interp_runs_the_fast_choreography():
    module, inputs = model(two_blocks, x=SHAPE)
    executable = kir.compile(module, precision="fast")
    interpreted = kir.compile(executable.module, "interp").run(inputs)
    assert error(interpreted["y"], executable.run(inputs)["y"]) < 0.02


def test_a_shortcut_and_a_bias_join_the_sum_by_default():
    def build(b, weights, x, z):
        both = b.add(b.conv2d(x, weights(64, 64, 3, 3), padding=1), b.conv2d(z, weights(64, 32, 1, 1)))
        return b.add(both, weights(64, 1, 1))

    module, inputs = model(build, x=SHAPE, z=(1, 32, 14, 14))
    assert [fusion.kind for fusion in fusions(module, "high")] == ["gemm"]
    assert error_of(check_lowering(module, inputs), module, inputs) < 0.02


@pytest.mark.parametrize(("layout", "factor"), [(Digits, 1.05), (Digits, 0), (Exact, -1), (Exact, 0)])
def test_the_judge_catches_a_wrong_bias_or_selector(layout, factor, monkeypatch):
    pack = layout.pack
    monkeypatch.setattr(layout, "pack", lambda self, array: pack(self, np.asarray(array) * factor))
    with pytest.raises(AssertionError, match="out of bounds"):
        check_lowering(*model(RELU, x=SHAPE), precision="fast")


@pytest.mark.parametrize("seed", [2, 4])
def test_random_networks_are_right(seed):
    assert soak.judge_network(seed) < soak.FAR


@pytest.mark.parametrize("seed", [5])
def test_gradients_of_random_networks_are_right(seed):
    """Flipped masks take a gradient far from the reference, so it is each stored element that is judged."""
    assert soak.judge_network(seed) < 1


@pytest.mark.parametrize("precision", ["high", "fast"])
def test_halos_and_masks_need_no_clean_memory(precision, tmp_path):
    module, inputs = model(two_blocks, x=(2, 40, 13, 11))
    assert runs_in_dirty_memory(kir.compile(module, precision=precision), inputs, tmp_path)


@pytest.mark.parametrize("mover", [True, False])
def test_an_export_says_whether_it_needs_a_reset(mover, tmp_path):
    module, inputs = model(two_blocks, x=SHAPE)
    kir.compile(module, mover=mover).export(tmp_path / "case.json", inputs)
    text = (tmp_path / "case.json").read_text()
    assert ("needs_reset" in json.loads(text)["tags"]) == ("poll" in text) == mover


@pytest.mark.parametrize("shape", [(50, 64, 50), (7, 33, 130), (260, 32, 36)])
def test_no_burst_of_a_matmul_crosses_4_kb(shape):
    module, _ = model(lambda b, weights, x: b.matmul(x, weights(*shape[1:])), x=shape[:2])
    assert kir.compile(module).estimate().crossings == 0


def test_an_unknown_precision_is_named():
    with pytest.raises(kir.KohakuError, match=r"precision.*'fsat'.*fast"):
        kir.compile(model(RELU, x=SHAPE)[0], precision="fsat")


def test_the_command_line_takes_a_precision(tmp_path):
    model(RELU, x=SHAPE)[0].save(tmp_path / "model.kir")
    command = f"opt {tmp_path}/model.kir --stop-after form-fusions"
    assert "tensor.gate" in kohaku_ir(f"{command} --precision fast").out
    assert "tensor.gate" not in kohaku_ir(command).out
