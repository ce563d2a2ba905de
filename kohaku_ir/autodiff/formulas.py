"""The derivative of a formula."""

import functools
import math
from collections.abc import Callable

from kohaku_ir.formula import Formula, Term, argument, as_term

_LN2 = math.log(2)


def _routed(d: Term, test: Term) -> tuple[Term, Term]:
    return test.select(d, 0), test.select(0, d)


def _power(d: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term | None]:
    if b.kind == "const":
        (power,) = b.numbers
        return d * (a ** (power - 1) * power) if power else as_term(0), None
    by_base = b.select(d * (b * a ** (b - 1)), 0)
    # Zero to a power that is not negative counts as flat, as in PyTorch.
    return by_base, d * a.select(1, b < 0).select(y * a.log(), 0)


def _angle(d: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    # At the origin it counts as flat, as in PyTorch.
    square = a * a + b * b
    scale = square.select(1 / square, 0)
    return d * (b * scale), d * (-a * scale)


# For each step, what each argument receives, given the gradient d of the step's result y and its arguments.
# Rules use y where they can: it is stored anyway, and a ReLU's mask is then that of its stored output.
_RULES: dict[str, Callable[..., tuple[Term | None, ...]]] = {
    "add": lambda d, y, a, b: (d, d),
    "sub": lambda d, y, a, b: (d, -d),
    "mul": lambda d, y, a, b: (d * b, d * a),
    "div": lambda d, y, a, b: (d / b, -(d * y) / b),
    "neg": lambda d, y, a: (-d,),
    "abs": lambda d, y, a: (d * ((a > 0) - (a < 0)),),
    "max": lambda d, y, a, b: _routed(d, (y if b.kind == "const" and b.numbers == (0,) else a) > b),
    "min": lambda d, y, a, b: _routed(d, a < b),
    "lt": lambda d, y, a, b: (None, None),
    "eq": lambda d, y, a, b: (None, None),
    "select": lambda d, y, test, a, b: (None, *_routed(d, test)),
    "exp2": lambda d, y, a: (d * y * _LN2,),
    "log2": lambda d, y, a: (d / (a * _LN2),),
    "rsqrt": lambda d, y, a: (d * y * y * y * -0.5,),
    "exp": lambda d, y, a: (d * y,),
    "log": lambda d, y, a: (d / a,),
    "expm1": lambda d, y, a: (d * a.exp(),),
    "log1p": lambda d, y, a: (d / (a + 1),),
    "softplus": lambda d, y, a: (d * a.sigmoid(),),
    "sqrt": lambda d, y, a: (d * 0.5 / y,),
    "pow": _power,
    "sigmoid": lambda d, y, a: (d * (y * (1 - y)),),
    "tanh": lambda d, y, a: (d * (1 - y * y),),
    "erf": lambda d, y, a: (d * (-(a * a)).exp() * (2 / math.sqrt(math.pi)),),
    "normal_cdf": lambda d, y, a: (d * (a * a * -0.5).exp() * (1 / math.sqrt(2 * math.pi)),),
    **dict.fromkeys(("round", "half", "floor", "ceil", "trunc"), lambda d, y, a: (None,)),
    "sin": lambda d, y, a: (d * a.cos(),),
    "cos": lambda d, y, a: (d * -a.sin(),),
    "tan": lambda d, y, a: (d * (y * y + 1),),
    "asin": lambda d, y, a: (d * ((1 - a) * (1 + a)).rsqrt(),),
    "acos": lambda d, y, a: (d * -((1 - a) * (1 + a)).rsqrt(),),
    "atan": lambda d, y, a: (d / (a * a + 1),),
    "atan2": _angle,
    "sinh": lambda d, y, a: (d * a.cosh(),),
    "cosh": lambda d, y, a: (d * a.sinh(),),
    "asinh": lambda d, y, a: (d * (a * a + 1).rsqrt(),),
    "acosh": lambda d, y, a: (d * ((abs(a) - 1) * (abs(a) + 1)).rsqrt(),),
    "atanh": lambda d, y, a: (d / ((1 - a) * (1 + a)),),
}


@functools.lru_cache(maxsize=1024)
def pullback(formula: Formula, arity: int, index: int) -> Formula | None:
    """The gradient of argument `index`, or None if it is zero.

    Its arguments are the formula's `arity` own, then the formula's result, then that result's gradient.
    """
    steps, (result,) = formula.steps, formula.results
    terms: list[Term] = []
    for at, (kind, uses, numbers) in enumerate(steps):
        is_stored = at == result and bool(uses)
        terms.append(
            argument(arity) if is_stored else Term(kind, *(terms[use] for use in uses), numbers=numbers)
        )
    gradients = {result: argument(arity + 1)}
    total: Term | None = None
    for at, (kind, uses, numbers) in reversed(list(enumerate(steps))):
        if at in gradients and kind == "arg" and numbers[0] == index:
            total = gradients[at] if total is None else total + gradients[at]
        elif at in gradients and uses:
            shares = _RULES[kind](gradients[at], terms[at], *(terms[use] for use in uses))
            for use, share in zip(uses, shares, strict=True):
                if share is not None:
                    gradients[use] = gradients[use] + share if use in gradients else share
    return None if total is None else Formula.of(total)
