"""Turns each convolution's input gradient into dense jobs, so that no inserted zero is multiplied."""

from kohaku_ir.dialects.phase import Interleave, Job, axis_phases
from kohaku_ir.dialects.tensor import Conv2dInputGrad
from kohaku_ir.dialects.tensor.editing import replace_value
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module


@register_pass("conv-grad-to-phases")
def conv_grad_to_phases(module: Module, ctx: Context) -> None:
    """Split each convolution's input gradient into one dense job for each phase that has taps."""
    for op in module.walk(Conv2dInputGrad):
        rows, columns = (
            axis_phases(op.shape[2 + i], op.w.shape[2 + i], op.stride[i], op.padding[i], op.dilation[i])
            for i in (0, 1)
        )
        jobs = [Job(op.d, op.w, y, x, op.groups) for y in rows if y.taps for x in columns if x.taps]
        replace_value(ctx.rewriter, op, Interleave(tuple(jobs), op.stride, op.shape))
