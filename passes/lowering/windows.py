"""The fusion that reads or replaces a window. It moves whole words, at an address that the host works out."""

import itertools
import math
from collections.abc import Sequence
from typing import ClassVar

import attrs
import numpy as np

from kohaku_ir.dialects import choreo, plan
from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.dialects.plan.fusions import Kind as KindName
from kohaku_ir.dialects.windows import UpdateSlice, WindowOp
from kohaku_ir.formula import LANES
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.records import record
from kohaku_ir.layouts.matrices import Entry, Lanes
from kohaku_ir.layouts.views import innermost
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.layouts import compact, has_lanes, is_writable, lane_axes
from kohaku_ir.passes.lowering.interface import Kind, LookedUp, Setting, Source, chosen
from kohaku_ir.passes.lowering.progressions import progressions
from kohaku_ir.passes.lowering.vector.moves import Move, move_cycles, write_moves
from kohaku_ir.support.errors import KohakuError


@record
class WindowSchedule(plan.Schedule):
    """There is nothing to choose: the layout of the whole array decides the rest."""

    kind: ClassVar[KindName] = "window"

    def check(self, fusion: plan.Fusion) -> None:
        if len(fusion.ops) > 1 or not isinstance(fusion.root, WindowOp):
            raise KohakuError("a window fusion holds one tensor.dynamic_slice or tensor.update_slice")
        if fusion.is_planned:
            whole = fusion.root.value.tensor_type.layout
            if whole is None or not _suits(fusion.root, whole) or chosen(fusion) != _candidate(fusion, whole):
                raise KohakuError("in its layouts, each window must be whole words that keep their lanes")


class Window(Kind):
    def candidates(self, fusion: plan.Fusion, setting: Setting, machine: Machine) -> list[Candidate]:
        op = _op(fusion)
        wanted = (setting.layout, *setting.wanted) if isinstance(op, UpdateSlice) else ()
        layouts = dict.fromkeys((*wanted, *setting.offered[0], *self.preferred(fusion, 0)))
        found = [_candidate(fusion, layout) for layout in layouts if layout and _suits(op, layout)]
        return [
            attrs.evolve(each, cycles=sum(move_cycles(move, machine) for move in _moves(op, each)))
            for each in found
            if setting.layout in (None, each.layout)
        ]

    def preferred(self, fusion: plan.Fusion, operand: int) -> list[Layout]:
        op = _op(fusion)
        return [compact(op.value.shape, avoid=[op.axis])] if operand == 0 else []

    def wishes(self, fusion: plan.Fusion, operand: int, wanted: Sequence[Layout]) -> list[Layout]:
        op = _op(fusion)
        handed_on = [layout for layout in wanted if isinstance(op, UpdateSlice) and _suits(op, layout)]
        needed = [_candidate(fusion, layout).operand_layouts[operand] for layout in handed_on]
        return [*(layout for layout in needed if layout is not None), *self.preferred(fusion, operand)]

    def emit(
        self, section: SectionBuilder, fusion: plan.Fusion, candidate: Candidate, machine: Machine
    ) -> Sequence[Source]:
        """An update writes only its window, so its result must start as its value."""
        op, whole = _op(fusion), candidate.operand_layouts[0]
        assert whole is not None
        words = whole.offsets(op.value.shape)[op.axis][op.starts] // LANES
        stride = math.gcd(*words.tolist()) or 1
        source, offset, result = (section.declare(choreo.Param(kind)) for kind in ("fp16", "index", "fp16"))
        lookup = choreo.Lookup(offset, 0, stride, int(words.max()) // stride + 1)
        lookups = (None, lookup) if isinstance(op, UpdateSlice) else (lookup, None)
        site = choreo.MOVER if machine.mover else choreo.core_site(0)
        write_moves(section, [source, result], _moves(op, candidate), site, lookups)
        return [op.update if isinstance(op, UpdateSlice) else op.value, LookedUp(op.offset, words // stride)]


def _op(fusion: plan.Fusion) -> WindowOp:
    assert isinstance(fusion.root, WindowOp)
    return fusion.root


def _suits(op: WindowOp, layout: Layout) -> bool:
    """Whether every window is whole words, in one order, and its padding is zero."""
    shape = op.value.shape
    if not isinstance(innermost(layout), Entry | Lanes) or not is_writable(layout, shape):
        return False
    lanes, table = lane_axes(layout, shape), layout.offsets(shape)[op.axis]
    if not has_lanes(layout, shape, lanes) or layout.repeats != Lanes(*lanes).repeats:
        return False
    windows = table[np.add.outer(op.starts, np.arange(op.width))]
    is_whole = np.isin(table // LANES, windows[0] // LANES).sum() == op.width
    shifts = windows - windows[0]
    return bool(is_whole and (shifts == shifts[:, :1]).all() and not (shifts % LANES).any())


def _candidate(fusion: plan.Fusion, whole: Layout) -> Candidate:
    op = _op(fusion)
    window = Lanes(*lane_axes(whole, op.value.shape))
    if isinstance(op, UpdateSlice):
        return Candidate(WindowSchedule(), whole, (whole, None, window))
    return Candidate(WindowSchedule(), window, (whole, None))


def _moves(op: WindowOp, candidate: Candidate) -> list[Move]:
    """For the first window."""
    whole = candidate.operand_layouts[0]
    assert whole is not None
    within = whole.offsets(op.value.shape)
    within[op.axis] = within[op.axis][: op.width]
    alone = Lanes(*lane_axes(whole, op.value.shape)).offsets(op.window_shape)
    sides = (alone, within) if isinstance(op, UpdateSlice) else (within, alone)
    by_axis = [
        progressions(dict.fromkeys(zip((read // LANES).tolist(), (written // LANES).tolist(), strict=True)))
        for read, written in zip(*sides, strict=True)
    ]
    moves = []
    for runs in itertools.product(*by_axis):
        loops = [(count, read, written) for run in runs for count, (read, written) in run.loops]
        start, to = (sum(run.start[side] for run in runs) for side in (0, 1))
        moves.append(Move(0, start, to, tuple(sorted(loops, key=lambda loop: -loop[1]))))
    return moves
