"""The simulator's error, apart from the compiled code so that catching it loads none."""

from kohaku_ir.support.errors import KohakuError


class SimulationError(KohakuError):
    """The program would hang, race or go silently wrong on the machine.

    `round` counts from 0. `unit` and `instruction` are as the message shows them, or None.
    """

    def __init__(
        self, message: str, round: int | None = None, unit: str | None = None, instruction: str | None = None
    ) -> None:
        super().__init__(message)
        self.round, self.unit, self.instruction = round, unit, instruction
