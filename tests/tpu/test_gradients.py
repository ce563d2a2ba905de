"""The input gradient of a convolution on the machine, against a scatter loop."""

import warnings

import numpy as np
import pytest
from support.lowered import error, model, runs_in_dirty_memory
from support.scatter import random_geometry, scatter

import kohaku_ir as kir


def gradient(d, w, geometry, then_relu=False):
    b = kir.Builder()
    dx = b.conv2d_input_grad(b.input("d", d.shape), b.constant(w), *geometry)
    return b.finish({"dx": b.relu(dx) if then_relu else dx})


@pytest.mark.parametrize("seed", range(48))
def test_random_geometries_at_any_magnitude(seed):
    d, w, geometry = random_geometry(seed, channels=(3, 20, 70)[seed % 3], extent=14)
    d *= 10.0 ** -(seed % 8)
    executable = kir.compile(gradient(d, w, geometry), machine="2+2" if seed % 5 == 0 else "6+4")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dx = executable.run({"d": d})["dx"]
    expected = scatter(d, w, *geometry)
    assert np.linalg.norm(dx - expected) <= 0.02 * np.linalg.norm(expected)
    assert not dx[expected == 0].any()


@pytest.mark.parametrize("mover", [True, False])
@pytest.mark.parametrize("kernel", [1, 2])
def test_phases_without_taps_are_zero_in_dirty_memory(kernel, mover, tmp_path):
    def build(b, weights, d):
        size = 3 * 4 + kernel
        dx = b.conv2d_input_grad(d, weights(24, 40, kernel, kernel), (1, 40, size, size), stride=3)
        return b.conv2d(dx, weights(8, 40, 3, 3), padding=1)

    module, inputs = model(build, d=(1, 24, 5, 5))
    executable = kir.compile(module, mover=mover)
    assert error(executable.run(inputs)["y"], kir.compile(module, "reference").run(inputs)["y"]) < 0.03
    assert runs_in_dirty_memory(executable, inputs, tmp_path)


def test_no_zero_is_inserted():
    def without_ragged_columns(module, ctx):
        (fusion,) = module.walk("plan.fusion")
        whole = next(each for each in kir.candidates(fusion, ctx) if 64 % each.schedule.tile_n == 0)
        ctx.rewriter.update(fusion, schedule=whole.schedule)

    d, w = np.ones((1, 64, 16, 16), np.float32), np.ones((64, 64, 4, 4), np.float32)
    pipeline = kir.default_pipeline().insert_after("form-fusions", without_ragged_columns)
    report = kir.compile(gradient(d, w, ((1, 64, 32, 32), 2, 1)), pipeline=pipeline).estimate()
    assert report.macs == d.size * 64 * 16
    assert report.simulation.macs < 1.25 * report.macs


def chain(gain):
    b = kir.Builder()
    value = b.input("d_y", (8, 64))
    for _ in range(2):
        value = b.matmul(value, b.constant(gain * np.eye(64, dtype=np.float32)))
    return b.finish({"d_x": value})


@pytest.mark.parametrize("gain", [1e-3, 100.0])
def test_a_run_is_repeated_at_a_scale_that_fits(gain):
    seed = np.random.default_rng(0).standard_normal((8, 64))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = kir.compile(chain(gain)).run({"d_y": seed})
    assert result.report.reruns >= 1
    assert error(result["d_x"], seed * gain**2) < 0.04


@pytest.mark.parametrize(("factor", "loss"), [(300.0, "saturated"), (1e-3, "flushed")])
def test_a_loss_that_no_scale_can_cure_names_its_op(factor, loss):
    b = kir.Builder()
    x = b.relu(b.input("x", (8, 64)))
    module = b.finish({"y": b.matmul(x, b.constant(np.full((64, 8), factor, np.float32)))})

    def name_it(module, ctx):
        ctx.rewriter.update(next(module.walk("tensor.matmul")), origin="head")

    executable = kir.compile(module, pipeline=[name_it, *kir.default_pipeline()])
    with pytest.warns(kir.KohakuWarning, match=f"{loss}.*'head'"):
        executable.run({"x": np.full((8, 64), factor / 10)})
