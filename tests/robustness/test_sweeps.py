"""Machines from files, and sweeps over them."""

import itertools
import json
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
from kohaku_ir.machine.keys import improvements, key_values, varied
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
        ("writes_in_flight = 17", "2:1: .*16 slots"),
        ("core_ports = 3", "2:1: .*2 rows"),
        ("core_rows = [1, 3]", "2:1: .*a row from 1 to 2"),
        ("core_rows = [1.5]", "2:1: .*whole number"),
        ("later = 1\nversion = 3", "3:1: .*upgrade"),
    ],
)
def test_errors_give_their_place(line, message, tmp_path):
    with pytest.raises(kir.KohakuError, match=message):
        kir.load_machine(machine_file(tmp_path, f"rows = 2\n{line}\n"))


def test_where_cores_attach(tmp_path):
    def rows_of(text):
        machine = kir.load_machine(machine_file(tmp_path, text))
        return [machine.port_of(core)[1] for core in machine.cores], machine.extrapolated

    assert rows_of("core_ports = 2") == rows_of("core_rows = [3, 1, 3, 1]") == ([1, 1, 3, 3], False)
    assert rows_of("core_ports = 1") == ([1, 1, 1, 1], True)
    assert rows_of("rows = 7\ncore_ports = 4") == ([1, 3, 5, 7], True)
    assert rows_of("core_rows = [2, 2, 3]") == ([2, 2, 3], True)


def test_a_changed_key_leaves_the_others_as_they_are():
    machine = kir.load_machine(SAMPLES / "machine-2.toml")
    for key, value in improvements(machine).items():
        before, after = key_values(machine), key_values(varied(machine, {key: value}))
        assert after | {"core_rows": None} == before | {key: value, "core_rows": None}


@pytest.mark.parametrize(
    "text",
    [
        *("clusters=1\ncores=1", "rows=4", "rows=2\nclusters=6", "acc_subtiles=50\nbank_entries=8"),
        *("core_rows=[2,2,3]", "core_burst_words=8\nreads_in_flight=4\nwrites_in_flight=3"),
    ],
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


def sweep_here(**options):
    with ThreadPoolExecutor(1) as pool:
        return kir.sweep(dense, executor=pool, **options)


def test_keys_are_axes_and_an_impossible_machine_fails_alone(tmp_path):
    usual, faster, *impossible = results = sweep_here(
        vary={"rows": [3, 7], "reads_in_flight": np.array([1, 2])}
    )
    report = kir.compile(dense(1), machine=machine_file(tmp_path, "reads_in_flight = 2")).estimate()
    assert (faster.total_cycles, faster.limit, faster.bound) == (
        report.total_cycles,
        report.limit,
        report.bound,
    )
    assert faster.changes == {"rows": 3, "reads_in_flight": 2}
    assert faster.speedup == usual.total_cycles / faster.total_cycles > 1
    assert (usual.extrapolated, faster.extrapolated) == (False, True)
    assert results.failures == impossible and "each of the 7 needs one" in impossible[0].error
    assert "rows=3 reads_in_flight=2" in str(results) and report.limit in str(results)


def test_a_ranking_changes_one_key_at_a_time():
    vary = {"dram_latency": [2, 100], "dram_bytes": 1 << 30, "reads_in_flight": 4}
    assert [point.changes for point in sweep_here(vary=vary, rank=True)] == [
        {},
        {"reads_in_flight": 4},
        {"dram_bytes": 1 << 30},
        {"dram_latency": 100},
    ]


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"read_in_flight": [2]}, "did you mean 'reads_in_flight'"),
        ({"cores": [2, 0]}, "cores must be 1 to 30"),
        ({"mover": [1]}, "true or false"),
        ({"rows": []}, "rows is empty"),
        ({"core_ports": 4}, "3 rows"),
        (["rows"], "vary maps keys"),
    ],
)
def test_a_bad_axis_is_refused_at_once(vary, message):
    with pytest.raises(kir.KohakuError, match=message):
        kir.sweep(dense, vary=vary)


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
    machine = kir.load_machine(SAMPLES / "machine-2.toml")
    assert (machine.core_burst_words, machine.reads_in_flight, machine.writes_in_flight) == (8, 4, 2)
    assert key_values(machine)["core_rows"] == (1, 2, 2, 4)
    assert all(
        figures["limit"] and figures["bound"]
        for figures in read_journal(SAMPLES / "sweep-2.journal").values()
    )


@pytest.mark.parametrize(
    ("name", "read"),
    [
        *((f"machine-{version}.toml", kir.load_machine) for version in (1, 2)),
        *((f"sweep-{version}.journal", read_journal) for version in (1, 2)),
    ],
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


def test_the_command_varies_keys_and_ranks_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dense(1).save("model.kir")
    axes = "--vary mover=true,false --vary reads_in_flight=4 --vary core_rows=[1,1,3,3]"
    code, out, _ = kohaku_ir(f"sweep model.kir {axes} --rank --workers 1 --json -o ranks.csv")
    assert code == 0
    assert [each["changes"] for each in json.loads(out)["points"]] == [
        {},
        {"reads_in_flight": 4},
        {"mover": False},
    ]
    assert ",mover=false," in (tmp_path / "ranks.csv").read_text()
    assert (
        kohaku_ir("sweep model.kir --vary rows").code == kohaku_ir("sweep model.kir --vary rows=a").code == 2
    )
