"""What the importers share: a builder that folds as it goes, and their errors."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor import Shape, dtype_of
from kohaku_ir.dialects.tensor.base import ints
from kohaku_ir.dialects.tensor.discrete import Bitwise
from kohaku_ir.dialects.tensor.elementwise import ClampMax, ClampMin
from kohaku_ir.dialects.tensor.gradient_marks import ScaledGradient, SurrogateGradient, UnknownGradient
from kohaku_ir.dialects.tensor.indexing import GatherAlong
from kohaku_ir.dialects.tensor.known import folded
from kohaku_ir.frontends.builder import Builder
from kohaku_ir.frontends.builder.core import Operand, axis_of
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

MALFORMED = (KohakuError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError, MemoryError)
"""What a converter may raise when a file gives it nonsense."""


class ImportBuilder(Builder):
    """Folds each op of constants at once, so that shape arithmetic never enters the module."""

    def emit(self, op: Op) -> Op:
        for used in op.operands:
            self._own(used)
        is_float = op.type is not None and op.type.dtype == "float32"
        return super().emit(folded(op, keep_broadcasts=is_float) or op)

    def known(self, value: Operand, what: str) -> np.ndarray:
        """The contents of a value that must not depend on the model's inputs."""
        if isinstance(value, tensor.Constant):
            return value.data.array
        if isinstance(value, tensor.BroadcastTo) and isinstance(value.value, tensor.Constant):
            return value.evaluate(value.value.data.array)
        if isinstance(value, Op):
            raise KohakuError(
                f"{what} must be known when compiling, but depends on an input; make it a constant"
            )
        return np.asarray(value)

    def known_ints(self, value: Operand, what: str) -> Shape:
        return ints(self.known(value, what).ravel().tolist())

    def full(self, shape: Sequence[int], value: Operand, dtype: Any = None) -> Op:
        scalar = self._value(value) if dtype is None else self.cast(value, dtype)
        return self.broadcast_to(self.reshape(scalar, ()), shape)

    def with_gradient_of(self, surrogate: Op, value: Op) -> Op:
        """The value, differentiated as if it were the surrogate."""
        return self.emit(SurrogateGradient(value, surrogate)) if dtype_of(value) == "float32" else value

    def with_slopes(self, value: Op, *slopes: tuple[Operand, Op]) -> Op:
        """The value, with the given derivative with respect to each of its operands."""
        terms = [self.emit(ScaledGradient(self.cast(x, float), slope)) for x, slope in slopes]
        return self.with_gradient_of(functools.reduce(self.add, terms), value)

    def without_known_gradient(self, value: Op, sources: Sequence[Op], cause: str) -> Op:
        """The value, which `grad` refuses to differentiate with respect to any of the sources."""
        totals = [self.sum(source) for source in sources if dtype_of(source) == "float32"]
        if not totals:
            return value
        return self.with_gradient_of(
            self.emit(UnknownGradient(functools.reduce(self.add, totals), cause)), value
        )

    def wrapped(self, x: Op, span: range) -> Op:
        """Integers brought into the range of a narrow type, as its overflow does."""
        offset = self.remainder(self.sub(self.cast(x, "int64"), span.start), len(span))
        return self.cast(self.add(offset, span.start), dtype_of(x))

    def is_nan(self, x: Op) -> Op:
        # The machine compares by subtracting, so there a NaN equals itself.
        return self.cast(self.elementwise(lambda x: abs(x).min(0), x), bool)

    def trunc_divide(self, a: Operand, b: Operand) -> Op:
        return self.trunc(self.emit(tensor.Div(*self._promoted(a, b))))

    def bitwise(self, a: Operand, b: Operand, function: Literal["and", "or", "xor"]) -> Op:
        a, b = self._promoted(a, b)
        if dtype_of(a) == "bool":
            return {"and": self.minimum, "or": self.maximum, "xor": self.ne}[function](a, b)
        return self.emit(Bitwise(a, b, function))

    def root_of_sum(self, total: Op, power: float) -> Op:
        """The last step of a norm or a deviation. Where that is zero, so is its gradient."""
        surrogate = self.elementwise(lambda total: total.select(total, 1) ** power, total)
        return self.with_gradient_of(surrogate, self.pow(total, power))

    def shifted(self, x: Op, dim: int, by: int) -> Op:
        """x moved toward the end of an axis, with zeros coming in."""
        return self._pad_axis(x, axis_of(dim, len(x.shape)), by, -by, 0)

    def take(self, x: Op, first: int, indices: Sequence[Operand]) -> Op:
        """numpy's `x[..., i, j, ...]`, with index arrays for the axes from `first` on."""
        places = self._flat_index(x.shape[first:], indices)
        return self.index_select(self.flatten(x, first, first + len(indices) - 1), first, places)

    def put(self, x: Op, first: int, indices: Sequence[Operand], src: Operand, reduce: str = "replace") -> Op:
        """The reverse of `take`: x with src at those places."""
        places = self._flat_index(x.shape[first:], indices)
        rows = self.flatten(x, first, first + len(indices) - 1)
        return self.reshape(self.index_put(rows, first, places, src, reduce), x.shape)

    def _flat_index(self, extents: Shape, indices: Sequence[Operand]) -> Op:
        if len(indices) == 1:
            return self._value(indices[0])
        flat, inside = self.constant(0), self.constant(True)
        for index, extent in zip(indices, extents, strict=False):
            inside = self.logical_and(
                inside, self.logical_and(self.ge(index, -extent), self.lt(index, extent))
            )
            flat = self.add(
                self.mul(flat, extent), self.where(self.lt(index, 0), self.add(index, extent), index)
            )
        # An index beyond its own axis must stay an error, and not land in the next row.
        return self.where(inside, flat, math.prod(extents[: len(indices)]))

    def interpolate(self, x: Op, axis: int, positions: np.ndarray) -> Op:
        """x at fractional positions along an axis, linearly; positions outside take the edge."""
        positions = np.clip(positions, 0, x.shape[axis] - 1)
        if np.array_equal(positions, np.arange(x.shape[axis])):
            return x
        below = self.index_select(x, axis, np.floor(positions).astype(np.int64))
        weights = (positions % 1).reshape(-1, *(1,) * (len(x.shape) - 1 - axis))
        if not weights.any():
            return below
        above = self.index_select(x, axis, np.ceil(positions).astype(np.int64))
        return self.add(self.mul(below, 1 - weights), self.mul(above, weights))

    def repeat_heads(self, x: Op, heads: int) -> Op:
        """Keys or values [..., H, S, D] with each head repeated for its group of query heads."""
        if not x.shape[-3] or heads % x.shape[-3]:
            raise KohakuError(f"{heads} query heads cannot share {x.shape[-3]} key heads")
        return (
            x if x.shape[-3] == heads else self.index_select(x, -3, np.arange(heads) * x.shape[-3] // heads)
        )

    def _kept(self, outputs: Sequence[Op]) -> Iterable[Op]:
        needed = {used for output in outputs for used in output.operands}
        for op in reversed(self._ops):
            if op in needed:
                needed.update(op.operands)
        return [op for op in self._ops if op in needed or isinstance(op, tensor.Input)]

    def _location(self) -> str:
        return ""


def picks_elements(result: Op) -> bool:
    """Whether the op only moves or chooses elements, so that they stay in the range of a narrow type."""
    choices = (tensor.Where, tensor.Maximum, tensor.Minimum, ClampMin, ClampMax, tensor.ReduceMax)
    return isinstance(result, (tensor.Movement, GatherAlong, *choices))


def missing_ops_error(uses: Mapping[str, Sequence[str]], registrar: str) -> KohakuError:
    """One error for all the ops that have no converter, given the layers that use each."""
    listed = [f"{name} ({len(layers)}x, first in {layers[0]!r})" for name, layers in sorted(uses.items())]
    return KohakuError(
        f"the model uses ops that are not supported: {', '.join(listed)}; "
        f"replace them, or give each a converter with @{registrar}"
    )
