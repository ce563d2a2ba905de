"""Local rewrites that remove tensor ops or make them cheaper."""

import functools
import itertools

import numpy as np

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.dialects.tensor.editing import (
    broadcast_to,
    is_absorbable,
    replace_value,
    reshaped_to,
    unplanned,
)
from kohaku_ir.dialects.tensor.known import scalar_of
from kohaku_ir.dialects.tensor.pooling import pooled_axes
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.types import TensorType
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module

# A lookup at constant indices becomes slices if no more than this many are needed.
_MOST_SLICES = 8


@register_pass("simplify")
def simplify(module: Module, ctx: Context) -> None:
    """Drop ops that do nothing, shorten chains of movements, and leave broadcasting to elementwise ops."""
    for op in unplanned(module, t.TensorOp):
        current: Op = op
        while (simpler := _simpler(current)) is not None:
            current = replace_value(ctx.rewriter, current, simpler)


@functools.singledispatch
def _simpler(op: Op) -> Op | None:
    return None


@_simpler.register
def _reshape(op: t.Reshape) -> Op | None:
    if isinstance(op.value, t.Reshape):
        return reshaped_to(op.value.value, op.shape)
    return op.value if op.value.shape == op.shape else _unflattened_linear(op)


def _unflattened_linear(op: t.Reshape) -> Op | None:
    """A linear layer without the flattening around it, which would keep its bias from fusing."""
    biased = op.value if isinstance(op.value, t.Add) and len(op.value.b.shape) == 1 else None
    product = op.value if biased is None else biased.a
    if not (isinstance(product, t.Matmul) and isinstance(product.a, t.Reshape) and len(product.shape) == 2):
        return None
    keeps_rows = len(op.shape) > 2 and op.shape[-1] == product.shape[-1] and op.value.shape == product.shape
    if not keeps_rows or not (is_absorbable(op.value) and is_absorbable(product)):
        return None
    rows = reshaped_to(product.a.value, op.shape[:-1] + product.a.shape[-1:])
    unflattened = product.copy(a=rows, type=None)
    return unflattened if biased is None else biased.copy(a=unflattened, type=None)


@_simpler.register
def _transpose(op: t.Transpose) -> Op | None:
    if isinstance(op.value, t.Transpose):
        return t.Transpose(op.value.value, tuple(op.value.perm[axis] for axis in op.perm))
    moved = [axis for axis in op.perm if op.value.shape[axis] != 1]
    return reshaped_to(op.value, op.shape) if moved == sorted(moved) else None


@_simpler.register
def _broadcast_to(op: t.BroadcastTo) -> Op | None:
    if isinstance(op.value, t.BroadcastTo):
        return t.BroadcastTo(op.value.value, op.shape)
    return reshaped_to(op.value, op.shape) if op.value.tensor_type.size == op.tensor_type.size else None


@_simpler.register
def _slice(op: t.Slice) -> Op | None:
    inner = op.value
    if isinstance(inner, t.Slice):
        starts = tuple(a + b * step for a, b, step in zip(inner.starts, op.starts, inner.steps, strict=True))
        return t.Slice(
            inner.value, starts, op.sizes, tuple(a * b for a, b in zip(inner.steps, op.steps, strict=True))
        )
    return inner if inner.shape == op.shape and not any(op.starts) else None


@_simpler.register
def _pad(op: t.Pad) -> Op | None:
    return op.value if op.value.shape == op.shape else None


@_simpler.register
def _concat(op: t.Concat) -> Op | None:
    parts = tuple(value for value in op.inputs if value.shape[op.axis]) or op.inputs[:1]
    if len(parts) == 1:
        return parts[0]
    return t.Concat(parts, op.axis) if len(parts) < len(op.inputs) else None


@_simpler.register
def _gather(op: t.Gather) -> Op | None:
    if not isinstance(op.indices, t.Constant) or isinstance(op.table, t.Constant) or not op.tensor_type.size:
        return None
    indices, shape, axis = op.indices.data.array.ravel(), op.table.shape, op.axis
    indices = indices % shape[axis]
    times = indices.size // shape[axis]
    if np.array_equal(indices, np.repeat(np.arange(shape[axis]), times)):
        spaced = t.Reshape(op.table, (*shape[: axis + 1], 1, *shape[axis + 1 :]))
        return t.Reshape(t.BroadcastTo(spaced, (*shape[: axis + 1], times, *shape[axis + 1 :])), op.shape)
    runs = _runs(indices.tolist())
    if len(runs) > _MOST_SLICES:
        return None
    parts = tuple(
        op.table if run == range(shape[axis]) else t.Slice.along(op.table, axis, run) for run in runs
    )
    return reshaped_to(parts[0] if len(parts) == 1 else t.Concat(parts, axis), op.shape)


