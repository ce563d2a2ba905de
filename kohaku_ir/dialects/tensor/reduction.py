"""Sums, means and maxima over whole axes."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from kohaku_ir.dialects.tensor.base import Shape, TensorOp, dtype_of, ints
from kohaku_ir.ir.op import Op, op, op_family, operand
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError


@op_family
class Reduction(TensorOp):
    value: Op = operand()
    axes: Shape = attrs.field(converter=ints)
    """In rising order, none negative."""
    keepdims: bool = False

    @property
    def count(self) -> int:
        """How many elements go into each result."""
        return math.prod(self.value.shape[axis] for axis in self.axes)

    @property
    def kept_shape(self) -> Shape:
        """The result's shape under `keepdims`."""
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.value.shape))

    def infer(self) -> TensorType:
        shape = self.value.shape
        if list(self.axes) != [axis for axis in range(len(shape)) if axis in self.axes]:
            raise KohakuError(f"{self.axes} must be distinct axes of {shape}, in rising order")
        rest = tuple(size for axis, size in enumerate(shape) if axis not in self.axes)
        return TensorType(self.kept_shape if self.keepdims else rest, dtype_of(self.value))


@op("tensor.reduce_sum")
class ReduceSum(Reduction):
    """The sum over the axes."""

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return True

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return np.asarray(arrays[0].sum(self.axes, keepdims=self.keepdims))


@op("tensor.reduce_mean")
class ReduceMean(Reduction):
    """The mean over the axes."""

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return True

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return np.asarray(arrays[0].sum(self.axes, keepdims=self.keepdims) / self.count)


@op("tensor.reduce_max")
class ReduceMax(Reduction):
    """The maximum over the axes; of no elements, the dtype's lowest value."""

    passes_masks = True

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        (value,) = arrays
        lowest = (
            np.iinfo(value.dtype).min
            if value.dtype.kind == "i"
            else False
            if value.dtype == bool
            else -np.inf
        )
        return np.asarray(value.max(self.axes, keepdims=self.keepdims, initial=lowest))
