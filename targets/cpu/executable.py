"""A module compiled for this computer."""

import functools
from typing import Any

import numpy as np

from kohaku_ir.dialects.tensor import Movement, dtype_of
from kohaku_ir.dialects.tensor.evaluation import require_tensor_ops
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.module import Module
from kohaku_ir.runtime.executable import Arrays, Executable, Progress, Result
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.cpu.host import Host, compiling, physical_bytes, this_host
from kohaku_ir.targets.cpu.memory import Strides, dense, strides_of
from kohaku_ir.targets.cpu.program import Program
from kohaku_ir.targets.cpu.steps import Setting

KEPT_ORDERS = 8


class CpuExecutable(Executable):
    """Kernels for row-major inputs are made at once, and those for another memory order when it is met."""

    def __init__(self, module: Module, threads: int, host: Host | None = None) -> None:
        require_tensor_ops(module, "cpu")
        for op in module.body:
            if (
                not isinstance(op, Movement)
                and op.tensor_type.size > physical_bytes() // np.dtype(dtype_of(op)).itemsize
            ):
                raise KohakuError(f"{describe(op)}: {op.type} is larger than this computer's memory")
        super().__init__(module)
        self.threads = threads
        setting, names = Setting(host or this_host(), threads), list(module.inputs)

        @functools.lru_cache(KEPT_ORDERS)
        def program(*strides: Strides) -> Program:
            with compiling:
                return Program(module, dict(zip(names, strides, strict=True)), setting)

        self._program = program
        program(*(dense(declared.shape) for declared in module.inputs.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuExecutable, (self.module, self.threads), {"_target": self._target}

    def _execute(self, inputs: Arrays, progress: Progress | None) -> Result:
        inputs = {name: array if array.flags.aligned else np.array(array) for name, array in inputs.items()}
        return Result(self._program(*map(strides_of, inputs.values())).run(inputs, progress))
