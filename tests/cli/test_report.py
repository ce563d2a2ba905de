import json
from pathlib import Path

import numpy as np
from support.shell import kohaku_ir

import kohaku_ir as kir
from kohaku_ir.reporting import timeline
from kohaku_ir.reporting.changes import changed_ops, described


def test_the_trace_accounts_for_every_multiply():
    assert kohaku_ir("report model.kir --trace trace.json").code == 0
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    report = kir.compile(kir.load("model.kir")).estimate()
    spans = [event for event in events if event["ph"] == "X"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    for track in ("layers", "fusions"):
        assert sum(span["dur"] for span in spans if span["tid"] == tracks[track]) == report.total_cycles
    assert 512 * sum(span["dur"] for span in spans if span["name"] == "GEMM") >= report.simulation.macs > 0
    assert {span["tid"] for span in spans} == set(tracks.values())
    assert "cluster0 GEMM" in tracks and any(track.startswith(report.limit) for track in tracks)


def test_thinning_a_lane_keeps_its_busy_cycles():
    starts = 10 * np.arange(100_000)
    thinned = np.reshape(timeline.thinned(np.column_stack([starts, starts + 3]), 1_000_000), (-1, 3))
    assert len(thinned) <= 6000
    assert thinned[:, 2].sum() == 300_000


def test_only_what_a_pass_touched_counts_as_changed():
    b = kir.Builder()
    y = b.relu(b.add(b.input("x", (4,)), b.add(b.constant(np.ones(4)), 1.0)))
    module = b.finish({"y": b.add(b.exp(y), y)})
    folded = kir.Pipeline("fold-constants").run(module)
    changed = changed_ops(described(module), described(folded))
    assert [op.name for op in changed] == ["tensor.constant", "tensor.add"]
    assert changed[1].users[0].name == "tensor.relu"
