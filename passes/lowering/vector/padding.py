"""Writes the words of a result that hold no element, which its readers rely on being zero."""

import functools

import numpy as np

from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.formula import LANES, Formula
from kohaku_ir.machine import Machine
from kohaku_ir.passes.analysis.layouts import is_addressable
from kohaku_ir.passes.lowering.progressions import progressions
from kohaku_ir.passes.lowering.vector.moves import Move, write_moves
from kohaku_ir.passes.lowering.vector.nests import LoopNest, NestLoop
from kohaku_ir.passes.lowering.vector.ops import VectorOp
from kohaku_ir.passes.lowering.vector.programs import Plan, VectorPrograms
from kohaku_ir.support.integers import ceil_div


def add_padding(
    section: SectionBuilder, cores: VectorPrograms, vector_op: VectorOp, machine: Machine
) -> list[Plan]:
    """Give the work to the mover. On a machine without one, return it as plans for the cores."""
    zeros = padding_of(vector_op)
    if not machine.mover:
        return [cores.add_nest(_zero_nest(move, len(vector_op.sources))) for move in zeros]
    if zeros:
        write_moves(section, [cores.params[cores.result]], zeros)
    return []


def padding_of(vector_op: VectorOp) -> list[Move]:
    layout, shape = vector_op.layout, vector_op.fusion.shape
    tables = layout.offsets(shape) if is_addressable(layout, shape) else vector_op.result
    empty = np.ones(ceil_div(layout.elements(shape), LANES), np.int8)
    words = (np.unique(table // LANES) for table in tables)
    empty[functools.reduce(np.add.outer, words, np.zeros((), np.int64))] = 0
    starts, ends = np.flatnonzero(np.diff(empty, prepend=0, append=0)).reshape(-1, 2).T
    return [
        Move(None, 0, start[0], (*((count, 0, step[0]) for count, step in loops), (length, 0, 1)))
        for length in np.unique(ends - starts).tolist()
        for start, loops in progressions((start,) for start in starts[ends - starts == length].tolist())
    ]


def _zero_nest(move: Move, sources: int) -> LoopNest:
    unread = (0,) * sources
    loops = tuple(NestLoop(0, count, (*unread, stride)) for count, _, stride in move.loops if count > 1)
    return LoopNest(Formula.of(0), (), ((0,),), (*unread, move.to), loops)
