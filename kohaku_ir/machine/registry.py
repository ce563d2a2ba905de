"""Finds a machine by its name or its file."""

import os
from pathlib import Path

import attrs

from kohaku_ir.machine.files import load_machine
from kohaku_ir.machine.hardware import MEASURED, Machine
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.plugins import load_plugins

MachineLike = Machine | str | os.PathLike[str]

_BY_NAME = {machine.name: machine for machine in MEASURED}


def register_machine(machine: Machine) -> Machine:
    """Let `machine=` and `--machine` find a machine by its name."""
    if _BY_NAME.setdefault(machine.name, machine) != machine:
        raise KohakuError(f"another machine is already named {machine.name!r}")
    return machine


def resolve_machine(machine: MachineLike, dram_latency: int | None = None) -> Machine:
    """The machine given, named or in that `.toml` file, with `dram_latency` if that is not None."""
    if isinstance(machine, os.PathLike) or (isinstance(machine, str) and _names_a_file(machine)):
        machine = load_machine(machine)
    if not isinstance(machine, Machine):
        if isinstance(machine, str) and machine not in _BY_NAME:
            load_plugins()
        if not isinstance(machine, str) or machine not in _BY_NAME:
            raise KohakuError(f"{unknown('machine', machine, _BY_NAME)}, or the path of a .toml file")
        machine = _BY_NAME[machine]
    if dram_latency is None:
        return machine
    if not isinstance(dram_latency, int) or not 1 <= dram_latency <= 10_000:
        raise KohakuError(f"dram_latency must be a whole number of cycles, 1 to 10000, not {dram_latency!r}")
    return attrs.evolve(machine, dram_latency=dram_latency)


def _names_a_file(name: str) -> bool:
    return name not in _BY_NAME and Path(name).suffix.lower() == ".toml"
