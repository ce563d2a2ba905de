"""The KohakuTPU target: a code generator and a bit-exact, cycle-modelled simulator."""

from typing import TYPE_CHECKING, Any

from kohaku_ir.targets.tpu.sim.errors import SimulationError
from kohaku_ir.targets.tpu.sim.report import Report

if TYPE_CHECKING:
    from kohaku_ir.targets.tpu.sim.simulator import Simulator

__all__ = ["Report", "SimulationError", "Simulator"]


def __getattr__(name: str) -> Any:
    # The simulator loads numba, which takes longer than all the rest of the package.
    if name == "Simulator":
        from kohaku_ir.targets.tpu.sim.simulator import Simulator

        return Simulator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
