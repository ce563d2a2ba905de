"""Ops that find positions along an axis, and that read or write at a position of its own for each element."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from kohaku_ir.dialects.tensor.base import Constant, Shape, TensorOp, broadcast_shapes, constant, dtype_of
from kohaku_ir.dialects.tensor.elementwise import Compare, Neg, Sub, as_stored
from kohaku_ir.dialects.tensor.movement import check_axis, check_index_dtype, check_range
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError

Combine = Literal["replace", "add", "mul", "max", "min"]
_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """A vector as an array of that rank, with its elements along the axis."""
    return values.reshape(resized((1,) * rank, axis, values.size))


def in_reverse_order(value: Op) -> Op:
    """New ops for values that rise where these fall. Negation would overflow for integers."""
    dtype = dtype_of(value)
    if dtype == "bool":
        return Compare(value, constant(False, dtype), "eq")
    return Neg(value) if dtype == "float32" else Sub(constant(-1, dtype), value)


def _picked_shape(value: Op, indices: Op, axis: int) -> Shape:
    """That of the value with as many elements along the axis as the indices have."""
    check_axis(axis, value)
    check_index_dtype(indices)
    if len(indices.shape) == len(value.shape):
        shape = resized(value.shape, axis, indices.shape[axis])
        if broadcast_shapes(shape, indices.shape) == shape:
            return shape
    raise KohakuError(f"indices of shape {indices.shape} do not fit {value.shape} along axis {axis}")


@op("tensor.argsort")
class ArgSort(TensorOp):
    """The positions of the `count` first elements in a stable sort, for which NaN is the largest."""

    since = 2

    value: Op = operand()
    axis: int
    count: int
    descending: bool = False

    def infer(self) -> TensorType:
        check_axis(self.axis, self.value)
        if not 0 <= self.count <= self.value.shape[self.axis]:
            raise KohakuError(f"an axis of {self.value.shape[self.axis]} has no {self.count} first elements")
        return TensorType(resized(self.value.shape, self.axis, self.count), "int64")

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        keys, axis = as_stored(arrays[0]), self.axis
        if self.descending and self.count == 1:
            return np.asarray(keys.argmax(axis, keepdims=True))
        if self.descending:
            order = keys.shape[axis] - 1 - np.flip(np.flip(keys, axis).argsort(axis, "stable"), axis)
        else:
            order = keys.argsort(axis, "stable")
        return np.asarray(order.take(range(self.count), axis))


@op("tensor.gather_along")
class GatherAlong(TensorOp):
    """For each index, that element of its own row. The indices broadcast on the other axes."""

    since = 2
    passes_masks = True

    value: Op = operand()
    indices: Op = operand()
    axis: int

    def infer(self) -> TensorType:
        return TensorType(_picked_shape(self.value, self.indices, self.axis), dtype_of(self.value))

    def check(self) -> None:
        if isinstance(self.indices, Constant):
            check_range(self.indices.data.array, self.value.shape[self.axis])

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return not scaled[1]

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        value, indices = arrays
        check_range(indices, value.shape[self.axis])
        return np.take_along_axis(value, indices, self.axis)


@op("tensor.scatter")
class Scatter(TensorOp):
    """The base, with each update combined into the element that `tensor.gather_along` would read for it.

    Of several that replace one element, the last stays.
    """

    since = 2

    base: Op = operand()
    indices: Op = operand()
    updates: Op = operand()
    axis: int
    combine: Combine = "replace"

    def infer(self) -> TensorType:
        expected = TensorType(_picked_shape(self.base, self.indices, self.axis), dtype_of(self.base))
        if self.updates.tensor_type.with_layout(None) != expected:
            raise KohakuError(f"the updates must be {expected}, not {self.updates.type}")
        return self.base.tensor_type.with_layout(None)

    def check(self) -> None:
        if isinstance(self.indices, Constant):
            check_range(self.indices.data.array, self.shape[self.axis])

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return self.combine != "mul" and list(scaled) == [True, False, True]

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        base, indices, updates = arrays
        check_range(indices, base.shape[self.axis])
        places: list[np.ndarray] = list(np.indices(updates.shape, sparse=True))
        places[self.axis] = indices
        result = np.array(base)
        if self.combine != "replace":
            _UFUNCS[self.combine].at(result, tuple(places), updates)
        elif updates.size:
            # numpy does not promise that the last of several assignments stays.
            last = np.full(base.shape, -1)
            np.maximum.at(
                last, tuple(places), along(np.arange(updates.shape[self.axis]), self.axis, base.ndim)
            )
            result = np.where(last < 0, base, np.take_along_axis(updates, last, self.axis))
        return result
