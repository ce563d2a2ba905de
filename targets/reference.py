"""The `reference` target: each op's own numpy meaning, in float64, with no pass in between."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from kohaku_ir.compiler import Target, register_target
from kohaku_ir.dialects.tensor import Constant, Input, Output, TensorOp, dtype_of
from kohaku_ir.errors import KohakuError
from kohaku_ir.executable import Arrays, Executable, Progress, Result
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.module import Module
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.pipeline import Pipeline


@register_target("reference")
@attrs.frozen
class Reference(Target):
    def pipeline(self) -> Pipeline:
        # Other targets are judged against this one, so it must not share their passes' faults.
        return Pipeline()

    def build(self, module: Module) -> "ReferenceExecutable":
        for op in module.body:
            if not isinstance(op, Input | Output | TensorOp):
                raise KohakuError(
                    f"the reference target runs tensor and phase ops, not {describe(op)}; "
                    "an op of your own must subclass TensorOp and define evaluate"
                )
        return ReferenceExecutable(module)


class ReferenceExecutable(Executable):
    def values(self, inputs: Mapping[str, Any] | None = None) -> Iterator[tuple[Op, np.ndarray]]:
        """Every op in order, with its value before any rounding. The arrays must not be modified."""
        return self._values(self._checked(inputs))

    def _execute(self, inputs: Arrays, progress: Progress | None) -> Result:
        outputs: Arrays = {}
        total = sum(1 for _ in self.module.body)
        for done, (op, value) in enumerate(self._values(inputs), 1):
            if isinstance(op, Output):
                with np.errstate(over="ignore"):
                    outputs[op.key] = np.array(value, dtype_of(op), order="C")
            if progress is not None:
                progress(done, total)
        return Result(outputs)

    def _values(self, inputs: Arrays) -> Iterator[tuple[Op, np.ndarray]]:
        last_users = {used: op for op in self.module.body for used in op.operands}
        live: dict[Op, np.ndarray] = {}
        for op in self.module.body:
            live[op] = _evaluate(op, [live[used] for used in op.operands], inputs)
            yield op, live[op]
            for value in (op, *op.operands):
                if last_users.get(value, op) is op:
                    live.pop(value, None)


def _evaluate(op: Op, operands: list[np.ndarray], inputs: Arrays) -> np.ndarray:
    if isinstance(op, Input):
        return inputs[op.key]
    if isinstance(op, Constant):
        return op.data.array
    if not isinstance(op, TensorOp):
        return operands[0]
    try:
        return op.compute(*operands)
    except KohakuError as error:
        raise KohakuError(f"{describe(op)}: {error}") from error
    except MemoryError:
        raise KohakuError(f"{describe(op)}: there is not enough memory for {op.type} in float64") from None
