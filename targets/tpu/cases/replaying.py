"""Runs a case, and compares memory with what it expects."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs
import numpy as np

from kohaku_ir.targets.tpu.cases.files import Case, load_case
from kohaku_ir.targets.tpu.sim import rounds as parsing
from kohaku_ir.targets.tpu.sim.report import Report

if TYPE_CHECKING:
    from kohaku_ir.targets.tpu.sim.simulator import Simulator


@attrs.frozen
class Mismatch:
    """An expected region of which `count` bytes differ, the first of them at `address`."""

    address: int
    count: int

    def __str__(self) -> str:
        return f"{self.count} bytes differ from those expected, the first at {self.address:#x}"


@attrs.frozen(eq=False)
class Replay:
    report: Report
    mismatches: tuple[Mismatch, ...]
    """Empty if the run gave the expected bytes."""
    simulator: "Simulator" = attrs.field(repr=False)
    """As the run left it."""


def replay(
    case: Case | str | os.PathLike[str],
    *,
    dram_latency: int | None = None,
    strict: bool | None = None,
    progress: Callable[[int, int], None] | None = None,
    trace: bool = False,
) -> Replay:
    """Run a case on a fresh simulator. By default it is strict unless the case is tagged `quirk`."""
    from kohaku_ir.targets.tpu.sim.simulator import Simulator

    case = case if isinstance(case, Case) else load_case(case)
    strict = "quirk" not in case.notes.get("tags", ()) if strict is None else strict
    simulator = Simulator(case.machine, dram_latency, strict)
    for address, raw in case.memory:
        simulator.write(address, raw)
    report = simulator.run(case.rounds, progress=progress, trace=trace)
    mismatches = []
    for address, raw in case.expect:
        differing = np.flatnonzero(
            parsing.as_bytes(simulator.read(address, len(raw))) != parsing.as_bytes(raw)
        )
        if len(differing):
            mismatches.append(Mismatch(address + int(differing[0]), len(differing)))
    return Replay(report, tuple(mismatches), simulator)
