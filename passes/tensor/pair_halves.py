"""Makes a rotary embedding one pass of the cores."""

import numpy as np

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.tensor.editing import is_absorbable, replace_value, unplanned
from kohaku_ir.dialects.tensor.known import folded
from kohaku_ir.formula import LANES
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module


@register_pass("pair-halves")
def pair_halves(module: Module, ctx: Context) -> None:
    """In `x * cos + concat(-x2, x1) * sin`, give the halves an axis of their own, and reverse that."""
    for op in unplanned(module, t.Add):
        straight, turned = op.operands
        if not all(isinstance(term, t.Mul) and is_absorbable(term) for term in (straight, turned)):
            continue
        (x, cos), (swapped, sin) = straight.operands, turned.operands
        if (
            _is_turned(swapped, x)
            and x.shape == op.shape
            and cos.shape[-1:] == sin.shape[-1:] == x.shape[-1:]
        ):
            halves, sign = _halved(x), t.constant(np.array([[-1], [1]], np.float32))
            reverse = t.Slice.along(halves, len(x.shape) - 1, range(1, -1, -1))
            signed = t.Mul(_halved(sin), sign)
            total = t.Add(t.Mul(halves, _halved(cos)), t.Mul(reverse, folded(signed) or signed))
            replace_value(ctx.rewriter, op, t.Reshape(total, op.shape))


def _is_turned(op: Op, x: Op) -> bool:
    """Whether it is `concat(-x2, x1)`, with halves of whole words."""
    axis, width = len(x.shape) - 1, x.shape[-1] if x.shape else 1
    if not (
        isinstance(op, t.Concat) and op.axis == axis and len(op.inputs) == 2 and width % (2 * LANES) == 0
    ):
        return False
    negated, first = op.inputs
    halves = range(width // 2, width), range(width // 2)
    return isinstance(negated, t.Neg) and all(
        isinstance(part, t.Slice)
        and part.value is x
        and part.attributes == t.Slice.along(x, axis, kept).attributes
        for part, kept in zip((negated.value, first), halves, strict=True)
    )


def _halved(value: Op) -> Op:
    view = t.Reshape(value, (*value.shape[:-1], 2, value.shape[-1] // 2))
    return folded(view) or view
