"""A formula as a list of steps: how it is written, expanded and evaluated."""

import functools
import re
import struct
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from kohaku_ir.formula.functions import FUNCTIONS, in_steps
from kohaku_ir.formula.terms import LANES, Term, as_term
from kohaku_ir.ir.records import record
from kohaku_ir.support.errors import KohakuError

# What each primitive means. A comparison gives 1 or 0, and `select` takes its second argument where
# the first is not 0. `half` rounds to FP16. `rotate` and `lanes` see the last axis as the 16 lanes
# of a word.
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
    "round": (1, in_steps(np.rint)),
    "half": (1, lambda a: np.clip(a, -65504, 65504).astype(np.float16).astype(np.result_type(a, 1.0))),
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
            term = stack.pop()
            if term in names:
                continue
            try:
                parts = [names[arg] for arg in term.args]
            except KeyError:
                stack += (term, *term.args[::-1])
                continue
            if term.numbers:
                parts.append(_spelt(struct.pack(f"{len(term.numbers)}d", *term.numbers)))
            names[term] = steps.setdefault(f"{term.kind}({','.join(parts)})", f"t{len(steps)}")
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

    @property
    def since(self) -> int:
        """The first version of the text form that has all its steps."""
        kinds = {step.kind for step in self.steps}
        return max(
            [
                2 if kinds & {"round", "half"} else 1,
                *(FUNCTIONS[kind].since for kind in kinds & FUNCTIONS.keys()),
            ]
        )

    def apply(self, *args: Term) -> list[Term]:
        """Trace the formula into a larger one."""
        terms: list[Term] = []
        for kind, uses, numbers in self.steps:
            if kind == "arg":
                terms.append(as_term(args[int(numbers[0])]))
                continue
            # A step needs none of the constructor's conversions, which would double the time.
            term = Term.__new__(Term)
            term.kind, term.args, term.numbers = kind, tuple([terms[use] for use in uses]), numbers
            terms.append(term)
        return [terms[result] for result in self.results]

    def expanded(
        self, keep: Container[str] = (), instead: Mapping[str, Callable[..., Term]] | None = None
    ) -> "Formula":
        """The same in `PRIMITIVES`, which every back end provides, and the functions in `keep` alone.

        `instead` gives some functions another expansion.
        """
        expansions = {kind: each.expansion for kind, each in FUNCTIONS.items() if kind not in keep}
        expansions |= instead or {}
        terms: list[Term] = []
        for kind, uses, numbers in self.steps:
            used = [terms[use] for use in uses]
            terms.append(
                expansions[kind](*used) if kind in expansions else Term(kind, *used, numbers=numbers)
            )
        return Formula.of(*(terms[result] for result in self.results))

    def evaluate(self, *args: np.ndarray) -> list[Any]:
        """The results on numpy arrays, in their precision."""
        values: list[Any] = []
        has_integers = any(np.asarray(arg).dtype.kind == "i" for arg in args)
        with np.errstate(all="ignore"):
            for kind, uses, numbers in self.steps:
                used = [values[use] for use in uses]
                if kind == "arg":
                    values.append(args[int(numbers[0])])
                elif kind == "const":
                    # Beside a float, numpy would round 64-bit integers.
                    is_whole = has_integers and numbers[0].is_integer() and abs(numbers[0]) < 2**63
                    values.append(int(numbers[0]) if is_whole else numbers[0])
                elif kind == "lanes":
                    values.append(np.array(numbers))
                elif kind == "rotate":
                    values.append(np.roll(used[0], -int(numbers[0]), -1) if np.ndim(used[0]) else used[0])
                else:
                    values.append(_MEANINGS[kind][1](*used))
        return [values[result] for result in self.results]


@functools.lru_cache(maxsize=4096)
def _spelt(numbers: bytes) -> str:
    """As bytes, 0 and -0 differ."""
    return ",".join(repr(n).removesuffix(".0") for (n,) in struct.iter_unpack("d", numbers))


@functools.lru_cache(maxsize=1 << 14)
def _parse_step(line: str) -> tuple[str, str, list[str], tuple[float, ...]]:
    """Its name, its kind, the names that it uses, and its numbers."""
    match = re.fullmatch(r"(\w+)\s*=\s*(\w+)\((.*)\)", line)
    if match is None:
        raise ValueError
    name, kind, parts = match[1], match[2], [part.strip() for part in match[3].split(",")]
    terms, count = _WITH_NUMBERS.get(kind) or (_MEANINGS[kind][0], 0)
    numbers = tuple(map(float, parts[terms:]))
    if len(parts) != terms + count:
        raise ValueError
    if kind in ("arg", "rotate") and not (numbers[0] >= 0 and numbers[0].is_integer()):
        raise ValueError
    return name, kind, parts[:terms], numbers


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[tuple[Step, ...], tuple[int, ...]]:
    *lines, last = (line.strip() for line in str(text).split(";"))
    names: dict[str, int] = {}
    steps: list[Step] = []
    line = last
    try:
        for line in lines:
            name, kind, used, numbers = _parse_step(line)
            steps.append(Step(kind, tuple([names[each] for each in used]), numbers))
            names[name] = len(steps) - 1
        line = last
        return tuple(steps), tuple(names[name.strip()] for name in last.split(","))
    except (KeyError, ValueError):
        raise KohakuError(f"cannot read {line!r:.80} in a formula") from None
