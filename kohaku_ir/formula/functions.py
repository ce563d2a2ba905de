"""The functions that a formula may use beyond the machine's primitives: their meanings and expansions.

Each expansion stays finite and accurate in floats with a 16-bit significand, and those that the `cpu` target
uses are good to a few units in the last place of float32. They take `exp2` as exact or saturating for every
argument.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kohaku_ir.formula.terms import Term, as_term
from kohaku_ir.formula.trigonometry import arccosine, arcsine, arctangent, cosine, sine

LOG2_E = 1 / math.log(2)

# A minimax fit: sigmoid(x * P(x^2)) is within 3e-8 of the normal distribution function. P is
# positive everywhere, so x needs no clamp.
_NORMAL_LOGIT = (
    1.59576988,
    0.0726661691,
    -6.51898979e-5,
    -1.10612415e-4,
    7.92949489e-6,
    -2.64527268e-7,
    3.51236171e-9,
)
# A fit for results in FP16. Its relative error is about 2^-11, until the function is too small for them.
_SHORT_NORMAL_LOGIT = (1.59396205, 0.0749801728, -8.68228117e-4, 4.618344e-6)


class Function(NamedTuple):
    arity: int
    meaning: Callable[..., Any]
    expansion: Callable[..., Term]
    since: int = 1
    """The first version of the text form that has it."""


def _normal_logit(x: Term, inner: float, outer: float, fit: Sequence[float] = _NORMAL_LOGIT) -> Term:
    """`outer` times the logit of the normal distribution function at `inner * x`."""
    *rest, last = (outer * c * inner ** (2 * k + 1) for k, c in enumerate(fit))
    square = x * x
    total = square * last
    for coefficient in rest[:0:-1]:
        total = (total + coefficient) * square
    return (total + rest[0]) * x


def short_normal_cdf(x: Term) -> Term:
    """An expansion for results that are stored in FP16."""
    return 1 / (_normal_logit(x, 1, -LOG2_E, _SHORT_NORMAL_LOGIT).exp2() + 1)


def _tanh(x: Term) -> Term:
    # The quotient cancels near zero, where the series takes over.
    square = x * x
    series = x * (square * (square * (2 / 15) - 1 / 3) + 1)
    return (square < 1 / 64).select(series, 1 - 2 / ((x * (2 * LOG2_E)).exp2() + 1))


def _expm1(x: Term) -> Term:
    series = x * (x * (x * (x * (1 / 24) + 1 / 6) + 1 / 2) + 1)
    return (abs(x) < 1 / 16).select(series, (x * LOG2_E).exp2() - 1)


def _log1p(x: Term) -> Term:
    series = x * (x * (x * (x * (-1 / 4) + 1 / 3) - 1 / 2) + 1)
    return (abs(x) < 1 / 16).select(series, (x + 1).log2() * math.log(2))


def _power(base: Term, exponent: Term) -> Term:
    if exponent.kind == "const" and math.isfinite(power := exponent.numbers[0]):
        if power != int(power):
            return (base.log2() * power).exp2()
        return 1 / base**-power if power < 0 else base**power
    # Reflections that never round give the distance to an even number. Beyond 2048, FP16 has only those.
    distance = abs(exponent).min(2048)
    for bit in range(11, 0, -1):
        distance = distance.min(2**bit - distance)
    # A negative base has no fractional power, and its logarithm is the NaN that says so.
    is_fraction = distance * (1 - distance)
    size = exponent.select((exponent * is_fraction.select(base, abs(base)).log2()).exp2(), 1)
    return ((base < 0) * distance).select(-size, size)


def _floor(x: Term) -> Term:
    return x.round() - (x < x.round())


def _with_sign_of(x: Term, size: Term) -> Term:
    return (x < 0).select(-size, size)


def _half_exp(x: Term) -> Term:
    return (x * LOG2_E - 1).exp2()


def _sinh(x: Term) -> Term:
    square = x * x
    series = x * (square * (square * (1 / 120) + 1 / 6) + 1)
    return (square < 1 / 16).select(series, _half_exp(x) - _half_exp(-x))


def _asinh(x: Term) -> Term:
    square = x * x
    return _with_sign_of(x, _log1p(abs(x) + square / (1 / (square + 1).rsqrt() + 1)))


def _acosh(x: Term) -> Term:
    # Below -1 the product of the two would be positive again.
    return _log1p((x - 1) + 1 / ((x - 1).rsqrt() * (x + 1).rsqrt()))


def rounded_to_half(x: Term, bits: int) -> Term:
    """The nearest FP16, in floats with so many bits. It is Veltkamp's split, or a sum for subnormals."""
    x = x.max(-65504).min(65504)
    grown, shifter = x * (2 ** (bits - 11) + 1), 1.5 * 2.0 ** (bits - 25)
    return (abs(x) < 2.0**-14).select((x + shifter) - shifter, grown - (grown - x))


