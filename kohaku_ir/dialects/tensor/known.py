"""Values that are known before the machine starts: constants, and what follows from integer inputs."""

from collections.abc import Iterable

import numpy as np

from kohaku_ir.dialects.tensor.base import Constant, Input, TensorOp, constant, dtype_of
from kohaku_ir.dialects.tensor.contraction import Conv2d, Conv2dInputGrad, Matmul
from kohaku_ir.dialects.tensor.movement import BroadcastTo, Gather, Movement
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


def index_values(ops: Iterable[Op]) -> dict[Op, None]:
    """Those of the ops, in order, that follow from integer and bool inputs and from constants alone.

    These are the addresses and masks that a host may work out before a run. Looking up floats in a
    table and multiplying matrices are the model's own work, and do not count.
    """
    found: dict[Op, None] = {}
    for op in ops:
        if isinstance(op, Input) and dtype_of(op) != "float32":
            found[op] = None
        elif isinstance(op, TensorOp) and not isinstance(op, Matmul | Conv2d | Conv2dInputGrad):
            variables = [value for value in op.operands if not isinstance(value, Constant)]
            is_embedding = isinstance(op, Gather) and dtype_of(op) == "float32" and op.table not in found
            # What is too large to fold must stay here too if it reads integers, which FP16 would round.
            reads_integers = any(dtype_of(value) in ("int32", "int64") for value in op.operands)
            if (
                (variables or reads_integers)
                and not is_embedding
                and all(value in found for value in variables)
            ):
                found[op] = None
    return found
