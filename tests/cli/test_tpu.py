"""The commands that need the simulator."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import hub
from support.shell import kohaku_ir, python

import kohaku_ir as kir
from kohaku_ir import debug
from kohaku_ir.dialects import choreo

ROOT = Path(__file__).parents[2]


def test_the_demo_classifies_and_agrees_with_the_reference():
    code, out, _ = kohaku_ir("demo --count 30 --json")
    figures = json.loads(out)
    assert code == 0
    assert figures["right"] >= 29
    assert figures["same_as_reference"] == 30
    assert figures["logits_error"] < 0.04
    assert figures["saliency_cosine"] > 0.95
    assert Path(figures["diagram"]).stat().st_size > 1000


def test_run_prints_cycles_by_layer_and_exports_what_replay_accepts():
    code, out, _ = kohaku_ir("run model.kir -i x.npy -o y.npy --export case.json --dram-latency 32")
    result = kir.compile(kir.load("model.kir"), dram_latency=32).run({"x": np.load("x.npy")})
    cycles = result.report.total_cycles
    assert code == 0
    np.testing.assert_array_equal(np.load("y.npy"), result["y"])
    assert "[bold]dense</script>" in out
    assert f"\n{cycles:,} cycles" in out
    assert json.loads(kohaku_ir("replay case.json --json").out)["total_cycles"] == cycles
    assert "GEMM" in kohaku_ir("replay case.json --disassemble").out

    arrays = dict(np.load("case.npz"))
    arrays[json.loads(Path("case.json").read_text())["expect"][0]["key"]][5] ^= 1
    np.savez("case.npz", **arrays)
    code, _, err = kohaku_ir("replay case.json")
    assert code == 4
    assert "1 bytes differ" in err


def test_results_and_reports_display_in_jupyter():
    result = kir.compile(kir.load("model.kir")).run({"x": np.load("x.npy")})
    for shown in (result._repr_html_(), result.report._repr_html_()):
        assert "<td>[bold]dense&lt;/script&gt;</td>" in shown


def test_lowered_text_runs_as_its_model_does():
    assert kohaku_ir("opt model.kir --check -o lowered.kir").code == 0
    first, second = (
        json.loads(kohaku_ir(f"run {name}.kir -i x.npy --json").out) for name in ("model", "lowered")
    )
    assert (
        first["total_cycles"] == second["total_cycles"] == sum(layer["cycles"] for layer in first["layers"])
    )
    np.testing.assert_array_equal(np.load(first["file"])["y"], np.load(second["file"])["y"])


def test_checking_finds_a_choreography_pass_that_changes_the_numbers():
    def negate_weights(module, ctx):
        for tensor in module.walk(choreo.Tensor):
            if tensor.data is not None:
                ctx.rewriter.update(tensor, data=type(tensor.data)(-tensor.data.array))

    pipeline = kir.default_pipeline().insert_after("choreograph", negate_weights)
    with pytest.raises(debug.NumbersChanged, match="'negate_weights' changed the numbers"):
        pipeline.run(kir.load("model.kir"), instruments=[debug.CheckNumbers()])


def test_a_long_run_shows_a_progress_bar_on_a_terminal():
    script = (
        "import time, kohaku_ir.cli.console as console\n"
        "with console.progress_bar('running') as step: step(0, 2); time.sleep(0.6); step(1, 2)"
    )
    ours, theirs = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", script], stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True
    )
    os.close(theirs)
    assert re.search(r"running.*50%", os.read(ours, 1 << 16).decode())
    os.close(ours)


def test_the_resnet_example_finds_the_cat():
    hub.resnets(18)
    hub.hub_file("microsoft/resnet-50", "config.json")
    code, out, err = python(ROOT / "examples" / "resnet18.py", "--size", 160)
    assert code == 0, err
    assert re.search(r"reference\n.*cat", out)
    assert float(re.search(r"correlate ([\d.]+)", out)[1]) > 0.8
    assert Path("out/resnet18_saliency.png").read_bytes().startswith(b"\x89PNG")
