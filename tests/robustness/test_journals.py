"""A sweep's journal gives a result only for the work that made it."""

import functools
import itertools
import os
import shutil
import sys
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.shell import python

import kohaku_ir as kir
from kohaku_ir.sweeps.journal import read_journal

SAMPLES = Path(__file__).parents[1] / "data" / "formats"


def product():
    b = kir.Builder()
    return b.finish({"c": b.matmul(b.input("a", (64, 1024)), b.input("b", (1024, 64)))})


class Counting(Executor):
    """Answers each point with its number, so that a reused point shows whose result it is."""

    def __init__(self):
        self._numbers = itertools.count(1)

    def submit(self, function, task):
        future = Future()
        figures = {"share_of_peak": 0, "rounds": 0, "host_waits": 0, "limit": "host", "bound": 0}
        future.set_result({"total_cycles": next(self._numbers)} | figures)
        return future


@pytest.fixture
def number_of(tmp_path):
    executor, model = Counting(), product()

    def swept(step=None, model=model, **options):
        pipelines = step and [[step]]
        (point,) = kir.sweep(model, pipelines=pipelines, executor=executor, journal=tmp_path / "j", **options)
        return point.total_cycles

    return swept


def test_two_passes_from_one_closure_keep_their_own_cycles(tmp_path):
    def with_depth(depth):
        def set_depth(module, ctx):
            for op in module.walk("choreo.fifo"):
                if op.space in ("a", "b") and op.depth > depth:
                    ctx.rewriter.update(op, depth=depth)

        return kir.default_pipeline().insert_after("choreograph", set_depth)

    with ThreadPoolExecutor(1) as pool:
        options = {"pipelines": [with_depth(1), with_depth(2)], "executor": pool, "journal": tmp_path / "j"}
        first = kir.sweep(product(), **options)
    assert first.points[0].total_cycles > first.points[1].total_cycles
    assert kir.sweep(product(), **options) == first


def test_threads_see_a_global_as_it_is_at_each_sweep(tmp_path):
    names = {"__name__": "__main__", "kir": kir}
    exec("def step(module, ctx): raise kir.KohakuError(word)", names)
    options = {"pipelines": kir.Pipeline([names["step"]]), "journal": tmp_path / "j"}
    with ThreadPoolExecutor(1) as pool:
        for names["word"] in ("first", "second"):
            assert names["word"] in kir.sweep(product(), executor=pool, **options).points[0].error


SCRIPTS = {
    "a constant": "def step(module, ctx): return N",
    "a global": "depth = N\ndef step(module, ctx): return [depth for _ in module]",
    "a default": "def step(module, ctx, *, depth=N): pass",
    "a helper": "def helper(): return N\ndef step(module, ctx): helper()",
    "an array": "table = np.zeros(5000); table[2500] = N\ndef step(module, ctx): table",
    "a set": "names = {'a', 'b', 'N'}\ndef step(module, ctx): names",
    "a partial": "def base(depth, module, ctx): pass\nstep = functools.partial(base, N)",
    "an object": "class Step:\n def __call__(self, module, ctx): pass\nstep = Step(); step.depth = N",
    "a base class": "class Base(kir.Pass):\n def depth(self): return N\nclass step(Base): size: int = 1",
    "a rule": "class step(kir.RewritePass): rules = [kir.rule(kir.match('tensor.neg', 'x'))(lambda x: N)]",
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_pass_is_known_by_all_that_it_refers_to(kind, number_of):
    def step(value):
        names = {"__name__": "__main__", "functools": functools, "np": np, "kir": kir}
        exec(SCRIPTS[kind].replace("N", value), names)
        return names["step"]

    assert [number_of(step(value)) for value in "121"] == [1, 2, 1]


def test_a_module_that_a_pass_imports_counts(number_of, tmp_path, monkeypatch):
    def step(module, ctx):
        import my_settings  # noqa: F401

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_settings.py").write_text("DEPTH = 1")
    assert number_of(step) == number_of(step) == 1
    sys.modules["my_settings"].DEPTH = 2
    assert number_of(step) == 2
    (tmp_path / "my_settings.py").write_text("DEPTH = 3")
    assert number_of(step) == 3
    del sys.modules["my_settings"]


def test_weights_and_machines_count(number_of, tmp_path):
    def scaled(factor):
        b = kir.Builder()
        return b.finish({"y": b.mul(b.input("x", (512,)), b.constant(np.full(512, factor)))})

    assert [number_of(model=scaled(factor)) for factor in (1.0, 2.0, 1.0)] == [1, 2, 1]
    for clusters, number in ((2, 3), (4, 4), (2, 3)):
        (tmp_path / "mine.toml").write_text(f"clusters = {clusters}")
        assert number_of(machines=tmp_path / "mine.toml") == number


def test_a_pass_that_cannot_be_compared_is_computed_again(number_of, tmp_path, monkeypatch):
    def step(module, ctx):
        import my_lock  # noqa: F401

    monkeypatch.setitem(sys.modules, "my_lock", type(sys)("my_lock"))
    sys.modules["my_lock"].lock = threading.Lock()
    with pytest.warns(kir.KohakuWarning, match="keeps no point"):
        assert [number_of(step), number_of(step)] == [1, 2]


def test_every_process_knows_a_pass_by_the_same_digest(capsys):
    script = (
        "import kohaku_ir as kir; from kohaku_ir.sweeps.fingerprints import fingerprint\n"
        "names = set('abcdefgh')\n"
        "print(fingerprint(kir.Pipeline([lambda module, ctx: names])))"
    )
    exec(script, {"__name__": "__main__"})
    assert python("-c", script, env=os.environ | {"PYTHONHASHSEED": "random"}).out == capsys.readouterr().out


def test_a_stored_journal_keeps_its_points_and_takes_more(number_of, tmp_path):
    shutil.copy(SAMPLES / "sweep-1.journal", tmp_path / "j")
    assert number_of() == number_of() == 1
    assert read_journal(SAMPLES / "sweep-1.journal").items() < read_journal(tmp_path / "j").items()
