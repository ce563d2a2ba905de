"""The ranges of addresses whose results are left out of the report's counts."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kohaku_ir.machine import Machine
from kohaku_ir.support.errors import KohakuError

Range = tuple[int, int]
Ranges = Range | Sequence[Range]
"""`(start, stop)` in bytes, or any number of those."""
_BEYOND_DRAM = 1 << 62


def parse_ranges(given: Any, machine: Machine) -> list[Range]:
    try:
        items = list(given)
        pairs = items if all(isinstance(item, Iterable) for item in items) else [items]
        ranges = [(operator.index(start), operator.index(stop)) for start, stop in pairs]
    except (TypeError, ValueError):
        raise KohakuError(
            f"uncounted must be (start, stop) in bytes, or a sequence of those, not {given!r:.90}"
        ) from None
    for start, stop in ranges:
        if not 0 <= start <= stop <= machine.dram_bytes:
            raise KohakuError(
                f"uncounted: {start:#x} to {stop:#x} is not within the {machine.dram_bytes:#x} bytes of DRAM"
            )
    return ranges


def edges(ranges: Iterable[Range]) -> np.ndarray:
    """The starts and stops of the ranges' union in rising order, and then a start that nothing reaches."""
    merged: list[int] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1]:
            merged[-1] = max(merged[-1], stop)
        else:
            merged += start, stop
    return np.array([*merged, _BEYOND_DRAM], np.int64)
