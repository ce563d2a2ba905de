"""One self-contained web page about a compilation and its run."""

import html
import json
import re
from collections.abc import Callable, Sequence
from importlib import resources
from itertools import compress
from typing import Any

import attrs

from kohaku_ir.debug.watching import PassStatistics, text_diff
from kohaku_ir.draw import rendering, to_dot
from kohaku_ir.module import Module
from kohaku_ir.reporting import timeline
from kohaku_ir.reporting.memory import memory_map
from kohaku_ir.runtime import summary
from kohaku_ir.support.errors import KohakuError

_MOST_LINES = 5000


def report_page(
    title: str,
    snapshots: Sequence[tuple[str, Module]],
    statistics: Sequence[PassStatistics],
    report: Any,
    progress: Callable[[int, int], None] | None = None,
) -> str:
    """`report` is that of a traced run or estimate, or None for a target that counts no cycles."""
    data = {"steps": _steps(snapshots, statistics, progress), "memory": memory_map(snapshots[-1][1])}
    parts = {
        name: resources.files(__package__).joinpath(f"page.{name}").read_text("utf-8")
        for name in ("html", "css", "js")
    }
    parts["title"] = html.escape(title)
    # Inside a script element, only "<" can end the data or change how it is read.
    parts["data"] = json.dumps(data | {"run": report and _run(report)}, separators=(",", ":")).replace(
        "<", "\\u003c"
    )
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], parts["html"])


def _steps(
    snapshots: Sequence[tuple[str, Module]],
    statistics: Sequence[PassStatistics],
    progress: Callable[[int, int], None] | None,
) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    text, previous = "", None
    for (name, module), figures in zip(snapshots, [None, *statistics], strict=True):
        before, text = text, text if module is previous else str(module)
        step = {"name": figures.name if figures else name, "ops": sum(1 for _ in module.walk())}
        if figures is not None:
            step["ms"] = round(figures.seconds * 1000, 1)
        if text != before:
            diff = _shortened(text_diff(before, text)) if before else None
            step |= {"text": _shortened(text.splitlines()), "diff": diff} | _picture(module)
        steps.append(step)
        previous = module
        if progress is not None:
            progress(len(steps), len(snapshots))
    return steps


def _shortened(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + (
        [f"… and {rest:,} more lines, which `kohaku-ir opt` prints"] if rest > 0 else []
    )


def _picture(module: Module) -> dict[str, str]:
    try:
        return {"svg": rendering.render(to_dot(module).source, "svg").decode()}
    except KohakuError as error:
        return {"no_svg": str(error)}


def _run(report: Any) -> dict[str, Any]:
    lanes = timeline.lanes_of(report.simulation.timeline, report.simulation.busy)
    table = summary.layer_table(attrs.evolve(report, layers=report.calls))
    rows = zip(table.rows, timeline.layer_windows(report), strict=True)
    # An estimate computes no numbers, so it cannot tell whether any would saturate or be flushed.
    known = [heading not in ("saturated", "flushed") for heading in table.headings]
    layers = [
        {"cells": [*compress(cells, known)], "start": start, "end": end} for cells, (start, end) in rows
    ]
    return {
        "headline": summary.headline(report),
        "total": report.total_cycles,
        "headings": [*compress(table.headings, known)],
        "layers": layers,
        "lanes": [
            {"resource": resource, "kind": kind, "spans": timeline.thinned(rows, report.total_cycles)}
            for (resource, kind), rows in lanes.items()
        ],
    }
