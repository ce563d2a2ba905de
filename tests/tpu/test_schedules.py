"""Every schedule that the search could choose is right, and those that it does choose are fast."""

import importlib.util
import random
from pathlib import Path

import attrs
import numpy as np
import pytest
from support.lowered import error_of, model, residual_block, runs_in_dirty_memory
from support.lowering_judge import check_lowering

import kohaku_ir as kir
from kohaku_ir.machine import resolve_machine


def stem(b, weights, x):
    features = b.relu(b.add(b.conv2d(x, weights(32, 3, 7, 7), stride=2, padding=3), weights(32, 1, 1)))
    return b.max_pool2d(features, 3, 2, 1)


def pooled(b, weights, x):
    return b.avg_pool2d(b.conv2d(b.relu(x), weights(32, 40, 3, 3), padding=1), 2)


def strided(b, weights, x):
    return b.conv2d(b.relu(x), weights(24, 20, 3, 5), stride=2, padding=(1, 2), dilation=(2, 1), groups=2)


MODELS = {
    "matmul": (lambda b, w, x: b.matmul(x, w(250, 150)), {"x": (130, 250)}),
    "batched": (lambda b, w, x, z: b.matmul(b.relu(x), b.relu(z)), {"x": (3, 2, 40, 128), "z": (2, 128, 50)}),
    "conv": (lambda b, w, x: b.conv2d(x, w(40, 128, 3, 3), padding=1), {"x": (2, 128, 13, 11)}),
    "strided": (strided, {"x": (2, 40, 17, 19)}),
    "gradient": (
        lambda b, w, x: b.conv2d_input_grad(x, w(64, 40, 3, 3), (1, 40, 24, 24), 2, 1),
        {"x": (1, 64, 12, 12)},
    ),
    "stem gradient": (
        lambda b, w, x: b.relu(b.conv2d_input_grad(b.relu(x), w(32, 3, 7, 7), (1, 3, 32, 32), 2, 3)),
        {"x": (1, 32, 16, 16)},
    ),
    "block": (residual_block, {"x": (3, 64, 6, 14)}),
    "stem": (stem, {"x": (2, 3, 32, 36)}),
    "banded stem": (stem, {"x": (1, 3, 16, 176)}),
    "pooled": (pooled, {"x": (1, 40, 8, 12)}),
}


def any_schedule(seed):
    """A pipeline that pins a seeded pick among the candidates of each gemm."""
    pick = random.Random(seed)

    def pin(module, ctx):
        for fusion in module.walk("plan.fusion"):
            if fusion.kind == "gemm":
                ctx.rewriter.update(fusion, schedule=pick.choice(kir.candidates(fusion, ctx)).schedule)

    return kir.default_pipeline().insert_after("form-fusions", pin)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", MODELS)
def test_any_schedule_is_right(name, seed, tmp_path):
    build, shapes = MODELS[name]
    module, inputs = model(build, **shapes)
    options = {"machine": "2+2"} if seed == 4 else {"mover": seed != 2}
    executable = kir.compile(module, pipeline=any_schedule(seed), **options)
    assert error_of(executable.run(inputs), module, inputs) < 0.025
    assert runs_in_dirty_memory(executable, inputs, tmp_path, dram_latency=32)


def test_a_streamed_tile_may_be_higher_than_the_image():
    def pin_one_strip(module, ctx):
        gemm = next(module.walk("plan.fusion"))
        schedule = next(each.schedule for each in kir.candidates(gemm, ctx) if each.schedule.tile_m == 340)
        ctx.rewriter.update(gemm, schedule=schedule)

    pipeline = kir.default_pipeline().insert_after("form-fusions", pin_one_strip)
    module, inputs = model(stem, x=(2, 3, 32, 36))
    (stream,) = pipeline.until("assign-layouts").run(module).walk("plan.stream")
    assert stream.tile[2] == stream.shape[2] + 1
    check_lowering(module, inputs, pipeline)


def test_wide_layers_drain_straight_into_the_cores():
    module, _ = model(residual_block, x=(1, 64, 28, 28))
    assert len(list(kir.default_pipeline().until("assign-layouts").run(module).walk("plan.stream"))) == 2
    assert len(list(kir.compile(module).module.walk("choreo.call"))) == 3  # one copies the bands' halos


def test_a_slow_host_gets_fewer_waits():
    module, _ = model(lambda b, w, x: b.matmul(x, w(1024, 256)), x=(256, 1024))
    slow = attrs.evolve(resolve_machine("6+4"), host_wait_cycles=30_000)
    for_ideal, for_slow = kir.compile(module), kir.compile(module, machine=slow)
    assert for_slow.estimate().host_waits < for_ideal.estimate().host_waits
    assert (
        for_slow.estimate().total_cycles < kir.compile(for_ideal.module, machine=slow).estimate().total_cycles
    )


def test_a_schedule_for_slow_memory_is_no_slower_there():
    module, _ = model(
        lambda b, w, d: b.conv2d_input_grad(d, w(128, 64, 3, 3), (1, 64, 56, 56), 2, 1), d=(1, 128, 28, 28)
    )
    for_fast, for_slow = (kir.compile(each, dram_latency=32) for each in (kir.compile(module).module, module))
    assert for_slow.estimate().total_cycles <= for_fast.estimate().total_cycles


def test_op_counts_do_not_grow_with_tensors():
    def ops(rows):
        module, _ = model(lambda b, w, x: b.relu(b.matmul(x, w(256, 256))), x=(rows, 256))
        pipeline = kir.default_pipeline().until("choreograph")
        return sum(1 for _ in pipeline.run(module).walk())

    assert ops(1 << 16) < 1.5 * ops(1 << 11)


def test_cycles_stand_beside_the_bespoke_schedules():
    spec = importlib.util.spec_from_file_location(
        "schedules", Path(__file__).parents[2] / "benchmarks/schedules.py"
    )
    benchmark = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(benchmark)
    rows = [*benchmark.TABLE, benchmark.BLOCK]
    ratios = [benchmark.checked_cycles(benchmark.module_of(build)) / bespoke for _, build, _, bespoke in rows]
    assert max(ratios) <= 1.1
    assert np.prod(ratios[:-1]) <= 1
