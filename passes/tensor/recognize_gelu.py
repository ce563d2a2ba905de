"""Finds GELU where a model spells it out, in whatever order its factors are multiplied."""

from kohaku_ir.dialects.tensor import Mul
from kohaku_ir.dialects.tensor.editing import replace_value, unplanned
from kohaku_ir.dialects.tensor.patterns import match_gelu
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module


@register_pass("recognize-gelu")
def recognize_gelu(module: Module, ctx: Context) -> None:
    """Replace a spelled-out GELU by `tensor.gelu`, which is shorter and more accurate."""
    for op in unplanned(module, Mul):
        gelu = match_gelu(op)
        if gelu is not None:
            replace_value(ctx.rewriter, op, gelu)
