"""Bytes in, rounds run, bytes out."""

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from kohaku_ir.machine import WORD_BYTES, Machine, resolve_machine
from kohaku_ir.support.errors import KohakuError, KohakuWarning
from kohaku_ir.support.integers import ceil_div
from kohaku_ir.targets.tpu.sim.engine import Engine
from kohaku_ir.targets.tpu.sim.errors import SimulationError
from kohaku_ir.targets.tpu.sim.ordering import CONTESTED
from kohaku_ir.targets.tpu.sim.report import Report
from kohaku_ir.targets.tpu.sim.rounds import Round, as_bytes
from kohaku_ir.targets.tpu.sim.uncounted import Range, Ranges, parse_ranges

Progress = Callable[[int, int], None]


class Simulator:
    """One KohakuTPU mesh, from reset. DRAM starts as zeros, and all state lasts from one run to the next.

    In strict mode, whatever could hang, race, wrap or read stale data on the machine is a
    `SimulationError`. Otherwise only what has no defined result is.
    """

    def __init__(
        self, machine: Machine | str = "6+4", dram_latency: int | None = None, strict: bool = True
    ) -> None:
        self._engine = Engine(resolve_machine(machine, dram_latency), strict=bool(strict), with_data=True)

    @property
    def machine(self) -> Machine:
        return self._engine.machine

    @property
    def strict(self) -> bool:
        return bool(self._engine.state["strict"])

    def reset(self) -> None:
        """Reset the units and their counts. DRAM keeps what it holds."""
        dram = self._engine.dram
        self._engine = Engine(self.machine, strict=self.strict, with_data=True)
        self._engine.dram, self._engine.state["dram"] = dram, dram.ctypes.data

    def write(self, addr: int, raw: Any) -> None:
        """Copy bytes, or the bytes of an array in C order, into DRAM."""
        data = as_bytes(raw)
        start, stop = self._span(addr, len(data))
        self._engine.dram[start:stop] = data
        if self._engine.state["contested"]:
            writes = self._engine.last_writes[ceil_div(start, WORD_BYTES) : stop // WORD_BYTES]
            writes[np.flatnonzero(writes & CONTESTED)] = 0

    def read(self, addr: int, nbytes: int) -> bytes:
        start, stop = self._span(addr, nbytes)
        if self._engine.state["contested"] and nbytes:
            first = start // WORD_BYTES
            raced = np.flatnonzero(self._engine.last_writes[first : ceil_div(stop, WORD_BYTES)] & CONTESTED)
            if len(raced):
                raise SimulationError(self._engine.contest(first + int(raced[0])))
        return self._engine.dram[start:stop].tobytes()

    def run(
        self,
        rounds: Iterable[Round],
        *,
        progress: Progress | None = None,
        uncounted: Ranges = (0, 0),
        trace: bool = False,
    ) -> Report:
        """Run the rounds, taking them one at a time, until every write has landed.

        `progress(done, total)` is called after each round; `total` is 0 if `rounds` has no length.
        Results that clusters drain into `uncounted`, which is `(start, stop)` in bytes or a sequence of
        such ranges, are left out of the report's counts. A round's own key `"uncounted"` adds to them for
        that round. `trace` fills the report's timeline.
        """
        report = _run(self._engine, rounds, progress, trace, parse_ranges(uncounted, self.machine))
        if self.strict:
            for message in self._engine.warnings():
                warnings.warn(message, KohakuWarning, stacklevel=2)
        return report

    def estimate(
        self, rounds: Iterable[Round], *, progress: Progress | None = None, trace: bool = False
    ) -> Report:
        """The cycles that a run from reset would report, without data, arithmetic or strict mode."""
        return _run(Engine(self.machine, strict=False, with_data=False), rounds, progress, trace, [])

    def _span(self, addr: int, nbytes: int) -> tuple[int, int]:
        try:
            addr, nbytes = operator.index(addr), operator.index(nbytes)
        except TypeError:
            raise KohakuError(
                f"an address and a size must be integers, not {addr!r} and {nbytes!r}"
            ) from None
        if addr < 0 or nbytes < 0 or addr + nbytes > self.machine.dram_bytes:
            raise KohakuError(
                f"{nbytes} bytes at {addr:#x} are not within the {self.machine.dram_bytes:#x} bytes of DRAM"
            )
        return addr, addr + nbytes


def _run(
    engine: Engine, rounds: Iterable[Round], progress: Progress | None, trace: bool, uncounted: list[Range]
) -> Report:
    if isinstance(rounds, Mapping | str | bytes) or not isinstance(rounds, Iterable):
        raise KohakuError(f"rounds must be a list or another iterable of rounds, not {type(rounds).__name__}")
    total = operator.length_hint(rounds)
    engine.start(trace, uncounted)
    for number, round_ in enumerate(rounds):
        engine.run_round(number, round_)
        if progress is not None:
            progress(number + 1, total)
    return engine.finish()
