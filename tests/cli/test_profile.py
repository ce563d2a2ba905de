"""The profile by fusion, and comparisons."""

import functools
import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import relay
from support.shell import kohaku_ir

import kohaku_ir as kir


@functools.cache
def compiled(tile_k=None):
    """A layer that runs twice, with another between, and then the gradient of all three."""
    b, rng = kir.Builder(), np.random.default_rng(0)
    y = b.input("x", (16, 64))
    for name in ("net.shared", "net.middle", "net.shared"):
        with b.layer(name):
            y = b.relu(b.matmul(y, rng.standard_normal((64, 64)) / 8))

    def steer(module, ctx):
        for fusion in module.walk("plan.fusion"):
            if tile_k and fusion.kind == "gemm" and fusion.origin == "net.middle":
                schedule = kir.candidates(fusion, ctx)[0].schedule
                ctx.rewriter.update(fusion, schedule=schedule.replace(tile_k=tile_k))

    pipeline = kir.default_pipeline().insert_after("form-fusions", steer)
    return kir.compile(kir.grad(b.finish({"y": y})), pipeline=pipeline)


def test_fusions_add_up_under_layers_that_appear_once():
    report = compiled().estimate()
    names = ["net.shared", "net.middle", "net.shared.grad", "net.middle.grad"]
    assert [layer.name for layer in report.layers] == names
    assert sum(fusion.cycles for fusion in report.fusions) == report.total_cycles
    assert sum(fusion.macs for fusion in report.fusions) == 6 * 16 * 64 * 64
    for layer in report.layers:
        assert layer.fusions == tuple(fusion for fusion in report.fusions if fusion.layer == layer.name)
        assert sum(fusion.cycles for fusion in layer.fusions) == layer.cycles
    assert all(0 < fusion.bound <= fusion.cycles and fusion.limit in report.busy for fusion in report.fusions)
    assert [fusion.ops for fusion in report.layers[0].fusions if fusion.kind == "gemm"] == [("matmul",)] * 2
    assert len({fusion.call for fusion in report.fusions}) < len(report.fusions), "there should be a group"
    cycles = [layer.cycles for layer in report.layers]
    assert report.parts == {"forward": sum(cycles[:2]), "backward": sum(cycles[2:]), "update": 0}
    assert sum(report.limits.values()) == report.total_cycles
    assert report.busy[report.limit] == report.bound == max(report.simulation.busy.values())

    sites = {engine.site for engine in compiled().module.walk("choreo.engine")}
    assert sites <= report.busy.keys()
    rows = str(report).splitlines()
    assert [row.split()[0] for row in rows if row.startswith("net.")] == names
    assert sum("tile_k=" in row for row in rows) == 6


def test_rolling_keeps_what_each_call_was_made_from():
    module = compiled().module
    unrolled = kir.compile(kir.parse(str(module)), pipeline=["unroll-loops"])
    assert unrolled.estimate().fusions == compiled().estimate().fusions


def test_words_are_those_read_and_written():
    b = kir.Builder()
    module = b.finish({"y": b.mul(b.input("a", (64, 64)), b.input("b", (64, 64)))})
    (fusion,) = kir.compile(module).estimate().fusions
    assert (fusion.kind, fusion.ops, fusion.words) == ("vector", ("mul",), 3 * 64 * 64 * 2 // 32)


def test_a_call_of_an_earlier_release_is_one_fusion():
    report = kir.load_executable(Path(__file__).parents[1] / "data/formats/executable-1.kexe").estimate()
    assert sum(fusion.cycles for fusion in report.fusions) == report.total_cycles
    assert "gemm" in [fusion.kind for fusion in report.fusions]


def test_a_comparison_starts_with_the_largest_change():
    before, after = compiled().estimate(), compiled(32).estimate()
    comparison = kir.compare(before, after)
    changes = [row.change for row in comparison.rows]
    assert sum(changes) == after.total_cycles - before.total_cycles == comparison.change != 0
    assert changes == sorted(changes, key=abs, reverse=True)
    assert "tile_k 64 -> 32" in str(comparison) and "tile_k 64 -&gt; 32" in comparison._repr_html_()
    assert "4 of 4 layers are the same" in str(kir.compare(before, before))
    with pytest.raises(kir.KohakuError, match=re.escape("executable.estimate()")):
        kir.compare(before, compiled())

    compiled().save("a.kexe")
    compiled(32).save("b.kexe")
    assert kohaku_ir("diff a.kexe b.kexe").out == f"{comparison}\n"
    assert "compiled already" in kohaku_ir("diff a.kexe b.kexe --machine 2+2").err
    unlike = json.loads(kohaku_ir("diff a.kexe model.kir --json").out)
    assert unlike["before"] == before.total_cycles == sum(row["before"] for row in unlike["layers"])
    assert all(0 in (row["before"], row["after"]) for row in unlike["layers"])


def test_a_diagram_has_the_cycles_of_each_module_and_call():
    report, module = compiled().estimate(), compiled().module
    cycles = {layer.name: layer.cycles for layer in report.layers}

    def nodes(**options):
        source = kir.to_dot(module, report=report, **options).source
        found = re.findall(r"^\tn\d+ .*?<b>(.*?)</b>[^<]*? ([\d,]+) cycles", source, re.MULTILINE)
        return [(title, int(count.replace(",", ""))) for title, count in found]

    assert nodes(depth=1) == [("net", report.parts["forward"]), ("net.grad", report.parts["backward"])]
    assert dict(nodes(depth=2)) == cycles
    assert sum(count for _, count in nodes()) == report.total_cycles
    calls = nodes(around="net.middle.grad")
    assert sum(count for _, count in calls) == cycles["net.middle.grad"]
    assert any(title.startswith("matmul") for title, _ in calls)
    with pytest.raises(kir.KohakuError, match="not of this module"):
        kir.to_dot(relay.module(), report=report)
    compiled().save("a.kexe")
    assert kohaku_ir("dot a.kexe --depth 2").out == kir.to_dot(module, report=report, depth=2).source
