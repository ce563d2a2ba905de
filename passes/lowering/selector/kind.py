"""The candidates of a gate on the clusters."""

import itertools

from kohaku_ir.dialects import plan
from kohaku_ir.ir.layout import Layout
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.layouts import used_words
from kohaku_ir.passes.lowering.gemm.geometry import bands_for
from kohaku_ir.passes.lowering.gemm.problems import identity
from kohaku_ir.passes.lowering.interface import Setting
from kohaku_ir.passes.lowering.selector.entries import is_target
from kohaku_ir.passes.lowering.selector.schedule import SelectorSchedule, can_read, gate_of

_ENTRIES = 20
"""A port holds about so many, so that the next FILL need not wait behind them."""
_ENTRY_WORDS = 8


def selector_candidates(fusion: plan.Fusion, setting: Setting, machine: Machine) -> list[Candidate]:
    """For each layout that would suit a user, and for the plainest one that clusters can write."""
    gate, shape = gate_of(fusion), fusion.shape
    if gate is None or not isinstance(setting.schedule, SelectorSchedule | None):
        return []
    targets: list[Layout] = (
        [setting.layout] if setting.layout else [*setting.wanted, bands_for(identity(shape), ())]
    )
    sources = [
        [layout for layout in offered if can_read(gate, argument, layout)]
        for argument, offered in zip(fusion.arguments, setting.offered, strict=True)
    ]
    each = len(gate.operands) * machine.entry_read_cycles(False) / _ENTRY_WORDS / len(machine.ports)
    schedule = setting.schedule or SelectorSchedule(_ENTRIES)
    return [
        Candidate(schedule, target, layouts, machine.costs.fence + each * used_words(target, shape))
        for target in dict.fromkeys(targets)
        if is_target(target, shape)
        for layouts in itertools.product(*sources)
    ]
