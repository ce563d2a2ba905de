"""Removes the ops that only `grad` reads, so that they cost nothing and hide no pattern."""

from kohaku_ir.dialects.tensor.editing import broadcast_to, replace_value
from kohaku_ir.dialects.tensor.gradient_marks import GradientMark
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module


@register_pass("drop-gradient-marks")
def drop_gradient_marks(module: Module, ctx: Context) -> None:
    """Replace `tensor.stop_gradient` and its like by their values. Call `grad` before this."""
    for mark in module.walk(GradientMark):
        replace_value(ctx.rewriter, mark, broadcast_to(mark.value, mark.shape))
