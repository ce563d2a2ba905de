"""The section that computes a laid-out value."""

from collections.abc import Hashable

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.ir.op import Op
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, mapping_for
from kohaku_ir.passes.lowering.gemm.problems import CONTRACTIONS, operands_of, problem_of
from kohaku_ir.passes.lowering.gemm.programs import GemmPrograms
from kohaku_ir.passes.lowering.gemm.schedule import Schedule, Scheduled
from kohaku_ir.passes.lowering.streams import write_direct
from kohaku_ir.passes.lowering.vector.moves import moves_of, write_moves
from kohaku_ir.passes.lowering.vector.ops import VectorOp, anchor_op, is_inline, layout_of, vector_op_of
from kohaku_ir.passes.lowering.vector.padding import add_padding, padding_of
from kohaku_ir.passes.lowering.vector.programs import VectorPrograms


def schedule_of(op: Op) -> Schedule | None:
    layout = op.tensor_type.layout
    return layout.schedule if isinstance(layout, Scheduled) and isinstance(op, CONTRACTIONS) else None


def is_direct(op: Op) -> bool:
    schedule = schedule_of(op)
    return schedule is not None and schedule.direct


def contraction_in(op: Op) -> Op | None:
    """The value itself if it is a contraction, or one that drains straight into it."""
    return op if isinstance(op, CONTRACTIONS) else next(filter(is_direct, anchor_op(op).operands), None)


def signature(op: Op) -> tuple[Hashable, list[Op]]:
    """A key that is equal for values with equal sections, and the stored values that the section reads."""
    members, key = [op], []
    stored: dict[Op, int] = {}
    for member in members:
        operands = operands_of(member) if isinstance(member, CONTRACTIONS) else member.operands
        uses: list[Hashable] = []
        for value in operands:
            if is_inline(value) or is_direct(value):
                if value not in members:
                    members.append(value)
                uses.append(("member", members.index(value)))
            else:
                uses.append((stored.setdefault(value, len(stored)), value.type))
        fields = problem_of(member) if isinstance(member, CONTRACTIONS) else tuple(member.attributes.items())
        key.append((member.name, fields, member.type, tuple(uses)))
    return tuple(key), list(stored)


def mapping_of(op: Op) -> GemmMapping:
    layout = layout_of(op)
    assert isinstance(layout, Scheduled)
    return mapping_for(layout.schedule, problem_of(op), layout.a, layout.b)


def section_of(op: Op, machine: Machine) -> tuple[choreo.Section, list[Op]]:
    """The section, and the values that its parameters stand for. The op itself is the last."""
    schedule = schedule_of(op)
    if schedule is not None:
        return gemm_section(mapping_of(op), schedule, machine), [*operands_of(op), op]
    vector_op = vector_op_of(op)
    values = [source.value for source in vector_op.sources]
    for contraction in values:
        schedule = schedule_of(contraction)
        if schedule is not None and schedule.direct:
            section = direct_section(mapping_of(contraction), schedule, vector_op, contraction, machine)
            return section, [
                *operands_of(contraction),
                *(value for value in values if value is not contraction),
                op,
            ]
    return vector_section(vector_op, machine), [*values, op]


def gemm_section(mapping: GemmMapping, schedule: Schedule, machine: Machine) -> choreo.Section:
    section = SectionBuilder()
    GemmPrograms(section, mapping, schedule, machine).write()
    return section.finish()


def vector_section(vector_op: VectorOp, machine: Machine) -> choreo.Section:
    section, moves = SectionBuilder(), moves_of(vector_op, machine)
    if moves is not None:
        params = [section.declare(choreo.Param()) for _ in (*vector_op.sources, vector_op.op)]
        write_moves(section, params, moves + padding_of(vector_op))
        return section.finish()
    cores = VectorPrograms(section, vector_op, machine)
    cores.write_shares([*cores.plans, *add_padding(section, cores, vector_op, machine)], cores.core_order())
    return section.finish()


def direct_section(
    mapping: GemmMapping, schedule: Schedule, vector_op: VectorOp, contraction: Op, machine: Machine
) -> choreo.Section:
    section = SectionBuilder()
    write_direct(section, mapping, schedule, vector_op, contraction, machine)
    return section.finish()
