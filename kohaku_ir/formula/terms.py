"""The values of a formula while it is being traced."""

import math
from collections.abc import Sequence

from kohaku_ir.support.errors import KohakuError

LANES = 16


class Term:
    """A value of a formula that is being traced. Python's operators and the methods below add steps."""

    __slots__ = ("args", "kind", "numbers")

    def __init__(self, kind: str, *args: "Term | float", numbers: Sequence[float] = ()) -> None:
        self.kind = kind
        self.args = tuple(map(as_term, args))
        self.numbers = tuple(map(float, numbers))

    def __add__(self, other: "Term | float") -> "Term":
        return Term("add", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return Term("sub", self, other)

    def __rsub__(self, other: float) -> "Term":
        return Term("sub", other, self)

    def __mul__(self, other: "Term | float") -> "Term":
        return Term("mul", self, other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return Term("div", self, other)

    def __rtruediv__(self, other: float) -> "Term":
        return Term("div", other, self)

    def __pow__(self, exponent: "Term | float") -> "Term":
        if isinstance(exponent, Term) or not math.isfinite(exponent):
            return Term("pow", self, exponent)
        if exponent in (0.5, -0.5):
            return self.sqrt() if exponent > 0 else self.rsqrt()
        # One step, since the derivative of its parts would be zero times infinity at zero.
        if exponent != int(exponent) or exponent < 0:
            return Term("pow", self, exponent)
        if exponent == 0:
            return as_term(1)
        result = self
        for bit in f"{int(exponent):b}"[1:]:
            result = result * result * self if bit == "1" else result * result
        return result

    def __neg__(self) -> "Term":
        return Term("neg", self)

    def __abs__(self) -> "Term":
        return Term("abs", self)

    def __lt__(self, other: "Term | float") -> "Term":
        return Term("lt", self, other)

    def __gt__(self, other: "Term | float") -> "Term":
        return Term("lt", other, self)

    def __bool__(self) -> bool:
        raise KohakuError("a formula cannot branch on a value; use test.select(a, b)")

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: "Term | float") -> "Term":
        return Term("eq", self, other)

    def max(self, other: "Term | float") -> "Term":
        return Term("max", self, other)

    def min(self, other: "Term | float") -> "Term":
        return Term("min", self, other)

    def select(self, where_true: "Term | float", where_false: "Term | float") -> "Term":
        return Term("select", self, where_true, where_false)

    def exp2(self) -> "Term":
        return Term("exp2", self)

    def log2(self) -> "Term":
        return Term("log2", self)

    def rsqrt(self) -> "Term":
        return Term("rsqrt", self)

    def exp(self) -> "Term":
        return Term("exp", self)

    def log(self) -> "Term":
        return Term("log", self)

    def sqrt(self) -> "Term":
        return Term("sqrt", self)

    def sigmoid(self) -> "Term":
        return Term("sigmoid", self)

    def tanh(self) -> "Term":
        return Term("tanh", self)

    def erf(self) -> "Term":
        return Term("erf", self)

    def normal_cdf(self) -> "Term":
        return Term("normal_cdf", self)

    def rotate(self, by: int) -> "Term":
        """Lane `i` takes the value of lane `(i + by) % 16`."""
        return Term("rotate", self, numbers=[by % LANES]) if by % LANES else self


def as_term(value: Term | float) -> Term:
    return value if isinstance(value, Term) else Term("const", numbers=[value])


def argument(index: int) -> Term:
    return Term("arg", numbers=[index])
