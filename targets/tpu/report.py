"""A run's cycles and number range, in all and by layer of the user's model."""

import itertools
from collections.abc import Sequence

import attrs

from kohaku_ir.dialects.host import Prologue
from kohaku_ir.dialects.tensor import Constant
from kohaku_ir.module import Module
from kohaku_ir.runtime import summary
from kohaku_ir.runtime.packing import HEAVY_FLUSHING
from kohaku_ir.targets.tpu.codegen.program import Stage
from kohaku_ir.targets.tpu.sim.report import Report

_SMALL_PEAK = 1 / 16


@attrs.frozen
class Layer:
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
    module: Module, simulation: Report, stages: Sequence[Stage], scaled: Sequence[bool]
) -> RunReport:
    """Neighbouring calls of one origin make one layer."""
    layers, first = [], 0
    ends = (0, *simulation.round_ends)
    for (name, is_scaled), group in itertools.groupby(
        zip(stages, scaled, strict=True), lambda e: (e[0].invocation.origin, e[1])
    ):
        macs, last, loses = 0, first, False
        for stage, _ in group:
            start, last = last, last + len(stage.rounds)
            loses |= _loses_small_values(simulation, slice(start, last))
            needed = stage.invocation.call.macs
            macs += sum(simulation.round_macs[start:last]) if needed is None else needed
        own, cycles = slice(first, last), ends[last] - ends[first]
        busy = {resource: sum(by_round[own]) for resource, by_round in simulation.round_busy.items()}
        limit = max(busy, key=busy.__getitem__, default="")
        layers.append(
            Layer(
                name,
                cycles,
                macs,
                macs / max(1, cycles * simulation.machine.peak_macs),
                busy.get(limit, 0),
                limit,
                sum(simulation.round_saturated[own]),
                sum(simulation.round_flushed[own]),
                sum(simulation.round_nonzero[own]),
                max(simulation.round_peak[own], default=0.0),
                is_scaled,
                loses,
            )
        )
        first = last
    return RunReport(simulation, simulation.total_cycles, tuple(layers), host=_host_steps(module))
