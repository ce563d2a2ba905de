"""Runs a lowered module on the simulator."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from kohaku_ir.dialects import choreo
from kohaku_ir.machine import WORD_BYTES, Machine
from kohaku_ir.module import Module
from kohaku_ir.runtime import packing
from kohaku_ir.runtime.arguments import Values
from kohaku_ir.runtime.executable import Arrays, Executable, Progress, Result
from kohaku_ir.runtime.images import Images
from kohaku_ir.runtime.states import host_states
from kohaku_ir.targets.tpu import cases, sampling, scaling
from kohaku_ir.targets.tpu.codegen.code import Code
from kohaku_ir.targets.tpu.codegen.program import Program, Stage
from kohaku_ir.targets.tpu.report import RunReport, report_of
from kohaku_ir.targets.tpu.resident import ResidentMemory
from kohaku_ir.targets.tpu.sequence import joined
from kohaku_ir.targets.tpu.sim.report import Report


class _Outcome(NamedTuple):
    stages: list[Stage]
    values: Values
    report: RunReport
    written: dict[choreo.Tensor, bytes]
    """The tensors that hold outputs, and the states."""


class TpuExecutable(Executable):
    """With state, its runs share one machine's memory. Without, each run gets a machine of its own."""

    def __init__(self, module: Module, machine: Machine, strict: bool, code: Code | None = None) -> None:
        super().__init__(module)
        self.machine, self.strict = machine, strict
        self._program = Program(module, machine, code)
        self._outputs = [op for op in module.body if isinstance(op, choreo.Output)]
        self._images = Images(module)
        self._memory = self._new_memory() if self._states else None
        self._known_to_flush: set[str] = set()
        """A program with state runs in a loop, so each of its layers warns of small results just once."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Its tables are keyed by ops, which are pickled only as a whole module.
        kept = {"_target": self._target, "_states": self._states}
        return restored, (self.module, self.machine, self.strict, self._code()), kept

    def estimate(self, *, trace: bool = False) -> RunReport:
        stages = self._program.stages({})
        return report_of(self.module, self._timed(stages, trace), stages, [False] * len(stages))

    def _cycles(self) -> int:
        """An estimate's total, without the work of sharing it among the layers."""
        return self._timed(self._program.stages({}), trace=False).total_cycles

    def _timed(self, stages: list[Stage], trace: bool) -> Report:
        # A trace shows every iteration, so none can be left out.
        timed, picks = (stages, None) if trace else sampling.sample(stages)
        simulation = self._new_memory().simulator().estimate(self._program.rounds(timed, {}), trace=trace)
        if picks is not None and len(timed) < len(stages):
            return sampling.spread(simulation, picks)
        return simulation

    def export(self, path: str | os.PathLike[str], inputs: Mapping[str, Any] | None = None) -> None:
        arrays = self._checked(inputs)
        with self._states._lock:
            stages, values, report, written = self._run(arrays, None, self._new_memory())
            loaded = [*self._by_address(self._images.pack(values, report.scale, self._states))]
        reset = (
            " It polls counts since reset: reset the machine before each run."
            if self._program.needs_reset
            else ""
        )
        cases.save_case(
            path,
            self.machine,
            loaded,
            self._program.rounds(stages, values),
            [(_byte_address(tensor), raw) for tensor, raw in written.items() if raw],
            about=f"Compiled by kohaku_ir. Gradient inputs are scaled by {report.scale:g}.{reset}",
            tags=["needs_reset"] if reset else [],
            reports=[report.simulation],
        )

    def _code(self) -> Any:
        return self._program.code.as_json(self.module)

    def _execute(self, inputs: Arrays, progress: Progress | None) -> Result:
        return self._advance(inputs, progress)[0]

    def _run_in_turn(self, each: Iterable[Mapping[str, Any]]) -> Result:
        with self._states._lock:
            runs = [self._advance(self._checked(inputs), None) for inputs in each]
        stages = [stage for _, some in runs for stage in some]
        simulation = joined([result.report.simulation for result, _ in runs])
        return Result(dict(runs[-1][0]), report_of(self.module, simulation, stages, [False] * len(stages)))

    def _advance(self, inputs: Arrays, progress: Progress | None) -> tuple[Result, list[Stage]]:
        """Run, and keep the next states."""
        stages, values, report, written = self._run(inputs, progress, self._memory or self._new_memory())
        outputs = {op.key: packing.unpack(op, written[op.tensor], report.scale) for op in self._outputs}
        self._states._commit(self._images.next_states(values, written))
        return Result(outputs, report), stages

    def _run(self, inputs: Arrays, progress: Progress | None, memory: ResidentMemory) -> _Outcome:
        values = packing.known_values(self.module, inputs | host_states(self.module, self._states))
        stages = self._program.stages(values)
        self._program.check_lookups(stages, values)
        scale: float | None = packing.gradient_scale(self.module, inputs)
        reruns, ceiling = -1, math.inf
        while scale is not None and reruns < scaling.MOST_RERUNS:
            reruns += 1
            outcome = self._run_at(stages, values, scale, progress, memory)
            report = attrs.evolve(outcome.report, scale=scale, reruns=reruns)
            ceiling = (
                min(ceiling, scale)
                if any(layer.scaled and layer.saturated for layer in report.calls)
                else ceiling
            )
            scale = scaling.better_scale(report, packing.gradient_peak(self.module, inputs), ceiling)
        self._images.warn_of_losses(values, report.scale)
        scaling.warn_of_losses(report, self._known_to_flush)
        if self._states:
            self._known_to_flush.update(layer.name for layer in report.layers if layer.loses_small_values)
        return outcome._replace(report=report)

    def _run_at(
        self,
        stages: list[Stage],
        values: Values,
        scale: float,
        progress: Progress | None,
        memory: ResidentMemory,
    ) -> _Outcome:
        program, simulator = self._program, memory.simulator()
        for tensor in self._images.constants:
            if not memory.holds(_byte_address(tensor)):
                memory.load(_byte_address(tensor), self._images.constant(tensor))
        # The states are written as the last whole run left them, which undoes one that failed or is rerun.
        for address, raw in self._by_address(self._images.variables(values, scale, self._states)):
            simulator.write(address, raw)
        total = sum(len(stage.rounds) for stage in stages)
        simulation = simulator.run(
            program.rounds(stages, values),
            progress=progress and (lambda done, _: progress(done, total)),
            uncounted=(program.code.scratch * WORD_BYTES, program.code.constants_address * WORD_BYTES),
        )
        report = report_of(
            self.module,
            simulation,
            stages,
            scaling.scaled_calls(stage.invocation for stage in stages),
            values,
        )
        written = {
            tensor: simulator.read(_byte_address(tensor), tensor.words * WORD_BYTES)
            for tensor in [*(op.tensor for op in self._outputs), *self._images.states]
        }
        return _Outcome(stages, values, report, written)

    def _by_address(self, images: Iterable[tuple[choreo.Tensor, bytes]]) -> Iterator[tuple[int, bytes]]:
        """The images, and then the constants of the cores' programs."""
        for tensor, raw in images:
            yield _byte_address(tensor), raw
        code = self._program.code
        if code.constants:
            yield code.constants_address * WORD_BYTES, code.constants

    def _new_memory(self) -> ResidentMemory:
        return ResidentMemory(self.machine, self.strict)


def restored(module: Module, machine: Machine, strict: bool, code: Any) -> TpuExecutable:
    """From what `_code` gave."""
    return TpuExecutable(module, machine, strict, Code.from_json(code, module))


def _byte_address(tensor: choreo.Tensor) -> int:
    return (tensor.address or 0) * WORD_BYTES
