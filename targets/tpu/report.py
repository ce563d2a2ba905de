"""A run's cycles and number range, in all, by layer of the user's model and by fusion."""

import functools
from collections import Counter
from collections.abc import Sequence

import attrs

from kohaku_ir.dialects.host import Prologue
from kohaku_ir.dialects.tensor import Constant
from kohaku_ir.ir.origins import PARTS, part_of
from kohaku_ir.machine import Machine
from kohaku_ir.module import Module
from kohaku_ir.runtime import summary
from kohaku_ir.runtime.arguments import Values, trip_rounds
from kohaku_ir.runtime.packing import HEAVY_FLUSHING
from kohaku_ir.targets.tpu.codegen.program import Stage
from kohaku_ir.targets.tpu.profile import Fusion, busiest, fusions_of, resource_kind, words_moved
from kohaku_ir.targets.tpu.sim.report import Report
from kohaku_ir.targets.tpu.sites import site_names

_SMALL_PEAK = 1 / 16


@attrs.frozen
class Layer:
    """All the calls of one origin, wherever they stand in the run."""

    name: str
    cycles: int
    macs: int
    """Those that the model needs. Padding and waste are left out."""
    share_of_peak: float
    bound: int
    """The cycles for which `limit` is busy: no order of this work could take fewer."""
    limit: str
    """The busiest resource."""
    saturated: int
    flushed: int
    nonzero: int
    peak: float
    """The greatest magnitude that it wrote, with the scale."""
    scaled: bool
    """Its results are linear in the inputs that the host scales."""
    loses_small_values: bool
    """One of its calls flushed many results and has no large ones, beside which they would not matter."""
    fusions: tuple[Fusion, ...] = attrs.field(default=(), repr=False)

    @property
    def words(self) -> int:
        return sum(fusion.words for fusion in self.fusions)


@attrs.frozen
class HostStep:
    """An op that the host computes before the run."""

    op: str
    layer: str
    elements: int


@attrs.frozen
class RunReport:
    simulation: Report = attrs.field(repr=False)
    """The simulator's own account, round by round."""
    total_cycles: int
    layers: tuple[Layer, ...] = attrs.field(repr=False)
    scale: float = 1.0
    """The power of two by which the host multiplied the gradient inputs."""
    reruns: int = 0
    """Earlier runs at other scales, which saturated or flushed. Their cycles are not counted."""
    host: tuple[HostStep, ...] = attrs.field(default=(), repr=False)
    """What the host computed besides packing. It takes no cycles of the machine."""
    calls: tuple[Layer, ...] = attrs.field(default=(), repr=False)
    """Each call as a layer of its own, in the order of the run."""

    @property
    def fusions(self) -> tuple[Fusion, ...]:
        """In the order of the run. Their cycles add up to `total_cycles`."""
        return tuple(fusion for call in self.calls for fusion in call.fusions)

    @property
    def sites(self) -> dict[str, str]:
        """The name in tables and diagrams of each resource, which `simulation` knows by its coordinates."""
        return site_names(self.simulation.machine)

    @property
    def busy(self) -> dict[str, int]:
        """The cycles for which each resource works."""
        sites = self.sites
        return {sites[resource]: cycles for resource, cycles in self.simulation.busy.items()}

    @property
    def limit(self) -> str:
        """The busiest resource of the whole run."""
        return busiest(self.busy, self.total_cycles)[0]

    @property
    def bound(self) -> int:
        """The cycles for which `limit` is busy."""
        return busiest(self.busy, self.total_cycles)[1]

    @property
    def limits(self) -> dict[str, int]:
        """The cycles of the fusions that each kind of resource limits, the most first."""
        cycles: Counter[str] = Counter()
        for call in self.calls:
            cycles[resource_kind(call.limit)] += call.cycles
        return dict(cycles.most_common())

    @property
    def parts(self) -> dict[str, int]:
        """The cycles of the "forward" pass, the "backward" pass and the optimizer's "update"."""
        cycles = dict.fromkeys(PARTS, 0)
        for layer in self.layers:
            cycles[part_of(layer.name)] += layer.cycles
        return cycles

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)

    @property
    def share_of_peak(self) -> float:
        return self.macs / max(1, self.total_cycles * self.simulation.machine.peak_macs)

    @property
    def extrapolated(self) -> bool:
        """Whether the cycle model was never compared with the RTL on this machine."""
        return self.simulation.machine.extrapolated

    @property
    def rounds(self) -> int:
        return self.simulation.rounds

    @property
    def host_waits(self) -> int:
        return self.simulation.host_waits

    @property
    def instructions(self) -> int:
        return self.simulation.instructions

    @property
    def crossings(self) -> int:
        return self.simulation.crossings

    @property
    def saturated(self) -> int:
        return self.simulation.saturated

    @property
    def flushed(self) -> int:
        return self.simulation.flushed

    def __str__(self) -> str:
        return summary.as_text(self)

    def _repr_html_(self) -> str:
        return summary.as_html(self)


