"""The interval that each step of a formula stays within, whatever its arguments."""

import math
import operator
from collections.abc import Callable

from kohaku_ir.formula.formula import Formula

Interval = tuple[float, float]
_ANY = -math.inf, math.inf
_RISING: dict[str, Callable[[float, float], float]] = {"max": max, "min": min, "add": operator.add}


def bounds_of(formula: Formula) -> list[Interval]:
    """By step. NaN is not counted, and neither is rounding."""
    found: list[Interval] = []
    for kind, uses, numbers in formula.steps:
        operands = [found[use] for use in uses]
        if kind == "const":
            found.append((numbers[0], numbers[0]) if math.isfinite(numbers[0]) else _ANY)
        elif kind == "abs":
            found.append(_magnitude(*operands))
        elif kind == "mul":
            found.append(_product(*(map(_magnitude, operands) if uses[0] == uses[1] else operands)))
        elif kind in _RISING:
            a, b = operands
            found.append((_RISING[kind](a[0], b[0]), _RISING[kind](a[1], b[1])))
        else:
            found.append(_ANY)
    return found


def _magnitude(interval: Interval) -> Interval:
    least, most = interval
    return max(0, least, -most), max(-least, most)


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)
