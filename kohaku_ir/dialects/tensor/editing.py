"""Edits that leave no unused tensor op behind."""

from kohaku_ir.dialects.tensor.base import TensorOp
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
