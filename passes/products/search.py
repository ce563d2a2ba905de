"""Finds a schedule: the cost model ranks them all, and the target's cycle model judges the best few."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kohaku_ir.compiler import make_target
from kohaku_ir.dialects import choreo
from kohaku_ir.errors import KohakuError
from kohaku_ir.ir.module import Module
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.types import TensorType
from kohaku_ir.layouts import Flat, Planes, Quantised
from kohaku_ir.machine import Machine
from kohaku_ir.manager.context import Context
from kohaku_ir.passes.maps.jobs import Job
from kohaku_ir.passes.order_dispatch import order_dispatch
from kohaku_ir.passes.products.costs import ranked
from kohaku_ir.passes.products.direct import epilogue_of
from kohaku_ir.passes.products.forms import Form, forms_of
from kohaku_ir.passes.products.problems import Convolution, Matmul
from kohaku_ir.passes.products.schedule import Schedule
from kohaku_ir.passes.sections import direct_section, map_section, product_section

_TRIALS_PER_EFFORT = 6
_SWEEPS_PER_EFFORT = 6000
"""Trials of one problem stop once they have timed this many GEMMs."""
_WORTH_TIMING = 4000
"""Cycles below which the cost model's choice is taken as it is."""
_PROMISING = 1.3


class Choice(NamedTuple):
    cycles: float
    form: Form
    schedule: Schedule


@functools.lru_cache(maxsize=1024)
def best_schedule(
    problem: Matmul | Convolution,
    hosted: tuple[bool, bool],
    planes: Planes | None,
    machine: Machine,
    effort: int,
) -> Choice:
    forms = forms_of(problem, hosted, planes)
    choices = [
        Choice(cycles, form, schedule)
        for form in forms
        for cycles, schedule in ranked(form, machine, 1 + effort)
    ]
    if not choices:
        raise KohakuError(f"no tile of this product fits the clusters of {machine.name!r}")
    return _best(
        choices, lambda choice: product_section(choice.form, choice.schedule, machine), machine, effort
    )


def best_direct_schedule(
    plain: Choice, forms: Iterable[Form], job: Job, product: Op, machine: Machine, effort: int
) -> Choice:
    """A schedule that sends tiles straight to the job, or `plain` if going through memory is as fast."""
    choices = []
    for form in forms:
        epilogue = epilogue_of(form, job, product, machine)
        if epilogue is not None:
            choices += [
                Choice(cycles, form, found) for cycles, found in ranked(form, machine, 1 + effort, epilogue)
            ]
    ports = len({machine.port_of(core) for core in machine.cores})
    moved = sum(source.value.tensor_type.size for source in job.sources) * machine.core_read_cycles
    apart = plain.cycles + (moved + math.prod(job.shape) * machine.burst_write_cycles(1)) / 16 / ports * 1.15
    choices = [choice for choice in choices if choice.cycles < _PROMISING * apart]
    if not choices:
        return plain
    best = _best(
        choices, lambda c: direct_section(c.form, c.schedule, job, product, machine), machine, effort
    )
    if effort and best.cycles > _WORTH_TIMING:
        apart = plain.cycles + _timed(map_section(job, machine), machine)
    return best if best.cycles < apart else plain


def _best(
    choices: list[Choice], build: Callable[[Choice], choreo.Section], machine: Machine, effort: int
) -> Choice:
    choices = sorted(choices, key=lambda choice: choice.cycles)
    if not effort or choices[0].cycles < _WORTH_TIMING:
        return choices[0]
    timed, sweeps = [], 0
    for choice in _varied([choice for choice in choices if choice.cycles < _PROMISING * choices[0].cycles]):
        form, schedule = choice.form, choice.schedule
        tiles = math.prod(form.outer) * -(-form.rows // schedule.gm) * -(-form.columns // schedule.gn)
        sweeps += tiles * form.blocks // schedule.nk * sum(map(len, form.phases))
        if len(timed) == _TRIALS_PER_EFFORT * effort or sweeps > _SWEEPS_PER_EFFORT * effort:
            break
        timed.append(choice._replace(cycles=_timed(build(choice), machine)))
    return min(timed, key=lambda choice: choice.cycles, default=choices[0])


def _varied(choices: list[Choice]) -> list[Choice]:
    """The cost model errs alike on like schedules, so each one handicaps the later ones of its kind."""
    seen: dict[object, int] = {}
    handicapped = []
    for choice in choices:
        schedule = choice.schedule
        kind = (schedule.form, schedule.resident, schedule.workers, schedule.reach)
        seen[kind] = seen.get(kind, 0) + 1
        handicapped.append((choice.cycles * (1 + 0.03 * seen[kind]), choice))
    return [choice for _, choice in sorted(handicapped, key=lambda entry: entry[0])]


def _timed(section: choreo.Section, machine: Machine) -> float:
    """The cycles of one call. Where its tensors lie hardly matters, so they take no room."""
    layouts = [Quantised(Flat(), "a") if param.dtype == "mxfp7" else Flat() for param in section.params]
    tensors = [choreo.Tensor(address=0, type=TensorType((0,), layout=layout)) for layout in layouts]
    module = Module([*tensors, section, choreo.Call(section, tuple(tensors))])
    order_dispatch(module, Context(module, machine))
    report = make_target("tpu", machine=machine).build(module).estimate()
    return float(report.total_cycles)
