"""The target and its executable."""

from typing import Any

import attrs
import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.tensor import Input, Output
from kohaku_ir.formula import LANES
from kohaku_ir.ir.diagnostics import describe, warn_caller
from kohaku_ir.machine import WORD_BYTES, Machine, resolve_machine
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.module import Module
from kohaku_ir.passes.pipelines import CHOREOGRAPHY_PASSES
from kohaku_ir.runtime import packing
from kohaku_ir.runtime.arguments import Values, calls_to_run
from kohaku_ir.runtime.compiler import Target, register_target
from kohaku_ir.runtime.executable import Arrays, Executable, Progress, Result
from kohaku_ir.runtime.images import Images
from kohaku_ir.runtime.states import host_states
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.interp.arguments import Arguments
from kohaku_ir.targets.interp.schedules import Schedule
from kohaku_ir.targets.interp.section import SectionRun

_MOST_RERUNS = 3


@register_target("interp")
@attrs.frozen
class Interp(Target):
    machine: Machine | str = "6+4"
    dram_latency: int | None = None
    verify: bool = True
    """Without it a program that may hang or race is run anyway, and a hang or a fault is reported then."""
    scheduler: str = "round-robin"
    transfers: str = "late"
    seed: int = 0
    precision: str = "high"

    def pipeline(self) -> Pipeline:
        return Pipeline(CHOREOGRAPHY_PASSES)

    def hardware(self) -> Machine:
        return resolve_machine(self.machine, self.dram_latency)

    def rounding(self) -> str:
        return self.precision

    def needs_proofs(self) -> bool:
        return self.verify

    def build(self, module: Module) -> "InterpExecutable":
        for op in module.body:
            if isinstance(op, Input | Output):
                raise KohakuError(f"interp runs choreographies, not {describe(op)}; run 'choreograph' first")
            if isinstance(op, choreo.Section):
                op.require_unrollable()
        return InterpExecutable(module, Schedule(self.scheduler, self.transfers, self.seed))


class InterpExecutable(Executable):
    def __init__(self, module: Module, schedule: Schedule) -> None:
        super().__init__(module)
        self.schedule = schedule
        self._images = Images(module)

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {"_target": self._target, "_states": self._states}
        return InterpExecutable, (self.module, self.schedule), kept

    def under(self, scheduler: str, transfers: str = "late", seed: int = 0) -> "InterpExecutable":
        """The same program under another schedule, with its states as they were at first."""
        return InterpExecutable(self.module, Schedule(scheduler, transfers, seed))

    def _execute(self, inputs: Arrays, progress: Progress | None) -> Result:
        values = packing.known_values(self.module, inputs | host_states(self.module, self._states))
        scale = packing.gradient_scale(self.module, inputs)
        calls = [Arguments(invocation, values) for invocation in calls_to_run(self.module, values)]
        memory, saturated = self._run(calls, values, scale, progress)
        for _ in range(_MOST_RERUNS if packing.gradient_peak(self.module, inputs) else 0):
            if saturated:
                scale /= packing.GRADIENT_PEAK
                memory, saturated = self._run(calls, values, scale, progress)
        self._images.warn_of_losses(values, scale)
        if saturated:
            message = f"results of {describe(saturated[0])} saturated at FP16's 65504"
            warn_caller(message)
        outputs = (op for op in self.module.body if isinstance(op, choreo.Output))
        result = Result({op.key: packing.unpack(op, memory[op.tensor].tobytes(), scale) for op in outputs})
        written = {tensor: memory[tensor].tobytes() for tensor in self._images.states}
        self._states._commit(self._images.next_states(values, written))
        return result

    def _run(
        self, calls: list[Arguments], values: Values, scale: float, progress: Progress | None
    ) -> tuple[dict[choreo.Tensor, np.ndarray], list[choreo.Section]]:
        """The memory after all calls, and the sections whose results saturated."""
        memory = _allocate([op for op in self.module.body if isinstance(op, choreo.Tensor)])
        for tensor, raw in self._images.pack(values, scale, self._states):
            memory[tensor].reshape(-1).view(np.uint8)[:] = np.frombuffer(raw, np.uint8)
            memory[tensor].flags.writeable = tensor.role == "state"
        saturated = []
        for done, arguments in enumerate(calls, 1):
            section = SectionRun(arguments, memory, self.schedule)
            section.run()
            if section.saturated:
                saturated.append(arguments.section)
            if progress is not None:
                progress(done, len(calls))
        return memory, saturated


def _allocate(tensors: list[choreo.Tensor]) -> dict[choreo.Tensor, np.ndarray]:
    """Words of NaN for each tensor. Those whose addresses overlap share them."""
    placed = sorted(
        (tensor for tensor in tensors if tensor.address is not None), key=lambda t: t.address or 0
    )
    starts: dict[choreo.Tensor, int] = {}
    end = gaps = 0
    for tensor in placed:
        gaps += max(0, (tensor.address or 0) - gaps - end)
        starts[tensor] = (tensor.address or 0) - gaps
        end = max(end, starts[tensor] + tensor.words)
    for tensor in tensors:
        if tensor not in starts:
            starts[tensor], end = end, end + tensor.words
    try:
        memory = np.full((end, LANES), np.nan, "<f2")
    except MemoryError:
        raise KohakuError(f"there is not enough memory for the tensors' {end * WORD_BYTES} bytes") from None
    return {tensor: memory[starts[tensor] :][: tensor.words] for tensor in tensors}
