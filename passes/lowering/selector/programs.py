"""The engine programs of a gate that clusters run.

To drop elements, a cluster adds their mask at a huge scale, then the value, and then takes the mask away again.
Where the mask is not 0, rounding has swallowed the value, and exactly 0 is left.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import choreo, plan
from kohaku_ir.dialects.choreo.access import Dims, simplest
from kohaku_ir.dialects.choreo.builder import Program, SectionBuilder, read
from kohaku_ir.dialects.choreo.resources import ENTRY_WORDS
from kohaku_ir.dialects.gating import Gate
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.layouts.digits import Exact
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.lowering.interface import Source, Table
from kohaku_ir.passes.lowering.progressions import progressions
from kohaku_ir.passes.lowering.rolling import Piece, each_piece, rolled
from kohaku_ir.passes.lowering.selector.entries import ENTRY, LaneMap, Run, Term, runs_of, selector
from kohaku_ir.passes.lowering.selector.schedule import SelectorSchedule
from kohaku_ir.passes.lowering.vector.moves import moves_over, write_moves
from kohaku_ir.support.integers import ceil_div

VALUE, MASK = 0, 1
_WORDS = ENTRY_WORDS["fp16"]
_MASK_SHIFT = 20
"""Far enough above any FP16 number that all 15 bits of the accumulator are too coarse for it."""
_MOST_TERMS = 8
_PAGES = 4
_SELECTOR_ENTRIES = 8
_EXPOSED = 0.3
"""The share of the lesser of reading and writing that the other does not hide."""


class _Input(NamedTuple):
    operand: int
    lanes: LaneMap
    reads: tuple[tuple[int, Dims], ...]
    """The first word of each, from that of the piece's first entry, and its walk."""


class _Kind(NamedTuple):
    """A piece starts at a word of the result, and at a word for each input."""

    entries: int
    inputs: tuple[_Input, ...]


