"""Rewrites a pool, or its gradient, whose kernel would be too long as several with smaller windows."""

import functools
import math

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor import Shape, Window
from kohaku_ir.dialects.tensor.pooling import Windowed, Windows, pooled_axes
from kohaku_ir.ir.op import Op

_MOST_TAPS = 32
_MOST_IN_A_ROW = 16
MOST_CONTENDERS = 9
"""Finding a window's winner keeps more in registers than finding its maximum does."""
_MOST_WORK = 100
"""Taps, summed over the kernels that the borders need."""
_BLOCKS = 8


@functools.singledispatch
def split_pool(op: Windowed) -> Op | None:
    """The same value from smaller pools, which may need splitting in turn. None if it is small enough."""
    return None


@split_pool.register
def _pool(op: tensor.MaxPool | tensor.AvgPool) -> Op | None:
    if not _is_large(op):
        return None
    value, moving = op.value, pooled_axes(op.windows)
    whole = [a for a in moving if op.windows[a].size == value.shape[a] and not any(op.windows[a].pad)]
    if whole:
        reduction = tensor.ReduceMax if isinstance(op, tensor.MaxPool) else tensor.ReduceMean
        value = reduction(value, tuple(whole), keepdims=True)
        stages = [_only(op.windows, axis) for axis in moving if axis not in whole]
    elif len(moving) > 1:
        stages = [_only(op.windows, axis) for axis in moving]
    elif isinstance(op, tensor.MaxPool):
        stages = _in_blocks(op.windows, value.shape)
    else:
        (axis,) = moving
        window, extent = op.windows[axis], value.shape[axis]
        padded = _padded(value, axis, window.pad[0], _overhang(window, extent))
        return _sum(padded, axis, window, _divisors(op, value.shape))
    for windows in stages:
        value = op.copy({op.value: value}, windows=windows, type=None)
    return value if stages or whole else None


@split_pool.register
def _max_gradient(op: tensor.MaxPoolGrad) -> Op | None:
    """A window's first maximum is the first one in the first row, or block, that has it."""
    winners, moving = op.winners, pooled_axes(op.windows)
    if not isinstance(winners, tensor.MaxPoolArgmax) or winners.windows != op.windows:
        return None
    if math.prod(window.size for window in op.windows) <= MOST_CONTENDERS:
        return None
    by_axis = [_only(op.windows, axis) for axis in reversed(moving)]
    value, d, found = winners.value, op.d, []
    for windows in by_axis if len(moving) > 1 else _in_blocks(op.windows, op.shape):
        found.append(tensor.MaxPoolArgmax(value, windows))
        value = tensor.MaxPool(value, windows)
    for each in reversed(found):
        d = tensor.MaxPoolGrad(d, each, each.windows, each.value.shape)
    return d if found else None


@split_pool.register
def _mean_gradient(op: tensor.AvgPoolGrad) -> Op | None:
    if not _is_large(op):
        return None
    d, moving = op.d, pooled_axes(op.windows)
    if len(moving) > 1:
        for axis in moving:
            shape = (*d.shape[:axis], op.shape[axis], *d.shape[axis + 1 :])
            d = tensor.AvgPoolGrad(d, _only(op.windows, axis), op.count_pad, shape)
        return d
    # With each share at the start of its window, an element is the sum of those within a window before it.
    (axis,) = moving
    window, extent = op.windows[axis], op.shape[axis]
    span, last = (window.size - 1) * window.dilation, (d.shape[axis] - 1) * window.stride
    shares = tensor.Mul(d, tensor.constant(window.size / _divisors(op, op.shape)))
    spread = _padded(shares, axis, span, max(0, window.pad[0] + extent - 1 - last), window.stride - 1)
    needed = tensor.Slice.along(spread, axis, range(window.pad[0], window.pad[0] + extent + span))
    return _sum(needed, axis, Window(window.size, dilation=window.dilation), np.array(window.size))


def _is_large(op: Windowed) -> bool:
    present = [op.index_map(0)[axis] >= 0 for axis in pooled_axes(op.windows)]
    taps = math.prod(int(each.sum(1).max()) for each in present)
    if math.prod(window.size for window in op.windows) > _MOST_TAPS:
        return True
    if len(present) == 1:
        return taps > _MOST_IN_A_ROW
    kernels = math.prod(len(np.unique(each, axis=0)) for each in present)
    return taps > _MOST_TAPS or taps * kernels > _MOST_WORK


def _only(windows: Windows, axis: int, window: Window | None = None) -> Windows:
    return tuple((window or own) if other == axis else Window() for other, own in enumerate(windows))


def _overhang(window: Window, extent: int) -> int:
    """How far the last window reaches past the axis."""
    return max(0, int(window.positions(extent)[-1, -1]) + 1 - extent)


def _in_blocks(windows: Windows, shape: Shape) -> list[Windows]:
    """A long maximum as that of a few blocks' maxima. The blocks may overlap, so they cover any size."""
    (axis,) = pooled_axes(windows)
    window, extent = windows[axis], shape[axis]
    if extent < window.dilation:
        return []  # a block could lie between the elements
    blocks = min(_BLOCKS, math.isqrt(window.size))
    spacing = window.size // blocks
    size = window.size - (blocks - 1) * spacing
    pads = window.pad[0], _overhang(window, extent)
    # No block is nothing but padding. The outer window's own padding stands for those that would be.
    inner = tuple(min(pad, (size - 1) * window.dilation) for pad in pads)
    outer = tuple(pad - taken for pad, taken in zip(pads, inner, strict=True))
    return [
        _only(windows, axis, Window(size, 1, inner, window.dilation)),
        _only(windows, axis, Window(blocks, window.stride, outer, spacing * window.dilation)),
    ]


def _sum(value: Op, axis: int, window: Window, divisors: np.ndarray) -> Op:
    """The sums of a long window over `divisors`, from means of blocks. The value is padded already."""
    size, step, dilation = window.size, window.stride, window.dilation
    blocks = min(_BLOCKS, math.isqrt(size))
    each, rest = divmod(size, blocks)
    count = (value.shape[axis] - (size - 1) * dilation - 1) // step + 1

    def mean(of: Op, first: int, own: Window) -> Op:
        end = first + (count - 1) * step + (own.size - 1) * own.dilation + 1
        part = of if (first, end) == (0, of.shape[axis]) else tensor.Slice.along(of, axis, range(first, end))
        return tensor.AvgPool(part, _only((own,) * len(of.shape), axis))

    inner = tensor.AvgPool(value, _only((Window(each, dilation=dilation),) * len(value.shape), axis))
    total: Op = mean(inner, 0, Window(blocks, step, dilation=each * dilation))
    total = tensor.Mul(total, tensor.constant((size - rest) / divisors))
    if rest:
        tail = mean(value, (size - rest) * dilation, Window(rest, step, dilation=dilation))
        total = tensor.Add(total, tensor.Mul(tail, tensor.constant(rest / divisors)))
    return total


def _padded(value: Op, axis: int, before: int, after: int, interior: int = 0) -> Op:
    sizes = [
        tuple(size if other == axis else 0 for other in range(len(value.shape)))
        for size in (before, after, interior)
    ]
    return tensor.Pad(value, *sizes) if before or after or interior else value


def _divisors(op: tensor.AvgPool | tensor.AvgPoolGrad, shape: Shape) -> np.ndarray:
    """Of a mean along one axis, in a shape that broadcasts."""
    (axis,) = pooled_axes(op.windows)
    counts = np.maximum(op.windows[axis].divisors(shape[axis], op.count_pad), 1)
    return counts.reshape(-1, *[1] * (len(shape) - axis - 1))
