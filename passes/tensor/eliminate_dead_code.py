"""Removes what no output needs."""

from kohaku_ir.dialects.tensor import TensorOp
from kohaku_ir.dialects.tensor.editing import unplanned
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module


@register_pass("eliminate-dead-code")
def eliminate_dead_code(module: Module, ctx: Context) -> None:
    """Erase the tensor ops that no output depends on. Inputs stay."""
    for op in reversed(list(unplanned(module, TensorOp))):
        if not op.user_count:
            ctx.rewriter.erase(op)
