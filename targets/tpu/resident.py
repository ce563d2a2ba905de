"""A machine's memory that outlasts a run, so that constants are loaded into it once."""

from typing import TYPE_CHECKING

from kohaku_ir.machine import Machine

if TYPE_CHECKING:
    from kohaku_ir.targets.tpu.sim.simulator import Simulator


class ResidentMemory:
    """Programs that share one must have been placed together, or one may overwrite another's constants."""

    def __init__(self, machine: Machine, strict: bool) -> None:
        self._machine, self._strict = machine, strict
        self._simulator: Simulator | None = None
        self._loaded: set[int] = set()

    def simulator(self) -> "Simulator":
        """The machine just after a reset, with this memory."""
        from kohaku_ir.targets.tpu.sim.simulator import Simulator

        if self._simulator is None:
            self._simulator = Simulator(self._machine, strict=self._strict)
        else:
            self._simulator.reset()
        return self._simulator

    def holds(self, address: int) -> bool:
        return address in self._loaded

    def load(self, address: int, raw: bytes) -> None:
        assert self._simulator is not None
        self._simulator.write(address, raw)
        self._loaded.add(address)