def _loses_small_values(simulation: Report, rounds: slice) -> bool:
    flushed, kept = sum(simulation.round_flushed[rounds]), sum(simulation.round_nonzero[rounds])
    return flushed > HEAVY_FLUSHING * (flushed + kept) and max(simulation.round_peak[rounds]) < _SMALL_PEAK


def _host_steps(module: Module) -> tuple[HostStep, ...]:
    ops = [op for prologue in module.body if isinstance(prologue, Prologue) for op in prologue.ops]
    return tuple(
        HostStep(op.name, op.origin, op.tensor_type.size)
        for op in ops
        if not (op.is_view or isinstance(op, Constant))
    )


def report_of(
    module: Module,
    simulation: Report,
    stages: Sequence[Stage],
    scaled: Sequence[bool],
    values: Values | None = None,
) -> RunReport:
    """`values` gives the counts of trips. Without it they run their most, as in an estimate."""
    calls: list[Layer] = []
    by_layer: dict[str, list[tuple[Layer, Counter[str]]]] = {}
    first, ends, sites = 0, (0, *simulation.round_ends), site_names(simulation.machine)
    trips_of = functools.cache(lambda section: section.trips)
    words_of = functools.cache(lambda section, trips: words_moved(section, dict(trips)))
    for stage, is_scaled in zip(stages, scaled, strict=True):
        call, last = stage.invocation, first + len(stage.rounds)
        own, cycles = slice(first, last), ends[last] - ends[first]
        macs = sum(simulation.round_macs[own]) if call.call.macs is None else call.call.macs
        busy = Counter({sites[name]: sum(by_round[own]) for name, by_round in simulation.round_busy.items()})
        limit, bound = busiest(busy, cycles)
        trips = tuple((trip, trip_rounds(trip, call, values or {})) for trip in trips_of(call.section))
        calls.append(
            Layer(
                call.origin,
                cycles,
                macs,
                macs / max(1, cycles * simulation.machine.peak_macs),
                bound,
                limit,
                sum(simulation.round_saturated[own]),
                sum(simulation.round_flushed[own]),
                sum(simulation.round_nonzero[own]),
                max(simulation.round_peak[own], default=0.0),
                is_scaled,
                _loses_small_values(simulation, own),
                fusions_of(call, len(calls), cycles, macs, busy, words_of(call.section, trips)),
            )
        )
        by_layer.setdefault(call.origin, []).append((calls[-1], busy))
        first = last
    layers = tuple(_joined(parts, simulation.machine) for parts in by_layer.values())
    return RunReport(
        simulation, simulation.total_cycles, layers, host=_host_steps(module), calls=tuple(calls)
    )


def _joined(parts: Sequence[tuple[Layer, Counter[str]]], machine: Machine) -> Layer:
    """One layer from its calls, each with the busy cycles of every resource."""
    calls = [call for call, _ in parts]
    if len(calls) == 1:
        return calls[0]
    busy: Counter[str] = Counter()
    for _, each in parts:
        busy.update(each)
    cycles, macs = sum(call.cycles for call in calls), sum(call.macs for call in calls)
    limit, bound = busiest(busy, cycles)
    return Layer(
        calls[0].name,
        cycles,
        macs,
        macs / max(1, cycles * machine.peak_macs),
        bound,
        limit,
        sum(call.saturated for call in calls),
        sum(call.flushed for call in calls),
        sum(call.nonzero for call in calls),
        max(call.peak for call in calls),
        any(call.scaled for call in calls),
        any(call.loses_small_values for call in calls),
        tuple(fusion for call in calls for fusion in call.fusions),
    )
