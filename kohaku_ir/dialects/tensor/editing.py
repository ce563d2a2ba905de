"""Edits that leave no unused or idle tensor op behind."""

from kohaku_ir.dialects.tensor.base import Shape, TensorOp
from kohaku_ir.dialects.tensor.movement import BroadcastTo, Reshape
from kohaku_ir.ir.op import Op, OpT
from kohaku_ir.ir.rewriter import Rewriter


def replace_value(rewriter: Rewriter, old: Op, new: OpT) -> OpT:
    """`Rewriter.replace`, and then erase whatever only `old` needed."""
    suspects = dict.fromkeys(old.operands)
    rewriter.replace(old, new)
    while suspects:
        op, _ = suspects.popitem()
        if isinstance(op, TensorOp) and op is not new and not op.user_count:
            suspects.update(dict.fromkeys(op.operands))
            rewriter.erase(op)
    return new


def reshaped_to(value: Op, shape: Shape) -> Op:
    return value if value.shape == shape else Reshape(value, shape)


def broadcast_to(value: Op, shape: Shape) -> Op:
    return value if value.shape == shape else BroadcastTo(value, shape)
