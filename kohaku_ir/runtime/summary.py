"""The headline figures of a target's report, and its table by layer."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

HEADINGS = ("layer", "cycles", "of run", "MMACs", "of peak", "saturated", "flushed", "busiest")
ALIGN = "<>>>>>><"
_TOTALS = ("total_cycles", "share_of_peak", "rounds", "host_waits")
_BY_LAYER = ("name", "cycles", "macs", "share_of_peak", "saturated", "flushed", "limit", "bound")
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


def layer_rows(report: Any) -> list[tuple[str, ...]]:
    return [
        (
            layer.name or "(unnamed)",
            f"{layer.cycles:,}",
            f"{layer.cycles / max(1, report.total_cycles):.1%}",
            f"{layer.macs / 1e6:,.2f}",
            f"{layer.share_of_peak:.1%}",
            f"{layer.saturated:,}",
            f"{layer.flushed:,}",
            f"{layer.bound / max(1, layer.cycles):4.0%} {layer.limit}",
        )
        for layer in report.layers
    ]


def as_dict(report: Any) -> dict[str, Any]:
    layers = [{name: getattr(layer, name) for name in _BY_LAYER} for layer in report.layers]
    return {name: getattr(report, name) for name in _TOTALS} | {
        "extrapolated": _is_extrapolated(report),
        "layers": layers,
        "host": [{name: getattr(step, name) for name in _BY_HOST_STEP} for step in _host_steps(report)],
    }


def as_html(report: Any, caption: str = "") -> str:
    return html_lines([caption, headline(report)]) + html_table(HEADINGS, layer_rows(report))


def html_lines(lines: Iterable[str]) -> str:
    return "".join(f"<p>{html.escape(line)}</p>" for line in lines if line)


def html_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    tagged = [("th", headings), *(("td", row) for row in rows)]
    cells = ["".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) for tag, row in tagged]
    return f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>"
