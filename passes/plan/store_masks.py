"""Keeps a ReLU's mask for the backward pass, which then need not read the ReLU's result."""

import functools
import operator

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.gating import Gate
from kohaku_ir.dialects.tensor.editing import is_pinned, replace_value, unplanned
from kohaku_ir.dialects.tensor.pooling import Windowed
from kohaku_ir.formula import Formula, argument
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.types import TensorType
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.epilogues import epilogue_of, feeds_a_convolution
from kohaku_ir.passes.analysis.host_values import host_values

_FEWEST_ELEMENTS = 8192
"""Fewer take less time to read than the longer programs take to load."""
_POSITIVE = Formula.of(argument(0) > 0)


@register_pass("store-masks")
def store_masks(module: Module, ctx: Context) -> None:
    """Where a gradient only asks whether an activation is positive, give it that as a value of its own.

    `form-fusions` makes that a second result of the activation, and `assign-layouts` packs it into bits.
    """
    masks: dict[Op, Op] = {}
    on_host = ctx.analysis(host_values)
    for op in unplanned(module, tensor.Fused):
        epilogue = epilogue_of(op)
        if epilogue is None or epilogue.sign is None or epilogue.sign in on_host:
            continue
        value, terms = epilogue.sign, epilogue.terms
        if _is_worth_a_mask(value):
            if value not in masks:
                mask = tensor.Fused((value,), _POSITIVE, type=TensorType(value.shape, "bool"))
                masks[value] = ctx.rewriter.insert(mask, after=value)
            total = functools.reduce(operator.add, map(argument, range(len(terms))))
            formula = Formula.of(argument(len(terms)).select(total, 0))
            replace_value(ctx.rewriter, op, tensor.Fused((*terms, masks[value]), formula, origin=op.origin))


def is_stored_mask(op: Op) -> bool:
    return isinstance(op, tensor.Fused) and op.formula == _POSITIVE and _is_worth_a_mask(op.inputs[0])


def _is_worth_a_mask(value: Op) -> bool:
    """The cores write it for a convolution, in a fusion of elementwise ops alone."""
    return (
        isinstance(value, tensor.Elementwise)
        and not (isinstance(value, Gate) or is_pinned(value))
        and value.tensor_type.size >= _FEWEST_ELEMENTS
        and not any(
            isinstance(each, Windowed | tensor.Reduction | tensor.Gather | tensor.Slice | tensor.Pad)
            for each in value.operands
        )
        and feeds_a_convolution(value)
    )
