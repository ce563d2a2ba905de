"""Positions as results, reading and writing at positions, and running sums and products."""

from collections.abc import Callable
from typing import Any, get_args

import numpy as np

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.dialects.tensor.indexing import ArgSort, Combine, GatherAlong, Scatter, resized
from kohaku_ir.frontends.builder.core import Axes, Operand, axes_of, axis_of, whole
from kohaku_ir.frontends.builder.shapes import ShapeBuilder
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError, unknown


class IndexBuilder(ShapeBuilder):
    def argmax(self, x: Operand, dim: int | None = None, keepdim: bool = False) -> Op:
        """The position of the first maximum, as int64. Without `dim` it counts through all elements."""
        x = self._value(x)
        rows = self.flatten(x) if dim is None or not x.shape else x
        axis = axis_of(dim or 0, len(rows.shape))
        if not rows.shape[axis]:
            raise KohakuError("an empty axis has no largest or smallest element")
        first = self.emit(ArgSort(rows, axis, 1, descending=True))
        if dim is None or not x.shape:
            return self.reshape(first, (1,) * len(x.shape) if keepdim else ())
        return first if keepdim else self.squeeze(first, axis)

    def argmin(self, x: Operand, dim: int | None = None, keepdim: bool = False) -> Op:
        """The position of the first minimum."""
        return self.argmax(self._in_reverse_order(self._value(x)), dim, keepdim)

    def topk(self, x: Operand, k: int, dim: int = -1, largest: bool = True) -> tuple[Op, Op]:
        """The k largest or smallest elements in order, and their positions. Equal ones keep their order."""
        x = self._value(x)
        rows = self.reshape(x, x.shape or (1,))
        axis = axis_of(dim, len(rows.shape))
        positions = self.emit(ArgSort(rows, axis, whole(k, "k"), bool(largest)))
        values = self.emit(GatherAlong(rows, positions, axis))
        return (values, positions) if x.shape else (self.reshape(values, ()), self.reshape(positions, ()))

    def sort(self, x: Operand, dim: int = -1, descending: bool = False) -> tuple[Op, Op]:
        """All elements in order, and their positions. The sort is stable."""
        x = self._value(x)
        shape = x.shape or (1,)
        return self.topk(x, shape[axis_of(dim, len(shape))], dim, descending)

    def one_hot(self, indices: Operand, num_classes: int) -> Op:
        """As int64, with a new last axis. An index that names no class gives a row of zeros."""
        if whole(num_classes, "the number of classes") < 0:
            raise KohakuError("one_hot needs the number of classes, since no shape may depend on data")
        return self.cast(self.eq(self.unsqueeze(indices, -1), np.arange(num_classes)), "int64")

    def gather(self, x: Operand, dim: int, index: Operand) -> Op:
        """`x[i, index[i, j]]` for `dim=1`. The index may be shorter than x on the other axes."""
        x, index = self._value(x), self._value(index)
        axis = axis_of(dim, len(x.shape))
        return self.emit(GatherAlong(self._corner(x, index, axis), index, axis))

    def scatter(self, x: Operand, dim: int, index: Operand, src: Operand, reduce: Any = "replace") -> Op:
        """x with `src[i, j]` at `[i, index[i, j]]` for `dim=1`. `reduce` may be add, mul, max or min."""
        x, index, src = self._value(x), self._value(index), self._value(src)
        axis = axis_of(dim, len(x.shape))
        src = self._corner(src, index, None) if src.shape else src
        # A short index leaves the rest of x alone: each axis in turn is cut, and joined again afterwards.
        rests = []
        for other, size in enumerate(self._corner(x, index, axis).shape):
            if size < x.shape[other]:
                x, rest = self.split(x, [size, x.shape[other] - size], other)
                rests.append((other, rest))
        x = self._scatter(x, axis, index, src, reduce)
        for other, rest in reversed(rests):
            x = self.cat([x, rest], other)
        return x

    def index_put(self, x: Operand, dim: int, index: Operand, src: Operand, reduce: Any = "replace") -> Op:
        """The reverse of `index_select`: x with src's slices at the index. `reduce` is as in `scatter`."""
        x, index = self._value(x), self._value(index)
        axis, count = axis_of(dim, len(x.shape)), index.tensor_type.size
        src = self.broadcast_to(src, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
        rows = self.reshape(index, resized((1,) * len(x.shape), axis, count))
        return self._scatter(x, axis, rows, self.reshape(src, resized(x.shape, axis, count)), reduce)

    def unfold(self, x: Operand, dimension: int, size: int, step: int) -> Op:
        """Windows of that size along an axis, every `step` elements. Their elements are a new last axis."""
        x = self._value(x)
        rows = self.reshape(x, x.shape or (1,))
        axis = axis_of(dimension, len(rows.shape))
        if not 0 <= whole(size, "a size") <= rows.shape[axis] or whole(step, "a step") < 1:
            raise KohakuError(f"an axis of {rows.shape[axis]} has no windows of {size} in steps of {step}")
        starts = np.arange(0, rows.shape[axis] - size + 1, step)
        windows = self.index_select(rows, axis, np.add.outer(starts, np.arange(size)))
        order = [other for other in range(len(windows.shape)) if other != axis + 1]
        return self.permute(windows, [*order, axis + 1]) if x.shape else self.select(windows, 0, 0)

    def diagonal(self, x: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Op:
        """The elements `[i, i + offset]` of two axes, as a new last axis."""
        x = self._value(x)
        rest = sorted(set(range(len(x.shape))) - set(axes_of([dim1, dim2], len(x.shape))))
        matrices = self.permute(x, [*rest, dim1, dim2])
        places = np.diagonal(np.arange(np.prod(matrices.shape[-2:])).reshape(matrices.shape[-2:]), offset)
        return self.index_select(self.flatten(matrices, -2), -1, places)

    def cumsum(self, x: Operand, dim: int) -> Op:
        return self._running(self._summand(x), dim, self.add, 0)

    def cumprod(self, x: Operand, dim: int) -> Op:
        return self._running(self._summand(x), dim, self.mul, 1)

    def prod(self, x: Operand, dim: Axes | None = None, keepdim: bool = False) -> Op:
        x = self._summand(x)
        axes = axes_of(dim, len(x.shape) or 1)
        for axis in axes if x.shape else ():
            while x.shape[axis] != 1:
                # The halves are multiplied, with a one beside the shorter.
                half = max((x.shape[axis] + 1) // 2, 1)
                x = self._pad_axis(x, axis, 0, 2 * half - x.shape[axis], 1)
                x = self.mul(*self.split(x, half, axis))
        return x if keepdim else self.squeeze(x, axes)

    def _running(self, x: Op, dim: int, combine: Callable[[Op, Op], Op], neutral: Operand) -> Op:
        """Each element combined with all before it, in as many steps as the axis's length has bits."""
        shape = x.shape or (1,)
        axis = axis_of(dim, len(shape))
        for power in range(max(shape[axis] - 1, 0).bit_length()):
            x = combine(self._pad_axis(x, axis, 1 << power, -(1 << power), neutral), x)
        return x

    def _pad_axis(self, x: Op, axis: int, before: int, after: int, value: Operand) -> Op:
        amounts = (0, 0) * (len(x.shape) - 1 - axis) + (before, after)
        return self.pad(x, amounts, value=value) if before or after else x

    def _corner(self, x: Op, index: Op, axis: int | None) -> Op:
        """x cut to the index's size, on all axes but one."""
        sizes = list(enumerate(index.shape))
        if len(sizes) != len(x.shape) or any(size > x.shape[at] for at, size in sizes if at != axis):
            raise KohakuError(f"an index of shape {index.shape} does not fit the shape {x.shape}")
        for other, size in sizes:
            x = x if other == axis else self.slice(x, other, 0, size)
        return x

    def _scatter(self, x: Op, axis: int, index: Op, src: Op, reduce: Any) -> Op:
        if reduce not in get_args(Combine):
            raise unknown("way to reduce", reduce, get_args(Combine))
        updates = self.broadcast_to(self.cast(src, dtype_of(x)), resized(x.shape, axis, index.shape[axis]))
        return self.emit(Scatter(x, index, updates, axis, reduce))
