"""Finds a schedule: the cost model ranks them all, and the target's cycle model judges the best few."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kohaku_ir.dialects import choreo
from kohaku_ir.formula import LANES
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.types import TensorType
from kohaku_ir.layouts import Flat
from kohaku_ir.layouts.convolution import Planes
from kohaku_ir.layouts.views import Quantised
from kohaku_ir.machine import Machine, resolve_machine
from kohaku_ir.manager.context import Context
from kohaku_ir.module import Module
from kohaku_ir.passes.choreo.order_dispatch import order_dispatch
from kohaku_ir.passes.lowering.gemm.costs import ranked
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, mappings_of
from kohaku_ir.passes.lowering.gemm.problems import Convolution, Matmul
from kohaku_ir.passes.lowering.gemm.schedule import Schedule
from kohaku_ir.passes.lowering.sections import direct_section, gemm_section, vector_section
from kohaku_ir.passes.lowering.streams import streamed_mappings
from kohaku_ir.passes.lowering.vector.ops import VectorOp
from kohaku_ir.runtime.compiler import make_target
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.garbage import without_collections
from kohaku_ir.support.integers import ceil_div

_TRIALS_PER_EFFORT = 6
_SWEEPS_PER_EFFORT = 1250
"""Trials of one problem stop once they have timed this many GEMMs. Direct ones cost more for each."""
_MOST_SWEEPS = 20_000
_FAST_MEMORY = 2
_WORTH_TIMING = 4000
"""Cycles below which the cost model's choice is taken as it is."""
_PROMISING = 1.3
_MAP_OVERHEAD = 1.15
_DIRECT_TILE = 6
"""GEMMs that take as long to generate as a core's work on one tile."""


class Choice(NamedTuple):
    cycles: float
    mapping: GemmMapping
    schedule: Schedule


@functools.lru_cache(maxsize=1024)
def best_schedule(
    problem: Matmul | Convolution,
    host_packed: tuple[bool, bool],
    planes: Planes | None,
    is_final: bool,
    machine: Machine,
    effort: int,
) -> Choice:
    """Only the host reads a contraction that `is_final`, so its tiles need not be whole words wide."""
    mappings = mappings_of(problem, host_packed, planes)
    choices = [
        Choice(cycles, mapping, schedule)
        for mapping in mappings
        for cycles, schedule in ranked(mapping, machine, 1 + effort, column_step=1 if is_final else 4)
    ]
    if not choices:
        raise KohakuError(f"no tile of this contraction fits the clusters of {machine.name!r}")

    def build(choice: Choice) -> choreo.Section:
        return gemm_section(choice.mapping, choice.schedule, machine)

    best = _best(choices, build, machine, effort)
    if not effort or machine.dram_latency <= _FAST_MEMORY or _sweeps(best) > _MOST_SWEEPS:
        return best
    # The cost model is less exact for slow memory, so the choice for fast memory gets a trial too.
    rival = best_schedule(
        problem, host_packed, planes, is_final, resolve_machine(machine, _FAST_MEMORY), effort
    )
    return best if rival.schedule == best.schedule else _fastest([best, rival], build, machine)


def best_direct_schedule(
    plain: Choice,
    mappings: Iterable[GemmMapping],
    job: VectorOp,
    contraction: Op,
    machine: Machine,
    effort: int,
) -> Choice | None:
    """A schedule that sends tiles straight to the job, with the cycles that it saves over `plain`."""
    ports = len({machine.port_of(core) for core in machine.cores})
    read = sum(source.value.tensor_type.size for source in job.sources) * machine.core_read_cycles
    apart = (
        plain.cycles
        + _MAP_OVERHEAD * (read + math.prod(job.shape) * machine.burst_write_cycles(1)) / LANES / ports
    )
    choices = [
        Choice(cycles, own, schedule)
        for mapping in mappings
        for own, epilogue in streamed_mappings(mapping, job, contraction, machine)
        for cycles, schedule in ranked(own, machine, 1 + effort, epilogue)
        if cycles < apart
    ]
    if not choices:
        return None
    best = _best(
        choices, lambda c: direct_section(c.mapping, c.schedule, job, contraction, machine), machine, effort
    )
    if effort and best.cycles > max(_WORTH_TIMING, apart / _MAP_OVERHEAD):
        apart = _timed(gemm_section(plain.mapping, plain.schedule, machine), machine)
        apart += _timed(vector_section(job, machine), machine)
    return best._replace(cycles=apart - best.cycles) if best.cycles < apart else None


def _best(
    choices: list[Choice], build: Callable[[Choice], choreo.Section], machine: Machine, effort: int
) -> Choice:
    choices = sorted(choices, key=lambda choice: choice.cycles)
    if not effort or choices[0].cycles < _WORTH_TIMING:
        return choices[0]
    trials: list[Choice] = []
    sweeps = 0
    for choice in _varied([choice for choice in choices if choice.cycles < _PROMISING * choices[0].cycles]):
        sweeps += _sweeps(choice)
        if len(trials) == _TRIALS_PER_EFFORT * effort or sweeps > _SWEEPS_PER_EFFORT * effort:
            break
        trials.append(choice)
    return choices[0] if len(trials) < 2 else _fastest(trials, build, machine)


def _fastest(trials: list[Choice], build: Callable[[Choice], choreo.Section], machine: Machine) -> Choice:
    timed = [choice._replace(cycles=_timed(build(choice), machine)) for choice in trials]
    return min(timed, key=lambda choice: choice.cycles)


def _sweeps(choice: Choice) -> int:
    """What a trial costs, in GEMMs."""
    mapping, schedule = choice.mapping, choice.schedule
    tiles = (
        math.prod(mapping.outer)
        * ceil_div(mapping.rows, schedule.gm)
        * ceil_div(mapping.columns, schedule.gn)
    )
    return tiles * (
        mapping.blocks // schedule.nk * sum(map(len, mapping.phases)) + _DIRECT_TILE * schedule.direct
    )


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


@without_collections()
def _timed(section: choreo.Section, machine: Machine) -> float:
    """The cycles of one call. Where its tensors lie hardly matters, so they take no room."""
    layouts = [Quantised(Flat(), "a") if param.dtype == "mxfp7" else Flat() for param in section.params]
    tensors = [choreo.Tensor(address=0, type=TensorType((0,), layout=layout)) for layout in layouts]
    module = Module([*tensors, section, choreo.Call(section, tuple(tensors))])
    order_dispatch(module, Context(module, machine))
    report = make_target("tpu", machine=machine).build(module).estimate()
    return float(report.total_cycles)
