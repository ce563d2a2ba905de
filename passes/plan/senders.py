"""The layouts in which a gemm could read its stored operands while it feeds a stream."""

from collections.abc import Mapping

import attrs

from kohaku_ir.dialects import plan
from kohaku_ir.formula import LANES
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.host_values import is_host_packed
from kohaku_ir.passes.analysis.layouts import compact
from kohaku_ir.passes.lowering.interface import Intake, Setting
from kohaku_ir.passes.lowering.kinds import KINDS
from kohaku_ir.passes.plan.twins import Twins

_MOST_OWN = 3
Layouts = tuple[Layout | None, ...]


def stored_layouts(fusion: Op, candidate: Candidate) -> Layouts:
    """None for an operand that the host packs."""
    layouts = zip(fusion.operands, candidate.operand_layouts, strict=True)
    return tuple(None if is_host_packed(value) else layout for value, layout in layouts)


def sending_choices(
    twins: Twins, written: Mapping[int, Candidate], machine: Machine
) -> dict[int, list[Candidate]]:
    """By class: the candidate that is `written` to memory, with other layouts for its operands and no cycles.

    They are those of its own best schedules, and those in which other senders read the same values.
    """
    senders = {
        number: op
        for number, op in twins.first.items()
        if op in twins.senders and isinstance(op, plan.Fusion)
    }
    intakes = {number: _likely_intake(op, written[number].layout, machine) for number, op in senders.items()}
    own = {number: _best_layouts(op, intakes[number], machine) for number, op in senders.items()}
    found = {}
    for number, op in senders.items():
        options = list(own[number])
        rivals = dict.fromkeys(user for value in op.inputs for user in value.users if user in twins.senders)
        for rival in rivals if options else ():
            for layouts in own[twins.classes[rival]]:
                shared = dict(zip(rival.operands, layouts, strict=True))
                options += _adapted(op, intakes[number], tuple(map(shared.get, op.inputs)), machine)[:1]
        found[number] = [
            attrs.evolve(written[number], operand_layouts=each, cycles=0) for each in dict.fromkeys(options)
        ]
    return found


def _best_layouts(producer: plan.Fusion, intake: Intake | None, machine: Machine) -> list[Layouts]:
    """Tiles of whole words both ways suit any layout that the consumer may come to write."""
    found = _adapted(producer, intake, (), machine)[:_MOST_OWN]
    return list(dict.fromkeys(found + _adapted(producer, intake, (), machine, LANES)[:1]))


def _adapted(
    producer: plan.Fusion, intake: Intake | None, given: Layouts, machine: Machine, rows: int = 1
) -> list[Layouts]:
    """Those of its schedules that have the layouts given and a multiple of so many rows, the best first."""
    if intake is None:
        return []
    if intake.units:
        intake = intake._replace(units=(*intake.units[:-2], max(rows, intake.units[-2]), intake.units[-1]))
    candidates = KINDS[producer.kind].sending_candidates(producer, given, intake, machine)
    return list(dict.fromkeys(stored_layouts(producer, each) for each in candidates))


def _likely_intake(producer: plan.Fusion, layout: Layout, machine: Machine) -> Intake | None:
    """With the consumer's other tensors in their most usual layouts."""
    (consumer,) = producer.users
    assert isinstance(consumer, plan.Fusion)
    kind, operand = KINDS[consumer.kind], consumer.inputs.index(producer)
    likely = [
        layout if value is producer else None if is_host_packed(value) else compact(value.shape)
        for value in consumer.inputs
    ]
    setting = Setting(
        tuple((each,) if each else () for each in likely), (compact(consumer.shape),), consumer.schedule
    )
    for candidate in kind.candidates(consumer, setting, machine):
        if candidate.operand_layouts[operand] is None:
            layouts = tuple(
                needed or given for needed, given in zip(candidate.operand_layouts, likely, strict=True)
            )
            return kind.intake(consumer, attrs.evolve(candidate, operand_layouts=layouts), operand, machine)
    return None
