import os

import attrs
import numpy as np
import pytest
from support.cpu import ORDERS, assert_close, in_order
from support.weight_gradients import random_case, torch_weight_gradient, weight_gradient

import kohaku_ir as kir
from kohaku_ir.targets.cpu import forms, taps
from kohaku_ir.targets.cpu.bands import Box

pytestmark = pytest.mark.usefixtures("guards")
SEEDS = int(os.environ.get("KOHAKU_CPU_SEEDS", "60")) // 3


def drawn(seed):
    """Small and ragged, wide, long or depthwise, by turns."""
    channels, extent = [(4, 10), (70, 7), (5, 36), (1, 20)][seed % 4]
    d, x, w, geometry = random_case(seed, channels, extent)
    if channels == 1:
        rng = np.random.default_rng(seed)
        groups = int(rng.integers(2, 40))
        d, x = (rng.standard_normal((len(each), groups, *each.shape[2:]), np.float32) for each in (d, x))
        w, geometry = np.zeros((groups, *w.shape[1:])), geometry._replace(groups=groups)
    return d, x, w, geometry


@pytest.fixture
def any_form(monkeypatch, seed):
    """In place of the cost model, a random register block, chunk and task."""
    rng, candidates = np.random.default_rng(seed), taps.candidates

    def up_to(size):
        return int(rng.integers(1, size + 1)) if rng.random() < 0.5 else size

    def one(host, problem):
        found = list(candidates(host, problem))
        form = found[rng.integers(len(found))].divided(1)
        chunk = Box(*map(up_to, form.chunk))
        monkeypatch.setattr(taps.Taps, "divided", lambda self, threads: self)
        return [attrs.evolve(form, chunk=chunk, blocks=up_to(form.blocks), inputs=up_to(form.inputs))]

    monkeypatch.setattr(taps, "candidates", one)
    monkeypatch.setattr(forms, "weight_gradient_kernel", forms.weight_gradient_kernel.__wrapped__)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_form_matches_autograd(seed, any_form):
    d, x, w, geometry = drawn(seed)
    if seed % 3 == 0:
        x.flat[seed % x.size] = np.nan
    inputs = {"d": in_order(d, ORDERS[seed % 5], seed % 2), "x": in_order(x, ORDERS[seed // 2 % 5], seed % 3)}
    dw = kir.compile(weight_gradient(d, x, w, geometry), "cpu").run(inputs)["dw"]
    assert_close(dw, torch_weight_gradient(d, x, w, geometry))


@pytest.mark.parametrize("seed", [1, 9])
def test_bits_do_not_depend_on_threads(seed, always_split):
    d, x, w, geometry = random_case(seed, 70, 30)
    module = weight_gradient(d, x, w, geometry)
    one, three = (kir.compile(module, "cpu", threads=n).run({"d": d, "x": x})["dw"] for n in (1, 3))
    assert_close(one, torch_weight_gradient(d, x, w, geometry))
    assert np.array_equal(one, three)
