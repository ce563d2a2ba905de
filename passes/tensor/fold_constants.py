"""Computes at compile time what does not depend on an input."""

from kohaku_ir.dialects.phase import Job
from kohaku_ir.dialects.tensor import TensorOp
from kohaku_ir.dialects.tensor.editing import replace_value, unplanned
from kohaku_ir.dialects.tensor.known import folded
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module


@register_pass("fold-constants")
def fold_constants(module: Module, ctx: Context) -> None:
    """Replace each op of constants, and each empty tensor, by a constant."""
    for op in unplanned(module, TensorOp):
        # An interleave reads its jobs' positions, which a constant would not have.
        result = None if isinstance(op, Job) else folded(op)
        if result is not None:
            replace_value(ctx.rewriter, op, result)
