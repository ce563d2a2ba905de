"""Which entries of a gate's operands make each entry of its result.

Eight words of a shuffled result hold 32 channels of four pixels. Read as an entry and multiplied by a
selector, they become an entry that has each of those pixels in whatever lane the selector says.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kohaku_ir.ir.layout import ABSENT, Layout, Shape
from kohaku_ir.layouts.convolution import columns_of
from kohaku_ir.machine.mxfp7 import BLOCK, LANES
from kohaku_ir.passes.analysis.layouts import has_every_element, has_offsets, remembered
from kohaku_ir.support.integers import ceil_div

ENTRY = LANES * BLOCK
_WORD = 16

LaneMap = tuple[int, ...]
"""For each lane of the result, the pixel of the operand's entry that it takes, or -1."""


class Term(NamedTuple):
    """One GEMM's share of some entries of the result."""

    operand: int
    lanes: LaneMap
    entries: np.ndarray


class Run(NamedTuple):
    """Consecutive entries of the result that are made alike. One without terms is zero."""

    first: int
    length: int
    terms: list[Term]


def _is_by_entries(layout: Layout, shape: Shape, channels: np.ndarray, lane_bits: int) -> bool:
    """Whether 32 channels of a pixel lie in one entry at these places, and pixels differ in those bits."""
    if len(shape) != 4 or not has_offsets(layout, shape):
        return False
    images, own, *others = layout.offsets(shape)
    expected = own[::BLOCK].repeat(BLOCK)[: len(own)] // ENTRY * ENTRY + np.resize(channels, len(own))
    return np.array_equal(own, expected) and not any(
        (t % ENTRY & ~lane_bits).any() for t in (images, *others)
    )


@remembered
def is_source(layout: Layout, shape: Shape) -> bool:
    columns = columns_of(BLOCK, shuffled=True)
    return _is_by_entries(layout, shape, columns // 4 * _WORD + columns % 4, 0b1100)


@remembered
def is_target(layout: Layout, shape: Shape) -> bool:
    return _is_by_entries(layout, shape, np.arange(BLOCK), 3 * BLOCK) and has_every_element(layout, shape)


@remembered
def reading_guess(source: Layout, target: Layout, shape: Shape) -> tuple[int, int]:
    """About how many of the source's entries make one of the target's, and how far apart a run takes them."""
    (images, _, *pixels), (own_images, _, *own_pixels) = source.offsets(shape), target.offsets(shape)
    pairs = zip((images, *pixels), (own_images, *own_pixels), strict=True)
    keeps_lanes = all(np.array_equal(read % _WORD // 4, written % ENTRY // BLOCK) for read, written in pairs)
    order = np.argsort(own_pixels[1])[:: 1 if not (own_pixels[1] % ENTRY).any() else LANES]
    steps = np.diff(pixels[1][order[:2]] // ENTRY)
    return 1 if keeps_lanes else LANES, int(abs(steps).max(initial=1))


def _places(layout: Layout, shape: Shape) -> np.ndarray:
    """Of the first of each 32 channels."""
    images, channels, *others = layout.offsets(shape)
    return functools.reduce(np.add.outer, (images, channels[::BLOCK], *others)).reshape(-1)


def runs_of(target: Layout, shape: Shape, sources: Sequence[tuple[Layout, int]], zeros: bool) -> list[Run]:
    """Each source is a layout and the entry from which it counts. With `zeros`, the padding has runs too."""
    homes = _places(target, shape) // BLOCK
    element: np.ndarray = np.full(LANES * ceil_div(target.elements(shape), ENTRY), -1)
    element[homes] = np.arange(len(homes))
    originals, copies = (words * _WORD // BLOCK for words in target.copies(shape))
    element[copies] = element[originals]
    element = element.reshape(-1, LANES)
    entries, pixels, leaders = [], [], []
    for layout, first in sources:
        places = np.where(element < 0, ABSENT, _places(layout, shape)[element])
        is_there = places >= 0
        entries.append(np.where(is_there, first + places // ENTRY, -1))
        pixels.append(np.where(is_there, places % _WORD // 4, -1))
        # Lanes that come from one entry share a GEMM, which the first of them stands for.
        is_same = entries[-1][:, :, None] == entries[-1][:, None, :]
        leaders.append(np.where(is_there, is_same.argmax(2), -1))
    is_used = element.max(1) >= 0
    keys = np.column_stack([is_used, *pixels, *leaders])
    starts = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]).any(1))).tolist()
    runs = []
    for start, end in zip(starts, [*starts[1:], len(keys)], strict=True):
        if zeros or is_used[start]:
            terms = [
                Term(
                    k,
                    tuple(np.where(leader[start] == lane, pixels[k][start], -1).tolist()),
                    entries[k][start:end, lane],
                )
                for k, leader in enumerate(leaders)
                for lane in range(LANES)
                if leader[start, lane] == lane
            ]
            runs.append(Run(start, end - start, terms))
    return runs


def selector(lanes: LaneMap, factor: float) -> np.ndarray:
    """Eight entries for side B. Number `2p + h` makes half `h` of lane `p` of the result."""
    entries = np.zeros((LANES, 2, LANES, BLOCK), np.float32)
    columns = np.arange(LANES)
    for lane, pixel in enumerate(lanes):
        for half in range(2) if pixel >= 0 else ():
            entries[lane, half, columns, _WORD * half + 4 * pixel + columns] = factor
    return entries.reshape(-1, LANES, BLOCK)
