"""The fusion that only moves elements, or drops some. The mover, the clusters or the cores run it."""

from collections.abc import Sequence

from kohaku_ir.dialects import choreo, phase, plan, tensor
from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.dialects.plan.editing import fill
from kohaku_ir.dialects.relayout import Relayout
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.layouts import LaneAxes, broadcast_lanes, is_regular, lane_axes, used_words
from kohaku_ir.passes.lowering.interface import Setting, Source
from kohaku_ir.passes.lowering.selector.kind import selector_candidates
from kohaku_ir.passes.lowering.selector.programs import SelectorPrograms
from kohaku_ir.passes.lowering.selector.schedule import SelectorSchedule
from kohaku_ir.passes.lowering.turn.entries import can_turn_into, plainest_source
from kohaku_ir.passes.lowering.turn.kind import TurnSchedule, turn_candidates, turn_cycles
from kohaku_ir.passes.lowering.turn.programs import write_turns
from kohaku_ir.passes.lowering.vector.kind import Vector
from kohaku_ir.passes.lowering.vector.moves import Move, move_cycles, moves_of, write_moves
from kohaku_ir.passes.lowering.vector.padding import padding_of
from kohaku_ir.passes.lowering.vector.schedule import CopySchedule
from kohaku_ir.passes.lowering.vector.tracing import vector_op_of


class Copy(Vector):
    def candidates(self, fusion: plan.Fusion, setting: Setting, machine: Machine) -> list[Candidate]:
        on_clusters = selector_candidates(fusion, setting, machine) + turn_candidates(
            fusion, setting, machine
        )
        if isinstance(setting.schedule, SelectorSchedule | TurnSchedule):
            return on_clusters
        return super().candidates(fusion, setting, machine) + on_clusters

    def wishes(self, fusion: plan.Fusion, operand: int, wanted: Sequence[Layout]) -> list[Layout]:
        if not isinstance(fusion.root, phase.Turn):
            return super().wishes(fusion, operand, wanted)
        return [plainest_source(each, fusion.shape) for each in wanted if can_turn_into(each, fusion.shape)]

    def read_cycles(
        self, fusion: plan.Fusion, candidate: Candidate, operand: int, layout: Layout, machine: Machine
    ) -> float:
        if not isinstance(candidate.schedule, CopySchedule):
            return 0
        if not _only_moves(fusion):
            return super().read_cycles(fusion, candidate, operand, layout, machine)
        shape, schedule = fusion.inputs[operand].shape, candidate.schedule
        wanted = broadcast_lanes(schedule.lanes, len(fusion.shape), shape)
        if (
            machine.mover
            and schedule.mover
            and is_regular(layout, shape)
            and lane_axes(layout, shape) == wanted
        ):
            return 0
        written = super()._write_cycles(fusion, candidate.layout, machine) / len(fusion.inputs)
        return written + super().read_cycles(fusion, candidate, operand, layout, machine)

    def guess(self, fusion: plan.Fusion, candidate: Candidate, machine: Machine) -> float:
        """A quick guess at all the cycles of a relayout."""
        (source,) = candidate.operand_layouts
        assert source is not None
        return self._write_cycles(fusion, candidate.layout, machine) + self.read_cycles(
            fusion, candidate, 0, source, machine
        )

    def cycles(self, fusion: plan.Fusion, candidate: Candidate, machine: Machine) -> float:
        if isinstance(candidate.schedule, SelectorSchedule):
            return SelectorPrograms(fusion, candidate, machine).cycles()
        if isinstance(candidate.schedule, TurnSchedule):
            return turn_cycles(candidate.layout, fusion.shape, machine)
        moves = _moves(fusion, candidate, machine)
        if moves is None:
            return super().cycles(fusion, candidate, machine)
        return sum(move_cycles(move, machine) for move in moves)

    def emit(
        self, section: SectionBuilder, fusion: plan.Fusion, candidate: Candidate, machine: Machine
    ) -> Sequence[Source]:
        if isinstance(candidate.schedule, SelectorSchedule):
            return SelectorPrograms(fusion, candidate, machine).write(section)
        if isinstance(candidate.schedule, TurnSchedule):
            return write_turns(section, fusion, candidate, machine)
        moves = _moves(fusion, candidate, machine)
        if moves is None:
            return super().emit(section, fusion, candidate, machine)
        vector_op = vector_op_of(fusion, candidate)
        params = [section.declare(choreo.Param()) for _ in (*vector_op.sources, fusion)]
        write_moves(section, params, moves + padding_of(candidate.layout, fusion.shape))
        return [source.value for source in vector_op.sources]

    def writes_copies(self, candidate: Candidate) -> bool:
        return isinstance(candidate.schedule, SelectorSchedule | TurnSchedule)

    def _schedule(self, lanes: LaneAxes) -> CopySchedule:
        return CopySchedule(lanes)

    def _write_cycles(self, fusion: plan.Fusion, layout: Layout, machine: Machine) -> float:
        if not _only_moves(fusion):
            return super()._write_cycles(fusion, layout, machine)
        return used_words(layout, fusion.shape) * machine.costs.mover_word + machine.costs.mover_command


def _only_moves(fusion: plan.Fusion) -> bool:
    return len(fusion.ops) == 1 and isinstance(fusion.root, tensor.Movement) and not fusion.root.gathered_axes


def _moves(fusion: plan.Fusion, candidate: Candidate, machine: Machine) -> list[Move] | None:
    assert isinstance(candidate.schedule, CopySchedule)
    may_move = machine.mover and candidate.schedule.mover and _only_moves(fusion)
    return moves_of(vector_op_of(fusion, candidate)) if may_move else None


def relayout_of(value: Op, layout: Layout | None) -> plan.Fusion:
    """A new fusion that copies the value into that layout. It has no schedule yet."""
    copy = Relayout(value)
    fusion = plan.Fusion((value,), "copy", type=value.tensor_type.with_layout(layout), origin=value.origin)
    return fill(fusion, [copy], [copy])


def relayout_candidate(value: Op, source: Layout, target: Layout) -> Candidate:
    return Candidate(CopySchedule(lane_axes(target, value.shape)), target, (source,))
