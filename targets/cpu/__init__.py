"""The `cpu` target: FP32 machine code for this computer. LLVM is loaded by the first compile."""

import numbers

import attrs

from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.module import Module
from kohaku_ir.passes.pipelines import TENSOR_PASSES
from kohaku_ir.runtime.compiler import Target, register_target
from kohaku_ir.runtime.executable import Executable
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.cpu.costs import MAX_THREADS


@register_target("cpu")
@attrs.frozen
class Cpu(Target):
    threads: int | None = None
    """The most threads that one op uses; by default one for each core that the process may run on."""

    def __attrs_post_init__(self) -> None:
        threads = 1 if self.threads is None else self.threads
        whole = isinstance(threads, numbers.Integral) and not isinstance(threads, bool)
        if not whole or not 1 <= threads <= MAX_THREADS:
            raise KohakuError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")

    def pipeline(self) -> Pipeline:
        return Pipeline(["dissolve-plan", *TENSOR_PASSES, "conv-grad-to-phases"])

    def build(self, module: Module) -> Executable:
        from kohaku_ir.targets.cpu.executable import CpuExecutable
        from kohaku_ir.targets.cpu.host import usable_cores

        return CpuExecutable(module, int(self.threads or min(usable_cores(), MAX_THREADS)))
