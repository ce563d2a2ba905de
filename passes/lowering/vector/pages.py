"""Where the words of a batch of groups lie in a core's L1, and the transfers that put them there."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from kohaku_ir.dialects.choreo.access import MAX_DIMS, Dims, simplest, walk
from kohaku_ir.passes.lowering.progressions import Progression, progressions

Word = tuple[int, ...]


class PageTransfer(NamedTuple):
    start: int
    dims: Dims
    offset: int


class Page(NamedTuple):
    words: int
    transfers: list[PageTransfer]
    places: dict[Word, tuple[int, tuple[int, ...]]]
    """For each word of the first group, its offset in the page and its stride along each loop."""


class _Dim(NamedTuple):
    size: int
    stride: int
    loop: int | None = None
    """The loop that steps along it, `pace` places at a time."""
    pace: int = 1


class Footprint:
    """The words of one tensor that a group touches, as blocks of evenly spaced ones."""

    def __init__(self, words: Sequence[Word], loops: Sequence[tuple[int, int]], overlap: bool) -> None:
        """A loop is an axis and a stride. With `overlap`, words that neighbours share are moved once."""
        self._words, self._loops, self._overlap = set(words), loops, overlap
        along = [progressions((word,) for word in sorted(set(column))) for column in zip(*words, strict=True)]
        self._blocks = list(itertools.product(*along))
        self.shapes = math.prod(len({piece.loops for piece in pieces}) for pieces in along)
        """Blocks of one shape have the same strides in a page, and so can share a descriptor."""
        self._costs: dict[tuple[tuple[int, ...], int], tuple[int, int]] = {}
        self._pages: dict[tuple[int, ...], Page] = {}

    def cost(self, batch: Sequence[int], longest_stride: int) -> tuple[int, int]:
        """The words of the page, and the walks that a core needs for them."""
        key = tuple(batch), longest_stride
        if key not in self._costs:
            self._costs[key] = self._cost(*key)
        return self._costs[key]

    def _cost(self, batch: Sequence[int], longest_stride: int) -> tuple[int, int]:
        words = walks = 0
        for block in self._blocks:
            dims = [dim for axis in self._dims(block, batch) for dim in axis]
            words += math.prod(dim.size for dim in dims)
            walks += math.prod(dim.size for dim in dims if abs(dim.stride) > longest_stride)
        return words, walks

    def run(self, batch: Sequence[int]) -> int:
        """How many consecutive words the first block's transfer moves at a time."""
        dims = [dim for axis in self._dims(self._blocks[0], batch) for dim in axis]
        run = 1
        for dim in sorted(dims, key=lambda dim: abs(dim.stride)):
            if dim.stride != run:
                break
            run *= dim.size
        return run

    def page(self, batch: tuple[int, ...]) -> Page:
        if batch not in self._pages:
            self._pages[batch] = self._page(batch)
        return self._pages[batch]

    def _page(self, batch: Sequence[int]) -> Page:
        transfers, places, size = [], {}, 0
        for block in self._blocks:
            by_axis = self._dims(block, batch)
            order = sorted(
                ((axis, level) for axis, dims in enumerate(by_axis) for level in range(len(dims))),
                key=lambda at: -abs(by_axis[at[0]][at[1]].stride),
            )
            dims = [by_axis[axis][level] for axis, level in order]
            pitch = {at: math.prod(dim.size for dim in dims[k + 1 :]) for k, at in enumerate(order)}
            strides = [0] * len(batch)
            for at, dim in zip(order, dims, strict=True):
                if dim.loop is not None:
                    strides[dim.loop] = dim.pace * pitch[at]
            members = [
                [
                    (
                        cast(int, piece.at(index)[0]),
                        sum(i * pitch[axis, level] for level, i in enumerate(index)),
                    )
                    for index in itertools.product(*map(range, piece.counts))
                ]
                for axis, piece in enumerate(block)
            ]
            for chosen in itertools.product(*members):
                word = tuple(part for part, _ in chosen)
                if word in self._words:
                    places[word] = (size + sum(offset for _, offset in chosen), tuple(strides))
            start = sum(piece.start[0] for piece in block)
            transfers += _transfers(start, simplest(tuple(dim[:2] for dim in dims)), size)
            size += math.prod(dim.size for dim in dims)
        return Page(size, transfers, places)

    def _dims(self, block: Sequence[Progression], batch: Sequence[int]) -> list[list[_Dim]]:
        """For each axis, the levels of its piece and then those of the batch."""
        by_axis = [[_Dim(count, step[0]) for count, step in piece.loops] for piece in block]
        levels = [len(dims) for dims in by_axis]
        for number in reversed(range(len(batch))):
            axis, stride = self._loops[number]
            if batch[number] == 1 or stride == 0:
                continue
            dims = by_axis[axis]
            own = dims[0] if levels[axis] == 1 and dims[0].loop is None and self._overlap else None
            if own and stride % own.stride == 0 and 0 < stride // own.stride < own.size:
                pace = stride // own.stride
                dims[0] = _Dim(own.size + (batch[number] - 1) * pace, own.stride, number, pace)
            else:
                dims.append(_Dim(batch[number], stride, number))
        return by_axis


def _transfers(start: int, dims: Dims, offset: int) -> list[PageTransfer]:
    outer, inner = dims[:-MAX_DIMS], dims[-MAX_DIMS:]
    each = math.prod(count for count, _ in inner)
    return [
        PageTransfer(start + shift, inner, offset + k * each) for k, shift in enumerate(walk(outer).tolist())
    ]
