"""Expansions of a formula's functions that keep FP32's relative accuracy, which the vector cores' do not."""

import math
from collections.abc import Callable

from kohaku_ir.formula import Formula, Term, as_term
from kohaku_ir.formula.functions import rounded_to_half

FROM_C_LIBRARY = (
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "atan2",
    "sinh",
    "cosh",
    "asinh",
    "acosh",
    "atanh",
)
NATIVE = ("exp", "log", "pow", "sqrt", "floor", "ceil", "trunc", *FROM_C_LIBRARY)
"""The functions that the code generator has beside the primitives."""


def _expm1(x: Term) -> Term:
    series = x * (1 / math.factorial(9))
    for power in range(8, 1, -1):
        series = (series + 1 / math.factorial(power)) * x
    return (abs(x) < 0.5).select(series * x + x, x.exp() - 1)


def _log1p(x: Term) -> Term:
    # The quotient undoes the rounding of the sum.
    total = x + 1
    return (total - 1).select((x < 2**24).select(x / (total - 1), 1) * total.log(), x)


def _tanh(x: Term) -> Term:
    grown = _expm1(x.min(10) * 2)
    return grown / (grown + 2)


def _erf(x: Term) -> Term:
    square, series = x * x, as_term(0)
    for k in range(7, -1, -1):
        series = series * square + (-1) ** k * 2 / (math.sqrt(math.pi) * math.factorial(k) * (2 * k + 1))
    return (square < 0.5).select(series * x, x.erf())


def _power(base: Term, exponent: Term) -> Term:
    # A few products are as accurate as the C library, and far faster.
    if exponent.kind == "const" and exponent.numbers[0] in (-1, -2, -3):
        return 1 / base ** -exponent.numbers[0]
    return base**exponent


_EXPANSIONS: dict[str, Callable[..., Term]] = {
    "erf": _erf,
    "expm1": _expm1,
    "half": lambda x: rounded_to_half(x, bits=24),
    "log1p": _log1p,
    "pow": _power,
    "sigmoid": lambda x: 1 / ((-x).exp() + 1),
    "softplus": lambda x: x.max(0) + _log1p((-abs(x)).exp()),
    "tanh": _tanh,
}


def expanded(formula: Formula) -> Formula:
    """The same in primitives and `NATIVE` functions."""
    terms: list[Term] = []
    for kind, uses, numbers in formula.steps:
        used = [terms[use] for use in uses]
        terms.append(_EXPANSIONS[kind](*used) if kind in _EXPANSIONS else Term(kind, *used, numbers=numbers))
    return Formula.of(*(terms[result] for result in formula.results)).expanded(keep=NATIVE)
