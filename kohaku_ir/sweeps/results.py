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
from kohaku_ir.sweeps.points import SweepPoint

HEADINGS = (
    "machine",
    "latency",
    "batch",
    "pipeline",
    "cycles",
    "per sample",
    "of peak",
    "host waits",
    "note",
)
ALIGN = "<>><>>>><"
_SUFFIXES = (".csv", ".json", ".svg", ".png", ".pdf")


@attrs.frozen
class Sweep:
    """Points in the order of machines, latencies, batch sizes and pipelines. It prints as a table."""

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
        rows = [HEADINGS, *map(_cells, self.points)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, ALIGN, widths, strict=True))
            for row in rows
        ]
        return "\n".join(line.rstrip() for line in [*lines, *self._notes()])

    def _repr_html_(self) -> str:
        return html_table(HEADINGS, map(_cells, self.points)) + html_lines(self._notes())

    def _notes(self) -> list[str]:
        notes = [
            f"failed: {p.machine}, latency {p.dram_latency}{f', batch {p.batch}' if p.batch else ''}, "
            f"pipeline {p.pipeline}: {p.error}"
            for p in self.failures
        ]
        if any(point.extrapolated and point.error is None for point in self.points):
            notes.append("extrapolated: the cycle model has not been compared with the RTL on this machine")
        return ["", *notes] if notes else []


def _cells(point: SweepPoint) -> tuple[str, ...]:
    place = (point.machine, str(point.dram_latency), str(point.batch or "-"), point.pipeline)
    if point.error is not None:
        return (*place, "-", "-", "-", "-", "failed")
    cycles = (f"{point.total_cycles:,}", f"{point.cycles_per_sample:,.0f}")
    rest = (
        f"{point.share_of_peak:.1%}",
        f"{point.host_waits:,}",
        ("extrapolated" if point.extrapolated else ""),
    )
    return (*place, *cycles, *rest)


def output_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in _SUFFIXES:
        raise KohakuError(f"a sweep is saved as one of {', '.join(_SUFFIXES)}, not as {str(path)!r:.200}")
    require_writable(Path(path))
    return Path(path)


def rendered(sweep: Sweep, suffix: str) -> bytes:
    rows = [attrs.asdict(point) | {"cycles_per_sample": point.cycles_per_sample} for point in sweep]
    if suffix == ".json":
        return f"{json.dumps({'points': rows}, indent=2)}\n".encode()
    if suffix == ".csv":
        text = io.StringIO()
        writer = csv.DictWriter(text, [*attrs.fields_dict(SweepPoint), "cycles_per_sample"])
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode(errors="replace")
    from kohaku_ir.sweeps.plot import plot

    return plot(sweep.points, suffix.removeprefix("."))
