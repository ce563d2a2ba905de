"""Folds constant scales into weights, and runs of constant shifts into one.

A batch norm is imported as such a scale and shift, and its gradient is such a scale.
"""

import numpy as np

from kohaku_ir.dialects.tensor import (
    Add,
    Constant,
    Conv2d,
    Conv2dInputGrad,
    Matmul,
    Mul,
    TensorOp,
    constant,
    dtype_of,
)
from kohaku_ir.dialects.tensor.editing import is_absorbable, replace_value, unplanned
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module


@register_pass("fold-batch-norm")
def fold_batch_norm(module: Module, ctx: Context) -> None:
    """Fold a constant scale by channel into the weights of the convolution or matrix product beside it."""
    for op in unplanned(module, TensorOp):
        new = _scale_after(op) or _shift_after_shift(op) or _scale_before_gradient(op)
        if new is not None:
            replace_value(ctx.rewriter, op, new)


def _with_constant(op: Op, kind: type[Add | Mul]) -> tuple[Op, np.ndarray] | None:
    """The operands of `value + constant` or `value * constant`, unless the constant enlarges the value."""
    if isinstance(op, kind) and dtype_of(op) == "float32":
        for value, other in ((op.a, op.b), (op.b, op.a)):
            if isinstance(other, Constant) and value.type == op.type and np.isfinite(other.data.array).all():
                return value, other.data.array.astype(np.float64)
    return None


def _along(scale: np.ndarray, value: Op, axis: int) -> np.ndarray | None:
    """The scale as a vector, if it varies along that axis of the value alone."""
    sizes = (1,) * (len(value.shape) - scale.ndim) + scale.shape
    return np.broadcast_to(scale.ravel(), value.shape[axis]) if sizes[axis] == scale.size else None


def _scaled(producer: Op, scale: np.ndarray) -> Op | None:
    """The producer with its weights changed so that its result is scaled."""
    vector = (
        _along(scale, producer, -1 if isinstance(producer, Matmul) else 1)
        if len(producer.shape) > 1
        else None
    )
    if vector is None or not is_absorbable(producer):
        return None
    if isinstance(producer, Matmul) and isinstance(producer.b, Constant):
        return producer.copy(b=constant(producer.b.data.array * vector))
    if isinstance(producer, Conv2d) and isinstance(producer.w, Constant):
        return producer.copy(w=constant(producer.w.data.array * vector.reshape(-1, 1, 1, 1)))
    if isinstance(producer, Conv2dInputGrad) and isinstance(producer.w, Constant):
        w, groups = producer.w.data.array, producer.groups
        by_row = np.repeat(vector.reshape(groups, w.shape[1]), w.shape[0] // groups, 0)
        return producer.copy(w=constant(w * by_row[:, :, None, None]))
    return None


def _scale_after(op: Op) -> Op | None:
    match = _with_constant(op, Mul)
    if match is None:
        return None
    value, scale = match
    biased = _with_constant(value, Add) if is_absorbable(value) else None
    if biased is None:
        return _scaled(value, scale)
    scaled = _scaled(biased[0], scale)
    return None if scaled is None else Add(scaled, constant(biased[1] * scale))


def _shift_after_shift(op: Op) -> Op | None:
    outer = _with_constant(op, Add)
    inner = _with_constant(outer[0], Add) if outer and is_absorbable(outer[0]) else None
    if (
        outer is None
        or inner is None
        or np.broadcast(outer[1], inner[1]).size > max(outer[1].size, inner[1].size)
    ):
        return None
    return Add(inner[0], constant(inner[1] + outer[1]))


def _scale_before_gradient(op: Op) -> Op | None:
    # Only here is a scale folded into what follows it: a norm's gain makes a matrix quantise worse.
    if not (isinstance(op, Conv2dInputGrad) and isinstance(op.w, Constant) and is_absorbable(op.d)):
        return None
    match = _with_constant(op.d, Mul)
    vector = None if match is None else _along(match[1], op.d, 1)
    if match is None or vector is None:
        return None
    return op.copy(d=match[0], w=constant(op.w.data.array * vector.reshape(-1, 1, 1, 1)))
