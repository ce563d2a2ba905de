"""Finds the loops in a list of addresses, so that programs need not grow with tensors."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kohaku_ir.ir.affine import Index

Vector = tuple[int, ...]


class Progression(NamedTuple):
    """The vectors `start + sum(index * step)`, with a (count, step) for each loop, the outermost first."""

    start: Vector
    loops: tuple[tuple[int, Vector], ...] = ()

    @property
    def counts(self) -> list[int]:
        return [count for count, _ in self.loops]

    def at(self, counters: Sequence[Index]) -> list[Index]:
        steps = [step for _, step in self.loops]
        return [first + dot(counters, [step[i] for step in steps]) for i, first in enumerate(self.start)]


def dot(counters: Sequence[Index], strides: Sequence[int]) -> Index:
    return sum([counter * stride for counter, stride in zip(counters, strides, strict=True) if stride], 0)


def progressions(vectors: Iterable[Vector]) -> list[Progression]:
    """Nested loops that visit the vectors in their order, found level by level."""
    found = [Progression(vector) for vector in vectors]
    while True:
        rolled = _roll_once(found)
        if len(rolled) == len(found):
            return found
        found = rolled


def _roll_once(items: list[Progression]) -> list[Progression]:
    steps = [
        tuple(b - a for a, b in zip(left.start, right.start, strict=True))
        if left.loops == right.loops
        else None
        for left, right in itertools.pairwise(items)
    ]
    rolled = []
    at = 0
    while at < len(items):
        step = steps[at] if at < len(steps) else None
        end = at
        while step is not None and end < len(steps) and steps[end] == step:
            end += 1
        # A stray item must not take the first of a longer run as its partner.
        if end == at + 1 and end + 1 < len(steps) and steps[end] is not None and steps[end] == steps[end + 1]:
            end = at
        item = items[at]
        rolled.append(
            item
            if step is None or end == at
            else Progression(item.start, ((end - at + 1, step), *item.loops))
        )
        at = end + 1
    return rolled
