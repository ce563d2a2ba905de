"""The `interp` target: runs any choreography as written, on real data, under a schedule of one's choice."""

from kohaku_ir.targets.interp.schedules import SCHEDULERS, TRANSFERS
from kohaku_ir.targets.interp.target import Interp, InterpExecutable

__all__ = ["SCHEDULERS", "TRANSFERS", "Interp", "InterpExecutable"]
