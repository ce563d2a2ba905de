"""The least and greatest value that a vector core may give for each element of a tensor op."""

import functools
import math
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.columns import FusedColumns
from kohaku_ir.dialects.tensor.pooling import Windowed
from kohaku_ir.formula.functions import FUNCTIONS

SIGNIFICANT_BITS = 16
"""Of E8M15, in which the cores compute."""
UNIT = 2.0**-SIGNIFICANT_BITS
# A function is several steps. The worst is tanh near 1/8, whose quotient cancels three bits.
ARGUMENT_ERROR, FUNCTION_ERROR = 8 * UNIT, 32 * UNIT
# The core's logarithm has 20 bits after the point, and the normal distribution function is a fit.
ABSOLUTE_ERRORS = {"log": 2.0**-18, "log2": 2.0**-18, "normal_cdf": 2.0**-24, "erf": 2.0**-23}
MOST_ROUNDINGS = 64
"""What a sum may lose, in units of its terms' magnitudes. A longer one must be added up in stages."""

_RISING = {name: function.meaning for name, function in FUNCTIONS.items() if function.arity == 1}
_RISING |= {"exp2": np.exp2, "log2": np.log2}


class Interval(NamedTuple):
    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def point(value):
        return Interval(np.asarray(value), np.asarray(value))

    @property
    def magnitude(self):
        return np.maximum(abs(self.low), abs(self.high))

    def widened(self, relative=0.0, absolute=0.0):
        low, high = self
        return Interval(
            np.minimum(low * (1 - relative), low * (1 + relative)) - absolute,
            np.maximum(high * (1 - relative), high * (1 + relative)) + absolute,
        )


def vector_bounds(op, *operands):
    """The interval of an op's result, before it is stored, from those of its operands."""
    with np.errstate(all="ignore"):
        if isinstance(op, tensor.Elementwise):
            result = _formula_bounds(op.formula, operands)
            result = _truth(result) if tensor.dtype_of(op) == "bool" else result
            return Interval(*(np.broadcast_to(end, op.shape) for end in result))
        if isinstance(op, FusedColumns):
            read = [Interval(*(end[..., each.indices] for end in operands[each.input])) for each in op.reads]
            return Interval(*(np.broadcast_to(end, op.shape) for end in _formula_bounds(op.formula, read)))
        if isinstance(op, tensor.MaxPoolArgmax):
            return _possible_winners(op, *operands)
        # Every other op rises with each element that it reads.
        ends = Interval(*(op.compute(*arrays) * 1.0 for arrays in zip(*operands, strict=True)))
        if is_selection(op):
            return ends
        assert isinstance(op, tensor.Reduction | Windowed), f"the judge has no bounds for {op.name}"
        terms = op.count if isinstance(op, tensor.Reduction) else math.prod(w.size for w in op.windows)
        magnitudes = op.compute(*(operand.magnitude for operand in operands))
        # A mean also rounds its factor, and the product with that.
        return ends.widened(absolute=min(terms + 2, MOST_ROUNDINGS) * UNIT * magnitudes)


def is_selection(op):
    """Whether it only picks elements, and so rounds nothing."""
    return isinstance(op, tensor.Movement | tensor.ReduceMax | tensor.MaxPool | tensor.MaxPoolArgmax)


def _possible_winners(op, operand):
    """A tap may win if it can reach the maximum, and no earlier tap is sure to be as great."""
    axes = op.index_map(0)
    padded = Interval(*(np.pad(end, (0, 1), constant_values=-np.inf) for end in operand))
    taps = [
        np.ix_(*(indices[:, t] for indices, t in zip(axes, tap, strict=True)))
        for tap in np.ndindex(*(window.size for window in op.windows))
    ]
    lows, highs = (np.stack([end[tap] for tap in taps]) for end in padded)
    may_win = highs >= lows.max(0)
    may_win[1:] &= highs[1:] > np.maximum.accumulate(lows)[:-1]
    return Interval(may_win.argmax(0) * 1.0, len(taps) - 1.0 - may_win[::-1].argmax(0))


