"""Undoes a plan."""

from kohaku_ir.dialects import host, plan, tensor
from kohaku_ir.dialects.plan.editing import dissolve
from kohaku_ir.dialects.plan.regions import Region
from kohaku_ir.dialects.relayout import Relayout
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module


@register_pass("dissolve-plan")
def dissolve_plan(module: Module, ctx: Context) -> None:
    """Turn a plan back into tensor ops without layouts, to plan it afresh or to run it on a CPU."""
    if not any(isinstance(op, tensor.Output) for op in module.body):
        return
    for kind in (plan.Group, Region):
        for region in module.walk(kind):
            dissolve(ctx.rewriter, region)
    for op in module.walk():
        if isinstance(op, plan.Stream | host.Unscale | Relayout):
            ctx.rewriter.replace(op, op.value)
        elif op.type is not None and op.type.layout is not None:
            ctx.rewriter.update(op, type=op.type.with_layout(None))
