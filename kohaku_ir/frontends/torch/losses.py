"""ATen's losses and entropies whose decompositions have other gradients at zeros and on margins."""

import math
from collections.abc import Callable

import numpy as np

from kohaku_ir.formula import Term
from kohaku_ir.frontends.builder.core import Operand
from kohaku_ir.frontends.importing import ImportBuilder as B
from kohaku_ir.frontends.torch.registry import register_aten
from kohaku_ir.ir.op import Op

_NONE, _MEAN = 0, 1


def _reduced(b: B, losses: Op, reduction: int) -> Op:
    return losses if reduction == _NONE else b.mean(losses) if reduction == _MEAN else b.sum(losses)


def _times_logarithm(logarithm: str, pole: float) -> Callable[..., Op]:
    def product(x: Term, y: Term) -> Term:
        # Where x is zero, only a NaN in y shows.
        return x.select(x * Term(logarithm, y), abs(y).min(0))

    def slope(x: Term, y: Term) -> Term:
        return x.select(1, y > pole).select(Term(logarithm, y), abs(y).min(0))

    def convert(b: B, x: Operand, y: Operand) -> Op:
        by_x, by_y = b.elementwise(slope, x, y), b.elementwise(lambda x, y: x / (y - pole), x, y)
        return b.with_slopes(b.elementwise(product, x, y), (x, by_x), (y, by_y))

    return convert


def _entropy(b: B, x: Op) -> Op:
    value = b.elementwise(lambda x: (x < 0).select(-math.inf, x.select(-x * x.log(), 0)), x)
    return b.with_slopes(value, (x, b.elementwise(lambda x: -1 - x.log(), x)))


def _logit(b: B, x: Op, eps: float | None = None) -> Op:
    x = b.cast(x, float)
    low, high = (0.0, 1.0) if eps is None else (eps, 1 - np.float32(eps))
    clamped = x if eps is None else b.where(b.lt(x, low), low, b.clamp(x, None, high))
    is_outside = b.logical_or(b.lt(x, low), b.gt(x, high))
    slope = b.where(is_outside, math.nan if eps is None else 0, b.elementwise(lambda x: 1 / (x * (1 - x)), x))
    return b.with_slopes(b.elementwise(lambda x: (x / (1 - x)).log(), clamped), (x, slope))


def _binary_cross_entropy(b: B, x: Op, target: Op, weight: Op | None = None, reduction: int = _MEAN) -> Op:
    losses = b.with_slopes(
        b.elementwise(lambda x, t: (t - 1) * Term("log1p", -x).max(-100) - t * x.log().max(-100), x, target),
        (x, b.elementwise(lambda x, t: (x - t) / (x * (1 - x)).max(1e-12), x, target)),
        (target, b.elementwise(lambda x: ((1 - x) / x).log(), x)),
    )
    return _reduced(b, losses if weight is None else b.mul(losses, weight), reduction)


def _multilabel_margin(b: B, x: Op, target: Op, reduction: int) -> list[Op]:
    shape = (-1, *(x.shape[-1:] or (1,)))
    rows, labels = b.reshape(x, shape), b.reshape(target, shape)
    # A row's labels end at the first negative one.
    is_listed = b.eq(b.cumsum(b.cast(b.lt(labels, 0), "int64"), 1), 0)
    is_target = b.amax(b.eq(b.unsqueeze(b.where(is_listed, labels, -1), 2), np.arange(rows.shape[1])), 1)
    scores = b.gather(rows, 1, b.where(is_listed, labels, 0))
    losses = b.relu(b.add(b.sub(1, b.unsqueeze(scores, 2)), b.unsqueeze(rows, 1)))
    counts = b.logical_and(b.unsqueeze(is_listed, 2), b.unsqueeze(b.logical_not(is_target), 1))
    losses = b.mean(b.sum(b.where(counts, losses, 0), 1), 1)
    return [_reduced(b, b.reshape(losses, x.shape[:-1]), reduction), b.reshape(is_target, target.shape)]


register_aten(
    {
        "xlogy": _times_logarithm("log", 0),
        "special_xlog1py": _times_logarithm("log1p", -1),
        "special_entr": _entropy,
        "logit": _logit,
        "binary_cross_entropy": _binary_cross_entropy,
        "multilabel_margin_loss_forward": _multilabel_margin,
    }
)
