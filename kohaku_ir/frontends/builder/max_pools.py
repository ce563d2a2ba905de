"""Builds max-pools."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor import Shape, Window, dtype_of
from kohaku_ir.dialects.tensor.pooling import Windows, pooled_axes, pooled_shape
from kohaku_ir.frontends.builder.shapes import ShapeBuilder
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.integers import ceil_div


def max_pool(b: ShapeBuilder, x: Op, windows: Windows) -> Op:
    if dtype_of(x) != "float32":
        return _of_integers(b, x, windows)
    # The pool takes over padding with minus infinity, which the machine cannot store.
    while isinstance(x, tensor.Concat) and len(x.inputs) == 3:
        (before, inner, after), axis = x.inputs, x.axis
        if not (_is_minus_infinity(before) and _is_minus_infinity(after)):
            break
        window, extent = windows[axis], inner.shape[axis]
        pad = (window.pad[0] + before.shape[axis], window.pad[1] + after.shape[axis])
        wider = attrs.evolve(window, pad=pad)
        if wider.count(extent) != window.count(x.shape[axis]) or not wider.divisors(extent, False).all():
            break
        x, windows = inner, (*windows[:axis], wider, *windows[axis + 1 :])
    return b.emit(tensor.MaxPool(x, windows))


def max_pool_indices(b: ShapeBuilder, x: Op, windows: Windows, steps: Sequence[int]) -> Op:
    """Where each window's first maximum lies in x: the sum of its coordinates, each times its axis's step."""
    sizes, indices = tuple(window.size for window in windows), b.constant(0)
    winners = b.cast(b.emit(tensor.MaxPoolArgmax(b.cast(x, float), windows)), "int64")
    # The clamp changes nothing, but tells the passes how large the integers can be.
    winners = b.clamp(winners, 0, math.prod(sizes) - 1)
    for axis, (window, step, later) in enumerate(zip(windows, steps, row_major_steps(sizes), strict=True)):
        if step:
            tap = b.remainder(b.floor_divide(winners, later), window.size)
            starts = window.positions(x.shape[axis])[:, 0].reshape(-1, *(1,) * (len(x.shape) - 1 - axis))
            indices = b.add(b.add(indices, starts * step), b.mul(tap, window.dilation * step))
    return b.broadcast_to(indices, winners.shape)


def row_major_steps(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def adaptive_bins(extent: int, count: int) -> list[range]:
    return [range(i * extent // count, ceil_div((i + 1) * extent, count)) for i in range(count)]


def adaptive_max_pool(b: ShapeBuilder, x: Op, counts: Shape) -> Op:
    return max_pool(b, *_in_even_bins(b, x, counts))


def adaptive_max_pool_indices(b: ShapeBuilder, x: Op, counts: Shape) -> Op:
    """Where each bin's first maximum lies among the pooled axes of x, in row-major order."""
    pooled = x.shape[-len(counts) :]
    places, _ = _in_even_bins(b, b.constant(np.arange(math.prod(pooled)).reshape(pooled)), counts)
    steps = (0,) * (len(x.shape) - len(counts)) + row_major_steps(places.shape)
    return b.index_select(b.flatten(places), 0, max_pool_indices(b, *_in_even_bins(b, x, counts), steps))


def _in_even_bins(b: ShapeBuilder, x: Op, counts: Shape) -> tuple[Op, Windows]:
    """x with its bins one after another, where a short one repeats its last element; and their windows."""
    windows = [Window()] * len(x.shape)
    for axis, count in enumerate(counts, -len(counts)):
        if not x.shape[axis]:
            raise KohakuError(f"cannot pool {x.shape} to {counts}")
        bins = adaptive_bins(x.shape[axis], count)
        size = max(map(len, bins))
        if x.shape[axis] % count:
            x = b.index_select(x, axis, [min(each.start + i, each[-1]) for each in bins for i in range(size)])
        windows[axis] = Window(size, size)
    return x, tuple(windows)


def _of_integers(b: ShapeBuilder, x: Op, windows: Windows) -> Op:
    """`tensor.max_pool` takes floats, which would round them."""
    pooled_shape(x.shape, windows)
    for axis in pooled_axes(windows):
        taps = windows[axis].positions(x.shape[axis])
        is_inside = (taps >= 0) & (taps < x.shape[axis])
        # A tap on padding reads one of its window's other elements once more.
        taps = np.where(is_inside, taps, (taps * is_inside).max(1, keepdims=True))
        x = b.amax(b.index_select(x, axis, taps), axis + 1)
    return x


def _is_minus_infinity(value: Op) -> bool:
    while isinstance(value, tensor.BroadcastTo | tensor.Reshape):
        value = value.value
    return isinstance(value, tensor.Constant) and bool((value.data.array == -math.inf).all())
