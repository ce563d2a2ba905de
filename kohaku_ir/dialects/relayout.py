"""The change from one byte order to another."""

import numpy as np

from kohaku_ir.dialects.tensor import Movement
from kohaku_ir.dialects.tensor.base import IndexMap, identity_map
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.types import TensorType


@op("tensor.relayout")
class Relayout(Movement):
    """The same elements in the layout of this op's type."""

    value: Op = operand()

    def infer(self) -> TensorType:
        return self.value.tensor_type.with_layout(None)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0]

    def index_map(self, operand: int) -> IndexMap:
        return identity_map(self.shape)
