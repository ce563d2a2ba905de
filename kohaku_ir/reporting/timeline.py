"""A traced run by resource: lanes for the page, and a Chrome trace."""

import itertools
import json
from collections import defaultdict
from typing import Any

import numpy as np

from kohaku_ir.runtime.summary import fusion_name
from kohaku_ir.support.integers import ceil_div

Lanes = dict[tuple[str, str], np.ndarray]
"""By resource and kind of work, rows of (start, end) that are in order and do not overlap."""

_SPANS_IN_A_LANE = 6000
_KINDS = ("FILL", "GEMM", "DRAIN")
"""A cluster's lanes, in the order in which data passes through them."""


def lanes_of(report: Any) -> Lanes:
    sites = report.sites
    grouped: defaultdict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
    for span in report.simulation.timeline:
        grouped[sites[span.resource], span.kind].append((span.start, span.end))
    units = list(dict.fromkeys(site.split()[0] for site in sites.values()))

    def place(key: tuple[str, str]) -> tuple[Any, ...]:
        """A port's reader and writer stand together."""
        site, kind = key
        return units.index(site.split()[0]), site, _KINDS.index(kind) if kind in _KINDS else 0, kind

    lanes = {}
    for key in sorted(grouped, key=place):
        rows = np.array(sorted(grouped[key]), np.int64)
        rows[:, 1] = np.maximum.accumulate(rows[:, 1])
        rows[1:, 0] = np.maximum(rows[1:, 0], rows[:-1, 1])
        lanes[key] = rows
    return lanes


def thinned(rows: np.ndarray, total: int) -> list[int]:
    """Start, end and busy cycles of each span, flat. Where there are too many, neighbours are joined."""
    cell = 1 if len(rows) <= _SPANS_IN_A_LANE else ceil_div(total, _SPANS_IN_A_LANE)
    firsts = np.flatnonzero(np.diff(rows[:, 0] // cell, prepend=-1))
    ends = np.maximum.reduceat(rows[:, 1], firsts)
    busy = np.add.reduceat(rows[:, 1] - rows[:, 0], firsts)
    return np.column_stack([rows[firsts, 0], ends, busy]).ravel().tolist()


def chrome_trace(report: Any) -> str:
    """The timeline in the Trace Event Format, which Perfetto opens. One microsecond there is one cycle."""
    tracks: dict[str, list[tuple[str, int, int]]] = {"layers": [], "fusions": []}
    start = 0
    for name, calls in itertools.groupby(report.calls, lambda call: call.name):
        first = start
        for call in calls:
            tracks["fusions"].append((" + ".join(map(fusion_name, call.fusions)), start, start + call.cycles))
            start += call.cycles
        tracks["layers"].append((name, first, start))
    for (resource, kind), rows in lanes_of(report).items():
        tracks[f"{resource} {kind}"] = [(kind, start, end) for start, end in rows.tolist()]
    events: list[dict[str, Any]] = []
    for number, (track, spans) in enumerate(tracks.items(), 1):
        where = {"pid": 1, "tid": number}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": track}} | where)
        events.append({"ph": "M", "name": "thread_sort_index", "args": {"sort_index": number}} | where)
        events += [
            {"ph": "X", "name": name, "ts": start, "dur": end - start} | where for name, start, end in spans
        ]
    return json.dumps({"traceEvents": events}, separators=(",", ":"))
