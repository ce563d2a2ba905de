"""The `reference` target: each op's own numpy meaning, in float64, with no pass in between."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from kohaku_ir.dialects.tensor import Output, dtype_of
from kohaku_ir.dialects.tensor.evaluation import exact_values, require_tensor_ops
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.module import Module
from kohaku_ir.runtime.compiler import Target, register_target
from kohaku_ir.runtime.executable import Arrays, Executable, Progress, Result


@register_target("reference")
@attrs.frozen
class Reference(Target):
    def pipeline(self) -> Pipeline:
        # Other targets are judged against this one, so it must not share their passes' faults.
        return Pipeline()

    def build(self, module: Module) -> "ReferenceExecutable":
        require_tensor_ops(module, "reference")
        return ReferenceExecutable(module)


class ReferenceExecutable(Executable):
    def values(self, inputs: Mapping[str, Any] | None = None) -> Iterator[tuple[Op, np.ndarray]]:
        """Every op in order, with its value before any rounding. The arrays must not be modified."""
        return exact_values(self.module, self._checked(inputs))

    def _execute(self, inputs: Arrays, progress: Progress | None) -> Result:
        outputs: Arrays = {}
        total = sum(1 for _ in self.module.body)
        for done, (op, value) in enumerate(exact_values(self.module, inputs), 1):
            if isinstance(op, Output):
                with np.errstate(over="ignore"):
                    outputs[op.key] = np.array(value, dtype_of(op), order="C")
            if progress is not None:
                progress(done, total)
        return Result(outputs)
