"""The section that computes a laid-out value."""

from collections.abc import Hashable

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.ir.op import Op
from kohaku_ir.machine import Machine
from kohaku_ir.passes.maps.jobs import Job, core_of, is_inline, job_of, layout_of
from kohaku_ir.passes.maps.moves import moves_of, write_moves
from kohaku_ir.passes.maps.padding import add_padding, padding_of
from kohaku_ir.passes.maps.programs import MapPrograms
from kohaku_ir.passes.products.direct import write_direct
from kohaku_ir.passes.products.forms import Form, form_for
from kohaku_ir.passes.products.problems import PRODUCTS, operands_of, problem_of
from kohaku_ir.passes.products.programs import ProductPrograms
from kohaku_ir.passes.products.schedule import Schedule, Scheduled


def schedule_of(op: Op) -> Schedule | None:
    layout = op.tensor_type.layout
    return layout.schedule if isinstance(layout, Scheduled) and isinstance(op, PRODUCTS) else None


def is_direct(op: Op) -> bool:
    schedule = schedule_of(op)
    return schedule is not None and schedule.direct


def product_in(op: Op) -> Op | None:
    """The product that the job of a value computes: the value itself, or one that drains straight into it."""
    return op if isinstance(op, PRODUCTS) else next(filter(is_direct, core_of(op).operands), None)


def signature(op: Op) -> tuple[Hashable, list[Op]]:
    """A key that is equal for values with equal sections, and the stored values that the section reads."""
    members, key = [op], []
    stored: dict[Op, int] = {}
    for member in members:
        operands = operands_of(member) if isinstance(member, PRODUCTS) else member.operands
        uses: list[Hashable] = []
        for value in operands:
            if is_inline(value) or is_direct(value):
                members += [value] * (value not in members)
                uses.append(("member", members.index(value)))
            else:
                uses.append((stored.setdefault(value, len(stored)), value.type))
        fields = problem_of(member) if isinstance(member, PRODUCTS) else tuple(member.attributes.items())
        key.append((member.name, fields, member.type, tuple(uses)))
    return tuple(key), list(stored)


def form_of(op: Op) -> Form:
    layout = layout_of(op)
    assert isinstance(layout, Scheduled)
    return form_for(layout.schedule, problem_of(op), layout.a, layout.b)


def section_of(op: Op, machine: Machine) -> tuple[choreo.Section, list[Op]]:
    """The section, and the values that its parameters stand for. The op itself is the last."""
    schedule = schedule_of(op)
    if schedule is not None:
        return product_section(form_of(op), schedule, machine), [*operands_of(op), op]
    job = job_of(op)
    values = [source.value for source in job.sources]
    for product in values:
        schedule = schedule_of(product)
        if schedule is not None and schedule.direct:
            section = direct_section(form_of(product), schedule, job, product, machine)
            return section, [*operands_of(product), *(value for value in values if value is not product), op]
    return map_section(job, machine), [*values, op]


def product_section(form: Form, schedule: Schedule, machine: Machine) -> choreo.Section:
    section = SectionBuilder()
    ProductPrograms(section, form, schedule, machine).write()
    return section.finish()


def map_section(job: Job, machine: Machine) -> choreo.Section:
    section, moves = SectionBuilder(), moves_of(job, machine)
    if moves is not None:
        params = [section.declare(choreo.Param()) for _ in (*job.sources, job.op)]
        write_moves(section, params, moves + padding_of(job))
        return section.finish()
    cores = MapPrograms(section, job, machine)
    cores.write_shares([*cores.plans, *add_padding(section, cores, job, machine)], cores.core_order())
    return section.finish()


def direct_section(form: Form, schedule: Schedule, job: Job, product: Op, machine: Machine) -> choreo.Section:
    section = SectionBuilder()
    write_direct(section, form, schedule, job, product, machine)
    return section.finish()
