"""One self-contained web page about a compilation and its run."""

import html
import json
import re
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from kohaku_ir.debug.watching import PassStatistics, text_diff
from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import Invocation, invocations
from kohaku_ir.dialects.fusion_note import FusionNote
from kohaku_ir.draw.diagrams import Diagrams
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.origins import path_of
from kohaku_ir.module import Module
from kohaku_ir.reporting import timeline
from kohaku_ir.reporting.changes import changed_ops, described
from kohaku_ir.reporting.contents import Contents
from kohaku_ir.reporting.memory import memory_map
from kohaku_ir.runtime import summary

_SCRIPTS = ("basics", "address", "picture", "table", "profile", "timeline", "memory", "passes", "start")
_MOST_NODES = 150
"""Of a picture of single ops. Graphviz takes seconds for more, and there is one for each pass."""
_MOST_MODULES = 1000
"""With pictures of their own. The innermost go without, and show that of the module around them."""
_CONTINUATION = re.compile(r" \\\n *")
"""Where the printer has broken a long line. The page breaks lines to fit its own width."""
_FIGURES = ("cycles", "bound", "limit", "words", "macs")


def report_page(
    title: str,
    snapshots: Sequence[tuple[str, Module]],
    statistics: Sequence[PassStatistics],
    report: Any,
    progress: Callable[[int, int], None] | None = None,
) -> str:
    """`report` is that of a traced run or estimate, or None for a target that counts no cycles."""
    contents, module = Contents(), snapshots[-1][1]
    data = {
        "steps": _steps(snapshots, statistics, contents),
        "program": _program(module, report, contents),
        "run": report and _run(report, contents),
        "memory": memory_map(module),
        "contents": contents.finish(progress),
    }
    folder = resources.files(__package__).joinpath("web")
    parts = {
        "title": html.escape(title),
        "css": folder.joinpath("page.css").read_text("utf-8"),
        "js": "\n".join(folder.joinpath(f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
        # Inside a script element, only "<" can end the data or change how it is read.
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda m: parts[m[1]], folder.joinpath("page.html").read_text("utf-8"))


def _steps(
    snapshots: Sequence[tuple[str, Module]], statistics: Sequence[PassStatistics], contents: Contents
) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    text, previous = "", None
    ops: dict[Op, str] = {}
    for (name, module), figures in zip(snapshots, [None, *statistics], strict=True):
        before, text = text, text if module is previous else _CONTINUATION.sub(" ", str(module))
        step = {"name": figures.name if figures else name, "ops": sum(1 for _ in module.walk())}
        if figures is not None:
            step["ms"] = round(figures.seconds * 1000, 1)
        if text != before:
            old, ops = ops, described(module)
            step["text"] = contents.add(text)
            step["diff"] = contents.add("\n".join(text_diff(before, text))) if before else None
            step |= _pictures(
                Diagrams(module, None, changed_ops(old, ops) if before else (), _MOST_NODES), contents
            )
        steps.append(step)
        previous = module
    return steps


def _pictures(diagrams: Diagrams, contents: Contents) -> dict[str, int]:
    """The whole module, and if that hides its ops, those that changed."""
    if not diagrams.is_large and len(diagrams.flow.nodes) <= _MOST_NODES:
        return {"whole": contents.picture(diagrams.in_full(with_sections=False))}
    drawn = {op for node in diagrams.flow.nodes for op in node.ops}
    changed = diagrams.marked & drawn
    near = diagrams.neighbours(changed or drawn, radius=1)
    whole = diagrams.by_module() if diagrams.is_large else diagrams.in_full(with_sections=False)
    return {"whole": contents.picture(whole), "near": contents.picture(near)}


def _program(module: Module, report: Any, contents: Contents) -> dict[str, Any] | None:
    """The layers, calls and sections of a choreography, with their figures if there is a report."""
    calls = list(invocations(module))
    if not calls:
        return None
    diagrams = Diagrams(module, report)
    sections = {section: at for at, section in enumerate(dict.fromkeys(call.section for call in calls))}
    timed = {layer.name: _figures(layer) for layer in report.layers} if report else {}
    modules = sorted(diagrams.modules.members, key=lambda path: len(path.names))[:_MOST_MODULES]
    whole = diagrams.by_module() if diagrams.is_large else diagrams.in_full(with_sections=False)
    return {
        "layers": [
            {"name": summary.layer_name(name), "modules": _modules_around(name)} | timed.get(name, {})
            for name in dict.fromkeys(call.origin for call in calls)
        ],
        "calls": [
            {
                "layer": summary.layer_name(call.origin),
                "section": sections[call.section],
                "fusions": _fusions(call, report and report.calls[number]),
            }
            for number, call in enumerate(calls)
        ],
        "sections": [_section(section, diagrams, contents) for section in sections],
        "whole": contents.picture(whole),
        "pictures": [(str(path), contents.picture(diagrams.layer([path]))) for path in modules],
    }


def _modules_around(layer: str) -> list[str]:
    """The outermost first, and the layer itself last."""
    path = path_of(layer)
    return [*(str(path.cut(depth)) for depth in range(1, len(path.names))), summary.layer_name(layer)]


def _figures(row: Any) -> dict[str, Any]:
    return {name: getattr(row, name) for name in _FIGURES}


def _fusions(call: Invocation, timed: Any) -> list[dict[str, Any]]:
    rows: Sequence[Any] = timed.fusions if timed else call.fusions or [FusionNote("call")]
    return [
        {"name": summary.fusion_name(row), "schedule": row.schedule} | (_figures(row) if timed else {})
        for row in rows
    ]


def _section(section: choreo.Section, diagrams: Diagrams, contents: Contents) -> dict[str, Any]:
    return {
        "name": diagrams.printer.value(section),
        "picture": contents.picture(diagrams.section(section)),
        "text": contents.add("\n".join(diagrams.printer.lines([section]))),
    }


def _run(report: Any, contents: Contents) -> dict[str, Any]:
    lanes = timeline.lanes_of(report)
    return {
        "headlines": [summary.headline(report), *summary.shares(report)],
        "total": report.total_cycles,
        "peak_macs": report.simulation.machine.peak_macs,
        "lanes": [{"resource": resource, "kind": kind} for resource, kind in lanes],
        "spans": contents.add([timeline.thinned(rows, report.total_cycles) for rows in lanes.values()]),
    }
