"""Decides which inputs the host scales to keep small gradients within FP16."""

from kohaku_ir.dialects import host, tensor
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.linearity import scaled_values


@register_pass("scale-seeds")
def scale_seeds(module: Module, ctx: Context) -> None:
    """Put a `host.unscale` before each output that is linear in the seeds, or else in another input."""
    for stale in module.walk(host.Unscale):
        ctx.rewriter.replace(stale, stale.value)
    scaled = ctx.analysis(scaled_values)
    seeds: list[tensor.Input] = []
    for op in [op for op in module.body if op in scaled]:
        if isinstance(op, tensor.Input):
            seeds.append(op)
        elif isinstance(op, tensor.Output):
            ctx.rewriter.update(op, value=host.Unscale(op.value, tuple(seeds)))
