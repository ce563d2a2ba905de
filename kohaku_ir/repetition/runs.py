"""Finds the periodic stretches of a sequence."""

import array
from collections.abc import Hashable, Iterable
from typing import NamedTuple

_WIDTH = array.array("I").itemsize


class PeriodicRun(NamedTuple):
    """From `start` up to `stop`, items that are `period` apart are equal. It spans two periods or more."""

    start: int
    stop: int
    period: int


def numbered(items: Iterable[Hashable]) -> list[int]:
    """Each item as the rank of its first appearance."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(item, len(numbers)) for item in items]


def runs_in(items: Iterable[Hashable]) -> list[PeriodicRun]:
    """Every run that cannot be extended, with its shortest period.

    A run holds a multiple of its period in each period, so n log n places are all that need a look.
    """
    keys = numbered(items)
    size = len(keys)
    forward, backward = (array.array("I", each).tobytes() for each in (keys, keys[::-1]))
    periods: dict[tuple[int, int], int] = {}
    for period in range(1, size // 2 + 1):
        known = 0
        for at in range(0, size - period, period):
            if at >= known and keys[at] == keys[at + period]:
                known = at + _agreement(forward, at, at + period)
                start = at - _agreement(backward, size - at - period, size - at)
                if known - start >= period:
                    periods.setdefault((start, known + period), period)
    return [PeriodicRun(start, stop, period) for (start, stop), period in sorted(periods.items())]


def _agreement(keys: bytes, first: int, second: int) -> int:
    """For how many items the sequence reads the same from both places. `second` is the later."""
    first, second, agreed, step, growing = first * _WIDTH, second * _WIDTH, 0, _WIDTH, True
    while step >= _WIDTH:
        a, b = first + agreed, second + agreed
        if b + step <= len(keys) and keys[a : a + step] == keys[b : b + step]:
            agreed += step
        else:
            growing = False
        step = step * 2 if growing else step // 2
    return agreed // _WIDTH
