"""Turns LayerNorm into RMSNorm, by giving every term of its input a mean of zero.

The idea is from SliceGPT (Ashkboos and others, 2024).
"""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.tensor.editing import is_absorbable, is_pinned, replace_value, unplanned
from kohaku_ir.dialects.tensor.patterns import match_normalization
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.tensor.affine import add_to_row_beside, peeled, weights_of


@register_pass("center-rows")
def center_rows(module: Module, ctx: Context) -> None:
    """Take the mean of each row out of the weights, biases and tables that add up to a LayerNorm's input.

    That needs a sum which nothing else reads, such as a transformer's residual stream. Where that is the
    result of an earlier norm, the clusters find its mean.
    """
    norms = (match_normalization(op) for op in unplanned(module, t.Elementwise))
    differences = [norm.value for norm in norms if norm and _subtracts_the_mean(norm.value)]
    free, centred = _free_of_their_means(module, differences), set[Op]()
    for difference in differences:
        x = difference.operands[0]
        sums, terms = _sums_and_terms(x, free, centred)
        norms_in = {
            (total, term): _as_normalised(term, centred) for total, term in terms if term not in centred
        }
        unknown = [term for (_, term), norm in norms_in.items() if norm is None and not _can_centre(term)]
        # A term that is centred by arithmetic costs one mean, so that pays only if later norms share it.
        is_shared = any(isinstance(user, t.Add) for user in x.users)
        if x in centred or (sums and len(unknown) <= (1 if is_shared else 0)):
            # Norms last, since they add to a bias that must be centred by then.
            for (total, term), norm in sorted(norms_in.items(), key=lambda item: item[1] is not None):
                if norm is None:
                    _centre(total, term, ctx)
                else:
                    _centre_normalised(total, term, norm, ctx.rewriter)
            centred.update(sums)
            replace_value(ctx.rewriter, difference, x)
        else:
            # A large mean in a bias would still cost the stored sum its last bits.
            for total, term in terms:
                if isinstance(term, t.Constant) and _can_centre(term):
                    _centre(total, term, ctx)


def _subtracts_the_mean(op: Op) -> bool:
    if not isinstance(op, t.Sub) or is_pinned(op) or not isinstance(op.b, t.ReduceMean):
        return False
    return op.b.value is op.a and op.b.axes == (len(op.shape) - 1,) and op.b.keepdims and is_absorbable(op.b)


def _free_of_their_means(module: Module, differences: list[Op]) -> set[Op]:
    """The sums to each row of which any number could be added without changing a result."""
    ignoring, free = {*differences, *(op.operands[1] for op in differences)}, set[Op]()
    for op in reversed(list(module.body)):
        if isinstance(op, t.Add) and not is_pinned(op) and ignoring.issuperset(op.users):
            free.add(op)
            if op.a.shape[-1:] == op.b.shape[-1:]:
                ignoring.add(op)
    return free & ignoring


def _sums_and_terms(x: Op, free: set[Op], centred: set[Op]) -> tuple[list[Op], list[tuple[Op, Op]]]:
    """The additions that make x, and each term with the addition that it is an operand of."""
    sums, terms = [x] if x in free and x not in centred else [], []
    for total in sums:
        for term in dict.fromkeys(total.operands):
            if term in free and term not in centred and is_absorbable(term):
                sums.append(term)
            else:
                terms.append((total, term))
    return sums, terms


def _array_of(term: Op) -> Op:
    """The array whose last axis is that of the term."""
    if isinstance(term, t.Matmul) and is_absorbable(term):
        return term.b
    if isinstance(term, t.Gather) and is_absorbable(term) and term.axis < len(term.table.shape) - 1:
        return term.table
    return term


def _can_centre(term: Op) -> bool:
    weights = _array_of(term)
    return (
        isinstance(weights, t.Constant)
        and not is_pinned(weights)
        and bool(np.isfinite(weights.data.array).all())
    )


class _Normalised(NamedTuple):
    """`centred / deviation * gain + bias`, where `root` is 1 over the deviation."""

    centred: Op
    root: Op
    gain: np.ndarray
    bias: np.ndarray


def _as_normalised(term: Op, centred: Container[Op]) -> _Normalised | None:
    """If the term is a LayerNorm's result that a product reads too, as in a post-norm transformer."""
    if not any(weights_of(user) is not None for user in term.users) or len(term.shape) < 2:
        return None
    scaled, bias = peeled(term, t.Add, 0)
    plain, gain = peeled(scaled, t.Mul, 1)
    norm = match_normalization(plain)
    if norm is None or norm.axes != (len(term.shape) - 1,) or not isinstance(norm.root, t.Rsqrt):
        return None
    is_centred = norm.value in centred or _subtracts_the_mean(norm.value)
    return _Normalised(norm.value, norm.root, gain, bias) if is_centred else None


def _centre_normalised(total: Op, term: Op, norm: _Normalised, rewriter: Rewriter) -> None:
    """Only the gain's spread gives it a mean that varies. That is small, so MXFP7 is exact enough."""
    width, spread = len(norm.gain), norm.gain - norm.gain.mean(dtype=np.float64)
    centred = term
    if spread.any():
        # Clusters would flush a small mean to zero, so they find the sum.
        summed = t.Matmul(norm.centred, t.constant(spread[:, None]))
        centred = t.Sub(term, t.Mul(t.Mul(summed, norm.root), t.constant(1 / width)))
    # As a number in a formula, it would keep this layer from rolling with the others.
    shift = np.full(width, -norm.bias.mean(dtype=np.float64))
    if shift.any() and not add_to_row_beside(total, shift, rewriter):
        centred = t.Add(centred, t.constant(shift))
    if centred is not term:
        rewriter.replace_operand(total, term, centred)


def _centre(total: Op, term: Op, ctx: Context) -> None:
    weights = _array_of(term)
    if not (isinstance(weights, t.Constant) and _can_centre(term)):
        ctx.rewriter.replace_operand(
            total, term, t.Sub(term, t.ReduceMean(term, (len(term.shape) - 1,), True))
        )
        return
    array = weights.data.array
    centred = t.constant(array - array.mean(-1, np.float64, keepdims=True).astype(np.float32))
    ctx.rewriter.replace_operand(total if weights is term else term, weights, centred)
    if not weights.user_count:
        ctx.rewriter.erase(weights)