class SelectorPrograms:
    def __init__(self, fusion: plan.Fusion, candidate: Candidate, machine: Machine) -> None:
        gate, schedule = fusion.root, candidate.schedule
        assert isinstance(gate, Gate) and isinstance(schedule, SelectorSchedule)
        self._fusion, self._gate, self._machine = fusion, gate, machine
        self._arguments = [
            fusion.arguments.index(value) for value in gate.operands if isinstance(value, plan.Argument)
        ]
        layouts = [layout for number in self._arguments if (layout := candidate.operand_layouts[number])]
        firsts = [0, layouts[-1].elements(fusion.shape) // 2 // ENTRY]
        runs = runs_of(
            candidate.layout, fusion.shape, list(zip(layouts, firsts, strict=False)), zeros=not machine.mover
        )
        self._is_padding = np.ones(ceil_div(candidate.layout.elements(fusion.shape), ENTRY), bool)
        for run in runs:
            self._is_padding[run.first : run.first + run.length] = False
        self._pieces = [piece for run in runs for piece in _pieces_of(run, schedule.entries)]
        self._kinds: list[_Kind] = [kind for kind, _ in self._pieces if isinstance(kind, _Kind)]
        inputs = (each for kind in dict.fromkeys(self._kinds) for each in kind.inputs)
        signed = (
            (each.lanes, sign) for each in inputs for sign in ((1, -1) if each.operand == MASK else (1,))
        )
        self._selectors = {key: number for number, key in enumerate(dict.fromkeys(signed))}
        if len(self._selectors) * _SELECTOR_ENTRIES > machine.l1_banks * machine.bank_entries:
            raise refuse(
                fusion, "too-large", "its layouts differ in more ways than L1 has room for selectors"
            )

    def cycles(self) -> float:
        machine, costs = self._machine, self._machine.costs
        reading = sum(map(self._read_cycles, self._kinds)) / len(machine.ports)
        writing = (
            sum(kind.entries for kind in self._kinds)
            * machine.burst_write_cycles(_WORDS)
            / len(machine.ports)
        )
        selectors = len(self._selectors) * _SELECTOR_ENTRIES * machine.entry_read_cycles(True)
        return costs.fence + selectors + max(reading, writing) + _EXPOSED * min(reading, writing)

    def _read_cycles(self, kind: _Kind) -> float:
        fills = sum(_fills(dims) for each in kind.inputs for _, dims in each.reads)
        entries = kind.entries * len(kind.inputs)
        return entries * self._machine.entry_read_cycles(False) + fills * self._machine.costs.fill_latency

    def write(self, section: SectionBuilder) -> list[Source]:
        """Its parameters are the fusion's arguments, the selectors, and the result."""
        params = [section.declare(choreo.Param()) for _ in self._fusion.arguments]
        selectors, result = section.declare(choreo.Param("mxfp7")), section.declare(choreo.Param())
        operands = [params[number] for number in self._arguments]
        for cluster, pieces in self._shares():
            site = choreo.cluster_site(cluster)
            page = max(kind.entries * len(kind.inputs) for kind in self._kinds)
            depth = min(_PAGES, self._machine.l1_banks * (self._machine.bank_entries // page))
            a = section.declare(choreo.Fifo(site, depth, page, "a"))
            b = section.declare(choreo.Fifo(site, 1, _SELECTOR_ENTRIES * len(self._selectors), "b"))
            tile = section.declare(
                choreo.Fifo(site, 1, _WORDS * max(kind.entries for kind in self._kinds), "virtual")
            )
            reader = section.program(site, "read")
            reader.add(
                *read(selectors, choreo.Pattern.run(0, b.page_tiles * ENTRY_WORDS["mxfp7"]), b),
                choreo.Push(b),
            )
            _write_reader(reader, pieces, operands, a)
            self._write_compute(section.program(site, "compute"), pieces, a, b, tile)
            _write_writer(section.program(site, "write"), pieces, tile, result)
        if zeros := moves_over(np.flatnonzero(self._is_padding.repeat(_WORDS))):
            write_moves(section, [result], zeros)
        table = np.concatenate([selector(lanes, sign * self._gate.factor) for lanes, sign in self._selectors])
        return [*self._fusion.arguments, Table(table, Exact("b"))]

    def _shares(self) -> Iterator[tuple[int, list[Piece]]]:
        """Neighbouring pieces, with about as much to read for each cluster. Ports take turns."""
        machine = self._machine
        ports = [machine.port_of(cluster) for cluster in machine.clusters]
        clusters = sorted(range(len(ports)), key=lambda cluster: ports[:cluster].count(ports[cluster]))
        cycles = np.array(list(map(self._read_cycles, self._kinds)))
        owners = ((cycles.cumsum() - cycles / 2) * min(len(clusters), len(cycles)) // cycles.sum()).astype(
            int
        )
        for owner, pieces in itertools.groupby(
            zip(owners.tolist(), self._pieces, strict=True), lambda each: each[0]
        ):
            yield clusters[owner], rolled(piece for _, piece in pieces)

    def _write_compute(
        self, program: Program, pieces: list[Piece], a: choreo.Fifo, b: choreo.Fifo, tile: choreo.Fifo
    ) -> None:
        program.add(choreo.Wait(b))
        for kind, _ in each_piece(program, pieces):
            words = _WORDS * kind.entries
            program.add(choreo.Wait(a), choreo.AcquireAcc(words))
            for operand, sign, shift in ((MASK, 1, _MASK_SHIFT), (VALUE, 1, 0), (MASK, -1, _MASK_SHIFT)):
                for number, each in enumerate(kind.inputs):
                    if each.operand == operand:
                        first = _SELECTOR_ENTRIES * self._selectors[each.lanes, sign]
                        views = choreo.View(a, 0, number * kind.entries), choreo.View(b, 0, first)
                        program.add(
                            choreo.Compute(choreo.Gemm(kind.entries, _SELECTOR_ENTRIES, 1, shift), views)
                        )
            program.add(choreo.Pop(a), choreo.Reserve(tile), choreo.PackAcc(tile, words), choreo.ReleaseAcc())
            program.add(choreo.Push(tile))
        program.add(choreo.Pop(b))


def _pieces_of(run: Run, most: int) -> Iterator[Piece]:
    """Zeros are made of any entry, by a selector that takes nothing."""
    terms = run.terms or [Term(VALUE, (-1,) * 4, np.zeros(run.length, int))]
    size = ceil_div(run.length, ceil_div(run.length, most // len(terms)))
    for first in range(0, run.length, size):
        entries = [term.entries[first : first + size] for term in terms]
        inputs = (
            _Input(term.operand, term.lanes, _reads(tuple((some - some[0]).tolist())))
            for term, some in zip(terms, entries, strict=True)
        )
        starts = [run.first + first, *(int(some[0]) for some in entries), *[0] * (_MOST_TERMS - len(terms))]
        yield Piece(_Kind(len(entries[0]), tuple(inputs)), tuple(_WORDS * start for start in starts))


@functools.lru_cache(maxsize=1024)
def _reads(entries: tuple[int, ...]) -> tuple[tuple[int, Dims], ...]:
    return tuple(
        (_WORDS * first, simplest((*((count, _WORDS * step) for count, (step,) in loops), (_WORDS, 1))))
        for (first,), loops in progressions((entry,) for entry in entries)
    )


def _fills(dims: Dims) -> int:
    """A FILL takes only consecutive words."""
    return math.prod(count for count, _ in dims[:-1])


def _write_reader(
    program: Program, pieces: list[Piece], operands: list[choreo.Param], a: choreo.Fifo
) -> None:
    for kind, (_, *starts) in each_piece(program, pieces):
        program.add(choreo.Reserve(a))
        offset = 0
        for each, start in zip(kind.inputs, starts, strict=False):
            for first, dims in each.reads:
                pattern = choreo.Pattern(start + first, dims)
                program.add(choreo.ReadTiles(operands[each.operand], pattern, a, offset))
                offset += pattern.words // _WORDS
        program.add(choreo.ReadBarrier(), choreo.Push(a))


def _write_writer(program: Program, pieces: list[Piece], tile: choreo.Fifo, result: choreo.Param) -> None:
    for kind, (start, *_) in each_piece(program, pieces):
        store = choreo.WriteTiles(tile, result, choreo.Pattern(start, ((_WORDS * kind.entries, 1),)))
        program.add(choreo.Wait(tile), store, choreo.Flush(), choreo.Pop(tile))
    program.add(choreo.WriteBarrier())
