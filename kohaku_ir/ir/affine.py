"""Whole numbers that depend on loop counters."""

from collections.abc import Mapping

from kohaku_ir.ir.op import Op
from kohaku_ir.ir.records import record


@record
class Affine:
    """`constant + sum(step * counter)`, where a counter is named by its loop. Written `8+4*%i0`."""

    constant: int
    terms: tuple[tuple[Op, int], ...]

    def __add__(self, other: "Index") -> "Index":
        if isinstance(other, int):
            return Affine(self.constant + other, self.terms) if other else self
        steps = dict(self.terms)
        for loop, step in other.terms:
            steps[loop] = steps.get(loop, 0) + step
        return _simplest(self.constant + other.constant, steps)

    def __mul__(self, factor: int) -> "Index":
        return _simplest(self.constant * factor, {loop: step * factor for loop, step in self.terms})

    def __sub__(self, other: "Index") -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__


Index = int | Affine


def _simplest(constant: int, steps: Mapping[Op, int]) -> Index:
    terms = tuple((loop, step) for loop, step in steps.items() if step)
    return Affine(constant, terms) if terms else constant


def value_at(index: Index, counters: Mapping[Op, int]) -> int:
    if isinstance(index, int):
        return index
    total = index.constant
    for loop, step in index.terms:
        total += step * counters[loop]
    return total
