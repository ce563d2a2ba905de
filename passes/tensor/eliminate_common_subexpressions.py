"""Common subexpression elimination."""

from collections.abc import Hashable

from kohaku_ir.dialects.tensor import Constant, TensorOp
from kohaku_ir.dialects.tensor.editing import unplanned
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module

# Larger constants are weights, which are seldom equal and slow to hash; they merge only if they share data.
_COMPARED_ELEMENTS = 1 << 16


@register_pass("eliminate-common-subexpressions")
def eliminate_common_subexpressions(module: Module, ctx: Context) -> None:
    """Compute once what several tensor ops compute from the same operands."""
    first: dict[Hashable, Op] = {}
    for op in unplanned(module, TensorOp):
        earlier = first.setdefault(_key(op), op)
        if earlier is not op:
            ctx.rewriter.replace(op, earlier)


def _key(op: TensorOp) -> Hashable:
    if isinstance(op, Constant) and op.tensor_type.size > _COMPARED_ELEMENTS:
        return (op.type, id(op.data))
    return (op.name, op.type, op.parent, *(getattr(op, field) for field in op.fields))
