import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.shell import kohaku_ir

import kohaku_ir as kir
from kohaku_ir.reporting import timeline

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync"""

WATCH = (
    "<script>const errors = []; addEventListener('error', (event) => errors.push(event.message));</script>"
)
USE = f"<script>{Path(__file__).with_name('use_report.js').read_text()}</script>"


def browse(path):
    if CHROMIUM is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    page = Path(path).read_text("utf-8")
    assert not re.search(r"(src|href)=.http|@import|url\(.?http", page)
    driven = Path("driven.html").resolve()
    driven.write_text(page.replace("<body>", f"<body>{WATCH}", 1) + USE, "utf-8")
    flags = [*QUIET.split(), f"--user-data-dir={driven.with_name('profile')}", "--window-size=1400,900"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    done = subprocess.run(
        [CHROMIUM, "--headless", *flags, "--dump-dom", driven.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", done.stdout)[1]))
    assert seen["errors"] == []
    return seen


def test_the_page_steps_through_passes_and_shows_the_run():
    assert kohaku_ir("report model.kir").code == 0
    seen = browse("model.html")
    report = kir.compile(kir.load("model.kir")).estimate()
    assert seen["steps"] == ["input", *map(str, kir.default_pipeline())]
    assert "tensor.add" in seen["input"]
    assert "tensor.add" not in seen["folded"]
    assert any("tensor.add" in line for line in seen["removed"])
    assert seen["picture"] > 100 or not shutil.which("dot")
    assert [row[:2] for row in seen["rows"]] == [
        [layer.name or "(unnamed)", f"{layer.cycles:,}"] for layer in report.calls
    ]
    assert "[bold]dense</script>" in [row[0] for row in seen["rows"]]
    whole, zoomed, again = seen["windows"]
    assert whole == again == f"Cycles 0 to {report.total_cycles:,}" != zoomed
    assert "cycle" in seen["tip"]
    assert min(seen["colours"]) > 5


def test_a_target_without_cycles_shows_only_the_passes():
    assert kohaku_ir("report model.kir --target reference -p fold-constants").code == 0
    assert browse("model.html")["hidden"] == ["cycles", "time", "memory"]


def test_the_trace_accounts_for_every_multiply():
    assert kohaku_ir("report model.kir --trace trace.json").code == 0
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    report = kir.compile(kir.load("model.kir")).estimate()
    spans = [event for event in events if event["ph"] == "X"]
    assert sum(span["dur"] for span in spans if span["tid"] == 1) == report.total_cycles
    assert 512 * sum(span["dur"] for span in spans if span["name"] == "GEMM") >= report.simulation.macs > 0
    assert {span["tid"] for span in spans} == {event["tid"] for event in events if event["ph"] == "M"}


def test_thinning_a_lane_keeps_its_busy_cycles():
    starts = 10 * np.arange(100_000)
    thinned = np.reshape(timeline.thinned(np.column_stack([starts, starts + 3]), 1_000_000), (-1, 3))
    assert len(thinned) <= 6000
    assert thinned[:, 2].sum() == 300_000
