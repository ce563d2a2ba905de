"""The headline figures of a target's report, and its tables by layer and by fusion."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kohaku_ir.dialects.fusion_note import ops_text
from kohaku_ir.ir.origins import UNNAMED
from kohaku_ir.support.tables import Table

_TOTALS = ("total_cycles", "share_of_peak", "rounds", "host_waits")
_BY_LAYER = ("name", "cycles", "macs", "share_of_peak", "saturated", "flushed", "limit", "bound")
_BY_FUSION = ("layer", "kind", "ops", "schedule", "cycles", "bound", "limit", "words", "macs", "call")
_BY_HOST_STEP = ("op", "layer", "elements")


def has_cycles(report: Any) -> bool:
    return hasattr(report, "total_cycles") and hasattr(report, "layers")


def headline(report: Any) -> str:
    line = (
        f"{report.total_cycles:,} cycles, {report.share_of_peak:.1%} of peak, "
        f"{report.rounds:,} rounds, {report.host_waits:,} host waits"
    )
    if _is_extrapolated(report):
        line += " (extrapolated: this machine was never measured)"
    if steps := _host_steps(report):
        ops = "1 op" if len(steps) == 1 else f"{len(steps):,} ops"
        line += f"; the host first computes {ops} with {sum(step.elements for step in steps):,} elements"
    return line


def _host_steps(report: Any) -> Sequence[Any]:
    return getattr(report, "host", ())


def _is_extrapolated(report: Any) -> bool:
    return getattr(report, "extrapolated", False)


def shares(report: Any) -> list[str]:
    """Lines that say what limits the run and, if it has more than a forward pass, what each part takes."""

    def listed(cycles: Mapping[str, int]) -> str:
        return ", ".join(f"{name} {_share(each, report)}" for name, each in cycles.items() if each)

    limits, parts = listed(getattr(report, "limits", {})), getattr(report, "parts", {})
    lines = [f"cycles by what limits them: {limits}"] if limits else []
    if parts.get("backward") or parts.get("update"):
        lines.append(f"cycles by part: {listed(parts)}")
    return lines


def _share(cycles: int, report: Any) -> str:
    return f"{cycles / max(1, report.total_cycles):.1%}"


def layer_name(name: str) -> str:
    return name or UNNAMED


def fusion_name(fusion: Any) -> str:
    return f"{fusion.kind}: {ops_text(fusion.ops)}" if fusion.ops else fusion.kind


def layer_table(report: Any) -> Table:
    rows = [
        (
            layer_name(layer.name),
            f"{layer.cycles:,}",
            _share(layer.cycles, report),
            f"{layer.macs / 1e6:,.2f}",
            f"{layer.share_of_peak:.1%}",
            f"{layer.saturated:,}",
            f"{layer.flushed:,}",
            f"{layer.bound / max(1, layer.cycles):4.0%} {layer.limit}",
        )
        for layer in report.layers
    ]
    headings = ("layer", "cycles", "of run", "MMACs", "of peak", "saturated", "flushed", "busiest")
    return Table(headings, rows, "<>>>>>><")


def fusion_table(report: Any) -> Table:
    """A layer of one fusion is one row. Any other has a row of totals above those of its fusions."""

    def figures(row: Any) -> tuple[str, ...]:
        return f"{row.cycles:,}", _share(row.cycles, report), f"{row.bound:,}", row.limit, f"{row.words:,}"

    rows = []
    for layer in report.layers:
        name = layer_name(layer.name)
        if len(layer.fusions) != 1:
            rows.append((name, f"{len(layer.fusions)} fusions", *figures(layer), ""))
            name = ""
        previous = None
        for fusion in layer.fusions:
            indent = "" if name else "+ " if fusion.call == previous else "  "
            rows.append((name, indent + fusion_name(fusion), *figures(fusion), fusion.schedule))
            previous = fusion.call
    headings = ("layer", "fusion", "cycles", "of run", "bound", "limit", "words", "schedule")
    return Table(headings, rows, "<<>>><><")


def has_fusions(report: Any) -> bool:
    """Another target's report may have only layers."""
    return hasattr(report, "fusions")


def as_dict(report: Any) -> dict[str, Any]:
    def rows(items: Iterable[Any], names: Sequence[str]) -> list[dict[str, Any]]:
        return [{name: getattr(item, name) for name in names} for item in items]

    found = {name: getattr(report, name) for name in _TOTALS} | {
        "extrapolated": _is_extrapolated(report),
        "layers": rows(report.layers, _BY_LAYER),
        "host": rows(_host_steps(report), _BY_HOST_STEP),
    }
    if has_fusions(report):
        found |= {name: getattr(report, name) for name in ("limit", "bound", "limits", "parts")}
        found["fusions"] = rows(report.fusions, _BY_FUSION)
    return found


def as_text(report: Any) -> str:
    return "\n".join([fusion_table(report).text(), "", headline(report), *shares(report)])


def as_html(report: Any, caption: str = "") -> str:
    table = fusion_table(report) if has_fusions(report) else layer_table(report)
    return html_lines([caption, headline(report), *shares(report)]) + html_table(table.headings, table.rows)


def html_lines(lines: Iterable[str]) -> str:
    return "".join(f"<p>{html.escape(line)}</p>" for line in lines if line)


def html_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    tagged = [("th", headings), *(("td", row) for row in rows)]
    cells = ["".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) for tag, row in tagged]
    return f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>"
