"""The hardware: its mesh, capacities, costs and number formats."""

from kohaku_ir.machine.hardware import WORD_BYTES, Coord, Machine, mesh, require_programmable
from kohaku_ir.machine.registry import MachineLike, register_machine, resolve_machine

__all__ = [
    "WORD_BYTES",
    "Coord",
    "Machine",
    "MachineLike",
    "mesh",
    "register_machine",
    "require_programmable",
    "resolve_machine",
]
