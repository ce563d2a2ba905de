"""Makes intermediate values outputs, so that they can be held against the reference."""

from kohaku_ir.dialects import phase, tensor
from kohaku_ir.ir.module import Module
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.passes.arrangements import VIEWS, hosted_values
from kohaku_ir.passes.maps.jobs import is_inline
from kohaku_ir.passes.sections import is_direct, product_in


@register_pass("expose-values")
def expose_values(module: Module, ctx: Context) -> None:
    """Add an output for each value that a job stores. After `assign-layouts`, that changes no result."""
    hosted, taken = hosted_values(module), module.outputs
    for number, op in enumerate(list(module.walk(tensor.TensorOp))):
        if op in hosted or isinstance(op, (*VIEWS, phase.Job)) or is_inline(op) or is_direct(op):
            continue
        # A job is reported under the name of its product, and needs one to be told from its neighbours.
        named = product_in(op) or op
        ctx.rewriter.update(named, origin=named.origin or f"{named.name} {number}")
        key = f"value {number}"
        while key in taken:
            key += "'"
        ctx.rewriter.update(ctx.rewriter.insert(tensor.Output(key, op)), origin=named.origin)
