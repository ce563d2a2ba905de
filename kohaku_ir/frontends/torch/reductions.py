"""ATen's reductions, norms and softmaxes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.frontends.builder.core import axes_of
from kohaku_ir.frontends.importing import ImportBuilder as B
from kohaku_ir.frontends.torch.arithmetic import log_of_sum
from kohaku_ir.frontends.torch.registry import register_aten
from kohaku_ir.ir.op import Op


def _reduction(reduce: Callable[..., Op]) -> Callable[..., Op]:
    # An empty list of axes means all of them.
    return lambda b, x, dim=None, keepdim=False: reduce(b, x, None if dim in ([], ()) else dim, keepdim)


def _attaining(b: B, x: Op, extreme: Op) -> Op:
    return b.logical_or(b.eq(x, extreme), b.is_nan(x))


def _shared_extreme(b: B, reduce: Callable[..., Op], x: Op, dim: Any = None, keepdim: bool = False) -> Op:
    """Equal extremes share the gradient as in `amax`, but here NaNs count as extremes."""
    extreme = reduce(b, x, dim, True)
    if dtype_of(x) == "float32":
        chosen = _attaining(b, x, extreme)
        share = b.div(b.sum(b.where(chosen, x, 0), dim, True), b.sum(b.cast(chosen, float), dim, True))
        extreme = b.with_gradient_of(share, extreme)
    return extreme if keepdim else b.squeeze(extreme, dim)


def _variance(b: B, x: Op, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Op:
    centred = b.sub(x, b.mean(x, dim or None, True))
    mean = b.mean(b.mul(centred, centred), dim or None, keepdim)
    count = x.tensor_type.size // max(mean.tensor_type.size, 1)
    return b.mul(mean, b.div(count, max(count - (1 if correction is None else correction), 0)))


def _deviation(b: B, x: Op, dim: Any = None, **options: Any) -> Op:
    return b.root_of_sum(_variance(b, x, dim, **options), 0.5)


def _with_mean(spread: Callable[..., Op]) -> Callable[..., list[Op]]:
    def convert(b: B, x: Op, dim: Any = None, **options: Any) -> list[Op]:
        return [spread(b, x, dim, **options), b.mean(x, dim or None, options.get("keepdim", False))]

    return convert


def _norm(b: B, x: Op, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Op:
    if ord == 0:
        return b.sum(b.cast(b.ne(x, 0), float), dim or None, keepdim)
    if ord == 1 or all(x.shape[axis] == 1 for axis in axes_of(dim or None, len(x.shape) or 1) if x.shape):
        return b.sum(b.abs(x), dim or None, keepdim)
    if math.isinf(ord):
        return _shared_extreme(b, B.amax if ord > 0 else B.amin, b.abs(x), dim or None, keepdim)
    powers = b.pow(x if ord == 2 else b.abs(x), ord)
    if ord < 1:
        # The slope is infinite at zero, and torch takes it as none.
        powers = b.with_gradient_of(b.elementwise(lambda x: x.select(abs(x), 1) ** ord, x), powers)
    return b.root_of_sum(b.sum(powers, dim or None, keepdim), 1 / ord)


def _distances(b: B, x: Op, y: Op) -> Op:
    """From each row of `x` to each of `y`. Torch's decomposition has no gradient where two are equal."""
    columns = b.transpose(y, -1, -2)
    squares = b.add(b.sum(b.mul(x, x), -1, True), b.sum(b.mul(columns, columns), -2, True))
    return b.root_of_sum(b.relu(b.sub(squares, b.mul(b.matmul(x, columns), 2))), 0.5)


def _pairwise_distances(b: B, x: Op, y: Op, p: float, compute_mode: int | None) -> Op:
    return _distance(b, b.sub(b.unsqueeze(x, -2), b.unsqueeze(y, -3)), p)


def _distances_within(b: B, x: Op, p: float = 2) -> Op:
    firsts, seconds = (b.index_select(x, 0, rows) for rows in np.triu_indices(x.shape[0], 1))
    return _distance(b, b.sub(firsts, seconds), p)


def _distance(b: B, differences: Op, p: float) -> Op:
    if not differences.shape[-1]:
        return b.sum(differences, -1)
    if p != math.inf:
        return _norm(b, differences, p, [-1])
    # Unlike in a norm, each of several largest differences has all of the gradient.
    sizes = b.abs(differences)
    largest = b.amax(sizes, -1, True)
    return b.with_gradient_of(b.sum(b.where(b.eq(sizes, largest), sizes, 0), -1), b.squeeze(largest, -1))


def _logcumsumexp(b: B, x: Op, dim: int) -> Op:
    for power in range(max((x.shape or (1,))[dim] - 1, 0).bit_length()):
        by = 1 << power
        x = b.cat([b.slice(x, dim, 0, by), log_of_sum(b, b.slice(x, dim, 0, -by), b.slice(x, dim, by))], dim)
    return x


def _safe_softmax(b: B, x: Op, dim: int, dtype: Any = None) -> Op:
    """A row of nothing but minus infinity gives zeros."""
    x = b.cast(x, float)
    is_empty = b.eq(b.amax(x, dim, True), -math.inf)
    return b.where(is_empty, 0, b.softmax(b.where(is_empty, 0, x), dim))


register_aten(
    {
        "sum": _reduction(B.sum),
        "mean": _reduction(B.mean),
        "amax": _reduction(B.amax),
        "amin": _reduction(B.amin),
        "max.default": lambda b, x: _shared_extreme(b, B.amax, x),
        "min.default": lambda b, x: _shared_extreme(b, B.amin, x),
        "any": lambda b, x, dim=None, keepdim=False: b.amax(b.cast(x, bool), dim, keepdim),
        "prod": B.prod,
        "cumprod": B.cumprod,
        "logcumsumexp": _logcumsumexp,
        "_cdist_forward": _pairwise_distances,
        "_pdist_forward": _distances_within,
        "cumsum": B.cumsum,
        "linalg_vector_norm": _norm,
        "_euclidean_dist": _distances,
        "var.correction": _variance,
        "std.correction": _deviation,
        "var_mean.correction": _with_mean(_variance),
        "std_mean.correction": _with_mean(_deviation),
        "_softmax": lambda b, x, dim, half_to_float: b.softmax(x, dim),
        "_safe_softmax": _safe_softmax,
        "_log_softmax": lambda b, x, dim, half_to_float: b.log_softmax(x, dim),
    }
)
