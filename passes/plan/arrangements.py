"""Which layout suits a value, going by its neighbours, and how layouts pass through views."""

import math
from collections.abc import Sequence

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.relayout import Relayout
from kohaku_ir.dialects.tensor.known import index_values
from kohaku_ir.dialects.tensor.pooling import pooled_axes
from kohaku_ir.formula import LANES
from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts import ChannelBias, LayoutError
from kohaku_ir.layouts.matrices import Lanes
from kohaku_ir.layouts.views import permuted, reshaped
from kohaku_ir.module import Module
from kohaku_ir.passes.lowering.progressions import progressions
from kohaku_ir.passes.lowering.vector.ops import POOL_GRADIENTS, lane_axes

VIEWS = (tensor.Reshape, tensor.Transpose)
SPREAD = Lanes(None, None)
"""One element to a word: wasteful, but it can be reshaped in any way."""
_MOST_RUNS = 50


def host_packed_values(module: Module) -> dict[Op, None]:
    """What the host has before the run, and so can pack in any order."""
    host_packed = index_values(module.body)
    for op in module.body:
        if isinstance(op, tensor.Input | tensor.Constant) or (
            isinstance(op, (*VIEWS, Relayout)) and op.value in host_packed
        ):
            host_packed[op] = None
    return host_packed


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


def is_regular(layout: Layout, shape: Shape) -> bool:
    """Whether the cores can walk it in few loops. Merged axes whose sizes do not divide words cannot."""
    try:
        tables = layout.offsets(shape)
    except LayoutError:
        return False
    for table in tables:
        by_shape: dict[bytes, list[tuple[int]]] = {}
        for start in range(0, len(table), LANES):
            cell = table[start : start + LANES]
            first = int(cell.min()) // LANES
            by_shape.setdefault((cell - first * LANES).tobytes(), []).append((first,))
        if (
            len(by_shape) > _MOST_RUNS
            or sum(len(progressions(starts)) for starts in by_shape.values()) > _MOST_RUNS
        ):
            return False
    return True


def compact(shape: Shape, avoid: Sequence[int] = (), others: Sequence[Lanes] = ()) -> Lanes:
    """The smallest of `others` and of the layouts with 16 neighbours to a word; channels first for images."""
    axes = [axis for axis in reversed(range(len(shape))) if axis not in avoid and shape[axis] > 1]
    axes.sort(key=lambda axis: len(shape) != 4 or axis != 1)
    options = [*others, *(Lanes(axis, axis) for axis in axes), SPREAD]
    least = min(layout.elements(shape) for layout in options)
    return next(layout for layout in options if layout.elements(shape) <= 1.15 * least)


def busy_axes(core: Op) -> list[int]:
    """The axes that must not lie along the lanes of an op's result."""
    if isinstance(core, (tensor.Pool, *POOL_GRADIENTS)):
        return pooled_axes(core.windows)
    if isinstance(core, tensor.Gather):
        return list(range(core.axis, core.axis + len(core.indices.shape)))
    return []


def lanes_avoid(layout: Layout, shape: Shape, axes: Sequence[int]) -> bool:
    tables = layout.offsets(shape)
    return not any((tables[axis] % LANES).any() for axis in axes)


def like(value: Op, shape: Shape, avoid: Sequence[int] = ()) -> Lanes:
    """A layout for `shape` whose lanes lie as the value's do, if that wastes little."""
    layout = value.tensor_type.layout
    assert layout is not None
    high, low = lane_axes(layout, value.shape)
    if len(layout.repeats) > 1 and value.shape == shape and not avoid:
        return Lanes(high, low)
    same = [] if low is None or high is None or {high, low} & set(avoid) else [Lanes(high, low)]
    # Pools and convolutions both want an image's channels along the lanes.
    first = [Lanes(1, 1)] if len(shape) == 4 and low == 1 and 1 not in avoid else []
    return compact(shape, avoid, first + same)


def beside(layout: Layout, shape: Shape, operand: Shape) -> Layout:
    """How the host should pack an operand that is broadcast to a result of that layout and shape."""
    extra = len(shape) - len(operand)
    high, low = (
        axis - extra if axis is not None and axis >= extra and operand[axis - extra] > 1 else None
        for axis in lane_axes(layout, shape)
    )
    if len(operand) == 1 and (high, low) == (None, 0):
        return ChannelBias(1)
    lanes = Lanes(high, low)
    return lanes if math.prod(operand) < math.prod(shape) else compact(operand, others=[lanes])
