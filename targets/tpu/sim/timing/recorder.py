"""Collects, round by round, what the cycle model measured in one run."""

from typing import Any

import numpy as np

from kohaku_ir.machine import Machine
from kohaku_ir.targets.tpu.sim.report import Span
from kohaku_ir.targets.tpu.sim.rounds import resource_names
from kohaku_ir.targets.tpu.sim.state import Record
from kohaku_ir.targets.tpu.sim.timing.model import SPAN_KINDS, busy_units, new_timing


class Recorder:
    def __init__(self, machine: Machine, state: Record, trace: bool) -> None:
        timing = new_timing(machine, state, trace)
        state["timing"] = timing.ctypes.data
        self._t, self._trace, self._names = timing[0], trace, resource_names(machine)
        self._busy = self._t["busy"][: len(self._names)]
        self._units = np.array(busy_units(machine))[:, None]
        self._rows: list[list[int]] = []
        self._spans: list[Span] = []

    def end_round(self) -> None:
        if self._rows:
            self._rows[-1][0] = int(self._t["previous_cycles"])
        self._rows.append([int(self._t["round_cycles"]), int(self._t["now"]), *self._busy.tolist()])
        if self._trace:
            self._take_spans()

    def _take_spans(self) -> None:
        for resource, start, end, kind in self._t["spans"][: self._t["n_spans"]].tolist():
            self._spans.append(Span(self._names[resource], start, end, SPAN_KINDS[kind]))
        self._t["n_spans"] = 0

    def finish(self) -> dict[str, Any]:
        """The report's fields. What goes on after the last round counts as part of it."""
        self._take_spans()
        total = int(self._t["last_event"])
        if self._rows:
            self._rows[-1][1:] = [total, *self._busy.tolist()]
        cycles, ends, *busy = np.array(self._rows, np.int64).reshape(-1, 2 + len(self._names)).T
        by_round = np.diff(np.array(busy) // self._units, prepend=0).tolist()
        return {
            "total_cycles": total,
            "round_cycles": tuple(cycles.tolist()),
            "round_ends": tuple(ends.tolist()),
            "round_busy": dict(zip(self._names, map(tuple, by_round), strict=True)),
            "timeline": tuple(sorted(self._spans, key=lambda span: span.start)),
        }
