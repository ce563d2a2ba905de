"""The schedule and the candidates of a turn on the clusters."""

from typing import ClassVar

from kohaku_ir.dialects import phase, plan
from kohaku_ir.dialects.plan.fusions import Kind
from kohaku_ir.formula import LANES
from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.ir.records import record
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.lowering.interface import Setting, chosen
from kohaku_ir.passes.lowering.turn.entries import (
    SQUARE,
    SQUARE_ENTRIES,
    can_turn_into,
    plainest_source,
    sources_of,
)
from kohaku_ir.support.errors import KohakuError

SELECTOR_ENTRIES = 128


@record
class TurnSchedule(plan.Schedule):
    """The clusters run a `phase.turn`, by GEMMs that only move elements."""

    kind: ClassVar[Kind] = "copy"

    def check(self, fusion: plan.Fusion) -> None:
        if not _is_turn(fusion):
            raise KohakuError("this schedule is for a lone phase.turn")
        if fusion.is_planned:
            given = chosen(fusion)
            target, (source,) = given.layout, given.operand_layouts
            assert source is not None
            if not can_turn_into(target, fusion.shape) or sources_of(source, target, fusion.shape) is None:
                raise KohakuError(f"clusters cannot turn the layout {source.key} into {target.key}")


def _is_turn(fusion: plan.Fusion) -> bool:
    return isinstance(fusion.root, phase.Turn) and len(fusion.ops) == 1


def turn_candidates(fusion: plan.Fusion, setting: Setting, machine: Machine) -> list[Candidate]:
    """For each layout that a user wants, from each that is offered and from the plainest."""
    if not _is_turn(fusion) or not isinstance(setting.schedule, TurnSchedule | None):
        return []
    shape = fusion.shape
    return [
        Candidate(TurnSchedule(), target, (source,), turn_cycles(target, shape, machine))
        for target in ([setting.layout] if setting.layout else setting.wanted)
        if can_turn_into(target, shape)
        for source in dict.fromkeys((*setting.offered[0], plainest_source(target, shape)))
        if sources_of(source, target, shape) is not None
    ]


def turn_cycles(target: Layout, shape: Shape, machine: Machine) -> float:
    """Each entry is taken to need a FILL of its own."""
    costs, ports = machine.costs, len(machine.ports)
    reading = SQUARE_ENTRIES * (machine.entry_read_cycles(False) + costs.fill_latency / 2)
    writing = SQUARE // LANES / costs.burst_words * machine.burst_write_cycles(costs.burst_words)
    each = max(reading / ports, writing / ports, (SQUARE_ENTRIES + 2) * costs.new_flit)
    selectors = len(machine.clusters) / ports * SELECTOR_ENTRIES * machine.entry_read_cycles(True)
    return costs.fence + selectors + each * target.elements(shape) / SQUARE
