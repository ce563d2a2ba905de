"""Computes attention's scores twice, so that they are never stored: once for each row's maximum."""

import functools
import math
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.columns import Columns, FusedColumns
from kohaku_ir.dialects.tensor.editing import is_absorbable, is_pinned, replace_value, unplanned
from kohaku_ir.dialects.tensor.known import folded
from kohaku_ir.formula import Formula, argument
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_view

_EXPONENTIAL = Formula.of((argument(0) - argument(1)).exp())
_DEEPEST = 256
"""A product that sums more takes longer to compute again than to read."""
_WIDEST, _PART = 256, 192
"""Longer rows are cut into parts, of which a core has room for a whole register."""
_EXACT_ONE = 63 / 64
"""MXFP7 holds a block of these exactly."""
_TILE_COLUMNS = 4
"""Those in a word of a product."""
_MOST_WEIGHT = 32
"""What the weights of a row may add up to. More could overflow FP16, and much less would flush small sums."""


class _Softmax(NamedTuple):
    product: t.Matmul
    scores: Op
    """The product itself, or an elementwise op of it."""


@register_pass("split-softmax")
def split_softmax(module: Module, ctx: Context) -> None:
    """Give each pass of a softmax over a short matrix product a product of its own, to take its tiles from.

    If only another product reads the softmax, that takes the exponentials, and is divided by their sum.
    """
    for op in unplanned(module, t.Div):
        softmax = _match(op)
        if softmax is None:
            continue
        softmax, axes = _with_scale_first(softmax, ctx), (len(op.shape) - 1,)
        peak, (user, *others) = _row_maximum(softmax), op.users or [op]
        if others or is_pinned(op) or not isinstance(user, t.Matmul) or user.b is op:
            total = t.ReduceSum(_exponentials(softmax, peak), axes, True)
            replace_value(ctx.rewriter, op, t.Div(_exponentials(softmax, peak), total))
            continue
        if op.shape[-1] > _MOST_WEIGHT:
            peak = t.Add(peak, t.constant(math.log(op.shape[-1] / _MOST_WEIGHT)))
        replace_value(ctx.rewriter, user, _weighted_mean(user, _exponentials(softmax, peak)))


def _weighted_mean(product: t.Matmul, weights: Op) -> Op:
    """Beside the values stand columns of ones, so the clusters add up the very weights that they use."""
    values, width = product.b, product.shape[-1]
    ones = t.constant(np.full((*values.shape[:-1], _TILE_COLUMNS), _EXACT_ONE, np.float32))
    widened = t.Concat((values, ones), len(values.shape) - 1)
    words, ragged = divmod(width, _TILE_COLUMNS)
    totals = ((width, 0),) if ragged else ((words, 0), (_TILE_COLUMNS, 1))
    return FusedColumns(
        (product.copy(a=weights, b=folded(widened) or widened, type=None),),
        (Columns(0, 0, ((width, 1),)), Columns(0, width, totals)),
        Formula.of(argument(0) * (_EXACT_ONE / argument(1))),
    )


def _match(op: t.Div) -> _Softmax | None:
    exponential, total = op.a, op.b
    if not isinstance(exponential, t.Fused) or exponential.formula != _EXPONENTIAL:
        return None
    scores, peak = exponential.inputs
    if not (_reduces_rows(total, t.ReduceSum, exponential) and _reduces_rows(peak, t.ReduceMax, scores)):
        return None
    candidates = scores.operands if isinstance(scores, t.Elementwise) else [scores]
    product = next((value for value in candidates if isinstance(value, t.Matmul)), None)
    if product is None or product.shape != op.shape or product.a.shape[-1] > _DEEPEST:
        return None
    is_private = exponential.user_count == scores.user_count == 2 and (
        product is scores or product.user_count == 1
    )
    is_free = not any(map(is_pinned, (product, scores, exponential)))
    return _Softmax(product, scores) if is_private and is_free else None


def _reduces_rows(op: Op, kind: type[t.Reduction], value: Op) -> bool:
    is_over_rows = isinstance(op, kind) and op.keepdims and op.axes == (len(op.shape) - 1,)
    return is_over_rows and op.operands == [value] and is_absorbable(op)


def _with_scale_first(softmax: _Softmax, ctx: Context) -> _Softmax:
    """Move the scale of `product * scale + mask` to the queries, if the cores write those anyway."""
    product, scores = softmax
    if not isinstance(scores, t.Fused) or len(scores.inputs) > 2 or scores.inputs[0] is not product:
        return softmax
    scale = next((step.numbers[0] for step in scores.formula.steps if step.kind == "const"), 0)
    queries = product.a
    while is_view(queries) and is_absorbable(queries):
        queries = queries.operands[0]
    scaled, masks = argument(0) * scale, scores.inputs[1:]
    is_plain = scores.formula == Formula.of(scaled + argument(1) if masks else scaled) and 0 < scale <= 1
    if not (is_plain and isinstance(queries, t.Elementwise) and is_absorbable(queries)):
        return softmax
    ctx.rewriter.replace(queries, t.Mul(queries, t.constant(scale)))
    return softmax._replace(scores=ctx.rewriter.replace(scores, t.Add(product, *masks) if masks else product))


def _scores(softmax: _Softmax, columns: range | None = None) -> Op:
    """A new product for those columns, with what is done to it."""
    product, scores = softmax

    def cut(value: Op) -> Op:
        if columns is None or value.shape[-1:] != product.shape[-1:]:
            return value
        part = t.Slice.along(value, len(value.shape) - 1, columns)
        return folded(part) or part

    again = t.Matmul(product.a, cut(product.b), origin=product.origin)
    if scores is product:
        return again
    return scores.copy(
        {value: again if value is product else cut(value) for value in scores.operands}, type=None
    )


def _row_maximum(softmax: _Softmax) -> Op:
    """Of long rows, a running one over parts that a core has room for."""
    shape = softmax.product.shape
    columns = range(shape[-1])
    parts = [None] if len(columns) <= _WIDEST else [columns[at : at + _PART] for at in columns[::_PART]]
    peaks: list[Op] = [t.ReduceMax(_scores(softmax, part), (len(shape) - 1,), True) for part in parts]
    return functools.reduce(t.Maximum, peaks)


def _exponentials(softmax: _Softmax, peak: Op) -> Op:
    return t.Fused((_scores(softmax), peak), _EXPONENTIAL)
