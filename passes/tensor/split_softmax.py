"""Computes attention's scores twice, so that they are never stored: once for each row's maximum."""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.columns import Columns, FusedColumns
from kohaku_ir.dialects.gating import SATURATION
from kohaku_ir.dialects.tensor.editing import is_absorbable, is_pinned, replace_value, unplanned
from kohaku_ir.dialects.tensor.known import folded
from kohaku_ir.formula import Formula, argument
from kohaku_ir.ir.op import Op
from kohaku_ir.machine.mxfp7 import BLOCK
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_view
from kohaku_ir.runtime.packing import is_masked
from kohaku_ir.support.integers import ceil_div, round_up

_EXPONENTIAL = Formula.of((argument(0) - argument(1)).exp())
_DEEPEST = 256
"""A product that sums more takes longer to compute again than to read."""
_WIDEST, _PART = 256, 192
"""Longer rows are cut into parts, of which a core has room for a whole register."""
_LEAST_BAND, _MOST_BANDS, _WORTH_BANDS = 128, 4, 0.8
"""Each band of rows has sections of its own, which pays only if they leave out enough."""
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


class _Block(NamedTuple):
    rows: range
    columns: range


@register_pass("split-softmax")
def split_softmax(module: Module, ctx: Context) -> None:
    """Give each pass of a softmax over a short matrix product a product of its own, to take its tiles from.

    If only another product reads the softmax, that takes the exponentials, and is divided by their sum.
    Large blocks that a constant mask hides are then left out.
    """
    version = module.version
    for op in unplanned(module, t.Div):
        softmax = _match(op)
        if softmax is None:
            continue
        softmax, (user, *others) = _with_scale_first(softmax, ctx), op.users or [op]
        if others or is_pinned(op) or not isinstance(user, t.Matmul) or user.b is op:
            whole = _Block(*map(range, op.shape[-2:]))
            peak = _row_maximum(softmax, whole)
            total = t.ReduceSum(_exponentials(softmax, whole, peak), (len(op.shape) - 1,), True)
            replace_value(ctx.rewriter, op, t.Div(_exponentials(softmax, whole, peak), total))
            continue
        values = _beside_ones(user.b)
        bands = tuple(_attended(softmax, block, user, values) for block in _visible_blocks(softmax))
        replace_value(ctx.rewriter, user, t.Concat(bands, len(user.shape) - 2) if bands[1:] else bands[0])
    if module.version != version:
        _share_slices(module, ctx)


def _share_slices(module: Module, ctx: Context) -> None:
    """The products must stay apart, or they would be stored."""
    first: dict[Hashable, Op] = {}
    for op in unplanned(module, t.Slice):
        twin = first.setdefault((op.value, op.starts, op.sizes, op.steps, op.type), op)
        if twin is not op:
            ctx.rewriter.replace(op, twin)


def _beside_ones(values: Op) -> Op:
    """With further columns of ones, a product adds up the very weights that it rounds and uses."""
    ones = t.constant(np.full((*values.shape[:-1], _TILE_COLUMNS), _EXACT_ONE, np.float32))
    widened = t.Concat((values, ones), len(values.shape) - 1)
    return folded(widened) or widened


def _attended(softmax: _Softmax, block: _Block, user: t.Matmul, values: Op) -> Op:
    peak, width = _row_maximum(softmax, block), user.shape[-1]
    if len(block.columns) > _MOST_WEIGHT:
        peak = t.Add(peak, t.constant(math.log(len(block.columns) / _MOST_WEIGHT)))
    product = user.copy(a=_exponentials(softmax, block, peak), b=_cut(values, -2, block.columns), type=None)
    words, ragged = divmod(width, _TILE_COLUMNS)
    totals = ((width, 0),) if ragged else ((words, 0), (_TILE_COLUMNS, 1))
    reads = Columns(0, 0, ((width, 1),)), Columns(0, width, totals)
    return FusedColumns((product,), reads, Formula.of(argument(0) * (_EXACT_ONE / argument(1))))


def _visible_blocks(softmax: _Softmax) -> list[_Block]:
    """Bands of rows, each with the columns that any of its rows can see."""
    (product, scores), (height, width) = softmax, softmax.product.shape[-2:]
    count, whole = min(_MOST_BANDS, height // _LEAST_BAND), _Block(range(height), range(width))
    masks = [value for value in scores.operands if isinstance(value, t.Constant)]
    if count < 2 or not isinstance(scores, t.Elementwise) or {*masks, product} != set(scores.operands):
        return [whole]
    hidden = np.ones((height, width), bool)
    for score in (-SATURATION, SATURATION):
        given = (
            value.data.array if isinstance(value, t.Constant) else np.array(score)
            for value in scores.operands
        )
        results = is_masked(scores.formula.evaluate(*(array.astype(np.float64) for array in given))[0])
        hidden &= results.all(tuple(range(results.ndim - 2)))
    blocks, step = [], round_up(ceil_div(height, count), BLOCK)
    for start in range(0, height, step):
        rows = whole.rows[start : start + step]
        band = hidden[rows.start : rows.stop]
        # A row that sees nothing gives some weight to every column.
        seen = np.flatnonzero(~band.all(0) | band.all(1).any())
        blocks.append(
            _Block(rows, whole.columns[seen[0] // BLOCK * BLOCK : round_up(int(seen[-1]) + 1, BLOCK)])
        )
    visible = sum(len(block.rows) * len(block.columns) for block in blocks)
    return blocks if visible <= _WORTH_BANDS * height * width else [whole]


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


def _cut(value: Op, axis: int, kept: range) -> Op:
    """An axis that is broadcast stays as it is."""
    if len(value.shape) < -axis or value.shape[axis] in (1, len(kept)):
        return value
    part = t.Slice.along(value, len(value.shape) + axis, kept)
    return folded(part) or part


def _scores(softmax: _Softmax, block: _Block) -> Op:
    """A new product for that block, with what is done to it."""
    product, scores = softmax
    again = t.Matmul(
        _cut(product.a, -2, block.rows), _cut(product.b, -1, block.columns), origin=product.origin
    )
    if scores is product:
        return again
    parts = {
        value: again if value is product else _cut(_cut(value, -2, block.rows), -1, block.columns)
        for value in scores.operands
    }
    mask = parts[scores.b] if isinstance(scores, t.Add) else None
    return (
        again if isinstance(mask, t.Constant) and not mask.data.array.any() else scores.copy(parts, type=None)
    )


def _row_maximum(softmax: _Softmax, block: _Block) -> Op:
    """Of long rows, a running one over parts that a core has room for."""
    rows, columns = block
    step, axes = len(columns) if len(columns) <= _WIDEST else _PART, (len(softmax.product.shape) - 1,)
    parts = (_Block(rows, columns[at : at + step]) for at in range(0, len(columns), step))
    peaks: list[Op] = [t.ReduceMax(_scores(softmax, part), axes, True) for part in parts]
    return functools.reduce(t.Maximum, peaks)


def _exponentials(softmax: _Softmax, block: _Block, peak: Op) -> Op:
    return t.Fused((_scores(softmax, block), peak), _EXPONENTIAL)
