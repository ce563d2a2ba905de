import itertools
import os

import attrs
import numpy as np
import pytest
from llvmlite import binding
from support.cpu import ORDERS, assert_close, gradient_module, in_order, layer
from support.scatter import random_geometry, scatter

import kohaku_ir as kir
from kohaku_ir.targets.cpu import forms
from kohaku_ir.targets.cpu.bands import Box
from kohaku_ir.targets.cpu.channels import Channels
from kohaku_ir.targets.cpu.columns import Columns
from kohaku_ir.targets.cpu.executable import CpuExecutable
from kohaku_ir.targets.cpu.host import Host, this_host

pytestmark = pytest.mark.usefixtures("guards")
SEEDS = int(os.environ.get("KOHAKU_CPU_SEEDS", "60"))


def drawn(seed):
    """Small and ragged, wide, long or depthwise, by turns."""
    channels, extent = [(4, 10), (40, 7), (5, 36), (1, 20)][seed % 4]
    d, w, geometry = random_geometry(seed, channels, extent)
    if channels == 1:
        rng = np.random.default_rng(seed)
        groups, (batch, _, *plane) = int(rng.integers(2, 40)), geometry.input_shape
        d = rng.standard_normal((batch, groups, *d.shape[2:]), np.float32)
        w = rng.standard_normal((groups, 1, *w.shape[2:]), np.float32)
        geometry = geometry._replace(input_shape=(batch, groups, *plane), groups=groups)
    return d, w, geometry


def spoil(array, rng, count):
    array.flat[rng.integers(array.size, size=count)] = rng.choice([np.inf, -np.inf, np.nan], count)


def exact_scatter(d, w, geometry):
    with np.errstate(invalid="ignore"):
        return scatter(d, w, *geometry)


@pytest.fixture
def any_form(monkeypatch, seed):
    """In place of the cost model, a random form, register block and chunk."""
    rng = np.random.default_rng(seed)

    def choose(host, problem, packs_each_run):
        kind = Channels if rng.random() < 0.5 else Columns
        found = [form for form in forms.candidates(host, problem) if isinstance(form, kind)]
        form = found[rng.integers(len(found))]
        chunk = Box(*(int(rng.integers(1, size + 1)) if rng.random() < 0.5 else size for size in form.chunk))
        if kind is Channels and packs_each_run:
            form = attrs.evolve(form, packs_weights=rng.random() < 0.5)
        return attrs.evolve(form, chunk=chunk), 0

    monkeypatch.setattr(forms, "cheapest", choose)


def check_gradient(seed, host=None, threads=1):
    rng = np.random.default_rng([seed, 1])
    d, w, geometry = drawn(seed)
    if seed % 3 == 0:
        spoil(d, rng, 2)
    constant, order = rng.random() < 0.5, ORDERS[rng.choice(5, p=[0.35, 0.35, 0.1, 0.1, 0.1])]
    module = kir.default_pipeline("cpu").run(gradient_module(d, w, geometry, constant))
    inputs = {"d": d} if constant else {"d": d, "w": w}
    inputs = {name: in_order(array, order, rng.random() < 0.5) for name, array in inputs.items()}
    assert_close(CpuExecutable(module, threads, host).run(inputs)["dx"], exact_scatter(d, w, geometry))


