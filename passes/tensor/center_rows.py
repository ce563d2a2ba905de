"""Turns LayerNorm into RMSNorm, by giving every term of its input a mean of zero.

The idea is from SliceGPT (Ashkboos and others, 2024).
"""

import numpy as np

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.tensor.editing import is_absorbable, is_pinned, replace_value, unplanned
from kohaku_ir.dialects.tensor.patterns import match_normalization
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module


@register_pass("center-rows")
def center_rows(module: Module, ctx: Context) -> None:
    """Take the mean of each row out of the weights, biases and tables that add up to a LayerNorm's input.

    That needs a sum which nothing else reads, such as the residual stream of a pre-norm transformer.
    """
    norms = (match_normalization(op) for op in unplanned(module, t.Elementwise))
    differences = [norm.value for norm in norms if norm and _subtracts_the_mean(norm.value)]
    free, centred = _free_of_their_means(module, differences), set[Op]()
    for difference in differences:
        x = difference.operands[0]
        sums, terms = _sums_and_terms(x, free, centred)
        unknown = [term for _, term in terms if term not in centred and not _can_centre(term)]
        # A term that is centred by arithmetic costs one mean, so that pays only if later norms share it.
        is_shared = any(isinstance(user, t.Add) for user in x.users)
        if x in centred or (sums and len(unknown) <= (1 if is_shared else 0)):
            for total, term in terms:
                if term not in centred:
                    _centre(total, term, ctx)
            centred.update(sums)
            replace_value(ctx.rewriter, difference, x)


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


def _weights_of(term: Op) -> Op:
    """The array whose last axis is that of the term."""
    if isinstance(term, t.Matmul) and is_absorbable(term):
        return term.b
    if isinstance(term, t.Gather) and is_absorbable(term) and term.axis < len(term.table.shape) - 1:
        return term.table
    return term


def _can_centre(term: Op) -> bool:
    weights = _weights_of(term)
    return (
        isinstance(weights, t.Constant)
        and not is_pinned(weights)
        and bool(np.isfinite(weights.data.array).all())
    )


def _centre(total: Op, term: Op, ctx: Context) -> None:
    weights = _weights_of(term)
    if not (isinstance(weights, t.Constant) and _can_centre(term)):
        mean = t.ReduceMean(term, (len(term.shape) - 1,), True)
        ctx.rewriter.replace_operand(total, term, t.Sub(term, mean))
        return
    array = weights.data.array
    centred = t.constant(array - array.mean(-1, np.float64, keepdims=True).astype(np.float32))
    ctx.rewriter.replace_operand(total if weights is term else term, weights, centred)
    if not weights.user_count:
        ctx.rewriter.erase(weights)
