"""Ops that move elements without changing them."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from kohaku_ir.dialects.tensor.base import (
    Constant,
    IndexMap,
    Shape,
    TensorOp,
    broadcast_shapes,
    dtype_of,
    identity_map,
    ints,
    spaced_index,
)
from kohaku_ir.ir.op import Op, op, op_family, operand
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError


def _one_for_each_axis(value: Op, **fields: Shape) -> None:
    for name, entries in fields.items():
        if len(entries) != len(value.shape):
            raise KohakuError(f"{name} {entries} must have one entry for each axis of {value.shape}")


def check_axis(axis: int, value: Op) -> None:
    if not 0 <= axis < len(value.shape):
        raise KohakuError(f"the shape {value.shape} has no axis {axis}")


def check_index_dtype(indices: Op) -> None:
    if dtype_of(indices) not in ("int32", "int64"):
        raise KohakuError(f"indices must be integers, not {indices.type}")


def check_range(indices: np.ndarray, extent: int) -> None:
    outside = (indices < -extent) | (indices >= extent)
    if outside.any():
        raise KohakuError(f"the index {indices[outside].flat[0]} is outside a table of {extent} entries")


@op_family
class Movement(TensorOp):
    """Every element of the result is an element of an operand, or zero."""

    passes_masks = True

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return all(scaled)


@op("tensor.reshape")
class Reshape(Movement):
    """The same elements in row-major order under another shape."""

    is_view = True

    value: Op = operand()
    shape: Shape = attrs.field(converter=ints)

    def infer(self) -> TensorType:
        if math.prod(self.shape) != math.prod(self.value.shape):
            raise KohakuError(f"cannot reshape {self.value.shape} to {self.shape}")
        return TensorType(self.shape, dtype_of(self.value))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0].reshape(self.shape)


@op("tensor.transpose")
class Transpose(Movement):
    """Axis `i` of the result is axis `perm[i]` of the value."""

    is_view = True

    value: Op = operand()
    perm: Shape = attrs.field(converter=ints)

    def infer(self) -> TensorType:
        shape = self.value.shape
        if sorted(self.perm) != list(range(len(shape))):
            raise KohakuError(f"{self.perm} is not a permutation of the axes of {shape}")
        return TensorType(tuple(shape[axis] for axis in self.perm), dtype_of(self.value))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0].transpose(self.perm)


@op("tensor.broadcast_to")
class BroadcastTo(Movement):
    """The value repeated along new leading axes and along its axes of size one."""

    value: Op = operand()
    shape: Shape = attrs.field(converter=ints)

    def infer(self) -> TensorType:
        if broadcast_shapes(self.value.shape, self.shape) != self.shape:
            raise KohakuError(f"cannot broadcast {self.value.shape} to {self.shape}")
        return TensorType(self.shape, dtype_of(self.value))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return np.broadcast_to(arrays[0], self.shape)

    def index_map(self, operand: int) -> IndexMap:
        return identity_map(self.shape)


@op("tensor.slice")
class Slice(Movement):
    """On each axis, the `size` elements at `start`, `start + step`, ...; a step may be negative."""

    value: Op = operand()
    starts: Shape = attrs.field(converter=ints)
    sizes: Shape = attrs.field(converter=ints)
    steps: Shape = attrs.field(converter=ints)

    @staticmethod
    def along(value: Op, axis: int, kept: range) -> "Slice":
        """The slice that keeps those positions of one axis, and all of the others."""
        runs = [(kept or range(0)) if at == axis else range(size) for at, size in enumerate(value.shape)]
        steps = tuple(run.step if len(run) > 1 else 1 for run in runs)
        return Slice(value, tuple(run.start for run in runs), tuple(map(len, runs)), steps)

    def infer(self) -> TensorType:
        _one_for_each_axis(self.value, starts=self.starts, sizes=self.sizes, steps=self.steps)
        for extent, start, size, step in zip(
            self.value.shape, self.starts, self.sizes, self.steps, strict=True
        ):
            if step == 0 or (size and not (0 <= start < extent and 0 <= start + (size - 1) * step < extent)):
                raise KohakuError(
                    f"an axis of {extent} has no {size} elements from {start} in steps of {step}"
                )
        return TensorType(self.sizes, dtype_of(self.value))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        tails = arrays[0][
            tuple(slice(start, None, step) for start, step in zip(self.starts, self.steps, strict=True))
        ]
        return np.asarray(tails[tuple(map(slice, self.sizes))])

    def index_map(self, operand: int) -> IndexMap:
        axes = zip(identity_map(self.shape), self.starts, self.steps, strict=True)
        return [start + index * step for index, start, step in axes]


@op("tensor.pad")
class Pad(Movement):
    """On each axis, zeros before, after and between the elements."""

    value: Op = operand()
    before: Shape = attrs.field(converter=ints)
    after: Shape = attrs.field(converter=ints)
    interior: Shape = attrs.field(converter=ints)

    def infer(self) -> TensorType:
        _one_for_each_axis(self.value, before=self.before, after=self.after, interior=self.interior)
        if min((*self.before, *self.after, *self.interior), default=0) < 0:
            raise KohakuError("padding cannot be negative; slice instead")
        axes = zip(self.value.shape, self.before, self.after, self.interior, strict=True)
        shape = [before + size + max(size - 1, 0) * gap + after for size, before, after, gap in axes]
        return TensorType(tuple(shape), dtype_of(self.value))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        padded = np.zeros(self.shape, arrays[0].dtype)
        axes = zip(self.shape, self.before, self.after, self.interior, strict=True)
        padded[tuple(slice(before, size - after, gap + 1) for size, before, after, gap in axes)] = arrays[0]
        return padded

    def index_map(self, operand: int) -> IndexMap:
        axes = zip(identity_map(self.shape), self.before, self.interior, self.value.shape, strict=True)
        return [spaced_index(index - before, gap + 1, size) for index, before, gap, size in axes]


@op("tensor.concat")
class Concat(Movement):
    """The inputs one after another along an axis."""

    inputs: tuple[Op, ...] = operand(converter=tuple)
    axis: int

    def infer(self) -> TensorType:
        if not self.inputs:
            raise KohakuError("there is nothing to concatenate")
        first, axis = self.inputs[0], self.axis
        check_axis(axis, first)
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for value in self.inputs:
            rest = (len(value.shape), value.shape[:axis], value.shape[axis + 1 :], dtype_of(value))
            if rest != (len(first.shape), before, after, dtype_of(first)):
                raise KohakuError(f"cannot concatenate {first.type} and {value.type} along axis {axis}")
        return TensorType((*before, sum(value.shape[axis] for value in self.inputs), *after), dtype_of(first))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays, self.axis)

    def index_map(self, operand: int) -> IndexMap:
        *before, own = (value.shape[self.axis] for value in self.inputs[: operand + 1])
        indices = identity_map(self.shape)
        indices[self.axis] = spaced_index(indices[self.axis] - sum(before), 1, own)
        return indices


@op("tensor.gather")
class Gather(Movement):
    """The table's entries along an axis at the indices; a negative index counts from the end."""

    table: Op = operand()
    indices: Op = operand()
    axis: int = 0

    def infer(self) -> TensorType:
        check_axis(self.axis, self.table)
        check_index_dtype(self.indices)
        shape = self.table.shape
        return TensorType(
            (*shape[: self.axis], *self.indices.shape, *shape[self.axis + 1 :]), dtype_of(self.table)
        )

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        table, indices = arrays
        check_range(indices, table.shape[self.axis])
        return np.asarray(np.take(table, indices, self.axis))

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return not scaled[1]

    @property
    def gathered_axes(self) -> list[int]:
        return list(range(self.axis, self.axis + len(self.indices.shape)))

    def check(self) -> None:
        if isinstance(self.indices, Constant):
            check_range(self.indices.data.array, self.table.shape[self.axis])
