"""What the host packs is kept, or its loss is reported; and it is all that a run depends on."""

import pickle

import numpy as np
import pytest
from support.lowered import error_of, model, runs_in_dirty_memory
from support.random_graphs import random_graph
from support.small_programs import running_totals

import kohaku_ir as kir

pytestmark = pytest.mark.filterwarnings("error::kohaku_ir.support.errors.KohakuWarning")

X, W = np.random.default_rng(0).standard_normal((8, 64)), np.random.default_rng(1).standard_normal((64, 32))
ONE_TINY_ROW = X * np.where(np.arange(8)[:, None] == 3, 1e-9, 1)
LOSSES = {
    "input": (lambda b, x: b.relu(b.matmul(x, W)), X * 1e-9, "input 'x'"),
    "subnormal input": (lambda b, x: b.relu(b.matmul(x, W)), X * 1e-6, "input 'x'"),
    "SI units": (lambda b, x: b.relu(b.matmul(b.div(x, 1e-9), W)), X * 1e-9, "input 'x'"),
    "one row": (
        lambda b, x: b.div(x, b.add(b.amax(x, 1, True), 1e-12)),
        ONE_TINY_ROW,
        "64 elements of input",
    ),
    "weights": (lambda b, x: b.matmul(x, W * 1e-9), X * 1e9, "the constant of"),
    "table": (lambda b, x: b.mul(b.tanh(b.mul(x, X * 1e-9)), 1e9), X, "the constant of"),
}


def module_of(build):
    b = kir.Builder()
    return b.finish({"y": build(b, b.input("x", X.shape))})


@pytest.mark.parametrize("target", ["tpu", "interp"])
@pytest.mark.parametrize("name", LOSSES)
def test_values_lost_in_packing_are_reported_at_every_run(name, target):
    build, x, named = LOSSES[name]
    executable = kir.compile(module_of(build), target)
    for _ in range(2):
        with pytest.warns(kir.KohakuWarning) as seen:
            executable.run({"x": x})
        assert any("lost in packing" in str(each.message) and named in str(each.message) for each in seen)


@pytest.mark.parametrize("target", ["tpu", "interp"])
def test_an_input_that_the_host_scales_loses_nothing(target):
    module, inputs = module_of(lambda b, x: b.matmul(x, W)), {"x": X * 1e-9}
    assert error_of(kir.compile(module, target).run(inputs), module, inputs) < 0.03


def test_dead_filters_and_zeros_are_no_loss():
    weights = W * np.where(np.arange(32) < 8, 1e-9, 1)
    kir.compile(module_of(lambda b, x: b.relu(b.matmul(x, weights)))).run({"x": np.zeros(X.shape)})


@pytest.mark.parametrize("shape", [(5,), (1,), (3, 7), (2, 3, 5, 7)])
@pytest.mark.parametrize("build", [lambda b, x: x, lambda b, x: b.reshape(x, (-1,)), lambda b, x: b.neg(x)])
def test_an_export_holds_in_any_memory_when_a_last_word_is_part_full(build, shape, tmp_path):
    module, inputs = model(lambda b, weights, x: build(b, x), x=shape)
    assert runs_in_dirty_memory(kir.compile(module), inputs, tmp_path)


@pytest.mark.filterwarnings("ignore::kohaku_ir.support.errors.KohakuWarning")
@pytest.mark.parametrize("seed", range(12))
def test_exports_of_random_models_hold_in_any_memory(seed, tmp_path):
    module, inputs = random_graph(seed, ops=1 + seed % 4)
    assert runs_in_dirty_memory(kir.compile(module, mover=seed % 3 > 0), inputs, tmp_path)


@pytest.mark.parametrize("target", ["tpu", "interp", "cpu", "reference"])
def test_an_executable_of_a_deep_model_pickles(target, tmp_path):
    def deep(b, weights, x):
        for _ in range(300):
            x = b.tanh(b.mul(b.matmul(x, weights(16, 16)), 2))
        return x

    module, inputs = model(deep, x=(4, 16))
    executable = kir.compile(module, target)
    twin = pickle.loads(pickle.dumps(executable))
    assert np.array_equal(twin.run(inputs)["y"], executable.run(inputs)["y"])
    twin.save(tmp_path / "twin.kexe")


@pytest.mark.parametrize("target", ["tpu", "interp"])
def test_a_pickled_executable_goes_on_from_its_state(target):
    executable, inputs = kir.compile(running_totals(), target), {"x": np.full((1, 16), 2.0), "row": 0}
    executable.run(inputs)
    twin = pickle.loads(pickle.dumps(executable))
    assert twin.run(inputs)["totals"][0, 0] == executable.run(inputs)["totals"][0, 0] == 3.25
