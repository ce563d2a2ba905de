"""ATen's elementwise operators and reductions. The importer casts each result to torch's dtype for it."""

import math
from collections.abc import Callable
from typing import Any

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.frontends.builder.core import Operand
from kohaku_ir.frontends.importing import ImportBuilder as B
from kohaku_ir.frontends.torch.registry import register_aten
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError


def _scaled(b: B, x: Operand, alpha: float) -> Operand:
    return x if alpha == 1 else b.mul(x, alpha)


def _div(b: B, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Op:
    if rounding_mode is None:
        return b.div(x, y)
    return b.trunc_divide(x, y) if rounding_mode == "trunc" else b.floor(b.div(x, y))


def _of_truths(apply: Callable[..., Op]) -> Callable[..., Op]:
    def convert(b: B, *operands: Operand) -> Op:
        if not all(dtype_of(x) == "bool" if isinstance(x, Op) else isinstance(x, bool) for x in operands):
            raise KohakuError("bitwise operators are supported on bool alone")
        return apply(b, *operands)

    return convert


def _reduction(reduce: Callable[..., Op]) -> Callable[..., Op]:
    # An empty list of axes means all of them.
    return lambda b, x, dim=None, keepdim=False: reduce(b, x, None if dim in ([], ()) else dim, keepdim)


def _variance(b: B, x: Op, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Op:
    centred = b.sub(x, b.mean(x, dim or None, True))
    mean = b.mean(b.mul(centred, centred), dim or None, keepdim)
    count = x.tensor_type.size // max(mean.tensor_type.size, 1)
    return b.mul(mean, b.div(count, max(count - (1 if correction is None else correction), 0)))


def _norm(b: B, x: Op, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Op:
    if ord == 0 or math.isinf(ord):
        reduce = b.sum if ord == 0 else b.amax if ord > 0 else b.amin
        return reduce(b.ne(x, 0) if ord == 0 else b.abs(x), dim or None, keepdim)
    return b.pow(b.sum(b.pow(x if ord == 2 else b.abs(x), ord), dim or None, keepdim), 1 / ord)


def _elu(b: B, x: Op, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Op:
    return b.elementwise(lambda x: (x > 0).select(x, ((x.min(0) * input_scale).exp() - 1) * alpha) * scale, x)


def _softplus(b: B, x: Op, beta: float = 1, threshold: float = 20) -> Op:
    return b.where(b.gt(_scaled(b, x, beta), threshold), x, b.div(b.softplus(_scaled(b, x, beta)), beta))


_SAME_NAMES = (
    "abs clamp cumsum eq erf exp floor fmod ge gelu gt le leaky_relu log logical_and logical_not logical_or "
    "lt maximum minimum mul ne neg pow relu remainder rsqrt sigmoid silu sqrt tanh"
)
register_aten({name: getattr(B, name) for name in _SAME_NAMES.split()})
register_aten(
    {
        "add": lambda b, x, y, alpha=1: b.add(x, _scaled(b, y, alpha)),
        "sub": lambda b, x, y, alpha=1: b.sub(x, _scaled(b, y, alpha)),
        "div": _div,
        "where.self": B.where,
        "reciprocal": lambda b, x: b.div(1, x),
        "ceil": lambda b, x: b.neg(b.floor(b.neg(x))),
        "sign": lambda b, x: b.sub(b.cast(b.gt(x, 0), float), b.lt(x, 0)),
        "isnan": lambda b, x: b.ne(x, x),
        "isinf": lambda b, x: b.eq(b.abs(x), math.inf),
        "expm1": lambda b, x: b.sub(b.exp(x), 1),
        "log1p": lambda b, x: b.log(b.add(x, 1.0)),
        "hardtanh": lambda b, x, min_val=-1, max_val=1: b.clamp(x, min_val, max_val),
        "elu": _elu,
        "softplus": _softplus,
        "bitwise_and": _of_truths(B.logical_and),
        "bitwise_or": _of_truths(B.logical_or),
        "bitwise_xor": _of_truths(B.ne),
        "bitwise_not": _of_truths(B.logical_not),
        "logical_xor": lambda b, x, y: b.ne(b.cast(x, bool), b.cast(y, bool)),
        "sum": _reduction(B.sum),
        "mean": _reduction(B.mean),
        "amax max.default": _reduction(B.amax),
        "amin min.default": _reduction(B.amin),
        "max.dim": lambda b, x, dim, keepdim=False: [b.amax(x, dim, keepdim)],
        "min.dim": lambda b, x, dim, keepdim=False: [b.amin(x, dim, keepdim)],
        "any": lambda b, x, dim=None, keepdim=False: b.amax(b.cast(x, bool), dim, keepdim),
        "linalg_vector_norm": _norm,
        "var.correction": _variance,
        "_softmax": lambda b, x, dim, half_to_float: b.softmax(x, dim),
        "_log_softmax": lambda b, x, dim, half_to_float: b.log_softmax(x, dim),
    }
)
