"""The choreography is the program: what the back end makes of it, and what it refuses."""

from functools import partial

import numpy as np
import pytest
from support.lowered import error_of, exported_rounds, model, residual_block, runs_in_dirty_memory

import kohaku_ir as kir
from kohaku_ir.dialects.relayout import Relayout
from kohaku_ir.layouts import Entry
from kohaku_ir.targets.tpu import cases


def network(b, weights, x):
    features = b.relu(b.conv2d(x, weights(32, 3, 3, 3), stride=2, padding=1))
    pooled = b.mean(residual_block(b, weights, features), (2, 3))
    return b.add(b.matmul(pooled, weights(32, 200)), weights(200))


@pytest.fixture(scope="module")
def compiled():
    module, inputs = model(network, x=(2, 3, 18, 18))
    return module, inputs, kir.compile(module)


def test_only_choreography_is_left(compiled):
    module, inputs, executable = compiled
    assert {op.name.split(".")[0] for op in executable.module.walk()} == {"choreo", "host"}
    assert error_of(executable.run(inputs), module, inputs) < 0.03


def test_a_second_run_equals_a_fresh_one(compiled):
    module, inputs, executable = compiled
    executable.run({"x": 50 * np.ones_like(inputs["x"])})
    again, fresh = executable.run(inputs), kir.compile(module).run(inputs)
    assert np.array_equal(again["y"], fresh["y"])
    assert again.report.total_cycles == fresh.report.total_cycles


def test_padding_is_zeroed_by_the_program_itself(compiled, tmp_path):
    _, inputs, executable = compiled
    assert runs_in_dirty_memory(executable, inputs, tmp_path)


def test_the_lowered_text_gives_the_same_instructions(compiled, tmp_path):
    _, inputs, executable = compiled
    again = kir.compile(kir.parse(str(executable.module)))
    assert exported_rounds(again, inputs, tmp_path) == exported_rounds(executable, inputs, tmp_path)


def test_without_the_mover_only_the_drivers_steps_remain(compiled, tmp_path):
    module, inputs, executable = compiled
    plain = kir.compile(module, mover=False)

    def kinds(executable):
        return {step[0] for one in exported_rounds(executable, inputs, tmp_path) for step in one["steps"]}

    assert kinds(plain) == {"seed", "kick", "await"} < kinds(executable)
    assert not cases.replay(tmp_path / "case.json").mismatches
    assert np.array_equal(plain.run(inputs)["y"], executable.run(inputs)["y"])
    assert runs_in_dirty_memory(plain, inputs, tmp_path)


@pytest.mark.parametrize("spaces", [("a", "b"), ("local",)])
def test_a_buffers_depth_changes_instructions_and_cycles_but_not_results(spaces, tmp_path):
    module, inputs = model(lambda b, w, x: b.relu(b.matmul(x, w(512, 128))), x=(256, 512))

    def single_buffered(module, ctx):
        for op in module.walk("choreo.fifo"):
            if op.space in spaces:
                ctx.rewriter.update(op, depth=1)

    before = kir.compile(module)
    after = kir.compile(module, pipeline=kir.default_pipeline().insert_after("choreograph", single_buffered))
    assert np.array_equal(after.run(inputs)["y"], before.run(inputs)["y"])
    assert after.estimate().total_cycles != before.estimate().total_cycles
    assert exported_rounds(after, inputs, tmp_path) != exported_rounds(before, inputs, tmp_path)


def deepened(depth):
    def deepen(module, ctx):
        for op in module.walk("choreo.fifo"):
            if op.depth < depth:
                ctx.rewriter.update(op, depth=depth)

    return kir.default_pipeline().insert_after("choreograph", deepen)


def test_double_buffering_gives_way_where_there_is_no_room():
    module, inputs = model(residual_block, x=(1, 128, 28, 28))
    with pytest.warns(kir.KohakuWarning, match="it gets one"):
        executable = kir.compile(module, pipeline=deepened(2))
    assert np.array_equal(executable.run(inputs)["y"], kir.compile(module).run(inputs)["y"])
    with pytest.raises(kir.VerifyError, match=r"512"):
        kir.compile(module, pipeline=deepened(64))


