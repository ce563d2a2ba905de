"""Values that are known when compiling."""

import numpy as np

from kohaku_ir.dialects.tensor.base import Constant, TensorOp, constant, dtype_of
from kohaku_ir.dialects.tensor.movement import BroadcastTo, Movement
from kohaku_ir.ir.op import Op

# How many elements folding may add to a module's constants in one op. A broadcast costs nothing unfolded.
_GROWTH = 1 << 22
_BROADCAST_GROWTH = 64


def scalar_of(value: Op) -> float | None:
    """The number in a constant of one element."""
    if isinstance(value, Constant) and value.data.array.size == 1:
        return float(value.data.array.item())
    return None


def folded(op: Op, *, keep_broadcasts: bool = False) -> Constant | None:
    """The constant that an op gives, if its operands decide it and it is not far larger than they are."""
    if not isinstance(op, TensorOp) or isinstance(op, Constant) or type(op).evaluate is TensorOp.evaluate:
        return None
    if op.tensor_type.layout is not None:
        return None
    if op.tensor_type.size == 0:
        return constant(np.zeros(op.shape), dtype_of(op))
    arrays = []
    for value in op.operands:
        if isinstance(value, Constant):
            arrays.append(value.data.array)
        elif value.tensor_type.size == 0:
            arrays.append(np.zeros(value.shape, dtype_of(value)))
        else:
            return None
    growth = _BROADCAST_GROWTH if keep_broadcasts and isinstance(op, BroadcastTo) else _GROWTH
    if op.tensor_type.size > sum(array.size for array in arrays) + growth:
        return None
    return constant(op.evaluate(*arrays) if isinstance(op, Movement) else op.compute(*arrays), dtype_of(op))
