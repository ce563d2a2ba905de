"""Sets of a tensor's words, as ranges. A walk that is dense costs the same however long it is."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import Dims, span, walk
from kohaku_ir.ir.affine import Affine, Index
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.limits import limits

_FAR = 1 << 56


class Words:
    """Sorted ranges, none touching the next."""

    __slots__ = ("starts", "stops")

    def __init__(self, starts: np.ndarray, stops: np.ndarray) -> None:
        self.starts, self.stops = starts, stops

    @staticmethod
    def between(start: int, stop: int) -> Words:
        return Words(*(np.array([end] if start < stop else [], np.int64) for end in (start, stop)))

    @staticmethod
    def merged(starts: np.ndarray, stops: np.ndarray) -> Words:
        if len(starts) < 2:
            return Words(starts, stops)
        starts, stops = np.sort(starts), np.sort(stops)
        gaps = np.flatnonzero(starts[1:] > stops[:-1])
        return Words(np.append(starts[0], starts[gaps + 1]), np.append(stops[gaps], stops[-1]))

    @staticmethod
    def of(words: np.ndarray) -> Words:
        return Words.merged(words, words + 1)

    @staticmethod
    def union(parts: Iterable[Words]) -> Words:
        sets = [part for part in parts if len(part.starts)] or [Words.between(0, 0)]
        if len(sets) == 1:
            return sets[0]
        return Words.merged(np.concatenate([s.starts for s in sets]), np.concatenate([s.stops for s in sets]))

    @property
    def size(self) -> int:
        return int((self.stops - self.starts).sum())

    def shifted(self, by: int) -> Words:
        return Words(self.starts + by, self.stops + by) if by else self

    def repeated(self, count: int, stride: int) -> Words:
        if count == 1 or not stride or not len(self.starts):
            return self
        if (self.stops - self.starts).min() >= stride:
            return Words.merged(self.starts, self.stops + (count - 1) * stride)
        limits.require("proof_ranges", count * len(self.starts), "the number of ranges that a walk visits")
        shifts = np.arange(count, dtype=np.int64)[:, None] * stride
        starts, stops = (self.starts + shifts).reshape(-1), (self.stops + shifts).reshape(-1)
        return (
            Words(starts, stops) if self.stops[-1] - self.starts[0] < stride else Words.merged(starts, stops)
        )

    def first_outside(self, other: Words) -> int | None:
        """The least of these words that `other` lacks."""
        holder = np.searchsorted(other.starts, self.starts, "right")
        covered_to = np.append(-_FAR, other.stops)[holder]
        lacking = np.flatnonzero(covered_to < self.stops)
        return int(max(self.starts[lacking[0]], covered_to[lacking[0]])) if len(lacking) else None

    def overlaps(self, other: Words) -> bool:
        following = np.searchsorted(other.stops, self.starts, "right")
        return bool((np.append(other.starts, _FAR)[following] < self.stops).any())


class Reach(NamedTuple):
    """All the words that one op may touch: `dims`, with rising strides, from each of `bases`."""

    step: int
    """The op's number in its section."""
    writes: bool
    certain: bool
    """False if a lookup chooses among the words."""
    bases: tuple[int, ...] | np.ndarray
    dims: Dims
    first: int
    last: int
    visits: int
    """With a word counted as often as it is touched."""

    def shifted(self, by: int) -> Reach:
        if not by:
            return self
        return self._replace(bases=np.add(self.bases, by), first=self.first + by, last=self.last + by)


def reach_of(
    step: choreo.ReadTiles | choreo.WriteTiles, number: int, loops: tuple[choreo.Loop, ...]
) -> Reach | None:
    """None if its bounds exclude every word."""
    pattern = step.pattern
    counts = [*(loop.rounds() for loop in loops), *(count for count, _ in pattern.dims)]

    def linear(start: Index, steps: Iterable[int]) -> tuple[int, Dims]:
        terms = start.terms if isinstance(start, Affine) else ()
        factors = [sum(factor for counter, factor in terms if counter is loop) for loop in loops]
        constant = start.constant if isinstance(start, Affine) else start
        dims = tuple(zip(counts, [*factors, *steps], strict=True))
        if max(abs(constant), *map(abs, span(dims))) >= _FAR:
            raise KohakuError("its addresses are beyond any memory")
        return constant, dims

    base, dims = linear(pattern.base, (stride for _, stride in pattern.dims))
    bases: tuple[int, ...] | np.ndarray = (base,)
    bounds = [(*linear(bound.start, bound.steps), bound.extent) for bound in pattern.bounds]
    bounds = [(at, d, extent) for at, d, extent in bounds if at + span(d)[0] < 0 or at + span(d)[1] >= extent]
    if bounds:
        # Only the dimensions that a bound depends on are listed point by point.
        listed = [axis for axis in range(len(dims)) if any(steps[axis][1] for _, steps, _ in bounds)]
        limits.require("proof_ranges", math.prod(counts[axis] for axis in listed), "a walk with bounds")
        inside = np.True_
        for start, steps, extent in bounds:
            position = start + walk(tuple(steps[axis] for axis in listed))
            inside = inside & (position >= 0) & (position < min(extent, _FAR))
        bases = (base + walk(tuple(dims[axis] for axis in listed)))[inside]
        dims = tuple(dim for axis, dim in enumerate(dims) if axis not in listed)
        if not len(bases):
            return None
    if pattern.lookup is not None:
        dims += ((pattern.lookup.extent, pattern.lookup.stride),)
    low, high = span(dims)
    first, last = (int(np.min(bases)), int(np.max(bases))) if bounds else (base, base)
    return Reach(
        number,
        isinstance(step, choreo.WriteTiles),
        pattern.lookup is None,
        np.add(bases, low) if bounds else (base + low,),
        tuple(sorted(((n, abs(stride)) for n, stride in dims if n > 1 and stride), key=lambda dim: dim[1])),
        first + low,
        last + high,
        len(bases) * math.prod(count for count, _ in dims),
    )


def words_of(reaches: Iterable[Reach]) -> Words:
    """Walks of one shape are taken together: those of several sites often interleave into a dense one."""
    by_dims: dict[Dims, list[Reach]] = {}
    for reach in reaches:
        by_dims.setdefault(reach.dims, []).append(reach)
    parts = []
    for dims, alike in by_dims.items():
        bases, length = np.concatenate([np.asarray(reach.bases, np.int64) for reach in alike]), 1
        while dims and dims[0][1] <= length:
            length, dims = length + (dims[0][0] - 1) * dims[0][1], dims[1:]
        words = Words.merged(bases, bases + length)
        for count, stride in dims:
            words = words.repeated(count, stride)
        parts.append(words)
    return Words.union(parts)
