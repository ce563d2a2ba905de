"""Runs a lowered module on the simulator."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from kohaku_ir.dialects import choreo
from kohaku_ir.machine import WORD_BYTES, Machine
from kohaku_ir.module import Module
from kohaku_ir.runtime import packing
from kohaku_ir.runtime.arguments import Values
from kohaku_ir.runtime.executable import Arrays, Executable, Progress, Result
from kohaku_ir.runtime.images import Images, States
from kohaku_ir.targets.tpu import cases, sampling, scaling
from kohaku_ir.targets.tpu.codegen.code import Code
from kohaku_ir.targets.tpu.codegen.program import Program, Stage
from kohaku_ir.targets.tpu.report import RunReport, report_of

if TYPE_CHECKING:
    from kohaku_ir.targets.tpu.sim.simulator import Simulator


class _Outcome(NamedTuple):
    stages: list[Stage]
    values: Values
    report: RunReport
    written: dict[choreo.Tensor, bytes]
    """The tensors that hold outputs, and the states."""


class TpuExecutable(Executable):
    """Each run gets a machine of its own, so one executable can be run again, and from several threads."""

    def __init__(self, module: Module, machine: Machine, strict: bool, code: Code | None = None) -> None:
        super().__init__(module)
        self.machine, self.strict = machine, strict
        self._program = Program(module, machine, code)
        self._outputs = [op for op in module.body if isinstance(op, choreo.Output)]
        self._images = Images(module)
        self._states: States = []

    def __reduce__(self) -> tuple[Any, ...]:
        # Its tables are keyed by ops, which are pickled only as a whole module.
        kept = {"_target": self._target, "_states": self._states}
        return restored, (self.module, self.machine, self.strict, self._code()), kept

    def estimate(self, *, trace: bool = False) -> RunReport:
        stages = self._program.stages({})
        # A trace shows every iteration, so none can be left out.
        timed, picks = (stages, None) if trace else sampling.sample(stages)
        simulation = self._simulator().estimate(self._program.rounds(timed, {}), trace=trace)
        if picks is not None and len(timed) < len(stages):
            simulation = sampling.spread(simulation, picks)
        return report_of(self.module, simulation, stages, [False] * len(stages))

    def export(self, path: str | os.PathLike[str], inputs: Mapping[str, Any] | None = None) -> None:
        stages, values, report, written = self._run(self._checked(inputs), None)
        reset = (
            " It polls counts since reset: reset the machine before each run."
            if self._program.needs_reset
            else ""
        )
        cases.save_case(
            path,
            self.machine,
            self._memory(values, report.scale),
            self._program.rounds(stages, values),
            [(_byte_address(tensor), raw) for tensor, raw in written.items() if raw],
            about=f"Compiled by kohaku_ir. Gradient inputs are scaled by {report.scale:g}.{reset}",
            tags=["needs_reset"] if reset else [],
            reports=[report.simulation],
        )

    def _code(self) -> Any:
        return self._program.code.as_json(self.module)

    def _execute(self, inputs: Arrays, progress: Progress | None) -> Result:
        _, _, report, written = self._run(inputs, progress)
        self._states = [written[tensor] for tensor in self._images.states]
        return Result(
            {op.key: packing.unpack(op, written[op.tensor], report.scale) for op in self._outputs}, report
        )

    def _run(self, inputs: Arrays, progress: Progress | None) -> _Outcome:
        values = packing.known_values(self.module, inputs)
        stages = self._program.stages(values)
        self._program.check_lookups(stages, values)
        scale: float | None = packing.gradient_scale(self.module, inputs)
        reruns, ceiling = -1, math.inf
        while scale is not None and reruns < scaling.MOST_RERUNS:
            reruns += 1
            outcome = self._run_at(stages, values, scale, progress)
            report = attrs.evolve(outcome.report, scale=scale, reruns=reruns)
            ceiling = (
                min(ceiling, scale)
                if any(layer.scaled and layer.saturated for layer in report.layers)
                else ceiling
            )
            scale = scaling.better_scale(report, packing.gradient_peak(self.module, inputs), ceiling)
        self._images.warn_of_losses(values, report.scale)
        scaling.warn_of_losses(report)
        return outcome._replace(report=report)

    def _run_at(
        self, stages: list[Stage], values: Values, scale: float, progress: Progress | None
    ) -> _Outcome:
        program, simulator = self._program, self._simulator()
        for address, raw in self._memory(values, scale):
            simulator.write(address, raw)
        total = sum(len(stage.rounds) for stage in stages)
        simulation = simulator.run(
            program.rounds(stages, values),
            progress=progress and (lambda done, _: progress(done, total)),
            uncounted=(program.code.scratch * WORD_BYTES, program.code.constants_address * WORD_BYTES),
        )
        report = report_of(
            self.module, simulation, stages, scaling.scaled_calls(stage.invocation for stage in stages)
        )
        written = {
            tensor: simulator.read(_byte_address(tensor), tensor.words * WORD_BYTES)
            for tensor in [*(op.tensor for op in self._outputs), *self._images.states]
        }
        return _Outcome(stages, values, report, written)

    def _memory(self, values: Values, scale: float) -> Iterator[tuple[int, bytes]]:
        for tensor, raw in self._images.pack(values, scale, self._states):
            yield _byte_address(tensor), raw
        code = self._program.code
        if code.constants:
            yield code.constants_address * WORD_BYTES, code.constants

    def _simulator(self) -> "Simulator":
        from kohaku_ir.targets.tpu.sim.simulator import Simulator

        return Simulator(self.machine, strict=self.strict)


def restored(module: Module, machine: Machine, strict: bool, code: Any) -> TpuExecutable:
    """From what `_code` gave."""
    return TpuExecutable(module, machine, strict, Code.from_json(code, module))


def _byte_address(tensor: choreo.Tensor) -> int:
    return (tensor.address or 0) * WORD_BYTES