def _formula_bounds(formula, operands):
    values = []
    for kind, uses, numbers in formula.steps:
        if kind == "arg":
            result = Interval(*(end * 1.0 for end in operands[int(numbers[0])]))
        elif kind == "const":
            result = Interval.point(numbers[0])
        elif kind == "mul" and uses[0] == uses[1]:
            result = _product(*[_step("abs", values[uses[0]])] * 2)
        else:
            result = _step(kind, *(values[use] for use in uses))
        values.append(_rounded_outward(result))
    return values[formula.results[0]]


def _rounded_outward(interval):
    """That holds the rounded value, and the unrounded one inside a fused multiply-add. NaN bounds nothing."""
    ends = []
    for end, to_whole, unbounded in zip(interval, (np.floor, np.ceil), (-np.inf, np.inf), strict=True):
        fraction, exponent = np.frexp(end)
        rounded = np.ldexp(to_whole(fraction / UNIT) * UNIT, exponent)
        ends.append(np.where(np.isnan(end), unbounded, rounded))
    return Interval(*ends)


def _step(kind, a, b=None, c=None):
    match kind:
        case "add":
            return Interval(a.low + b.low, a.high + b.high)
        case "sub":
            return Interval(a.low - b.high, a.high - b.low)
        case "neg":
            return Interval(-a.high, -a.low)
        case "abs":
            return Interval(np.maximum(np.maximum(a.low, -a.high), 0), a.magnitude)
        case "max":
            return Interval(*map(np.maximum, a, b))
        case "min":
            return Interval(*map(np.minimum, a, b))
        case "mul":
            return _product(a, b)
        case "div":
            return _product(a, _reciprocal(b).widened(2 * UNIT))
        case "rsqrt":
            return _reciprocal(Interval(*(np.sqrt(np.maximum(end, 0)) for end in a))).widened(2 * UNIT)
        case "lt":
            return Interval((a.high < b.low) * 1.0, (a.low < b.high) * 1.0)
        case "eq":
            surely, possibly = (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high)
            return Interval(surely * 1.0, possibly * 1.0)
        case "select":
            surely, possibly = _truth(a)
            choices = zip(b, _hull([*b, *c]), c, strict=True)
            return Interval(*(np.where(surely, x, np.where(possibly, either, y)) for x, either, y in choices))
        case "pow":
            return _power(a, b)
    return _function(kind, a)


def _truth(a):
    return Interval(((a.low > 0) | (a.high < 0)) * 1.0, ((a.low != 0) | (a.high != 0)) * 1.0)


def _hull(corners):
    return Interval(functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners))


def _product(a, b):
    return _hull([x * y for x in a for y in b])


def _reciprocal(a):
    has_pole = (a.low < 0) & (a.high >= 0)
    return Interval(np.where(has_pole, -np.inf, 1 / a.high), np.where(has_pole, np.inf, 1 / (a.low + 0.0)))


def _function(kind, a):
    low, high = a.widened(ARGUMENT_ERROR)
    if kind in ("log", "log2", "sqrt"):
        low = np.maximum(low, 0)
    ends = Interval(_RISING[kind](low), _RISING[kind](high))
    return ends.widened(FUNCTION_ERROR, ABSOLUTE_ERRORS.get(kind, 0.0))


def _power(base, exponent):
    # An even power is least at zero, which is no corner.
    nearest_zero = np.clip(0, *base)
    ends = _hull([np.power(x, y) for x in (*base, nearest_zero) for y in exponent])
    # It is exp2(exponent * log2(base)), so the logarithm's error grows with the exponent.
    logarithm = np.nan_to_num(abs(np.log(base.magnitude)), posinf=0)
    return ends.widened(FUNCTION_ERROR + ARGUMENT_ERROR * exponent.magnitude * logarithm)
