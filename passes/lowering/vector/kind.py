"""The fusion that runs on the vector cores."""

import math
from collections.abc import Sequence

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.ir.layout import Layout
from kohaku_ir.machine import Machine
from kohaku_ir.machine.hardware import FITTED_CORES, with_cores
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.layouts import (
    LaneAxes,
    as_stored,
    broadcast_lanes,
    compact,
    is_regular,
    lane_axes,
    used_words,
)
from kohaku_ir.passes.lowering.interface import Intake, Kind, Receiver, Sender, Setting, Source
from kohaku_ir.passes.lowering.vector.bodies import anchor_op, check_body, is_relayout, walked_shape
from kohaku_ir.passes.lowering.vector.intakes import intake_of, takes_tiles
from kohaku_ir.passes.lowering.vector.ops import VectorOp
from kohaku_ir.passes.lowering.vector.options import main_operands, options
from kohaku_ir.passes.lowering.vector.padding import add_padding
from kohaku_ir.passes.lowering.vector.programs import VectorPrograms
from kohaku_ir.passes.lowering.vector.results import further_layouts
from kohaku_ir.passes.lowering.vector.schedule import VectorSchedule
from kohaku_ir.passes.lowering.vector.tiles import TilePrograms
from kohaku_ir.passes.lowering.vector.tracing import vector_op_of

_SHUFFLE_SHARE = 0.1
"""The least that moving the elements of a word to other rows, or other columns, adds to reading it."""
_WORTH_MORE_CORES = 0.8
"""The share of its cycles to which further cores must cut a fusion. Each costs the host time."""


class Vector(Kind):
    def candidates(self, fusion: plan.Fusion, setting: Setting, machine: Machine) -> list[Candidate]:
        check_body(fusion)
        found = []
        for lanes, layout, operands in options(fusion, setting):
            schedule = setting.schedule or self._schedule(lanes)
            found.append(Candidate(schedule, layout, operands, self._write_cycles(fusion, layout, machine)))
        return found

    def preferred(self, fusion: plan.Fusion, operand: int) -> list[Layout]:
        anchor, shape = anchor_op(fusion), fusion.inputs[operand].shape
        if operand not in main_operands(fusion) or len(shape) != len(walked_shape(fusion)):
            return []
        if isinstance(anchor, tensor.Reduction):
            return [compact(shape), compact(shape, anchor.axes)]
        return [compact(shape, anchor.gathered_axes)] if anchor.gathered_axes else []

    def read_cycles(
        self, fusion: plan.Fusion, candidate: Candidate, operand: int, layout: Layout, machine: Machine
    ) -> float:
        assert isinstance(candidate.schedule, VectorSchedule)
        (layout, shape), walked = as_stored(layout, fusion.inputs[operand].shape), walked_shape(fusion)
        each = machine.core_word_cycles()[0] / machine.core_ports
        if not is_regular(layout, shape):
            return math.prod(shape) * each if is_relayout(fusion) else math.inf
        if isinstance(anchor_op(fusion), tensor.Gather):
            return used_words(candidate.layout, walked) * each
        wanted = broadcast_lanes(candidate.schedule.lanes, len(walked), shape)
        shuffles = sum(
            given not in (own, None) for given, own in zip(lane_axes(layout, shape), wanted, strict=True)
        )
        return used_words(layout, shape) * each * (1 + _SHUFFLE_SHARE * shuffles)

    def cycles(self, fusion: plan.Fusion, candidate: Candidate, machine: Machine) -> float:
        vector_op = vector_op_of(fusion, candidate)
        return VectorPrograms(SectionBuilder(), vector_op, _useful_part(vector_op, machine)).cycles()

    def emit(
        self, section: SectionBuilder, fusion: plan.Fusion, candidate: Candidate, machine: Machine
    ) -> Sequence[Source]:
        vector_op = vector_op_of(fusion, candidate)
        cores = VectorPrograms(section, vector_op, _useful_part(vector_op, machine))
        cores.write_shares(
            [*cores.plans, *add_padding(section, cores, vector_op, machine)],
            machine.cores_by_turns[: len(cores.machine.cores)],
        )
        return [source.value for source in vector_op.sources]

    def can_receive(self, fusion: plan.Fusion, operand: int) -> bool:
        return takes_tiles(fusion, fusion.arguments[operand])

    def intake(
        self, fusion: plan.Fusion, candidate: Candidate, operand: int, machine: Machine
    ) -> Intake | None:
        return intake_of(vector_op_of(fusion, candidate), fusion.arguments[operand], machine)

    def receiver(
        self,
        section: SectionBuilder,
        fusion: plan.Fusion,
        candidate: Candidate,
        operand: int,
        sender: Sender,
        depth: int,
        machine: Machine,
    ) -> Receiver:
        return TilePrograms(
            section, vector_op_of(fusion, candidate), fusion.arguments[operand], sender, depth, machine
        )

    def _schedule(self, lanes: LaneAxes) -> VectorSchedule:
        return VectorSchedule(lanes)

    def _write_cycles(self, fusion: plan.Fusion, layout: Layout, machine: Machine) -> float:
        words = sum(used_words(*as_stored(each, fusion.shape)) for each in (layout, *further_layouts(fusion)))
        return words * machine.core_word_cycles()[1] / machine.core_ports


def _useful_part(vector_op: VectorOp, machine: Machine) -> Machine:
    """The machine with as many of its cores as help."""
    if len(machine.cores) <= FITTED_CORES:
        return machine
    best, least, count = machine, math.inf, FITTED_CORES
    while count < 2 * len(machine.cores):
        part = with_cores(machine, count)
        cycles = VectorPrograms(SectionBuilder(), vector_op, part).cycles()
        if cycles < _WORTH_MORE_CORES * least:
            best, least = part, cycles
        count *= 2
    return best
