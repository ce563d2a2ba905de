"""Folds an RMSNorm into the matrix products that read it, so that the normalised rows are never stored."""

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
from kohaku_ir.passes.tensor.affine import add_to_row_beside, followed_by, terms_beside, weights_of

_LEAST_SCALE = 2.0**-10
"""Of a channel, beside that with the greatest gain. Less would lose bits of the sum in FP16."""


class _Norm(NamedTuple):
    """`result` is `value * root * gain + bias`."""

    value: Op
    root: Op
    gain: np.ndarray
    bias: np.ndarray
    unbiased: Op
    result: Op
    products: list[t.Matmul]
    """Those of its users that multiply it by weights."""


@register_pass("fold-norms")
def fold_norms(module: Module, ctx: Context) -> None:
    """Store a residual sum times powers of two near its norm's gain, and multiply that by the weights.

    The rest of the gain goes into the weights, and the division by each row's deviation comes after them.
    If the norm's result is also the next residual, the sum is stored as it is, for the next to normalise.
    """
    unscaled: set[Op] = set()
    for op in unplanned(module, t.Mul):
        norm = _match(op)
        if norm is None:
            continue
        if _is_also_a_residual(norm):
            _fold_post_norm(norm, ctx.rewriter)
        elif _is_summed_by_the_cores(norm.value):
            _fold_pre_norm(norm, unscaled, ctx.rewriter)


def _match(op: Op) -> _Norm | None:
    norm = match_normalization(op)
    if norm is None or norm.axes != (len(op.shape) - 1,):
        return None
    scaled, gain = followed_by(op, t.Mul, 1)
    result, bias = followed_by(scaled, t.Add, 0)
    users = () if is_pinned(result) else result.users
    products = [user for user in users if isinstance(user, t.Matmul) and weights_of(user) is not None]
    return _Norm(norm.value, norm.root, gain, bias, scaled, result, products)


def _is_also_a_residual(norm: _Norm) -> bool:
    """Whether its one other user adds it to a product, and so will be that product's epilogue."""
    if not norm.products or norm.result.user_count != len(norm.products) + 1:
        return False
    (user,) = (user for user in norm.result.users if user not in norm.products)
    is_added = isinstance(user, t.Add) or (isinstance(user, t.Sub) and user.a is norm.result)
    return is_added and any(isinstance(term, t.Matmul) for _, term in terms_beside(user))


def _fold_post_norm(norm: _Norm, rewriter: Rewriter) -> None:
    if not _is_summed_by_the_cores(norm.value.a if isinstance(norm.value, t.Sub) else norm.value):
        return
    for product in norm.products:
        _fold(product, norm.value, norm.root, norm.gain, norm.bias, rewriter)
    # In the next product's own bias, the norm's is no further operand for the cores.
    (residual,), has_bias = norm.result.users, norm.result is not norm.unbiased
    if has_bias and add_to_row_beside(residual, norm.bias, rewriter, but=norm.result):
        replace_value(rewriter, norm.result, norm.unbiased)


def _fold_pre_norm(norm: _Norm, unscaled: set[Op], rewriter: Rewriter) -> None:
    """`unscaled` collects the ops that give a stored sum its own size back."""
    folds = 0 < len(norm.products) == norm.result.user_count and bool(norm.gain.any())
    # A last norm is stored like those before it, so that its block rolls with theirs.
    if not folds and unscaled.isdisjoint(norm.value.operands):
        return
    scale = _powers_of_two(norm.gain) if folds else np.ones_like(norm.gain)
    stored = rewriter.insert(t.Mul(norm.value, t.constant(scale)), after=norm.value)
    for product in norm.products if folds else ():
        _fold(product, stored, norm.root, norm.gain / scale, norm.bias, rewriter)
    # Each user gets an op of its own, which then joins it.
    for user in [user for user in norm.value.users if user is not stored]:
        original = rewriter.insert(t.Mul(stored, t.constant(1 / scale)), before=user)
        rewriter.replace_operand(user, norm.value, original)
        unscaled.add(original)


def _is_summed_by_the_cores(x: Op) -> bool:
    """Then scaling it is free. A sum of inputs is left alone, since its size could be anything."""
    terms = [x]
    for term in terms:
        if isinstance(term, t.Add) and not is_pinned(term) and (term is x or is_absorbable(term)):
            terms += term.operands
    is_learnt = any(isinstance(term, t.Matmul | t.Gather) or _is_a_table(term) for term in terms)
    return isinstance(x, t.Add | t.Gather) and not is_pinned(x) and is_learnt


def _is_a_table(term: Op) -> bool:
    """Such as that of positions."""
    return isinstance(term, t.Constant) and term.tensor_type.size > max(term.shape, default=1)


def _powers_of_two(gain: np.ndarray) -> np.ndarray:
    """They change no bit of the sum, and keep a channel that the gain shrinks from setting MXFP7's scale."""
    relative = np.maximum(abs(gain) / abs(gain).max(), _LEAST_SCALE)
    return np.asarray(np.exp2(np.round(np.log2(relative))), np.float32)


def _fold(
    product: t.Matmul, stored: Op, root: Op, rest: np.ndarray, bias: np.ndarray, rewriter: Rewriter
) -> None:
    assert isinstance(product.b, t.Constant)
    weights = product.b.data.array
    folded: Op = t.Mul(t.Matmul(stored, t.constant(weights * rest[:, None])), root)
    replaced: Op = product
    if bias.any():
        replaced, own = followed_by(product, t.Add, 0)
        folded = t.Add(folded, t.constant(own + np.einsum("k,kn->n", bias, weights, dtype=np.float64)))
    replace_value(rewriter, replaced, folded)
