"""A traced run by resource: lanes for the page, what bounds each layer, and a Chrome trace."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Lanes = dict[tuple[str, str], np.ndarray]
"""By resource and kind of work, rows of (start, end) that are in order and do not overlap."""

# FILL and DRAIN are left out: a unit spends them waiting for its port.
_BOUNDS = {
    "GEMM": "multiplies",
    "RUN": "vector cores",
    "read": "memory reads",
    "write": "memory writes",
    "move": "mover",
    "stage": "host staging",
}
_BUSY_ENOUGH = 0.5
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


def _busy_before(rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    done = np.cumsum(rows[:, 1] - rows[:, 0])
    return np.interp(times, rows.ravel(), np.column_stack([done - (rows[:, 1] - rows[:, 0]), done]).ravel())


def bounds(lanes: Lanes, windows: Sequence[tuple[int, int]]) -> list[str]:
    """For each stretch of cycles, the work that keeps one resource busiest, and how busy."""
    starts, ends = np.array(windows, np.int64).reshape(-1, 2).T
    shares = {name: np.zeros(len(windows)) for name in _BOUNDS.values()}
    for (_, kind), rows in lanes.items():
        if kind in _BOUNDS:
            share = (_busy_before(rows, ends) - _busy_before(rows, starts)) / np.maximum(1, ends - starts)
            shares[_BOUNDS[kind]] = np.maximum(shares[_BOUNDS[kind]], share)
    found = []
    for at in range(len(windows)):
        most, name = max((share[at], name) for name, share in shares.items())
        found.append(f"{name} {most:.0%}" if most >= _BUSY_ENOUGH else f"latency ({name} {most:.0%})")
    return found


def thinned(rows: np.ndarray, total: int) -> list[int]:
    """Start, end and busy cycles of each span, flat. Where there are too many, neighbours are joined."""
    cell = 1 if len(rows) <= _SPANS_IN_A_LANE else -(-total // _SPANS_IN_A_LANE)
    firsts = np.flatnonzero(np.diff(rows[:, 0] // cell, prepend=-1))
    ends = np.maximum.reduceat(rows[:, 1], firsts)
    busy = np.add.reduceat(rows[:, 1] - rows[:, 0], firsts)
    return np.column_stack([rows[firsts, 0], ends, busy]).ravel().tolist()


def layer_windows(report: Any) -> list[tuple[int, int]]:
    return list(
        itertools.pairwise(itertools.accumulate((layer.cycles for layer in report.layers), initial=0))
    )


def chrome_trace(report: Any) -> str:
    """The timeline in the Trace Event Format, which Perfetto opens. One microsecond there is one cycle."""
    named = [
        (layer.name, *window) for layer, window in zip(report.layers, layer_windows(report), strict=True)
    ]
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
