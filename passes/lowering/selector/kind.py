"""The candidates of a gate on the clusters."""

import itertools
from collections.abc import Sequence

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.gating import Gate
from kohaku_ir.ir.layout import Layout
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.layouts import used_words
from kohaku_ir.passes.lowering.gemm.geometry import bands_for
from kohaku_ir.passes.lowering.gemm.problems import identity
from kohaku_ir.passes.lowering.interface import Setting
from kohaku_ir.passes.lowering.selector.entries import is_target, reading_guess
from kohaku_ir.passes.lowering.selector.pages import LONGEST_STRIDE, WORDS
from kohaku_ir.passes.lowering.selector.schedule import SelectorSchedule, can_read, gate_of

_ENTRIES = 20
"""A port holds about so many, so that the next FILL need not wait behind them."""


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
    schedule = setting.schedule or SelectorSchedule(_ENTRIES)
    return [
        Candidate(schedule, target, layouts, _guess(fusion, gate, target, layouts, machine))
        for target in dict.fromkeys(targets)
        if is_target(target, shape)
        for layouts in itertools.product(*sources)
    ]


def _guess(
    fusion: plan.Fusion, gate: Gate, target: Layout, layouts: Sequence[Layout], machine: Machine
) -> float:
    """For each entry of the result, the time of a port or of a cluster's sweeps, whichever is the limit."""
    read, reading, sweeps = dict(zip(fusion.arguments, layouts, strict=True)), 0.0, 0.0
    for gemms, operand in enumerate(gate.operands, 1):
        assert isinstance(operand, plan.Argument)
        terms, stride = reading_guess(read[operand], target, fusion.shape)
        fills = machine.costs.fill_latency / 2 if stride > LONGEST_STRIDE else 0
        reading += terms * (machine.entry_read_cycles(False) + fills)
        sweeps += gemms * terms * WORDS * (1 if fills else stride)
    each = max(reading / len(machine.ports), sweeps / len(machine.clusters))
    return machine.costs.fence + each * used_words(target, fusion.shape) / WORDS
