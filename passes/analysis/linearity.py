"""Finds inputs that the host may scale by a power of two, because all that depends on them is linear."""

import itertools
from collections.abc import Collection, Mapping

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.columns import FusedColumns
from kohaku_ir.dialects.plan.editing import outside
from kohaku_ir.formula import Formula
from kohaku_ir.ir.op import Op
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.dataflow import CONDUITS, dataflow

_MOST_TRIED = 4


def scaled_values(module: Module) -> dict[Op, None]:
    """The seeds of a gradient, or else the first input that will do, and everything that follows from it."""
    inputs = [op for op in module.body if isinstance(op, tensor.Input) and not op.is_state]
    inputs = [op for op in inputs if op.tensor_type.dtype == "float32"]
    # Version 1 of the text has no mark. There the seeds are the inputs that `grad` put after the outputs.
    backward = itertools.dropwhile(lambda op: not isinstance(op, tensor.Output), module.body)
    seeds = [op for op in inputs if op.seed] or [op for op in backward if op in inputs]
    sources = dataflow(module)
    for group in [seeds, *([op] for op in inputs[:_MOST_TRIED])]:
        scaled = _linear_in(sources, group)
        if any(isinstance(op, tensor.Output) for op in scaled):
            return scaled
    return {}


def _linear_in(sources: Mapping[Op, list[Op]], inputs: Collection[Op]) -> dict[Op, None]:
    scaled = dict.fromkeys(inputs)
    for op, used in sources.items():
        flags = [value in scaled for value in used]
        if any(flags):
            if not _stays_linear(op, flags):
                return {}
            scaled[op] = None
    return scaled


def _stays_linear(op: Op, flags: list[bool]) -> bool:
    if isinstance(op, tensor.Output):
        return not op.is_state
    if isinstance(op, CONDUITS):
        return True
    if isinstance(op, FusedColumns):
        return _formula_is_linear(op.formula, [flags[read.input] for read in op.reads])
    if not isinstance(op, tensor.TensorOp):
        return False
    # Zeros are the same at any scale, so they may count as scaled.
    with_zeros = [flag or _is_zero(outside(value)) for flag, value in zip(flags, op.operands, strict=True)]
    if isinstance(op, tensor.Elementwise):
        is_float = op.tensor_type.dtype == "float32"
        return is_float and any(_formula_is_linear(op.formula, each) for each in (flags, with_zeros))
    return op.is_linear(flags) or op.is_linear(with_zeros)


def _is_zero(value: Op) -> bool:
    return isinstance(value, tensor.Constant) and not value.data.array.any()


def _formula_is_linear(formula: Formula, flags: list[bool]) -> bool:
    """Each step is "linear", "fixed" (the scale does not touch it) or "zero" (both at once)."""
    kinds: list[str] = []
    for kind, uses, numbers in formula.steps:
        used = [kinds[use] for use in uses]
        if kind == "arg":
            kinds.append("linear" if flags[int(numbers[0])] else "fixed")
        elif "linear" not in used:
            kinds.append("zero" if kind == "const" and numbers[0] == 0 else "fixed")
        elif (
            (kind in ("add", "sub", "neg") and "fixed" not in used)
            or (kind == "mul" and used.count("linear") == 1)
            or (kind == "div" and used[1] != "linear")
            or (kind == "select" and used[0] != "linear" and "fixed" not in used[1:])
        ):
            kinds.append("linear")
        else:
            return False
    return all(kinds[result] != "fixed" for result in formula.results)
