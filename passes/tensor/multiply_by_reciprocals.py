"""Trades divisions for products, for a machine that divides by way of a rounded reciprocal anyway."""

import numpy as np

from kohaku_ir.dialects.tensor import Constant, Div, Mul, Rsqrt, Sqrt, constant, dtype_of
from kohaku_ir.dialects.tensor.editing import is_pinned, replace_value, unplanned
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import host_values


@register_pass("multiply-by-reciprocals")
def multiply_by_reciprocals(module: Module, ctx: Context) -> None:
    """Rewrite a division by a constant or by a square root as a product, which may change the last bit."""
    on_host = host_values(module)
    for op in unplanned(module, Div):
        reciprocal = _reciprocal(op.b) if op not in on_host and dtype_of(op) == "float32" else None
        if reciprocal is not None:
            replace_value(ctx.rewriter, op, Mul(op.a, reciprocal))


def _reciprocal(divisor: Op) -> Op | None:
    if isinstance(divisor, Sqrt) and not is_pinned(divisor):
        return Rsqrt(divisor.value)
    if not isinstance(divisor, Constant):
        return None
    # One number becomes an immediate, and an array is stored in FP16.
    sizes, limit = np.abs(divisor.data.array), 2.0**100 if divisor.tensor_type.size == 1 else 2.0**14
    return constant(1 / divisor.data.array) if ((1 / limit < sizes) & (sizes < limit)).all() else None
