"""The `tpu` target."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs

from kohaku_ir.machine import Machine, MachineLike, require_programmable, resolve_machine
from kohaku_ir.manager.context import CostModel, checked_precision, register_cost_model
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.manager.running import Instrument
from kohaku_ir.module import Module
from kohaku_ir.passes.choreo.shared_memory import place_together
from kohaku_ir.passes.pipelines import CHOREOGRAPHY_PASSES
from kohaku_ir.passes.plan.shared_weights import reading_weights_like
from kohaku_ir.runtime.compiler import Target, lower, register_target
from kohaku_ir.runtime.executable import Executable
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.tpu import cases
from kohaku_ir.targets.tpu.executable import TpuExecutable, restored


@register_cost_model
def simulated_cycles(module: Module, machine: Machine) -> int:
    return TpuExecutable(module, machine, strict=True)._cycles()


@register_target("tpu")
@attrs.frozen
class Tpu(Target):
    """Real KohakuTPU instructions, run on the simulator."""

    machine: MachineLike = "6+4"
    dram_latency: int | None = None
    """By default the machine's own, which is 2 for the built-in ones."""
    mover: bool = True
    """False keeps to the steps that the hardware's own driver loads."""
    strict: bool = True
    precision: str = "high"
    """With "fast", clusters add residuals and apply ReLUs, which rounds them to MXFP7."""

    def __attrs_post_init__(self) -> None:
        for name in ("mover", "strict"):
            if not isinstance(getattr(self, name), bool):
                raise KohakuError(f"{name} must be True or False, not {getattr(self, name)!r}")
        checked_precision(self.precision)
        # A machine's file is read once, so that editing it later cannot change what is saved.
        object.__setattr__(self, "machine", resolve_machine(self.machine))

    def pipeline(self) -> Pipeline:
        return Pipeline(CHOREOGRAPHY_PASSES)

    def hardware(self) -> Machine:
        machine = resolve_machine(self.machine, self.dram_latency)
        require_programmable(machine)
        return attrs.evolve(machine, mover=machine.mover and self.mover)

    def cost_model(self) -> CostModel:
        return simulated_cycles

    def rounding(self) -> str:
        return self.precision

    def build(self, module: Module) -> TpuExecutable:
        return TpuExecutable(module, self.hardware(), self.strict)

    def restore(self, module: Module, code: Any) -> TpuExecutable:
        return restored(module, self.hardware(), self.strict, code)

    def _compile_together(
        self, modules: Sequence[Module], passes: Pipeline, instruments: Sequence[Instrument]
    ) -> list[Executable]:
        """They share one memory, with one copy of each constant."""
        unplaced = passes.without("plan-memory")
        first = lower(modules[0], self, unplaced, instruments)
        alike = unplaced.insert_before("assign-layouts", reading_weights_like(first))
        lowered = [first, *(lower(module, self, alike, instruments) for module in modules[1:])]
        place_together(lowered, self.hardware())
        executables = [
            self.build(lower(each, self, Pipeline(["plan-memory"]), instruments)) for each in lowered
        ]
        for executable in executables:
            executable._memory = executables[0]._memory
        return [*executables]

    def replay(self, path: Path, **options: Any) -> cases.Replay:
        return cases.replay(cases.load_case(path), **options)

    def disassemble(self, path: Path) -> Iterable[str]:
        return cases.disassemble(cases.load_case(path))
