"""How ops name words of a tensor and tiles of a buffer."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from kohaku_ir.dialects.choreo.resources import Fifo, Param
from kohaku_ir.ir.affine import Index, value_at
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.records import record
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.integers import ceil_div

Dims = tuple[tuple[int, int], ...]
"""Pairs (count, stride), the outermost first."""

MAX_DIMS = 6


def walk(dims: Dims) -> np.ndarray:
    """The offsets that `dims` visit, in order."""
    steps = (np.arange(count, dtype=np.int64) * stride for count, stride in dims)
    return functools.reduce(np.add.outer, steps, np.zeros((), np.int64)).reshape(-1)


_kept_walk = functools.lru_cache(maxsize=256)(walk)


def span(dims: Dims) -> tuple[int, int]:
    """The least and the greatest offset that `dims` visit."""
    reaches = [(count - 1) * stride for count, stride in dims]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0)


def bits(dims: Dims, start: int = 0) -> int:
    """The offsets that `dims` visit from `start`, none negative, as the set bits of a number."""
    mask = 1 << start + span(dims)[0]
    for count, stride in dims:
        covered = 1
        while covered < count and stride:
            more = min(covered, count - covered)
            mask |= mask << more * abs(stride)
            covered += more
    return mask


def under_any_lookup(words: np.ndarray, extent: int, stride: int) -> np.ndarray:
    """The words, each once, moved by every multiple of the stride below `extent`."""
    if not len(words):
        return words
    first, size = int(words.min()) + span(((extent, stride),))[0], int(np.ptp(words)) + 1
    reached = np.zeros(size + (extent - 1) * abs(stride), bool)
    reached[words - words.min()] = True
    covered = 1
    while covered < extent and stride:
        more = min(covered, extent - covered)
        reached[more * abs(stride) :] |= reached[: -more * abs(stride)].copy()
        covered += more
    return np.flatnonzero(reached) + first


def simplest(dims: Dims) -> Dims:
    """The same walk in the fewest dimensions."""
    merged: list[tuple[int, int]] = []
    for count, stride in dims:
        if merged and merged[-1][1] == count * stride:
            merged[-1] = (merged[-1][0] * count, stride)
        elif count != 1:
            merged.append((count, stride))
    return tuple(merged)


@record
class Bound:
    """A word is inside if `0 <= start + sum(index * step) < extent`, with a step for each dimension."""

    start: Index
    steps: tuple[int, ...]
    extent: int


@record
class Lookup:
    """Adds `source[element] * stride`. The host refuses a value outside `-extent` to `extent - 1`
    before the run; a negative one counts from the end."""

    source: Param
    element: Index
    stride: int
    extent: int


@record
class Trip:
    """A loop count that is read before the run: `ceil((source[element] + bias) / per)`.

    The host refuses a value outside `least` to `most`, both included.
    """

    source: Param
    least: int
    most: int
    element: int = 0
    bias: int = 0
    per: int = 1

    def __attrs_post_init__(self) -> None:
        if self.per < 1:
            raise KohakuError(f"a trip's `per` is 1 or more, not {self.per}")
        if self.least > self.most:
            raise KohakuError(f"a trip from {self.least} to {self.most} admits no value")
        if self.rounds(self.least) < 1:
            raise KohakuError(f"a trip runs at least once, but the value {self.least} gives no round")

    def rounds(self, value: int) -> int:
        return ceil_div(value + self.bias, self.per)


@record
class Pattern:
    """Words of a tensor. One that is outside a bound reads as zero and is not written."""

    base: Index
    dims: Dims
    bounds: tuple[Bound, ...] = ()
    lookup: Lookup | None = None

    def __attrs_post_init__(self) -> None:
        if len(self.dims) > MAX_DIMS or any(count < 1 for count, _ in self.dims):
            raise KohakuError(f"a pattern has up to {MAX_DIMS} dimensions, none empty, not {self.dims}")
        if any(len(bound.steps) != len(self.dims) for bound in self.bounds):
            raise KohakuError("a bound has one step for each dimension of its pattern")

    @staticmethod
    def run(base: Index, words: int) -> "Pattern":
        """That many consecutive words."""
        return Pattern(base, ((words, 1),))

    @property
    def words(self) -> int:
        return math.prod(count for count, _ in self.dims)

    def addresses(self, counters: Mapping[Op, int]) -> tuple[np.ndarray, np.ndarray | None]:
        """Its words in order, the lookup aside, and which of them are inside the bounds, if it has any."""
        inside = None
        for bound in self.bounds:
            dims = tuple((count, step) for (count, _), step in zip(self.dims, bound.steps, strict=True))
            position = _kept_walk(dims) + value_at(bound.start, counters)
            within = (position >= 0) & (position < bound.extent)
            inside = within if inside is None else inside & within
        return _kept_walk(self.dims) + value_at(self.base, counters), inside


@record
class View:
    """A page of a buffer from a tile on. Pages count from the front of those that are visible."""

    buffer: Fifo
    page: Index = 0
    offset: Index = 0
