"""Expansions of the circular functions and their inverses, for floats with a 16-bit significand.

The reduction of an angle is Cody and Waite's. It needs each product and the sum after it to round only once,
as they do on the vector cores.
"""

import math
from collections.abc import Sequence

from kohaku_ir.formula.terms import Term

# The first part has 16 bits, and the second is the rest.
_PI_HIGH = round(math.pi * 2**14) / 2**14
_PI_LOW = math.pi - _PI_HIGH
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(5))
_ARCTANGENT = tuple((-1) ** k / (2 * k + 1) for k in range(6))
_TAN_OF_PI_OVER_8 = math.sqrt(2) - 1


def _odd_polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    square = x * x
    total = square * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * square
    return (total + coefficients[0]) * x


def _quarter_sine(x: Term) -> Term:
    """The bounds keep the result within 1 for angles that are too large to mean anything."""
    return _odd_polynomial(x.max(-math.pi / 2).min(math.pi / 2), _SINE).max(-1).min(1)


def _sine_after(x: Term, quarter_turns: int) -> Term:
    """The sine of x plus so many right angles."""
    # So coarse a quotient can be a half turn off, and the second one makes up for that.
    coarse = (x * (0.5 / math.pi)).round() * 2
    rest = coarse * -_PI_HIGH + x
    turned = (coarse * -_PI_LOW + rest) * (1 / math.pi)
    fine = (turned + quarter_turns / 2 if quarter_turns else turned).round()
    exact = fine - quarter_turns / 2 if quarter_turns else fine
    # The small parts come last, so that a result near zero keeps its digits.
    angle = (coarse + exact) * -_PI_LOW + (exact * -_PI_HIGH + rest)
    is_odd = fine - (fine * 0.5).round() * 2
    return _quarter_sine(is_odd.select(-angle, angle))


def sine(x: Term) -> Term:
    return _sine_after(x, 0)


def cosine(x: Term) -> Term:
    return _sine_after(x, 1)


def arctangent(y: Term, x: Term) -> Term:
    """The angle of the point (x, y)."""
    small, large = abs(x).min(abs(y)), abs(x).max(abs(y))
    ratio = small.select(small / large, 0)
    is_steep = ratio > _TAN_OF_PI_OVER_8
    angle = _odd_polynomial(is_steep.select((ratio - 1) / (ratio + 1), ratio), _ARCTANGENT)
    angle = angle + is_steep.select(math.pi / 4, 0)
    angle = (abs(x) < abs(y)).select(math.pi / 2 - angle, angle)
    angle = (x < 0).select(math.pi - angle, angle)
    return (y < 0).select(-angle, angle)


def arcsine(x: Term) -> Term:
    return arctangent(x, _other_leg(x))


def arccosine(x: Term) -> Term:
    # A core's maximum and minimum drop a NaN in their second operand, so it is added again.
    return arctangent(_other_leg(x), x) + _other_leg(x).min(0)


def _other_leg(x: Term) -> Term:
    """sqrt(1 - x * x), without cancelling near 1."""
    return 1 / ((1 - x) * (1 + x)).rsqrt()
