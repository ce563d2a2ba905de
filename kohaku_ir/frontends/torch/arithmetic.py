"""ATen's elementwise operators. The importer casts each result to torch's dtype for it.

Those that torch would decompose are here if the parts have another gradient at some point.
"""

import math

from kohaku_ir.dialects.tensor import Constant, dtype_of
from kohaku_ir.formula import Term
from kohaku_ir.frontends.builder.arithmetic import elu_term
from kohaku_ir.frontends.builder.core import Operand
from kohaku_ir.frontends.importing import ImportBuilder as B
from kohaku_ir.frontends.torch.registry import register_aten, register_converter
from kohaku_ir.ir.op import Op


def _scaled(b: B, x: Operand, alpha: float) -> Operand:
    return x if alpha == 1 else b.mul(x, alpha)


def _div(b: B, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Op:
    if rounding_mode is None:
        return b.div(x, y)
    return b.trunc_divide(x, y) if rounding_mode == "trunc" else b.floor_divide(x, y)


def _elu(b: B, x: Op, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Op:
    return b.elementwise(lambda x: elu_term(x, alpha, input_scale) * scale, x)


def _softplus(b: B, x: Op, beta: float = 1, threshold: float = 20) -> Op:
    scaled = _scaled(b, x, beta)
    smooth = b.softplus(scaled) if beta == 1 else b.div(b.softplus(scaled), beta)
    # From 20 on, the two sides are the same in float32.
    return smooth if threshold >= 20 else b.where(b.gt(scaled, threshold), x, smooth)


def _clamp(b: B, x: Op, min: Operand = None, max: Operand = None) -> Op:
    if isinstance(min, Op) and not isinstance(min, Constant) and max is not None:
        # Where the bounds meet, torch gives the lower one no gradient.
        min = b.with_gradient_of(b.where(b.eq(min, max), 0, min), min)
    return b.clamp(x, min, max)


def _hardtanh(b: B, x: Op, min_val: float = -1, max_val: float = 1) -> Op:
    if dtype_of(x) != "float32":
        return b.clamp(x, int(min_val), int(max_val))
    # Unlike `clamp`, it passes no gradient at its bounds.
    return b.elementwise(lambda x, low, high: x.max(low).min(high), x, min_val, max_val)


def _hardsigmoid(b: B, x: Op) -> Op:
    return b.div(b.add(_hardtanh(b, x, -3, 3), 3), 6)


def _round(b: B, x: Op, *, decimals: int = 0) -> Op:
    if decimals < 0:
        return b.mul(b.round(b.div(x, 10.0**-decimals)), 10.0**-decimals)
    return b.div(b.round(b.mul(x, 10.0**decimals)), 10.0**decimals) if decimals else b.round(x)


def _is_negative(x: Term) -> Term:
    """Only its reciprocal shows the sign of a zero."""
    return x.min(1 / x) < 0


def _signbit(b: B, x: Op) -> Op:
    return b.cast(b.elementwise(_is_negative, x), bool)


def _copysign(b: B, x: Op, y: Operand) -> Op:
    return b.elementwise(lambda x, y: _is_negative(y).select(-abs(x), abs(x)), x, y)


def _hypot(b: B, x: Op, y: Op) -> Op:
    def length(x: Term, y: Term) -> Term:
        # The squares themselves could overflow.
        short, long = abs(x).min(abs(y)), abs(x).max(abs(y))
        return long * (short.equals(long).select(1, short / long) ** 2 + 1).sqrt()

    value = b.elementwise(length, x, y)
    return b.with_slopes(value, (x, b.div(x, value)), (y, b.div(y, value)))


def _sinc(b: B, x: Op) -> Op:
    def sinc(x: Term) -> Term:
        # The quotient's derivative cancels near zero, where the series takes over.
        is_small, angle = abs(x) < 1 / 16, x * math.pi
        far, square = is_small.select(1, angle), is_small.select(angle, 0) ** 2
        return is_small.select((square * (1 / 120) - 1 / 6) * square + 1, far.sin() / far)

    return b.elementwise(sinc, x)


def log_of_sum(b: B, x: Op, y: Op, rate: float = 1) -> Op:
    """The logarithm of the sum of two powers of `exp(rate)`."""

    def total(x: Term, y: Term) -> Term:
        # Equal infinities would differ by a NaN.
        return x.max(y) + (x.equals(y).select(0, abs(x - y)) * -rate).exp().log1p() * (1 / rate)

    def share(own: Op, other: Op) -> tuple[Op, Op]:
        return own, b.elementwise(lambda x, y: ((x - y) * rate).sigmoid(), own, other)

    return b.with_slopes(b.elementwise(total, x, y), share(x, y), share(y, x))


register_converter("kohaku_ir.unknown_gradient")(B.without_known_gradient)

_SAME_NAMES = (
    "abs acos acosh asin asinh atan atan2 atanh ceil cos cosh detach eq erf exp exp2 expm1 floor "
    "floor_divide fmod ge gelu gt le leaky_relu log log10 log1p log2 logical_and logical_not logical_or lt "
    "maximum minimum mul ne neg pow relu remainder rsqrt sigmoid silu sin sinh sqrt tan tanh trunc"
)
register_aten({name: getattr(B, name) for name in _SAME_NAMES.split()})
register_aten(
    {
        "add": lambda b, x, y, alpha=1: b.add(x, _scaled(b, y, alpha)),
        "sub": lambda b, x, y, alpha=1: b.sub(x, _scaled(b, y, alpha)),
        "div": _div,
        "where.self": B.where,
        "reciprocal": lambda b, x: b.div(1, x),
        "round": _round,
        "signbit": _signbit,
        "copysign": _copysign,
        "fmax": lambda b, x, y: b.where(b.logical_or(b.ge(x, y), b.is_nan(y)), x, y),
        "fmin": lambda b, x, y: b.where(b.logical_or(b.le(x, y), b.is_nan(y)), x, y),
        "hypot": _hypot,
        "sinc": _sinc,
        "ldexp": lambda b, x, y: b.mul(x, b.exp2(y)),
        "angle": lambda b, x: b.elementwise(lambda x: (x < 0) * math.pi, x),
        "erfc": lambda b, x: b.elementwise(lambda x: (x * -math.sqrt(2)).normal_cdf() * 2, x),
        "logaddexp": lambda b, x, y: log_of_sum(b, x, y),
        "logaddexp2": lambda b, x, y: log_of_sum(b, x, y, math.log(2)),
        "sign": lambda b, x: b.sub(b.cast(b.gt(x, 0), float), b.lt(x, 0)),
        "isnan": B.is_nan,
        "isinf": lambda b, x: b.eq(b.abs(b.cast(x, float)), math.inf),
        "clamp": _clamp,
        "hardtanh": _hardtanh,
        "hardsigmoid": _hardsigmoid,
        "hardswish": lambda b, x: b.mul(x, _hardsigmoid(b, x)),
        "elu": _elu,
        "celu": lambda b, x, alpha=1: _elu(b, x, alpha, 1, 1 / alpha),
        "softplus": _softplus,
        "log_sigmoid_forward": lambda b, x: [b.neg(b.softplus(b.neg(x)))],
        "bitwise_and": lambda b, x, y: b.bitwise(x, y, "and"),
        "bitwise_or": lambda b, x, y: b.bitwise(x, y, "or"),
        "bitwise_xor": lambda b, x, y: b.bitwise(x, y, "xor"),
        "bitwise_not": lambda b, x: b.logical_not(x) if dtype_of(x) == "bool" else b.sub(-1, x),
        "logical_xor": lambda b, x, y: b.ne(b.cast(x, bool), b.cast(y, bool)),
    }
)
