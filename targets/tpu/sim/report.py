"""The account of a run. This module loads no compiled code."""

from collections.abc import Mapping
from typing import NamedTuple

import attrs

from kohaku_ir.machine import Machine


class Span(NamedTuple):
    """A stretch of cycles in which a unit, or one engine of a port, did one thing."""

    resource: str
    start: int
    end: int
    kind: str


@attrs.frozen
class Fault:
    """A fault that a vector core or the mover reported. The machine carries on after one."""

    round: int
    unit: str
    code: int
    reason: str

    def __str__(self) -> str:
        return f"round {self.round}, {self.unit}: fault {self.code}, {self.reason}"


@attrs.frozen(kw_only=True)
class Report:
    """Fields named `round_*` have one value for each round. An estimate has zeros for the results.

    Where rounds overlap, results and counts go to the round that kicked the work, and cycles to the round
    that the host was in. Their sums agree over any rounds that begin and end with the units at rest.
    """

    machine: Machine = attrs.field(repr=False)
    total_cycles: int
    """From the first kick to the last completion or write to DRAM, with the staging of later rounds."""
    round_cycles: tuple[int, ...] = attrs.field(repr=False)
    """From the round's first kick to its last completion or poll before the next round's first kick."""
    round_ends: tuple[int, ...] = attrs.field(repr=False)
    """When the host took the round's last step. The last one ends at `total_cycles`."""
    host_waits: int
    """Awaits and polls."""
    instructions: int
    """Flits run by clusters and vector cores."""
    vector_instructions: int
    """Instructions of vector programs, counted each time they run."""
    crossings: int
    """Bursts that cross a 4 KB boundary."""
    round_macs: tuple[int, ...] = attrs.field(repr=False)
    round_busy: Mapping[str, tuple[int, ...]] = attrs.field(repr=False, hash=False)
    """By resource, the cycles of the work that it began during the round, waits left out."""
    round_saturated: tuple[int, ...] = attrs.field(repr=False)
    """Finite results that were too large for FP16."""
    round_flushed: tuple[int, ...] = attrs.field(repr=False)
    """Results that were not zero until they were rounded to FP16."""
    round_nonzero: tuple[int, ...] = attrs.field(repr=False)
    """Results that were not zero after that rounding."""
    round_peak: tuple[float, ...] = attrs.field(repr=False)
    """The greatest finite magnitude among them."""
    round_counts: Mapping[str, tuple[int, ...]] = attrs.field(factory=dict, repr=False, hash=False)
    """The four counts from `host_waits` to `crossings`, by name."""
    faults: tuple[Fault, ...] = ()
    timeline: tuple[Span, ...] = attrs.field(default=(), repr=False)
    """Empty unless the run was traced."""

    @property
    def rounds(self) -> int:
        return len(self.round_cycles)

    @property
    def cycles(self) -> int:
        return sum(self.round_cycles)

    @property
    def macs(self) -> int:
        """Multiply-accumulates that the clusters made, padding included."""
        return sum(self.round_macs)

    @property
    def busy(self) -> dict[str, int]:
        return {resource: sum(cycles) for resource, cycles in self.round_busy.items()}

    @property
    def saturated(self) -> int:
        return sum(self.round_saturated)

    @property
    def flushed(self) -> int:
        return sum(self.round_flushed)

    @property
    def nonzero(self) -> int:
        return sum(self.round_nonzero)

    @property
    def peak(self) -> float:
        return max(self.round_peak, default=0.0)
