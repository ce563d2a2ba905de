"""A sweep as bars: a group for each machine, and a colour for each batch size and pipeline."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from kohaku_ir.sweeps.points import SweepPoint, machine_text

# Names are plain text, and the same sweep gives the same bytes.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "sweep", "font.size": 9}
_NO_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_HATCH = "////"
_BAR_INCHES, _MOST_INCHES = 0.2, 200


def plot(sweep: Sequence[SweepPoint], kind: str) -> bytes:
    with matplotlib.rc_context(_STYLE):
        raw = io.BytesIO()
        _figure(sweep).savefig(raw, format=kind, dpi=120, metadata=_NO_DATE.get(kind))
    return raw.getvalue()


def _figure(sweep: Sequence[SweepPoint]) -> Figure:
    def numbered(label: Callable[[SweepPoint], str]) -> dict[str, int]:
        return {name: number for number, name in enumerate(dict.fromkeys(map(label, sweep)))}

    several_pipelines = len(numbered(lambda point: point.pipeline)) > 1

    def series_of(point: SweepPoint) -> str:
        return ", ".join(
            ([f"batch {point.batch}"] if point.batch else [])
            + ([point.pipeline] if several_pipelines else [])
        )

    groups, series = numbered(machine_text), numbered(series_of)
    pitch = len(series) + 0.8
    colours = matplotlib.colormaps["tab10" if len(series) <= 10 else "tab20"]
    height = min(1.2 + _BAR_INCHES * pitch * len(groups), _MOST_INCHES)
    figure = Figure((10, height), layout="constrained")
    axes = figure.subplots()
    for point in sweep:
        number, cycles = series[series_of(point)], point.cycles_per_sample
        y = groups[machine_text(point)] * pitch + number
        hatch = _HATCH if point.extrapolated else None
        axes.barh(y, cycles or 0, 0.9, color=colours(number % colours.N), hatch=hatch, edgecolor="white")
        label = "failed" if cycles is None else f"{cycles:,.0f}, {point.limit}"
        axes.annotate(label, (cycles or 0, y), (3, 0), textcoords="offset points", va="center")
    axes.set_yticks([number * pitch + (len(series) - 1) / 2 for number in groups.values()], list(groups))
    axes.set_ylim(len(groups) * pitch - 0.9, -0.9)
    axes.set_xlim(0, 1.45 * max(point.cycles_per_sample or 1 for point in sweep))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("estimated cycles" + (" per sample" if any(point.batch for point in sweep) else ""))
    axes.spines[["top", "right"]].set_visible(False)
    keys = [Patch(color=colours(n % colours.N), label=name) for name, n in series.items() if name]
    if any(point.extrapolated for point in sweep):
        keys.append(Patch(facecolor="grey", edgecolor="white", hatch=_HATCH, label="extrapolated"))
    if keys:
        figure.legend(handles=keys, loc="outside right upper", frameon=False)
    return figure
