"""Reshaping, slicing, joining and looking up."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.dialects.tensor.base import ints
from kohaku_ir.dialects.tensor.elementwise import widest_dtype
from kohaku_ir.frontends.builder.arithmetic import ArithmeticBuilder
from kohaku_ir.frontends.builder.core import Axes, Operand, axes_of, axis_of, whole
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError, unknown

_NUMPY_PAD_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class ShapeBuilder(ArithmeticBuilder):
    def reshape(self, x: Operand, shape: Sequence[int]) -> Op:
        """One size may be -1."""
        x, sizes = self._value(x), ints(shape)
        rest = math.prod(size for size in sizes if size != -1)
        if sizes.count(-1) == 1 and rest and x.tensor_type.size % rest == 0:
            sizes = tuple(x.tensor_type.size // rest if size == -1 else size for size in sizes)
        if min(sizes, default=0) < 0:
            raise KohakuError(f"cannot reshape {x.shape} to {sizes}")
        return x if sizes == x.shape else self.emit(tensor.Reshape(x, sizes))

    def flatten(self, x: Operand, start_dim: int = 0, end_dim: int = -1) -> Op:
        x = self._value(x)
        shape = x.shape or (1,)
        start, end = axis_of(start_dim, len(shape)), axis_of(end_dim, len(shape)) + 1
        return self.reshape(x, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))

    def squeeze(self, x: Operand, dim: Axes | None = None) -> Op:
        x = self._value(x)
        axes = axes_of(dim, len(x.shape) or 1)
        return self.reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])

    def unsqueeze(self, x: Operand, dim: int) -> Op:
        x = self._value(x)
        axis = axis_of(dim, len(x.shape) + 1)
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def permute(self, x: Operand, dims: Sequence[int]) -> Op:
        x = self._value(x)
        return self.emit(tensor.Transpose(x, tuple(axis_of(dim, len(x.shape)) for dim in ints(dims))))

    def transpose(self, x: Operand, dim0: int, dim1: int) -> Op:
        x = self._value(x)
        perm = list(range(len(x.shape)))
        first, second = axis_of(dim0, len(perm)), axis_of(dim1, len(perm))
        perm[first], perm[second] = second, first
        return self.permute(x, perm)

    def broadcast_to(self, x: Operand, shape: Sequence[int]) -> Op:
        x = self._value(x)
        return x if ints(shape) == x.shape else self.emit(tensor.BroadcastTo(x, ints(shape)))

    def tile(self, x: Operand, dims: Sequence[int]) -> Op:
        x = self._value(x)
        rank = max(len(dims), len(x.shape))
        pairs = list(
            zip((1,) * (rank - len(dims)) + ints(dims), (1,) * (rank - len(x.shape)) + x.shape, strict=True)
        )
        spaced = self.reshape(x, [n for _, size in pairs for n in (1, size)])
        repeated = self.broadcast_to(spaced, [n for pair in pairs for n in pair])
        return self.reshape(repeated, [times * size for times, size in pairs])

    def slice(
        self, x: Operand, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
    ) -> Op:
        """`x[start:end:step]` along one axis, by Python's rules."""
        x = self._value(x)
        axis = axis_of(dim, len(x.shape))
        if whole(step, "a step") == 0:
            raise KohakuError("a slice cannot have the step 0")
        start, end = (None if at is None else whole(at, "a slice's bound") for at in (start, end))
        kept = range(x.shape[axis])[start:end:step]
        return x if kept == range(x.shape[axis]) else self.emit(tensor.Slice.along(x, axis, kept))

    def select(self, x: Operand, dim: int, index: int) -> Op:
        x = self._value(x)
        extent = x.shape[axis_of(dim, len(x.shape))]
        if not -extent <= whole(index, "an index") < extent:
            raise KohakuError(f"the index {index} is outside axis {dim} of {x.shape}")
        return self.squeeze(self.slice(x, dim, index % extent, index % extent + 1), dim)

    def split(self, x: Operand, sizes: int | Sequence[int], dim: int = 0) -> list[Op]:
        """Parts of the given sizes, or of one size with a smaller last part."""
        x = self._value(x)
        extent = x.shape[axis_of(dim, len(x.shape))]
        if isinstance(sizes, int) and sizes > 0:
            sizes = [min(sizes, extent - start) for start in range(0, extent, sizes)] or [0]
        if isinstance(sizes, int) or sum(ints(sizes)) != extent or min(sizes, default=0) < 0:
            raise KohakuError(f"cannot split an axis of {extent} into parts of {sizes}")
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self.slice(x, dim, start, end) for start, end in bounds]

    def cat(self, tensors: Sequence[Operand], dim: int = 0) -> Op:
        values = [self._value(x) for x in tensors]
        if not values:
            raise KohakuError("there is nothing to concatenate")
        dtype = widest_dtype(map(dtype_of, values))
        values = [self.cast(x, dtype) for x in values]
        return self.emit(tensor.Concat(tuple(values), axis_of(dim, len(values[0].shape))))

    def stack(self, tensors: Sequence[Operand], dim: int = 0) -> Op:
        return self.cat([self.unsqueeze(x, dim) for x in tensors], dim)

    def pad(self, x: Operand, pad: Sequence[int], mode: str = "constant", value: Operand = 0) -> Op:
        """`pad` is (before, after) for the last axis, then for the one before it; a negative amount crops."""
        x, amounts = self._value(x), ints(pad)
        rank = len(x.shape)
        if len(amounts) % 2 or len(amounts) > 2 * rank:
            raise KohakuError(
                f"{amounts} is not a (before, after) pair for each of some last axes of {x.shape}"
            )
        if mode != "constant" and mode not in _NUMPY_PAD_MODES:
            raise unknown("padding mode", mode, ["constant", *_NUMPY_PAD_MODES])
        amounts += (0,) * (2 * rank - len(amounts))
        pairs = list(zip(amounts[0::2], amounts[1::2], strict=True))[::-1]
        for extent, (before, after) in zip(x.shape, pairs, strict=True):
            if extent + before + after < 0:
                raise KohakuError(f"an axis of {extent} is too short to crop by {-before} and {-after}")
        if mode == "constant":
            return self._pad_with(x, pairs, value)
        for axis, (before, after) in enumerate(pairs):
            if before or after:
                x = self.index_select(x, axis, _padded_positions(x.shape[axis], before, after, mode))
        return x

    def index_select(self, x: Operand, dim: int, index: Operand) -> Op:
        """The index may have any shape, which takes the place of the axis."""
        x = self._value(x)
        return self.emit(tensor.Gather(x, self._value(index), axis_of(dim, len(x.shape))))

    def embedding(self, indices: Operand, weight: Operand) -> Op:
        return self.index_select(self._float(weight), 0, indices)

    def _pad_with(self, x: Op, pairs: Sequence[tuple[int, int]], value: Operand) -> Op:
        added = []
        for axis, (before, after) in enumerate(pairs):
            extent = x.shape[axis]
            x = self.slice(x, axis, max(-before, 0), max(extent + after, 0))
            # A crop that is longer than the axis goes on into the padding at its other end.
            added.append([min(max(n, 0), extent + before + after) for n in (before, after)])
        if not isinstance(value, Op) and value == 0:
            befores, afters = (tuple(pair[side] for pair in added) for side in (0, 1))
            return self.emit(tensor.Pad(x, befores, afters, (0,) * len(added)))
        filler = self.reshape(self.cast(value, dtype_of(x)), ())
        for axis, amounts in enumerate(added):
            if any(amounts):
                ends = [
                    self.broadcast_to(filler, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in amounts
                ]
                x = self.cat([ends[0], x, ends[1]], axis)
        return x


def _padded_positions(extent: int, before: int, after: int, mode: str) -> np.ndarray:
    """As in PyTorch, circular padding wraps what cropping leaves, and the other modes see the whole axis."""
    positions, added = np.arange(extent), (max(before, 0), max(after, 0))
    kept = slice(max(-before, 0), after if after < 0 else None)
    source = positions[kept] if mode == "circular" else positions
    if not source.size and extent + before + after:
        raise KohakuError(f"an empty axis cannot be padded in the mode {mode!r}")
    padded = np.pad(source, added, _NUMPY_PAD_MODES[mode]) if source.size else source
    return padded if mode == "circular" else padded[kept]
