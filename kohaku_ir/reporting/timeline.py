"""A traced run by resource: lanes for the page, and a Chrome trace."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from kohaku_ir.support.integers import ceil_div

Lanes = dict[tuple[str, str], np.ndarray]
"""By resource and kind of work, rows of (start, end) that are in order and do not overlap."""

_SPANS_IN_A_LANE = 6000


def lanes_of(spans: Iterable[Any], resources: Iterable[str]) -> Lanes:
    grouped: defaultdict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
    for span in spans:
        grouped[span.resource, span.kind].append((span.start, span.end))
    order = {resource: at for at, resource in enumerate(resources)}
    lanes = {}
    for key in sorted(grouped, key=lambda key: (order[key[0]], min(grouped[key]))):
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


def layer_windows(report: Any) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate((layer.cycles for layer in report.calls), initial=0)))


def chrome_trace(report: Any) -> str:
    """The timeline in the Trace Event Format, which Perfetto opens. One microsecond there is one cycle."""
    named = [(layer.name, *window) for layer, window in zip(report.calls, layer_windows(report), strict=True)]
    tracks = {"layers": named}
    for (resource, kind), rows in lanes_of(report.simulation.timeline, report.simulation.busy).items():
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
