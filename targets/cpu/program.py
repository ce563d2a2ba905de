"""A module as a list of steps, for one memory order of its inputs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects.host import IntegerOutput
from kohaku_ir.dialects.phase import Interleave
from kohaku_ir.dialects.tensor import Constant, Elementwise, Input, Matmul, Output, TensorOp, dtype_of
from kohaku_ir.dialects.tensor.contraction import Conv2dWeightGrad
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.op import Op
from kohaku_ir.module import Module
from kohaku_ir.runtime.executable import Arrays, Progress
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.cpu.contractions import (
    Convolution,
    convolution_step,
    matmul_step,
    runs_as_one,
    weight_gradient_step,
)
from kohaku_ir.targets.cpu.elementwise import computes_in_floats, elementwise_step
from kohaku_ir.targets.cpu.memory import CHANNELS_LAST, Strides, dense
from kohaku_ir.targets.cpu.pooling import PoolOp, pool_step
from kohaku_ir.targets.cpu.steps import Setting, Step, arranged, numpy_step


class _Line(NamedTuple):
    op: Op
    step: Step
    operands: list[Op]
    last_uses: list[Op]


class Program:
    def __init__(self, module: Module, inputs: Mapping[str, Strides], setting: Setting) -> None:
        self._inputs = list(module.walk(Input))
        self._outputs = list(module.walk(Output))
        self._constants: dict[Op, np.ndarray] = {op: op.data.array for op in module.walk(Constant)}
        strides: dict[Op, Strides] = {op: dense(op.shape) for op in self._constants}
        strides.update({op: inputs[op.key] for op in self._inputs})
        wanted = _result_strides(self._inputs, self._outputs, strides)
        self.lines: list[_Line] = []
        unshared: set[Op] = set()
        for op, operands in _needed(module):
            given = [strides[value] for value in operands]
            if isinstance(op, IntegerOutput):
                step = Step(op.evaluate, dense(op.shape))
            elif isinstance(op, Output):
                ready = op.value in unshared and given[0] == wanted[op.value]
                unshared.discard(op.value)
                step = Step(np.asarray, given[0]) if ready else arranged(op, wanted[op.value])
            else:
                step = _step(op, operands, given, wanted.get(op), setting)
            strides[op] = step.strides
            if step.fresh:
                unshared.add(op)
            self.lines.append(_Line(op, step, operands, []))
        last_users = {value: line for line in self.lines for value in line.operands}
        for value, line in last_users.items():
            line.last_uses.append(value)

    def run(self, inputs: Arrays, progress: Progress | None) -> Arrays:
        values = self._constants.copy()
        for given in self._inputs:
            values[given] = inputs[given.key]
        for done, (op, step, operands, last_uses) in enumerate(self.lines, 1):
            try:
                values[op] = step.run(*[values[value] for value in operands])
            except KohakuError as error:
                raise KohakuError(f"{describe(op)}: {error}") from error
            except MemoryError:
                raise KohakuError(f"{describe(op)}: there is not enough memory for {op.type}") from None
            for value in last_uses:
                del values[value]
            if progress is not None:
                progress(done, len(self.lines))
        return {output.key: values[output] for output in self._outputs}


def _result_strides(
    inputs: list[Input], outputs: list[Output], strides: dict[Op, Strides]
) -> dict[Op, Strides]:
    """Row-major; but images come back channels-last if the first input of rank four came that way."""
    image = next((op for op in inputs if len(op.shape) == 4), None)
    last = image is not None and dense(image.shape) != strides[image] == dense(image.shape, CHANNELS_LAST)
    return {
        op.value: dense(op.shape, CHANNELS_LAST if last and len(op.shape) == 4 else None)
        for op in outputs
        if not isinstance(op, IntegerOutput)
    }


def _needed(module: Module) -> list[tuple[Op, list[Op]]]:
    """The ops that the outputs depend on, in order, each with the values that its step takes."""
    used: set[Op] = set()
    needed = []
    for op in reversed(list(module.body)):
        if isinstance(op, Output) or (op in used and not isinstance(op, Input | Constant)):
            whole = isinstance(op, Interleave) and runs_as_one(op) and not _is_empty(op.operands[0])
            operands = op.operands[0].operands if whole else op.operands
            used.update(operands)
            needed.append((op, operands))
    return needed[::-1]


def _is_empty(op: Op) -> bool:
    return any(0 in value.shape for value in (op, *op.operands))


def _step(
    op: Op, operands: list[Op], strides: Sequence[Strides], wanted: Strides | None, setting: Setting
) -> Step:
    assert isinstance(op, TensorOp)
    if 0 in op.shape:
        return Step(lambda *_: np.empty(op.shape, dtype_of(op)), dense(op.shape))
    if _is_empty(op) or (isinstance(op, Interleave) and operands == op.operands):
        return numpy_step(op, strides)
    if isinstance(op, Convolution):
        return convolution_step(op, strides, wanted, setting)
    if isinstance(op, Conv2dWeightGrad):
        return weight_gradient_step(op, strides, wanted, setting)
    if isinstance(op, Matmul):
        return matmul_step(op, strides, setting)
    if isinstance(op, Elementwise) and computes_in_floats(op):
        return elementwise_step(op, strides, setting)
    if isinstance(op, PoolOp) and op.shape:
        return pool_step(op, strides)
    return numpy_step(op, strides)
