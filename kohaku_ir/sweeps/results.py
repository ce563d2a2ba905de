"""A sweep's results, and their table."""

import csv
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path

import attrs

from kohaku_ir.runtime.summary import html_lines, html_table
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.files import require_writable, write_files
from kohaku_ir.sweeps.points import SweepPoint, changes_text, machine_text

_COLUMNS = {
    "machine": "<",
    "change": "<",
    "latency": ">",
    "batch": ">",
    "pipeline": "<",
    "cycles": ">",
    "speedup": ">",
    "per sample": ">",
    "of peak": ">",
    "host waits": ">",
    "busiest": "<",
    "note": "<",
}
_LATER_FIELDS = ("changes", "limit", "bound", "speedup")
"""They come last in a .csv, so that the others keep their columns."""
_SUFFIXES = (".csv", ".json", ".svg", ".png", ".pdf")


@attrs.frozen
class Sweep:
    """Points in the order of machines, latencies, keys, batch sizes and pipelines. It prints as a table.

    In a ranking, each machine as it is comes before its changes, of which the best is first.
    """

    points: tuple[SweepPoint, ...]

    @property
    def failures(self) -> list[SweepPoint]:
        return [point for point in self.points if point.error is not None]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table as `.csv` or `.json`, or the plot as `.svg`, `.png` or `.pdf`."""
        path = output_path(path)
        write_files({path: rendered(self, path.suffix.lower())})

    def __iter__(self) -> Iterator[SweepPoint]:
        return iter(self.points)

    def __len__(self) -> int:
        return len(self.points)

    def __str__(self) -> str:
        rows = self._table()
        sides = [_COLUMNS[heading] for heading in rows[0]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True))
            for row in rows
        ]
        return "\n".join(line.rstrip() for line in [*lines, *self._notes()])

    def _repr_html_(self) -> str:
        headings, *rows = self._table()
        return html_table(headings, rows) + html_lines(self._notes())

    def _table(self) -> list[list[str]]:
        """The headings and the rows. Where keys vary, columns that tell nothing make room for them."""
        rows, hidden = [*map(_cells, self.points)], {"change", "speedup"}
        if any(point.changes for point in self.points):
            hidden = {name for name in ("batch", "pipeline") if len({row[name] for row in rows}) == 1}
            hidden |= {"per sample"} if "batch" in hidden else set()
        headings = [name for name in _COLUMNS if name not in hidden]
        return [headings, *([row.get(name, "-") for name in headings] for row in rows)]

    def _notes(self) -> list[str]:
        notes = [
            f"failed: {machine_text(p)}{f', batch {p.batch}' if p.batch else ''}, "
            f"pipeline {p.pipeline}: {p.error}"
            for p in self.failures
        ]
        if any(point.extrapolated and point.error is None for point in self.points):
            notes.append("extrapolated: the cycle model has not been compared with the RTL on this machine")
        return ["", *notes] if notes else []


def _cells(point: SweepPoint) -> dict[str, str]:
    place = {
        "machine": point.machine,
        "change": changes_text(point) or "-",
        "latency": str(point.dram_latency),
        "batch": str(point.batch or "-"),
        "pipeline": point.pipeline,
    }
    if point.error is not None:
        return place | {"note": "failed"}
    return place | {
        "cycles": f"{point.total_cycles:,}",
        "speedup": "-" if point.speedup is None else f"{point.speedup:.2f}x",
        "per sample": f"{point.cycles_per_sample:,.0f}",
        "of peak": f"{point.share_of_peak:.1%}",
        "host waits": f"{point.host_waits:,}",
        "busiest": f"{(point.bound or 0) / (point.total_cycles or 1):4.0%} {point.limit}",
        "note": "extrapolated" if point.extrapolated else "",
    }


def output_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in _SUFFIXES:
        raise KohakuError(f"a sweep is saved as one of {', '.join(_SUFFIXES)}, not as {str(path)!r:.200}")
    require_writable(Path(path))
    return Path(path)


def rendered(sweep: Sweep, suffix: str) -> bytes:
    names = [name for name in attrs.fields_dict(SweepPoint) if name not in _LATER_FIELDS]
    names += ["cycles_per_sample", *_LATER_FIELDS]
    rows = [{name: getattr(point, name) for name in names} for point in sweep]
    if suffix == ".json":
        return f"{json.dumps({'points': rows}, indent=2)}\n".encode()
    if suffix == ".csv":
        text = io.StringIO()
        writer = csv.DictWriter(text, names)
        writer.writeheader()
        writer.writerows(
            row | {"changes": changes_text(point)} for row, point in zip(rows, sweep, strict=True)
        )
        return text.getvalue().encode(errors="replace")
    from kohaku_ir.sweeps.plot import plot

    return plot(sweep.points, suffix.removeprefix("."))