def _runs(indices: list[int]) -> list[range]:
    """The indices as arithmetic progressions."""
    runs = [range(indices[0], indices[0] + 1)]
    for previous, index in itertools.pairwise(indices):
        step = index - previous
        if step and (len(runs[-1]) == 1 or runs[-1].step == step):
            runs[-1] = range(runs[-1].start, index + step, step)
        else:
            runs.append(range(index, index + 1))
    return runs


@_simpler.register
def _reduction(op: t.Reduction) -> Op | None:
    is_plain = isinstance(op, t.ReduceSum | t.ReduceMean | t.ReduceMax)
    return reshaped_to(op.value, op.shape) if is_plain and op.count == 1 else None


@_simpler.register
def _pool(op: t.MaxPool | t.AvgPool) -> Op | None:
    if any(any(window.pad) for window in op.windows):
        return None
    if all(window.size == 1 for window in op.windows):
        return t.Slice(
            op.value, (0,) * len(op.shape), op.shape, tuple(window.stride for window in op.windows)
        )
    axes = tuple(pooled_axes(op.windows))
    if all(op.windows[axis].size == op.value.shape[axis] and op.windows[axis].dilation == 1 for axis in axes):
        return (t.ReduceMax if isinstance(op, t.MaxPool) else t.ReduceMean)(op.value, axes, True)
    return None


@_simpler.register
def _matmul(op: t.Matmul) -> Op | None:
    """An outer product of integers, such as positions, and constants. A cluster would round both."""
    if op.a.shape[-1] != 1:
        return None
    sources = [_unmoved(value) for value in op.operands]
    has_integers = any(isinstance(each, t.Cast) and dtype_of(each.value) != "bool" for each in sources)
    return (
        t.Mul(op.a, op.b) if has_integers and any(isinstance(each, t.Constant) for each in sources) else None
    )


def _unmoved(value: Op) -> Op:
    while isinstance(value, t.Reshape | t.Transpose | t.BroadcastTo | t.Slice):
        value = value.value
    return value


@_simpler.register
def _conv(op: t.Conv2d) -> Op | None:
    pad = op.x
    if not isinstance(pad, t.Pad) or any((*pad.interior, *pad.before[:2], *pad.after[:2])):
        return None
    padding = tuple(a + b for a, b in zip(op.padding, pad.before[2:] + pad.after[2:], strict=True))
    return op.copy(x=pad.value, padding=padding)


@_simpler.register
def _elementwise(op: t.Elementwise) -> Op | None:
    unchanged = _unchanged_operand(op)
    if unchanged is not None and dtype_of(unchanged) == dtype_of(op):
        return broadcast_to(unchanged, op.shape)
    sources: dict[Op, Op] = {value: value.value for value in op.operands if isinstance(value, t.BroadcastTo)}
    if not sources:
        return None
    # The broadcast moves behind the op, where the next elementwise op takes it up in turn.
    shape = t.broadcast_shapes(*(sources.get(value, value).shape for value in op.operands))
    return broadcast_to(op.copy(sources, type=TensorType(shape, dtype_of(op))), op.shape)


def _unchanged_operand(op: t.Elementwise) -> Op | None:
    if isinstance(op, t.Cast):
        return op.value
    if isinstance(op, t.Add | t.Sub | t.Mul | t.Div):
        neutral = int(isinstance(op, t.Mul | t.Div))
        if scalar_of(op.b) == neutral:
            return op.a
        if isinstance(op, t.Add) and _is_an_empty_mask(op.b):
            return op.a
        if isinstance(op, t.Add | t.Mul) and scalar_of(op.a) == neutral:
            return op.b
    if isinstance(op, t.Where) and isinstance(op.test, t.Constant):
        test = op.test.data.array
        return op.a if test.all() else None if test.any() else op.b
    return None


def _is_an_empty_mask(value: Op) -> bool:
    """A bias of zeros stays, so that its layer is like the others."""
    is_matrix = len(value.shape) >= 2 and min(value.shape[-2:]) > 1
    return is_matrix and isinstance(value, t.Constant) and not value.data.array.any()
