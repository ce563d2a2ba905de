"""State that lasts between runs, on every target."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kohaku_ir as kir
from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.layouts import Flat
from kohaku_ir.targets.tpu import cases

TARGETS = ["reference", "cpu", "interp", "tpu"]
X = np.arange(64.0).reshape(4, 16)
ONES = {"x": np.ones((4, 16))}


def accumulator():
    b = kir.Builder()
    total = b.state("total", np.zeros((4, 16)))
    after = b.add(total, b.input("x", (4, 16)))
    b.assign(total, after)
    return b.finish({"before": total, "total": after})


@pytest.mark.parametrize("target", TARGETS)
def test_it_is_kept_set_reset_saved_and_pickled(target, tmp_path):
    module = kir.parse(str(accumulator()))
    assert (list(module.inputs), list(module.outputs)) == (["x"], ["before", "total"])
    exe = kir.compile(module, target)
    for runs in range(3):
        result = exe.run({"x": X})
        assert (result["before"] == runs * X).all() and (result["total"] == (runs + 1) * X).all()
    assert list(exe.state) == ["total"] and (exe.state["total"] == 3 * X).all()

    exe.save(tmp_path / "m.kexe")
    for twin in (kir.load_executable(tmp_path / "m.kexe"), pickle.loads(pickle.dumps(exe))):
        assert (twin.run({"x": X})["total"] == 4 * X).all()
        twin.reset()
        assert not twin.state["total"].any()

    exe.state["total"][:] = 7
    assert (exe.state["total"] == 3 * X).all()
    exe.state["total"] = torch.ones(4, 16)
    assert (exe.run({"x": X})["total"] == X + 1).all()


@pytest.mark.parametrize("target", ["reference", "tpu"])
def test_all_next_values_come_from_the_old_ones(target):
    b = kir.Builder()
    left, right, given = (b.state(name, k * X[:, :4]) for k, name in enumerate(["left", "right", "given"]))
    count = b.state("count", 5)
    b.assign(left, b.transpose(right, 0, 1))
    b.assign(right, left)
    b.assign(given, b.input("x", (4, 4)))
    b.assign(count, b.add(count, b.input("n", (), "int64")))
    exe = kir.compile(b.finish({}), target)
    exe.run({"x": np.eye(4), "n": 2**40})
    assert (exe.state["left"] == X[:, :4].T).all() and not exe.state["right"].any()
    assert (exe.state["given"] == np.eye(4)).all() and exe.state["count"] == 2**40 + 5


def test_a_state_that_is_only_read_can_be_set():
    b = kir.Builder()
    exe = kir.compile(b.finish({"y": b.mul(b.input("x", (4, 16)), b.state("gain", 0.1))}))
    assert exe.run(ONES)["y"] == pytest.approx(0.1, 1e-3) and exe.state["gain"] == np.float32(0.1)
    exe.state["gain"] = 3
    assert (exe.run(ONES)["y"] == 3).all()


def log(shape, dim, width):
    b = kir.Builder()
    rows = b.state("rows", np.zeros(shape))
    new = b.input("new", [width if axis == dim else size for axis, size in enumerate(shape)])
    updated = b.update_slice(rows, new, b.input("at", (), "int64"), dim)
    b.assign(rows, updated)
    return b.finish({"sum": b.sum(updated, dim)})


@pytest.mark.parametrize(
    ("target", "options", "shape", "dim", "width"),
    [
        *((target, {}, (3, 9, 20), 1, 2) for target in TARGETS),
        ("tpu", {}, (7,), 0, 1),
        ("tpu", {}, (5, 6), 1, 3),
        ("tpu", {"mover": False}, (9, 32), 0, 1),
    ],
)
def test_a_window_is_replaced_at_an_offset_of_the_run(target, options, shape, dim, width):
    exe, expected, rng = (
        kir.compile(log(shape, dim, width), target, **options),
        np.zeros(shape),
        np.random.default_rng(0),
    )
    last = shape[dim] - width
    for at in (2, 0, last, -1, 1):
        new = rng.integers(-9, 9, exe.module.inputs["new"].shape)
        np.moveaxis(expected, dim, 0)[at % (last + 1) :][:width] = np.moveaxis(new, dim, 0)
        assert (exe.run({"new": new, "at": at})["sum"] == expected.sum(dim)).all()
    with pytest.raises(kir.KohakuError, match=f"{last + 1} is outside"):
        exe.run({"new": new, "at": last + 1})
    assert (exe.state["rows"] == expected).all()


def test_an_update_in_place_moves_only_its_window():
    def cycles(rows):
        b = kir.Builder()
        state = b.state("rows", np.zeros((rows, 64)))
        b.assign(state, b.update_slice(state, b.input("new", (1, 64)), b.input("at", (), "int64")))
        exe = kir.compile(b.finish({}))
        kir.certify(exe.module).recheck(exe.module)
        return exe.estimate().total_cycles

    assert cycles(8) == cycles(2048)


def test_an_update_spares_a_value_that_is_still_needed():
    b = kir.Builder()
    state, at = b.state("rows", X), b.input("at", (), "int64")
    first = b.update_slice(state, np.zeros((1, 16)), at)
    second = b.update_slice(first, np.ones((2, 16)), 2)
    b.assign(state, second)
    exe = kir.compile(b.finish({"old": b.neg(state), "first": first}))
    result = exe.run({"at": 0})
    assert (result["old"] == -X).all() and (result["first"] == [0 * X[0], *X[1:]]).all()
    assert (exe.state["rows"] == [0 * X[0], X[1], *np.ones((2, 16))]).all()


@pytest.mark.parametrize("target", ["reference", "tpu"])
def test_gradients_pass_through_an_update_and_reach_a_state(target):
    b = kir.Builder()
    y = b.update_slice(b.state("rows", X), b.input("new", (2, 16)), b.input("at", (), "int64"))
    exe = kir.compile(kir.grad(b.finish({"y": y}), ["rows", "new"]), target)
    result = exe.run({"new": X[:2], "at": 1, "d_y": X})
    assert (result["d_new"] == X[1:3]).all() and (result["d_rows"] == X * [[1], [0], [0], [1]]).all()


@pytest.mark.parametrize("target", TARGETS)
def test_an_interrupted_run_changes_nothing(target):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    exe = kir.compile(accumulator(), target)
    exe.run(ONES)
    with pytest.raises(KeyboardInterrupt):
        exe.run(ONES, progress=interrupt)
    assert (exe.state["total"] == 1).all() and (exe.run(ONES)["total"] == 2).all()


@pytest.mark.parametrize("target", ["interp", "tpu"])
def test_a_rerun_at_another_scale_updates_once(target):
    b = kir.Builder()
    x, total = b.input("x", (4, 16)), b.state("total", np.zeros((4, 16)))
    b.assign(total, b.add(total, x))
    exe = kir.compile(kir.grad(b.finish({"y": b.mul(x, 4096)})), target)
    with warnings.catch_warnings(action="error"):
        result = exe.run({**ONES, "d_y": np.ones((4, 16))})
    assert (result["d_x"] == 4096).all() and (exe.state["total"] == 1).all()
    assert target == "interp" or result.report.reruns


@pytest.mark.parametrize("target", ["cpu", "tpu"])
def test_threads_take_turns(target):
    exe = kir.compile(accumulator(), target)
    with ThreadPoolExecutor(4) as pool:
        seen = sorted(result["total"][0, 0] for result in pool.map(exe.run, [ONES] * 24))
    assert seen == list(range(1, 25))


def test_an_export_holds_the_state_and_leaves_it(tmp_path):
    exe = kir.compile(accumulator())
    exe.run({"x": X})
    exe.export(tmp_path / "step.json", {"x": X})
    case = cases.load_case(tmp_path / "step.json")
    (state,) = (op for op in exe.module.walk(choreo.Tensor) if op.role == "state")
    before, after = (dict(regions)[32 * state.address] for regions in (case.memory, case.expect))
    assert [state.layout.unpack(raw, X.shape).tolist() for raw in (before, after)] == [
        X.tolist(),
        (2 * X).tolist(),
    ]
    assert not cases.replay(case).mismatches and (exe.state["total"] == X).all()


def test_a_choreography_names_its_states():
    program = kir.Choreography()
    named, _ = program.state(X, Flat(), name="named"), program.state(X, Flat())
    exe = kir.compile(program.finish({"y": named}))
    exe.state["named"] = -X
    assert list(exe.state) == ["named", "state1"] and (exe.run()["y"] == -X).all()
    assert not list(invocations(exe.module))


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4, 16))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.total.mul_(0.5).add_(x)
        self.calls += 1
        return self.total * 2


@pytest.mark.parametrize("target", ["reference", "tpu"])
def test_mutated_buffers_become_state(target):
    model, x = Counting(), torch.tensor(X, dtype=torch.float32)
    exe = kir.compile(kir.from_torch(model, (x,)), target)
    for _ in range(3):
        assert (exe.run({"x": x})["output"] == model(x).numpy()).all()
    assert exe.state["calls"] == 3 and (exe.state["total"] == model.total.numpy()).all()


def test_mistakes_are_named():
    exe = kir.compile(accumulator())
    for value, message in [(X[0], "shape"), (X * np.nan, "nan"), (X * 1e9, "too large"), ("text", "dtype")]:
        with pytest.raises(kir.KohakuError, match=f"state 'total' .*{message}"):
            exe.state["total"] = value
    with pytest.raises(kir.KohakuError, match=r"totl.*total"):
        exe.state.update({"total": X, "totl": X})
    assert not exe.state["total"].any() and exe.state.get("totl") is None

    b = kir.Builder()
    x, state = b.input("x", (4, 16)), b.state("s", X)
    for mistake, message in [
        (lambda: b.state("x", X), "name of its own"),
        (lambda: b.assign(x, x), "what `state` gave"),
        (lambda: b.assign(state, X[0]), "cannot take"),
        (lambda: b.update_slice(state, X[:2, :3], 0), "no window"),
        (lambda: b.update_slice(state, X[:2], 0.5), "one integer"),
    ]:
        with pytest.raises(kir.KohakuError, match=message):
            mistake()
    b.assign(b.state("flag", np.zeros((4, 16), bool)), b.gt(x, 0))
    with pytest.raises(kir.KohakuError, match="keep it in float32"):
        kir.compile(b.finish({}))


def test_a_layer_warns_of_flushed_results_once():
    b = kir.Builder()
    small = b.state("small", np.ones((4, 16)))
    x = b.input("x", (4, 16))
    b.assign(small, b.mul(x, x))
    exe = kir.compile(b.finish({"before": small}))
    inputs = {"x": np.full((4, 16), 1e-4)}
    with pytest.warns(kir.KohakuWarning, match="flushed to zero"):
        exe.run(inputs)
    with warnings.catch_warnings(action="error"):
        exe.run(inputs)
