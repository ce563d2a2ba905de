"""The engine programs of a turn.

A square is one GEMM. Side B holds its eight entries, as two groups of four K blocks. Side A holds a selector
with a group for each channel, whose lane `i` picks that channel from block `i`. So each word of the result
has one channel of 16 elements, and two such words are a lane of an entry.
"""

import functools
import itertools
import math

import numpy as np

from kohaku_ir.dialects import choreo, plan
from kohaku_ir.dialects.choreo.access import Dims, simplest
from kohaku_ir.dialects.choreo.builder import Program, SectionBuilder, read
from kohaku_ir.dialects.choreo.resources import ENTRY_WORDS
from kohaku_ir.layouts import Flat
from kohaku_ir.layouts.digits import Exact
from kohaku_ir.machine import Machine
from kohaku_ir.machine.mxfp7 import BLOCK, LANES
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.lowering.interface import Source, Table
from kohaku_ir.passes.lowering.progressions import progressions
from kohaku_ir.passes.lowering.rolling import Piece, each_piece, rolled
from kohaku_ir.passes.lowering.turn.entries import SQUARE, SQUARE_ENTRIES, ZEROS, channel_lanes, sources_of
from kohaku_ir.passes.lowering.turn.kind import SELECTOR_ENTRIES

_WORDS = ENTRY_WORDS["fp16"]
_SQUARE_WORDS = SQUARE_ENTRIES * _WORDS
_PAGES = 4
_FEWEST_SQUARES = 8
"""Fewer take a cluster less time than fetching its selector does."""

Distances = tuple[int | None, ...]
"""Of a square's entries from the first that is not zeros; None for zeros."""


def write_turns(
    section: SectionBuilder, fusion: plan.Fusion, candidate: Candidate, machine: Machine
) -> list[Source]:
    """Its parameters are the operand, the selector, a square of zeros, and the result."""
    (source,), target = candidate.operand_layouts, candidate.layout
    assert source is not None
    squares = sources_of(source, target, fusion.shape)
    assert squares is not None
    operand, selector, zeros, result = (
        section.declare(choreo.Param(dtype)) for dtype in ("fp16", "mxfp7", "fp16", "fp16")
    )
    pieces = [_piece(entries) for entries in squares.tolist()]
    clusters = machine.clusters_by_turns[: max(1, len(pieces) // _FEWEST_SQUARES)]
    for part, cluster in enumerate(clusters):
        site, (low, high) = (
            choreo.cluster_site(cluster),
            (k * len(pieces) // len(clusters) for k in (part, part + 1)),
        )
        a = section.declare(choreo.Fifo(site, 1, SELECTOR_ENTRIES, "a"))
        b = section.declare(choreo.Fifo(site, _PAGES, SQUARE_ENTRIES, "b"))
        tile = section.declare(choreo.Fifo(site, 1, _SQUARE_WORDS, "virtual"))
        reader = section.program(site, "read")
        reader.add(
            *read(selector, choreo.Pattern.run(0, SELECTOR_ENTRIES * ENTRY_WORDS["mxfp7"]), a), choreo.Push(a)
        )
        _write_reader(reader, rolled(pieces[low:high]), operand, zeros, b)
        _write_compute(section.program(site, "compute"), high - low, a, b, tile)
        _write_writer(section.program(site, "write"), range(low, high), tile, result)
    return [
        *fusion.arguments,
        Table(_selector(channel_lanes(target, fusion.shape)), Exact("a")),
        Table(np.zeros(SQUARE, np.float32), Flat()),
    ]


def _selector(lanes: np.ndarray) -> np.ndarray:
    entries, blocks = np.zeros((BLOCK, LANES, LANES, BLOCK), np.float32), np.arange(LANES)
    entries[lanes[:, None], blocks, blocks, np.arange(len(lanes))[:, None]] = 1
    return entries.reshape(SELECTOR_ENTRIES, LANES, BLOCK)


def _piece(entries: list[int]) -> Piece:
    first = next((entry for entry in entries if entry != ZEROS), 0)
    return Piece(tuple(None if entry == ZEROS else entry - first for entry in entries), (_WORDS * first,))


@functools.lru_cache(maxsize=1024)
def _reads(distances: Distances) -> list[tuple[int | None, Dims, int]]:
    """Each is a first word or None for zeros, a walk, and the entry of the page from which it fills."""
    reads: list[tuple[int | None, Dims, int]] = []
    offset = 0
    for is_zero, some in itertools.groupby(distances, lambda distance: distance is None):
        words = [(_WORDS * (at if distance is None else distance),) for at, distance in enumerate(some)]
        for walk in progressions(words):
            dims = simplest((*((count, step) for count, (step,) in walk.loops), (_WORDS, 1)))
            reads.append((None if is_zero else walk.start[0], dims, offset))
            offset += math.prod(walk.counts)
    return reads


def _write_reader(
    program: Program, pieces: list[Piece], operand: choreo.Param, zeros: choreo.Param, b: choreo.Fifo
) -> None:
    for distances, (start,) in each_piece(program, pieces):
        program.add(choreo.Reserve(b))
        for first, dims, offset in _reads(distances):
            tensor, base = (zeros, 0) if first is None else (operand, start + first)
            program.add(choreo.ReadTiles(tensor, choreo.Pattern(base, dims), b, offset))
        program.add(choreo.ReadBarrier(), choreo.Push(b))


def _write_compute(program: Program, squares: int, a: choreo.Fifo, b: choreo.Fifo, tile: choreo.Fifo) -> None:
    gemm = choreo.Gemm(BLOCK, SQUARE_ENTRIES // LANES, LANES, 0)
    program.add(choreo.Wait(a))
    with program.loops([squares]):
        program.add(choreo.Wait(b), choreo.AcquireAcc(_SQUARE_WORDS))
        program.add(choreo.Compute(gemm, (choreo.View(a), choreo.View(b))), choreo.Pop(b))
        program.add(choreo.Reserve(tile), choreo.PackAcc(tile, _SQUARE_WORDS))
        program.add(choreo.ReleaseAcc(), choreo.Push(tile))
    program.add(choreo.Pop(a))


def _write_writer(program: Program, squares: range, tile: choreo.Fifo, result: choreo.Param) -> None:
    with program.loops([len(squares)]) as (square,):
        pattern = choreo.Pattern((square + squares.start) * _SQUARE_WORDS, ((_SQUARE_WORDS, 1),))
        program.add(
            choreo.Wait(tile), choreo.WriteTiles(tile, result, pattern), choreo.Flush(), choreo.Pop(tile)
        )
    program.add(choreo.WriteBarrier())
