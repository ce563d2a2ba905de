"""Makes intermediate values outputs, so that they can be held against the reference."""

from kohaku_ir.dialects import phase, tensor
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.lowering.sections import contraction_in, is_direct
from kohaku_ir.passes.lowering.vector.ops import is_inline
from kohaku_ir.passes.plan.arrangements import VIEWS, host_packed_values


@register_pass("expose-values")
def expose_values(module: Module, ctx: Context) -> None:
    """Add an output for each value that a job stores. After `assign-layouts`, that changes no result."""
    host_packed, taken = host_packed_values(module), module.outputs
    for number, op in enumerate(list(module.walk(tensor.TensorOp))):
        if op in host_packed or isinstance(op, (*VIEWS, phase.Job)) or is_inline(op) or is_direct(op):
            continue
        # A job is reported under the name of its contraction, and needs one to be told from its neighbours.
        named = contraction_in(op) or op
        ctx.rewriter.update(named, origin=named.origin or f"{named.name} {number}")
        key = f"value {number}"
        while key in taken:
            key += "'"
        ctx.rewriter.update(ctx.rewriter.insert(tensor.Output(key, op)), origin=named.origin)
