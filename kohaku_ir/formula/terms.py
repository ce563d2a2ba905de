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

    def expm1(self) -> "Term":
        return Term("expm1", self)

    def log1p(self) -> "Term":
        return Term("log1p", self)

    def floor(self) -> "Term":
        return Term("floor", self)

    def ceil(self) -> "Term":
        return Term("ceil", self)

    def trunc(self) -> "Term":
        return Term("trunc", self)

    def sin(self) -> "Term":
        return Term("sin", self)

    def cos(self) -> "Term":
        return Term("cos", self)

    def tan(self) -> "Term":
        return Term("tan", self)

    def asin(self) -> "Term":
        return Term("asin", self)

    def acos(self) -> "Term":
        return Term("acos", self)

    def atan(self) -> "Term":
        return Term("atan", self)

    def sinh(self) -> "Term":
        return Term("sinh", self)

    def cosh(self) -> "Term":
        return Term("cosh", self)

    def asinh(self) -> "Term":
        return Term("asinh", self)

    def acosh(self) -> "Term":
        return Term("acosh", self)

    def atanh(self) -> "Term":
        return Term("atanh", self)

    def round(self) -> "Term":
        """To the nearest whole number; halves go to the even one."""
        return Term("round", self)

    def log10(self) -> "Term":
        return self.log2() * math.log10(2)

    def atan2(self, x: "Term | float") -> "Term":
        """The angle of the point (x, self)."""
        return Term("atan2", self, x)

    def rotate(self, by: int) -> "Term":
        """Lane `i` takes the value of lane `(i + by) % 16`."""
        return Term("rotate", self, numbers=[by % LANES]) if by % LANES else self


def as_term(value: Term | float) -> Term:
    return value if isinstance(value, Term) else Term("const", numbers=[value])


def argument(index: int) -> Term:
    return Term("arg", numbers=[index])
