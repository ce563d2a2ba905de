"""Straight-line arithmetic on elements: the meaning of elementwise ops and of vector kernels."""

import functools
import math
import re
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from kohaku_ir.errors import KohakuError
from kohaku_ir.functions import FUNCTIONS
from kohaku_ir.ir.records import record

LANES = 16

# What each primitive means. A comparison gives 1 or 0, and `select` takes its second argument where
# the first is not 0. `rotate` and `lanes` see the last axis as the 16 lanes of a word.
PRIMITIVES: dict[str, tuple[int, Callable[..., Any]]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "mul": (2, np.multiply),
    "div": (2, np.divide),
    "neg": (1, np.negative),
    "abs": (1, np.abs),
    "max": (2, np.maximum),
    "min": (2, np.minimum),
    "lt": (2, lambda a, b: np.less(a, b).astype(np.result_type(a, b))),
    "eq": (2, lambda a, b: np.equal(a, b).astype(np.result_type(a, b))),
    "select": (3, lambda test, a, b: np.where(np.not_equal(test, 0), a, b)),
    "exp2": (1, np.exp2),
    "log2": (1, np.log2),
    "rsqrt": (1, lambda a: 1 / np.sqrt(a)),
}
# A formula may also use `FUNCTIONS`, which `Formula.expanded` spells out in primitives.
_MEANINGS = PRIMITIVES | {name: (function.arity, function.meaning) for name, function in FUNCTIONS.items()}
# These take numbers too: (terms, numbers).
_WITH_NUMBERS = {"arg": (0, 1), "const": (0, 1), "lanes": (0, LANES), "rotate": (1, 1)}


class Step(NamedTuple):
    """One primitive, applied to the results of earlier steps."""

    kind: str
    args: tuple[int, ...] = ()
    numbers: tuple[float, ...] = ()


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
        if exponent != int(exponent):
            return (self.log2() * exponent).exp2()
        if exponent <= 0:
            return 1 / self**-exponent if exponent else as_term(1)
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


@record
class Formula:
    """Steps such as `t0=arg(0); t1=const(0); t2=max(t0,t1); t2`: the last part lists the results."""

    text: str

    def __attrs_post_init__(self) -> None:
        _parse(self.text)

    @staticmethod
    def of(*results: Term | float) -> "Formula":
        """The formula that computes these terms, each distinct step once."""
        terms = [as_term(result) for result in results]
        steps: dict[str, str] = {}
        names: dict[Term, str] = {}
        stack = terms[::-1]
        while stack:
            term = stack[-1]
            missing = [arg for arg in term.args if arg not in names]
            if missing:
                stack.extend(reversed(missing))
                continue
            parts = [names[arg] for arg in term.args] + [repr(n).removesuffix(".0") for n in term.numbers]
            names[stack.pop()] = steps.setdefault(f"{term.kind}({','.join(parts)})", f"t{len(steps)}")
        lines = [f"{name}={step}" for step, name in steps.items()]
        return Formula("; ".join([*lines, ",".join(names[term] for term in terms)]))

    @property
    def steps(self) -> tuple[Step, ...]:
        return _parse(self.text)[0]

    @property
    def results(self) -> tuple[int, ...]:
        return _parse(self.text)[1]

    @property
    def arity(self) -> int:
        return 1 + max((int(step.numbers[0]) for step in self.steps if step.kind == "arg"), default=-1)

    @property
    def is_elementwise(self) -> bool:
        return not any(step.kind in ("lanes", "rotate") for step in self.steps)

    def apply(self, *args: Term) -> list[Term]:
        """Trace the formula into a larger one."""
        terms: list[Term] = []
        for kind, uses, numbers in self.steps:
            used = [terms[use] for use in uses]
            terms.append(args[int(numbers[0])] if kind == "arg" else Term(kind, *used, numbers=numbers))
        return [terms[result] for result in self.results]

    def expanded(self, keep: Container[str] = ()) -> "Formula":
        """The same in `PRIMITIVES`, which every back end provides, and the functions in `keep` alone."""
        terms: list[Term] = []
        for kind, uses, numbers in self.steps:
            used = [terms[use] for use in uses]
            function = None if kind in keep else FUNCTIONS.get(kind)
            terms.append(function.expansion(*used) if function else Term(kind, *used, numbers=numbers))
        return Formula.of(*(terms[result] for result in self.results))

    def evaluate(self, *args: np.ndarray) -> list[Any]:
        """The results on numpy arrays, in their precision."""
        values: list[Any] = []
        with np.errstate(all="ignore"):
            for kind, uses, numbers in self.steps:
                used = [values[use] for use in uses]
                if kind == "arg":
                    values.append(args[int(numbers[0])])
                elif kind == "const":
                    values.append(numbers[0])
                elif kind == "lanes":
                    values.append(np.array(numbers))
                elif kind == "rotate":
                    values.append(np.roll(used[0], -int(numbers[0]), -1) if np.ndim(used[0]) else used[0])
                else:
                    values.append(_MEANINGS[kind][1](*used))
        return [values[result] for result in self.results]


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[tuple[Step, ...], tuple[int, ...]]:
    *lines, last = (line.strip() for line in str(text).split(";"))
    names: dict[str, int] = {}
    steps: list[Step] = []
    line = last
    try:
        for line in lines:
            match = re.fullmatch(r"(\w+)\s*=\s*(\w+)\((.*)\)", line)
            if match is None:
                raise ValueError
            name, kind, parts = match[1], match[2], [part.strip() for part in match[3].split(",")]
            terms, count = _WITH_NUMBERS.get(kind) or (_MEANINGS[kind][0], 0)
            numbers = tuple(map(float, parts[terms:]))
            whole = all(math.isfinite(n) and n >= 0 and n == int(n) for n in numbers)
            if len(parts) != terms + count or (kind in ("arg", "rotate") and not whole):
                raise ValueError
            steps.append(Step(kind, tuple(names[part] for part in parts[:terms]), numbers))
            names[name] = len(steps) - 1
        line = last
        return tuple(steps), tuple(names[name.strip()] for name in last.split(","))
    except (KeyError, ValueError):
        raise KohakuError(f"cannot read {line!r:.80} in a formula") from None
