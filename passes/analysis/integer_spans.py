"""The least and the greatest value that each integer of a module can have."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.dialects.tensor.discrete import FloorDivide, Remainder
from kohaku_ir.dialects.tensor.indexing import ArgSort, GatherAlong, Scatter
from kohaku_ir.ir.op import Op
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import host_values


class Span(NamedTuple):
    """Bounds are Python's integers, which never round, or infinities."""

    least: float
    most: float

    @property
    def peak(self) -> float:
        return max(-self.least, self.most)

    @property
    def is_bounded(self) -> bool:
        return self.peak < math.inf


UNBOUNDED = Span(-math.inf, math.inf)
TRUTH = Span(0, 1)


def is_integer(op: Op) -> bool:
    return op.type is not None and op.type.dtype in ("int32", "int64")


def union(spans: Iterable[Span]) -> Span:
    leasts, mosts = zip(*spans, strict=True)
    return Span(min(leasts), max(mosts))


def _product(a: Span, b: Span) -> Span:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return Span(min(corners), max(corners))


def _quotient(a: Span, b: Span) -> Span:
    if a.is_bounded and b.is_bounded and b.least > 0:
        return Span(min(a.least // each for each in b), max(a.most // each for each in b))
    return Span(-a.peak, a.peak)


def _remainder(a: Span, b: Span) -> Span:
    return Span(min(b.least + 1, 0), max(b.most - 1, 0))


STEP_SPANS: dict[str, Callable[..., Span]] = {
    "add": lambda a, b: Span(a.least + b.least, a.most + b.most),
    "sub": lambda a, b: Span(a.least - b.most, a.most - b.least),
    "mul": _product,
    "div": lambda a, b: Span(-a.peak, a.peak) if min(a.least, b.least - 1) < 0 else _quotient(a, b),
    "neg": lambda a: Span(-a.most, -a.least),
    "abs": lambda a: Span(max(a.least, -a.most, 0), a.peak),
    "max": lambda a, b: Span(max(a.least, b.least), max(a.most, b.most)),
    "min": lambda a, b: Span(min(a.least, b.least), min(a.most, b.most)),
    "lt": lambda a, b: TRUTH,
    "eq": lambda a, b: TRUTH,
    "select": lambda test, a, b: union([a, b]),
}
"""For each step of a formula that is exact on integers, its span from those of its arguments."""


def integer_spans(module: Module) -> dict[Op, Span]:
    """What the host computes stays within its dtype. What the machine makes of a float has no bounds."""
    on_host = host_values(module)
    spans: dict[Op, Span] = {}
    for op in filter(is_integer, module.body):
        span = _span(op, [span_of(value, spans) for value in op.operands])
        limits = np.iinfo(dtype_of(op))
        if op in on_host and not limits.min <= span.least <= span.most <= limits.max:
            span = Span(limits.min, limits.max)
        spans[op] = span
    return spans


def span_of(value: Op, spans: dict[Op, Span]) -> Span:
    return TRUTH if value.type and value.type.dtype == "bool" else spans.get(value, UNBOUNDED)


def _span(op: Op, given: Sequence[Span]) -> Span:
    if isinstance(op, tensor.Constant):
        array = op.data.array
        return Span(int(array.min()), int(array.max())) if array.size else Span(0, 0)
    if isinstance(op, ArgSort):
        return Span(0, max(op.value.shape[op.axis] - 1, 0))
    if isinstance(op, tensor.Gather | GatherAlong | tensor.ReduceMax | tensor.Output):
        return given[0]
    if isinstance(op, tensor.Movement):
        return union([*given, Span(0, 0)] if isinstance(op, tensor.Pad) else given)
    if isinstance(op, Scatter) and op.combine in ("replace", "max", "min"):
        return union([given[0], given[2]])
    if isinstance(op, tensor.ReduceSum):
        return _product(given[0], Span(op.count, op.count))
    if isinstance(op, FloorDivide):
        return _quotient(*given)
    if isinstance(op, Remainder):
        most = max(given[1].peak - 1, 0)
        return _remainder(*given) if op.sign_of == "divisor" else Span(-most * (given[0].least < 0), most)
    return _formula_span(op, given) if isinstance(op, tensor.Elementwise) else UNBOUNDED


def _formula_span(op: tensor.Elementwise, given: Sequence[Span]) -> Span:
    spans: list[Span] = []
    for kind, uses, numbers in op.formula.steps:
        if kind == "arg":
            spans.append(given[int(numbers[0])])
        elif kind == "const" and numbers[0].is_integer():
            spans.append(Span(int(numbers[0]), int(numbers[0])))
        else:
            spans.append(STEP_SPANS[kind](*(spans[use] for use in uses)) if kind in STEP_SPANS else UNBOUNDED)
    return spans[op.formula.results[0]]