def in_steps(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A function with steps, of the value that float32 holds: a step would magnify any further bits."""

    def apply(x: Any) -> Any:
        x = np.asarray(x)
        return function(x.astype(np.float32)).astype(x.dtype) if x.dtype.kind == "f" else x

    return apply


def _each(function: Callable[[float], float]) -> Callable[[Any], Any]:
    def apply(x: Any) -> Any:
        x = np.asarray(x)
        return np.fromiter(map(function, x.ravel().tolist()), np.result_type(x, 1.0)).reshape(x.shape)

    return apply


_erfc = _each(math.erfc)

FUNCTIONS: dict[str, Function] = {
    "exp": Function(1, np.exp, lambda x: (x * LOG2_E).exp2()),
    "log": Function(1, np.log, lambda x: x.log2() * math.log(2)),
    "expm1": Function(1, np.expm1, _expm1, since=2),
    "log1p": Function(1, np.log1p, _log1p, since=2),
    "softplus": Function(
        1, lambda x: np.logaddexp(x, 0), lambda x: x.max(0) + _log1p((abs(x) * -LOG2_E).exp2()), since=2
    ),
    "sqrt": Function(1, np.sqrt, lambda x: 1 / x.rsqrt()),
    "pow": Function(2, lambda a, b: np.power(a * 1.0, b), _power),
    "sigmoid": Function(1, lambda x: 1 / (1 + np.exp(-x)), lambda x: 1 / ((x * -LOG2_E).exp2() + 1)),
    "tanh": Function(1, np.tanh, _tanh),
    "erf": Function(1, _each(math.erf), lambda x: _tanh(_normal_logit(x, math.sqrt(2), 0.5))),
    "normal_cdf": Function(
        1, lambda x: _erfc(x / -math.sqrt(2)) / 2, lambda x: 1 / (_normal_logit(x, 1, -LOG2_E).exp2() + 1)
    ),
    "floor": Function(1, in_steps(np.floor), _floor, since=2),
    "ceil": Function(1, in_steps(np.ceil), lambda x: x.round() + (x > x.round()), since=2),
    "trunc": Function(1, in_steps(np.trunc), lambda x: _with_sign_of(x, _floor(abs(x))), since=2),
    "sin": Function(1, np.sin, sine, since=2),
    "cos": Function(1, np.cos, cosine, since=2),
    "tan": Function(1, np.tan, lambda x: sine(x) / cosine(x), since=2),
    "asin": Function(1, np.arcsin, arcsine, since=2),
    "acos": Function(1, np.arccos, arccosine, since=2),
    "atan": Function(1, np.arctan, lambda x: arctangent(x, as_term(1)), since=2),
    "atan2": Function(2, np.arctan2, arctangent, since=2),
    "sinh": Function(1, np.sinh, _sinh, since=2),
    "cosh": Function(1, np.cosh, lambda x: _half_exp(x) + _half_exp(-x), since=2),
    "asinh": Function(1, np.arcsinh, _asinh, since=2),
    "acosh": Function(1, np.arccosh, _acosh, since=2),
    "atanh": Function(1, np.arctanh, lambda x: (_log1p(x) - _log1p(-x)) * 0.5, since=2),
}
