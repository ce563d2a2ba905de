"""Builds max-pools."""

import math

import attrs
import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.dialects.tensor.pooling import Windows, pooled_axes, pooled_shape
from kohaku_ir.frontends.builder.shapes import ShapeBuilder
from kohaku_ir.ir.op import Op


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
