"""The choreography's names for what the simulator knows by its coordinates."""

from kohaku_ir.machine import Machine
from kohaku_ir.targets.tpu.codegen.placement import units_of
from kohaku_ir.targets.tpu.sim.rounds import resource_names, unit_names


def site_names(machine: Machine) -> dict[str, str]:
    """By resource of a simulation, such as "cluster0" for "cluster (1,1)", or "port0 reader"."""
    renamed = dict(zip(unit_names(machine), units_of(machine), strict=False))
    for number, (x, y) in enumerate(machine.ports):
        renamed |= {f"port ({x},{y}) {engine}": f"port{number} {engine}" for engine in ("reader", "writer")}
    return {name: renamed.get(name, name) for name in resource_names(machine)}
