"""Makes intermediate values outputs, so that they can be held against the reference."""

from kohaku_ir.dialects import phase, plan, tensor
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import host_values
from kohaku_ir.passes.lowering.choreograph import leading_op
from kohaku_ir.passes.plan.form_fusions import needs_fusion


@register_pass("expose-values")
def expose_values(module: Module, ctx: Context) -> None:
    """Add an output for each stored value. After `assign-layouts`, that changes no result."""
    on_host, taken = ctx.analysis(host_values), set(module.outputs)
    for number, op in enumerate(list(module.body)):
        is_loose = needs_fusion(op) and op not in on_host and not isinstance(op, phase.Job)
        if is_loose or isinstance(op, plan.Fusion | plan.Group):
            # It needs a name to be told from its neighbours in a report.
            ctx.rewriter.update(op, origin=op.origin or f"{leading_op(op).name} {number}")
            for result in op.results if isinstance(op, plan.Fusion | plan.Group) else [op]:
                key = f"value {number}"
                while key in taken:
                    key += "'"
                taken.add(key)
                ctx.rewriter.update(ctx.rewriter.insert(tensor.Output(key, result)), origin=op.origin)
