"""Finds the values that may hold softmax masks: those in which any hugely negative number acts alike."""

import warnings

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.formula import Formula
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.op import Op
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.dataflow import CONDUITS, dataflow
from kohaku_ir.passes.analysis.host_values import is_read_by_host
from kohaku_ir.runtime.packing import MASKED, is_masked
from kohaku_ir.support.errors import KohakuWarning

_FLAT_FAR_OUT = ("exp", "exp2", "sigmoid", "tanh", "erf", "normal_cdf", "lt", "eq")
_CARRYING = ("add", "sub", "mul", "div", "neg", "max", "min", "select")
_CLAMPING = ("add", "mul", "select")


def maskable_values(module: Module) -> set[Op]:
    """Those that reach results only through an exponential, a comparison or a floor such as ReLU's."""
    maskable: set[Op] = set()
    needed_exactly: set[Op] = set()
    for op, sources in reversed(dataflow(module).items()):
        if isinstance(op, tensor.Output):
            needed_exactly.update(sources if op.is_state else ())
            continue
        # An output beside other users only lets one look at the value.
        if op not in needed_exactly and not is_read_by_host(op):
            maskable.add(op)
        if isinstance(op, tensor.Elementwise):
            exact = _exact_steps(op.formula, op in maskable)
            steps = [op.formula.steps[number] for number in exact]
            needed_exactly.update(op.operands[int(step.numbers[0])] for step in steps if step.kind == "arg")
        elif op not in maskable or not _passes_masks(op):
            needed_exactly.update(sources)
    return maskable


def _passes_masks(op: Op) -> bool:
    return isinstance(op, CONDUITS) or (isinstance(op, tensor.TensorOp) and op.passes_masks)


def warn_of_clamping(op: Op, is_maskable: bool) -> None:
    """A vector kernel gives the masks in its formula a value that FP16 holds, whatever they are for."""
    if isinstance(op, tensor.Elementwise):
        steps = op.formula.steps
        for number in _exact_steps(op.formula, is_maskable):
            used = [steps[use] for use in steps[number].args if steps[number].kind in _CLAMPING]
            for step in used:
                if step.kind == "const" and is_masked(np.array(step.numbers[0])):
                    message = (
                        f"{describe(op)}: {step.numbers[0]:g} is beyond FP16 and becomes about {MASKED:g}"
                    )
                    warnings.warn(message, KohakuWarning, stacklevel=2)


def _exact_steps(formula: Formula, result_is_maskable: bool) -> list[int]:
    """The steps in which it matters how negative a huge number is."""
    steps = formula.steps
    exact = [number in formula.results and not result_is_maskable for number in range(len(steps))]
    for number, (kind, uses, _) in reversed(list(enumerate(steps))):
        floored = kind == "max" and any(
            steps[u].kind == "const" and steps[u].numbers[0] > MASKED for u in uses
        )
        if kind not in _FLAT_FAR_OUT and not floored and (exact[number] or kind not in _CARRYING):
            for use in uses[1:] if kind == "select" else uses:
                exact[use] = True
    return [number for number, is_exact in enumerate(exact) if is_exact]
