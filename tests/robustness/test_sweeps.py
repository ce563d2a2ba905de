"""Machines from files, and sweeps over them."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import numpy as np
import pytest
from support.shell import kohaku_ir

import kohaku_ir as kir
from kohaku_ir.machine import resolve_machine
from kohaku_ir.sweeps.journal import read_journal

SAMPLES = Path(__file__).parents[1] / "data" / "formats"


def dense(batch):
    b = kir.Builder()
    weights = np.random.default_rng(0).standard_normal((96, 72))
    return b.finish({"y": b.relu(b.matmul(b.input("x", (8 * batch, 96)), b.constant(weights)))})


def machine_file(folder, text):
    (folder / "mine.toml").write_bytes(text.encode())
    return folder / "mine.toml"


def test_text_as_people_edit_it(tmp_path):
    machine = kir.load_machine(machine_file(tmp_path, "\ufeff# six\r\n\tclusters = 6\r\ncores=4"))
    assert attrs.evolve(machine, name="6+4") == resolve_machine("6+4") and not machine.extrapolated


@pytest.mark.parametrize(
    "line, message",
    [
        ("cores = ?", "2:9: not valid"),
        (" core = 2", "2:2: .*'cores'"),
        ("bank_entries = 512", "2:1: .*8 bits"),
    ],
)
def test_errors_give_their_place(line, message, tmp_path):
    with pytest.raises(kir.KohakuError, match=message):
        kir.load_machine(machine_file(tmp_path, f"rows = 2\n{line}\n"))


@pytest.mark.parametrize(
    "text", ["clusters=1\ncores=1", "rows=4", "rows=2\nclusters=6", "acc_subtiles=50\nbank_entries=8"]
)
def test_odd_machines_run_right(text, tmp_path):
    inputs = {"x": np.random.default_rng(1).standard_normal((32, 96))}
    result = kir.compile(dense(4), machine=machine_file(tmp_path, text)).run(inputs)
    expected = kir.compile(dense(4), "reference").run(inputs)["y"]
    assert np.abs(result["y"] - expected).max() < 0.04 * expected.max() and result.report.extrapolated


def test_processes_give_the_estimate_and_report_a_failure(tmp_path):
    results = kir.sweep(dense, pipelines={"default": None, "bad": [lambda module, ctx: 1 / 0]}, workers=1)
    assert results.points[0].total_cycles == kir.compile(dense(1)).estimate().total_cycles
    assert "ZeroDivisionError" in results.points[1].error
    results.save(tmp_path / "plot.svg")
    assert "failed" in (tmp_path / "plot.svg").read_text()


def test_finished_points_survive_an_interruption(tmp_path):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    seen = []
    with ThreadPoolExecutor(1) as pool:
        options = {"batches": [1, 2], "executor": pool, "journal": tmp_path / "journal"}
        with pytest.raises(KeyboardInterrupt):
            kir.sweep(dense, progress=interrupt, **options)
        assert not kir.sweep(dense, progress=lambda done, _: seen.append(done), **options).failures
    assert seen == [1, 2]


def test_an_executor_that_is_shut_down_ends_the_sweep():
    with ThreadPoolExecutor(1) as pool:
        # Its one thread is held until the points that wait behind it have been cancelled.
        release, submit = threading.Event(), pool.submit
        submit(release.wait)

        def shut_down_at_the_second(*call):
            future = submit(*call)
            if next(submitted) == 2:
                pool.shutdown(wait=False, cancel_futures=True)
                release.set()
            return future

        submitted, pool.submit = itertools.count(1), shut_down_at_the_second
        first, second, third = kir.sweep(dense, batches=[1, 2, 3], executor=pool)
    assert "was shut down" in first.error and "was shut down" in second.error
    assert "did not take it" in third.error


def test_a_dask_cluster_by_its_address_and_by_a_client():
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        (point,) = kir.sweep(dense, executor=cluster.scheduler_address)
        with Client(cluster, set_as_default=False) as client:
            assert kir.sweep(dense, executor=client).points == (point,)
            assert client.status == "running"
        assert kir.sweep(dense, executor=client).failures
    assert point.total_cycles == kir.compile(dense(1)).estimate().total_cycles


def test_stored_samples_open():
    machine = kir.load_machine(SAMPLES / "machine-1.toml")
    assert (len(machine.clusters), len(machine.ports), machine.bank_entries, machine.mover) == (
        8,
        4,
        128,
        False,
    )
    points = read_journal(SAMPLES / "sweep-1.journal")
    assert len(points) == 2 and all(figures["total_cycles"] > 0 for figures in points.values())


@pytest.mark.parametrize(
    ("name", "read"), [("machine-1.toml", kir.load_machine), ("sweep-1.journal", read_journal)]
)
def test_mutated_files_open_or_are_refused(name, read, tmp_path):
    pick, original = random.Random(0), (SAMPLES / name).read_bytes()
    pieces = [b"", b"-", b"0", b"9" * 25, b".5", b"[", b"{", b'"', b"\xff", b"\n", b"true", b"null", b"nan"]
    refused = 0
    for _ in range(400):
        at = pick.randrange(len(original))
        (tmp_path / name).write_bytes(
            original[:at] + pick.choice(pieces) + original[at + pick.randrange(4) :]
        )
        try:
            read(tmp_path / name)
        except kir.KohakuError:
            refused += 1
    assert 0 < refused < 400


def test_the_command_writes_a_table_and_a_plot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dense(1).save("model.kir")
    code, out, _ = kohaku_ir(
        f"sweep model.kir --machine 2+2,{machine_file(tmp_path, 'clusters = 4')} --effort 0"
    )
    assert code == 0 and out.count("extrapolated") >= 1
    assert len((tmp_path / "model.sweep.csv").read_text().splitlines()) == 3
    assert "<svg" in (tmp_path / "model.sweep.svg").read_text()
    journal = (tmp_path / "model.sweep.journal").stat()
    assert kohaku_ir("sweep model.kir --machine 2+2,mine.toml --effort 0 -o again.csv").code == 0
    assert (tmp_path / "model.sweep.journal").stat().st_mtime_ns == journal.st_mtime_ns