@pytest.mark.parametrize("seed", range(1000, 1000 + SEEDS // 2))
def test_random_gradients_match_a_scatter_loop(seed):
    check_gradient(seed, threads=2)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_form_matches_a_scatter_loop(seed, any_form):
    check_gradient(seed)


@pytest.mark.parametrize("seed", range(2000, 2000 + SEEDS // 4))
def test_other_vector_widths(seed, any_form):
    plain = attrs.evolve(this_host(), name="", features="", lanes=4, has_fma=False)
    check_gradient(seed, plain if seed % 3 else attrs.evolve(this_host(), lanes=16, registers=32))


@pytest.mark.parametrize("seed", range(3000, 3000 + SEEDS // 3))
def test_forward_convolutions(seed, any_form):
    rng = np.random.default_rng(seed)
    _, w, (shape, stride, padding, dilation, groups) = drawn(seed)
    x, b = rng.standard_normal(shape, np.float32), kir.Builder()
    module = b.finish({"y": b.conv2d(b.input("x", shape), w, None, stride, padding, dilation, groups)})
    actual = kir.compile(module, "cpu").run({"x": in_order(x, ORDERS[seed % 5], seed % 2)})["y"]
    assert_close(actual, kir.compile(module, "reference").run({"x": x})["y"])


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1, 70), (70, 130)),
        ((50, 33), (33, 1)),
        ((2, 3, 17, 9), (9, 21)),
        ((2, 3, 7, 9), (2, 3, 9, 5)),
        ((2, 1, 7, 9), (3, 9, 20)),
        ((7, 9), (4, 9, 20)),
        ((5, 1, 1), (5, 1, 1)),
        ((4, 0), (0, 3)),
    ],
)
def test_matrix_products(a_shape, b_shape):
    rng, b = np.random.default_rng(0), kir.Builder()
    x, y = rng.standard_normal(a_shape, np.float32), rng.standard_normal(b_shape, np.float32)
    given = b.input("a", a_shape)
    module = b.finish({"input": b.matmul(given, b.input("b", b_shape)), "constant": b.matmul(given, y)})
    exe = kir.compile(module, "cpu")
    for order in ("row-major", "column-major"):
        for product in exe.run({"a": in_order(x, order), "b": in_order(y, order)}).values():
            assert_close(product, x.astype(np.float64) @ y)


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("channels", [3, 32])
def test_an_infinite_weight_does_not_meet_the_padding(channels, constant):
    d, w, geometry = layer(1, channels, 4, 20, 5, 2, 2)
    w[1, 2, 0, 0], w[3, 0, 4, 3] = np.inf, np.nan
    exe = kir.compile(gradient_module(d, w, geometry, constant), "cpu")
    assert_close(exe.run({"d": d} if constant else {"d": d, "w": w})["dx"], exact_scatter(d, w, geometry))


def test_an_empty_batch():
    d, w, geometry = layer(0, 3, 2, 5, 3, 2, 1)
    assert kir.compile(gradient_module(d, w, geometry), "cpu").run({"d": d})["dx"].shape == (0, 3, 5, 5)


@pytest.mark.parametrize(
    "shape", [(1, 16, 2048, 4, 3, 1, 1), (1, 2, 2, 9, 25, 1, 12), (1, 3, 9, 48, 16, 16), (2, 7, 5, 90, 1)]
)
def test_long_reductions_large_kernels_and_pointwise_layers(shape):
    d, w, geometry = layer(*shape)
    assert_close(
        kir.compile(gradient_module(d, w, geometry), "cpu").run({"d": d})["dx"], scatter(d, w, *geometry)
    )


@pytest.mark.parametrize(
    ("host", "instruction"),
    [
        (Host("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32, True, 1 << 17), "fmla"),
        (Host("x86_64-unknown-linux-gnu", "skylake-avx512", "", 16, 32, True, 1 << 18), "zmm"),
    ],
)
def test_kernels_compile_for_other_processors(host, instruction, monkeypatch):
    problems, cheapest = [], forms.cheapest
    monkeypatch.setattr(forms, "cheapest", lambda *args: problems.append(args[1]) or cheapest(*args))
    kir.compile(gradient_module(*layer(1, 19, 16, 40, 3, 2, 1)), "cpu")
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(host.triple).create_target_machine(host.name, host.features)
    for kind, found in itertools.groupby(forms.candidates(host, problems[0]), type):
        module = forms.EMITTERS[kind](min(found, key=kind.cycles))
        assert instruction in machine.emit_assembly(binding.parse_assembly(str(module)))
