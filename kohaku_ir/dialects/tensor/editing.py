"""Edits that leave no unused or idle tensor op behind."""

from collections.abc import Iterator

from kohaku_ir.dialects.tensor.base import Shape, TensorOp
from kohaku_ir.dialects.tensor.movement import BroadcastTo, Reshape
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op, OpT
from kohaku_ir.ir.rewriter import Rewriter


def unplanned(module: BaseModule, kind: type[OpT]) -> Iterator[OpT]:
    """The ops of that class that a tensor pass may rewrite: not fusions, their bodies or their results."""
    for op in module.walk(kind):
        picks_a_result = any(value.type is None for value in op.operands)
        if not (op.has_body or picks_a_result or isinstance(op.parent, TensorOp)):
            yield op


def is_pinned(value: Op) -> bool:
    """Whether a pass has given it a layout, so that it must be stored."""
    return value.tensor_type.layout is not None


def is_absorbable(value: Op) -> bool:
    """Whether its one user may take over its work, so that the value itself is never stored."""
    return value.user_count == 1 and not is_pinned(value)


def replace_value(rewriter: Rewriter, old: Op, new: OpT) -> OpT:
    """`Rewriter.replace`, and then erase whatever only `old` needed. A pinned layout is handed on."""
    suspects, pinned = dict.fromkeys(old.operands), old.type and old.type.layout
    rewriter.replace(old, new)
    if pinned and new.tensor_type.layout is None:
        rewriter.update(new, type=new.tensor_type.with_layout(pinned))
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
