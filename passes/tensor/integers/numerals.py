"""Exact integer arithmetic in formulas, on digits that FP16 holds.

A core computes with 16 bits, so sums and small multiples of digits are exact within a formula.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kohaku_ir.formula import Formula, Term, as_term
from kohaku_ir.layouts.numerals import BASE
from kohaku_ir.passes.analysis.integer_spans import STEP_SPANS, Span, union

_EXACT_IN_A_CORE = 1 << 16
MOST_DIVIDED = _EXACT_IN_A_CORE // 4
"""A core's quotient is then within a half of the true one."""


class InexactError(Exception):
    """The cores cannot work this out exactly."""


class Numeral(NamedTuple):
    """An integer. Its digits run from the lowest, and only the last has a sign.

    Without bounds it is one float that happens to be whole.
    """

    digits: Sequence[Term]
    span: Span

    @property
    def value(self) -> Term:
        """Exact if it is small, and always of the right sign."""
        return joined(self.digits)


def digit_count(span: Span) -> int:
    count = 1
    while span.is_bounded and span.peak > BASE**count:
        count += 1
    return count


def joined(digits: Sequence[Term]) -> Term:
    total = digits[-1]
    for digit in digits[-2::-1]:
        total = total * BASE + digit
    return total


def carried(parts: Sequence[Term], span: Span) -> Numeral:
    """The integer whose places hold these small numbers."""
    digits, rest = [], list(parts)
    for _ in range(digit_count(span) - 1):
        low, *rest = rest
        carry = (low * (1 / BASE)).floor()
        digits.append(low - carry * BASE)
        rest = [rest[0] + carry, *rest[1:]] if rest else [carry]
    return Numeral([*digits, joined(rest)], span)


def fitted(number: Numeral, span: Span) -> Numeral:
    """The same with the digits that the span calls for."""
    is_ready = len(number.digits) == digit_count(span)
    return Numeral(number.digits, span) if is_ready else carried(number.digits, span)


def _placewise(combine: Callable[[Term, Term], Term], a: Numeral, b: Numeral) -> list[Term]:
    return [combine(*pair) for pair in itertools.zip_longest(a.digits, b.digits, fillvalue=as_term(0))]


def _aligned(a: Numeral, b: Numeral) -> Iterable[tuple[Term, Term]]:
    span = union([a.span, b.span])
    return zip(fitted(a, span).digits, fitted(b, span).digits, strict=True)


def _is_less(a: Numeral, b: Numeral) -> Term:
    (x, y), *higher = _aligned(a, b)
    is_less = x < y
    for x, y in higher:
        is_less = x < y + is_less
    return is_less


def _is_equal(a: Numeral, b: Numeral) -> Term:
    (x, y), *higher = _aligned(a, b)
    is_equal = x.equals(y)
    for x, y in higher:
        is_equal = (x.equals(y) + is_equal).equals(2)
    return is_equal


def _chosen(test: Term, a: Numeral, b: Numeral) -> Numeral:
    return Numeral([test.select(x, y) for x, y in _aligned(a, b)], union([a.span, b.span]))


def _product(a: Numeral, b: Numeral, span: Span) -> Numeral:
    small, large = sorted((a, b), key=lambda number: number.span.peak)
    if span.peak <= _EXACT_IN_A_CORE or not span.is_bounded:
        return carried([a.value * b.value], span)
    if small.span.peak * BASE <= _EXACT_IN_A_CORE // 2:
        return carried([digit * small.value for digit in large.digits], span)
    raise InexactError(f"a product of numbers up to {a.span.peak:,} and {b.span.peak:,}")


def divided(a: Term, b: Term) -> tuple[Term, Term]:
    """The quotient rounded down, and the remainder. A core divides by a rounded reciprocal, so it checks."""
    nearest = (a / b).round()
    rest = nearest * -b + a
    is_over = rest * b < 0
    return nearest - is_over, is_over.select(rest + b, rest)


def divided_toward_zero(a: Term, b: Term) -> tuple[Term, Term]:
    quotient, rest = divided(abs(a), abs(b))
    return (a * b < 0).select(-quotient, quotient), (a < 0).select(-rest, rest)


def dividend(number: Numeral) -> Term:
    if MOST_DIVIDED < number.span.peak < math.inf:
        raise InexactError(f"a division with numbers up to {number.span.peak:,}")
    return number.value


def _step(kind: str, used: Sequence[Numeral]) -> Numeral:
    if kind not in STEP_SPANS:
        raise InexactError(f"{kind} of integers")
    span, a, b = STEP_SPANS[kind](*(number.span for number in used)), used[0], used[-1]
    if kind in ("add", "sub"):
        return carried(_placewise(Term.__add__ if kind == "add" else Term.__sub__, a, b), span)
    if kind == "neg":
        return carried([-digit for digit in a.digits], span)
    if kind == "abs":
        return carried([(a.value < 0).select(-digit, digit) for digit in a.digits], span)
    if kind in ("lt", "eq"):
        return Numeral([_is_less(a, b) if kind == "lt" else _is_equal(a, b)], span)
    if kind in ("max", "min"):
        return fitted(_chosen(_is_less(b, a) if kind == "max" else _is_less(a, b), a, b), span)
    if kind == "select":
        return _chosen(a.value, used[1], b)
    if kind == "mul":
        return _product(a, b, span)
    return carried([divided_toward_zero(dividend(a), dividend(b))[0]], span)


def applied(formula: Formula, args: Sequence[Numeral]) -> Numeral:
    """A formula's result, with every step exact."""
    numbers: list[Numeral] = []
    for kind, uses, given in formula.steps:
        if kind == "arg":
            numbers.append(args[int(given[0])])
        elif kind == "const" and given[0].is_integer():
            numbers.append(whole_number(int(given[0])))
        else:
            numbers.append(_step(kind, [numbers[use] for use in uses]))
    return numbers[formula.results[0]]


def whole_number(number: int) -> Numeral:
    span = Span(number, number)
    *lower, top = (number // BASE**place for place in range(digit_count(span)))
    return Numeral([*(as_term(each % BASE) for each in lower), as_term(top)], span)