def test_the_mover_does_what_never_splits_a_word(tmp_path):
    def build(b, weights, x):
        h = b.relu(x)
        return b.conv2d(b.cat([h, b.tanh(x)], 1), weights(8, 64, 3, 3), padding=1)

    module, inputs = model(build, x=(2, 32, 9, 9))
    executable, by_cores = kir.compile(module), kir.compile(module, mover=False)
    sites = [{engine.site for engine in op.engines} for op in executable.module.walk("choreo.section")]
    assert {"mover", "host"} in sites
    assert np.array_equal(executable.run(inputs)["y"], by_cores.run(inputs)["y"])
    assert executable.estimate().total_cycles < by_cores.estimate().total_cycles
    assert runs_in_dirty_memory(executable, inputs, tmp_path)


def test_the_next_output_serves_as_the_fence(tmp_path):
    def fences(build):
        module, inputs = model(build, x=(256, 64))
        executable = kir.compile(module)
        assert runs_in_dirty_memory(executable, inputs, tmp_path, dram_latency=32)
        flits = [int(f, 16) for one in exported_rounds(executable, inputs, tmp_path) for f in one["flits"]]
        return sum(flit >> 252 == 3 and flit >> 202 & 0xFFFF == 192 and not flit >> 115 & 1 for flit in flits)

    def stored_products(count, b, weights, x):
        return b.cat([b.matmul(x, weights(64, 128)) for _ in range(count)], 1)

    assert fences(partial(stored_products, 2)) == fences(partial(stored_products, 3)) > 0


def test_activations_reuse_memory():
    def deep(b, weights, x):
        for _ in range(12):
            x = b.tanh(b.matmul(x, weights(64, 64)))
        return x

    pipeline = kir.default_pipeline().without("roll-loops")
    lowered = kir.compile(model(deep, x=(64, 64))[0], pipeline=pipeline).module
    activations = [op for op in lowered.walk("choreo.tensor") if op.role == "activation"]
    extent = max(op.address + op.words for op in activations) - min(op.address for op in activations)
    assert len(activations) == 12 and extent <= 3 * max(op.words for op in activations)


def test_producers_write_what_consumers_need():
    module, _ = model(lambda b, w, x: residual_block(b, w, residual_block(b, w, x)), x=(1, 64, 28, 28))
    laid_out = kir.default_pipeline().until("insert-relayouts").run(module)
    assert all(op.type.layout for op in laid_out.walk("plan.fusion"))
    assert not list(laid_out.walk(Relayout))


def test_the_verifier_refuses_an_operand_in_another_order():
    def spoil(module, ctx):
        operand = next(module.walk("tensor.matmul")).a
        ctx.rewriter.update(operand, type=operand.type.with_layout(Entry(3, 7)))

    module, _ = model(lambda b, w, x: b.matmul(x, w(64, 64)), x=(64, 64))
    with pytest.raises(kir.VerifyError, match=r"(?s)not entry:3x7.*'spoil'"):
        kir.compile(module, pipeline=kir.default_pipeline().insert_after("assign-layouts", spoil))


@pytest.mark.parametrize("missing", ["assign-layouts", "choreograph", "plan-memory"])
def test_a_missing_pass_is_named(missing):
    module, _ = model(lambda b, w, x: b.relu(x), x=(4, 4))
    with pytest.raises(kir.KohakuError, match=missing):
        kir.compile(module, pipeline=kir.default_pipeline().without(missing))


@pytest.mark.parametrize(("rows", "outputs"), [(100_000, 1), (16_000, 9)])
def test_a_model_beyond_the_memory_is_refused(rows, outputs):
    b = kir.Builder()
    x = b.input("x", (rows, 16_000))
    module = b.finish({f"y{k}": b.add(x, k + 1) for k in range(outputs)})
    with pytest.raises(kir.KohakuError, match=r"(?s)4 GB.*smaller"):
        kir.compile(module)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"z": np.ones((4, 4))}, "unknown input 'z'"),
        ({"x": np.ones((4, 5))}, r"shape \(4, 5\)"),
        ({"x": np.ones((4, 4), complex)}, "dtype complex128"),
        ({"x": np.full((4, 4), np.nan)}, "input 'x' holds nan"),
        ({"x": np.full((4, 4), 1e6)}, "input 'x'.*beyond FP16"),
    ],
)
def test_bad_inputs_are_named(inputs, cause):
    with pytest.raises(kir.KohakuError, match=cause):
        kir.compile(model(lambda b, w, x: b.relu(x), x=(4, 4))[0]).run(inputs)
