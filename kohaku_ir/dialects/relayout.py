"""The change from one byte order to another."""

import numpy as np

from kohaku_ir.dialects.tensor import TensorOp
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.types import TensorType


@op("tensor.relayout")
class Relayout(TensorOp):
    """The same elements in the layout of this op's type. The host does it for an input or a constant."""

    value: Op = operand()

    def infer(self) -> TensorType:
        return self.value.tensor_type.with_layout(None)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0]
