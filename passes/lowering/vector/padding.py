"""Writes the words of a result that hold no element, which its readers rely on being zero."""

import functools

import numpy as np

from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.formula import LANES, Formula
from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.machine import Machine
from kohaku_ir.passes.analysis.layouts import is_addressable
from kohaku_ir.passes.lowering.vector.moves import Move, moves_over, write_moves
from kohaku_ir.passes.lowering.vector.nests import LoopNest, NestLoop
from kohaku_ir.passes.lowering.vector.ops import VectorOp
from kohaku_ir.passes.lowering.vector.programs import Plan, VectorPrograms
from kohaku_ir.support.integers import ceil_div


def add_padding(
    section: SectionBuilder, cores: VectorPrograms, vector_op: VectorOp, machine: Machine
) -> list[Plan]:
    """Give the work to the mover. On a machine without one, return it as plans for the cores."""
    zeros = padding_of(vector_op.layout, vector_op.fusion.shape)
    if not machine.mover:
        return [cores.add_nest(_zero_nest(move, len(vector_op.sources))) for move in zeros]
    if zeros:
        write_moves(section, [cores.params[cores.result]], zeros)
    return []


@functools.lru_cache(maxsize=1024)
def padding_of(layout: Layout, shape: Shape) -> list[Move]:
    tables = layout.offsets(shape) if is_addressable(layout, shape) else [layout.places(shape).reshape(-1)]
    is_empty = np.ones(ceil_div(layout.elements(shape), LANES), bool)
    words = (np.unique(table // LANES) for table in tables)
    is_empty[functools.reduce(np.add.outer, words, np.zeros((), np.int64))] = False
    is_empty[layout.copies(shape)[1]] = False
    return moves_over(np.flatnonzero(is_empty))


def _zero_nest(move: Move, sources: int) -> LoopNest:
    unread = (0,) * sources
    loops = tuple(NestLoop(0, count, (*unread, stride)) for count, _, stride in move.loops if count > 1)
    return LoopNest(Formula.of(0), (), ((sources, (0,)),), (*unread, move.to), loops)
