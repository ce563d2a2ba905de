"""A formula that combines several columns of one value. `join-products` brings it in."""

import math

import attrs
import numpy as np

from kohaku_ir.dialects.choreo.access import Dims, span, walk
from kohaku_ir.dialects.tensor.base import IndexMap, TensorOp, broadcast_shapes, identity_map, require_float
from kohaku_ir.formula import Formula
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.records import record
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError


@record
class Columns:
    """The columns of input number `input` that `dims` visit from `start`."""

    input: int
    start: int
    dims: Dims

    @property
    def count(self) -> int:
        return math.prod(count for count, _ in self.dims)

    @property
    def indices(self) -> np.ndarray:
        return self.start + walk(self.dims)


@op("tensor.fused_columns")
class FusedColumns(TensorOp):
    """A formula whose argument `i` is the columns `reads[i]`. Their other axes are broadcast."""

    since = 2

    inputs: tuple[Op, ...] = operand(converter=tuple)
    reads: tuple[Columns, ...] = attrs.field(converter=tuple)
    formula: Formula = attrs.field()

    def infer(self) -> TensorType:
        require_float("fused_columns", *self.inputs)
        if not self.reads or {read.input for read in self.reads} != set(range(len(self.inputs))):
            raise KohakuError("reads must name each of the inputs, and nothing else")
        for read in self.reads:
            shape, (least, most) = self.inputs[read.input].shape, span(read.dims)
            is_inside = shape and read.start + least >= 0 and read.start + most < shape[-1]
            if not is_inside or read.count != self.reads[0].count or any(n < 1 for n, _ in read.dims):
                raise KohakuError(f"{read} must give {self.reads[0].count} of the columns of {shape}")
        return TensorType(
            (*broadcast_shapes(*(value.shape[:-1] for value in self.inputs)), self.reads[0].count)
        )

    def check(self) -> None:
        formula = self.formula
        if len(formula.results) != 1 or not formula.is_elementwise or formula.arity > len(self.reads):
            raise KohakuError(f"the formula must give one element from at most {len(self.reads)} arguments")

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        (result,) = self.formula.evaluate(*(arrays[read.input][..., read.indices] for read in self.reads))
        return np.broadcast_to(result, self.shape)

    def index_map(self, operand: int) -> IndexMap:
        """Each read of the operand is a tap."""
        taps = [read.indices for read in self.reads if read.input == operand]
        return [*identity_map(self.shape[:-1]), np.stack(taps, 1)]
