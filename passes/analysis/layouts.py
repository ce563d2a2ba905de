"""Facts about layouts: how they pass through views, which axes lie along a word's lanes, and their cost."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.formula import LANES
from kohaku_ir.ir.layout import ABSENT, Layout, LayoutError, Shape
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts import ChannelBias
from kohaku_ir.layouts.bits import Bits
from kohaku_ir.layouts.matrices import Lanes
from kohaku_ir.layouts.views import permuted, reshaped
from kohaku_ir.passes.lowering.progressions import progressions

LaneAxes = tuple[int | None, int | None]
"""The axes that count a word's rows of four lanes, and the lanes within such a row."""

SPREAD = Lanes(None, None)
"""One element to a word: wasteful, but it can be reshaped in any way."""
_MOST_RUNS = 50
_TOLERATED_PADDING = 1.15

remembered = functools.lru_cache(maxsize=8192)


def viewed(view: Op, layout: Layout) -> Layout:
    """The layout of a view whose operand has `layout`."""
    if isinstance(view, tensor.Transpose):
        return permuted(layout, np.argsort(view.perm).tolist())
    return reshaped(layout, view.operands[0].shape, view.shape)


def unviewed(view: Op, layout: Layout) -> Layout:
    """The layout that its operand needs for a view to have `layout`."""
    if isinstance(view, tensor.Transpose):
        return permuted(layout, view.perm)
    return reshaped(layout, view.shape, view.operands[0].shape)


def as_stored(layout: Layout, shape: Shape) -> tuple[Layout, Shape]:
    """The array that the cores read: the value itself, or the numbers that hold its bits."""
    return (layout.inner, layout.folded(shape)) if isinstance(layout, Bits) else (layout, shape)


@remembered
def has_offsets(layout: Layout, shape: Shape) -> bool:
    """Whether the machine can find elements in it. Other layouts are for the host to pack."""
    try:
        layout.offsets(shape)
    except LayoutError:
        return False
    return layout.dtype == "fp16"


@remembered
def is_addressable(layout: Layout, shape: Shape) -> bool:
    """Whether each axis decides a part of an element's word and a part of its lane, as the cores need.

    In `Flat`, rows that are not whole words break this: where a row starts decides its words.
    """
    return (
        has_offsets(layout, shape)
        and sum(int((t % LANES).max(initial=0)) for t in layout.offsets(shape)) < LANES
    )


@remembered
def is_regular(layout: Layout, shape: Shape) -> bool:
    """Whether the cores can walk it in few loops. Merged axes whose sizes do not divide words cannot."""
    return is_addressable(layout, shape) and all(map(_has_few_runs, layout.offsets(shape)))


def _has_few_runs(table: np.ndarray) -> bool:
    by_shape: dict[bytes, list[tuple[int]]] = {}
    for start in range(0, len(table), LANES):
        group = table[start : start + LANES]
        first = int(group.min()) // LANES
        by_shape.setdefault((group - first * LANES).tobytes(), []).append((first,))
        if len(by_shape) > _MOST_RUNS:
            return False
    return sum(len(progressions(starts)) for starts in by_shape.values()) <= _MOST_RUNS


@remembered
def has_every_element(layout: Layout, shape: Shape) -> bool:
    """Whether the cores can write any array in it. Some layouts leave out what they know to be zero."""
    if layout.has_signs or not has_offsets(layout, shape):
        return False
    return all(table.min(initial=0) > ABSENT // 2 for table in layout.offsets(shape))


def is_writable(layout: Layout, shape: Shape) -> bool:
    return is_regular(layout, shape) and has_every_element(layout, shape)


@remembered
def lane_axes(layout: Layout, shape: Shape) -> LaneAxes:
    high = low = None
    for axis, table in enumerate(layout.offsets(shape)):
        moved = (table ^ table[:1]) % LANES
        if (moved // 4).any():
            high = axis
        if (moved % 4).any():
            low = axis
    return high, low


@remembered
def has_lanes(layout: Layout, shape: Shape, lanes: LaneAxes) -> bool:
    """Whether every element is in the lane that it has in `Lanes`. A gradient's phases break that."""
    return is_addressable(layout, shape) and all(
        np.array_equal(own % LANES, plain % LANES)
        for own, plain in zip(layout.offsets(shape), Lanes(*lanes).offsets(shape), strict=True)
    )


@remembered
def used_words(layout: Layout, shape: Shape) -> int:
    """The words that hold any element."""
    tables = (table[table > ABSENT // 2] for table in layout.offsets(shape))
    return math.prod(len(np.unique(table // LANES)) for table in tables)


def lanes_avoid(layout: Layout, shape: Shape, axes: Sequence[int]) -> bool:
    return not axes or not any((layout.offsets(shape)[axis] % LANES).any() for axis in axes)


def compact(shape: Shape, avoid: Sequence[int] = (), others: Sequence[Lanes] = ()) -> Lanes:
    """The smallest of `others` and of the layouts with 16 neighbours to a word; channels first for images."""
    axes = [axis for axis in reversed(range(len(shape))) if axis not in avoid and shape[axis] > 1]
    axes.sort(key=lambda axis: len(shape) != 4 or axis != 1)
    options = [*others, *(Lanes(axis, axis) for axis in axes), SPREAD]
    least = min(layout.elements(shape) for layout in options)
    return next(layout for layout in options if layout.elements(shape) <= _TOLERATED_PADDING * least)


def broadcast_lanes(lanes: LaneAxes, rank: int, operand: Shape) -> LaneAxes:
    """The lanes of a result of that rank, as axes of an operand that is broadcast to it."""
    extra = rank - len(operand)
    high, low = (
        axis - extra if axis is not None and axis >= extra and operand[axis - extra] > 1 else None
        for axis in lanes
    )
    return high, low


def beside(lanes: LaneAxes, shape: Shape, operand: Shape) -> Layout:
    """How the host should pack an operand that is broadcast to a result with those lanes and that shape."""
    own = broadcast_lanes(lanes, len(shape), operand)
    if len(operand) == 1 and own == (None, 0):
        return ChannelBias(1)
    return Lanes(*own) if math.prod(operand) < math.prod(shape) else compact(operand, others=[Lanes(*own)])
