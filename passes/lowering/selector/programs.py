"""The engine programs of a gate that clusters run.

To drop elements, a cluster adds their mask at a huge scale, then the value, and then takes the mask away.
Where the mask is not 0, rounding has swallowed the value, and exactly 0 is left.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import choreo, plan
from kohaku_ir.dialects.choreo.builder import Program, SectionBuilder
from kohaku_ir.dialects.choreo.resources import ENTRY_WORDS
from kohaku_ir.dialects.gating import Gate
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.layouts.digits import Exact
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.lowering.interface import Source, Table
from kohaku_ir.passes.lowering.rolling import Piece, each_piece, rolled
from kohaku_ir.passes.lowering.selector.entries import ENTRY, LaneMap, runs_of, selector
from kohaku_ir.passes.lowering.selector.pages import WORDS, Page, Pick, pages_of
from kohaku_ir.passes.lowering.selector.schedule import SelectorSchedule
from kohaku_ir.passes.lowering.vector.moves import moves_over, write_moves
from kohaku_ir.support.integers import ceil_div, round_up

VALUE, MASK = 0, 1
_MASK_SHIFT = 20
"""Far enough above any FP16 number that the accumulator's 15 bits are too coarse for it."""
_GEMMS = ((MASK, 1, _MASK_SHIFT), (VALUE, 1, 0), (MASK, -1, _MASK_SHIFT))
"""The operand, the sign of its selector, and the shift."""
_PAGES = 4
_EXPOSED = 0.3
"""The share of the lesser of reading and writing that the other does not hide."""


class _Selector(NamedTuple):
    lanes: LaneMap
    stride: int
    sign: int

    @property
    def entries(self) -> int:
        return (WORDS + 1) * self.stride - 1

    def table(self, factor: float) -> np.ndarray:
        """With zeros before and between its entries, so that an offset chooses the K block that it takes."""
        own = selector(self.lanes, self.sign * factor)
        spread = np.zeros((self.entries, *own.shape[1:]), own.dtype)
        spread[self.stride - 1 :: self.stride] = own
        return spread


class SelectorPrograms:
    def __init__(self, fusion: plan.Fusion, candidate: Candidate, machine: Machine) -> None:
        gate, schedule, shape = fusion.root, candidate.schedule, fusion.shape
        assert isinstance(gate, Gate) and isinstance(schedule, SelectorSchedule)
        self._fusion, self._factor, self._machine = fusion, gate.factor, machine
        self._arguments = [fusion.arguments.index(v) for v in gate.operands if isinstance(v, plan.Argument)]
        layouts = [layout for number in self._arguments if (layout := candidate.operand_layouts[number])]
        ends = [layout.elements(shape) // ENTRY for layout in layouts]
        sources = list(zip(layouts, [0, ends[-1] // 2], strict=False))
        runs = runs_of(candidate.layout, shape, sources, zeros=not machine.mover)
        self._is_padding = np.ones(ceil_div(candidate.layout.elements(shape), ENTRY), bool)
        for run in runs:
            self._is_padding[run.first : run.first + run.length] = False
        self._shares = self._divided(pages_of(runs, ends, schedule.entries))
        self._places = {cluster: self._place(_selectors(pieces)) for cluster, pieces in self._shares.items()}

    def cycles(self) -> float:
        machine = self._machine
        reading, writing = dict.fromkeys(machine.ports, 0.0), dict.fromkeys(machine.ports, 0.0)
        for cluster, pieces in self._shares.items():
            port, pages = machine.port_of(machine.clusters[cluster]), _pages(pieces)
            selectors = sum(each.entries for each in self._places[cluster]) * machine.entry_read_cycles(True)
            reading[port] += selectors + sum(map(self._read_cycles, pages))
            writing[port] += sum(
                each.entries for page in pages for each in page.drains
            ) * machine.burst_write_cycles(WORDS)
        lesser, greater = sorted((max(reading.values()), max(writing.values())))
        gemms = [
            [
                (drain.entries, pick.stride)
                for page in _pages(pieces)
                for drain in page.drains
                for pick, _, _ in _gemms(drain.picks)
            ]
            for pieces in self._shares.values()
        ]
        sweeps = max(
            sum(WORDS * rows * blocks + machine.costs.sweep_gap for rows, blocks in own) for own in gemms
        )
        pages = _pages(itertools.chain(*self._shares.values()))
        flits = sum(map(len, gemms)) + sum(
            len(page.drains) + sum(read.fills for read in page.reads) for page in pages
        )
        busiest = max(
            greater + _EXPOSED * lesser, sweeps + _EXPOSED * greater, flits * machine.costs.new_flit
        )
        return machine.costs.fence + busiest

    def write(self, section: SectionBuilder) -> list[Source]:
        """Its parameters are the fusion's arguments, the selectors, and the result."""
        params = [section.declare(choreo.Param()) for _ in self._fusion.arguments]
        selectors, result = section.declare(choreo.Param("mxfp7")), section.declare(choreo.Param())
        operands = [params[number] for number in self._arguments]
        kept = list(dict.fromkeys(itertools.chain(*self._places.values())))
        firsts = dict(
            zip(kept, itertools.accumulate((each.entries for each in kept), initial=0), strict=False)
        )
        for cluster, pieces in self._shares.items():
            site, places, loops = choreo.cluster_site(cluster), self._places[cluster], rolled(pieces)
            a, b, tile = map(section.declare, self._buffers(site, _pages(pieces), places))
            reader = section.program(site, "read")
            reader.add(choreo.Reserve(b))
            for each, place in places.items():
                words = (ENTRY_WORDS["mxfp7"] * entries for entries in (firsts[each], each.entries))
                reader.add(choreo.ReadTiles(selectors, choreo.Pattern.run(*words), b, place))
            reader.add(choreo.ReadBarrier(), choreo.Push(b))
            _write_reader(reader, loops, operands, a)
            _write_compute(section.program(site, "compute"), loops, places, a, b, tile)
            _write_writer(section.program(site, "write"), loops, tile, result)
        if zeros := moves_over(np.flatnonzero(self._is_padding.repeat(WORDS))):
            write_moves(section, [result], zeros)
        return [
            *self._fusion.arguments,
            Table(np.concatenate([each.table(self._factor) for each in kept]), Exact("b")),
        ]

    def _read_cycles(self, page: Page) -> float:
        fills = sum(read.fills for read in page.reads)
        return (
            page.entries * self._machine.entry_read_cycles(False) + fills * self._machine.costs.fill_latency
        )

    def _divided(self, pieces: list[Piece]) -> dict[int, list[Piece]]:
        """About as much work for each cluster, with few selectors. Ports take turns."""
        machine, clusters = self._machine, self._machine.clusters_by_turns
        needs = {
            kind: sorted(_selectors([piece])) for kind, piece in {each.kind: each for each in pieces}.items()
        }
        pieces = sorted(pieces, key=lambda piece: needs[piece.kind])
        work = np.array(
            [
                self._read_cycles(page)
                + _EXPOSED * machine.burst_write_cycles(WORDS) * sum(each.entries for each in page.drains)
                for page in _pages(pieces)
            ]
        )
        owners = (work.cumsum() - work / 2) * min(len(clusters), len(work)) // work.sum()
        shares: dict[int, list[Piece]] = {}
        for owner, piece in zip(owners.astype(int).tolist(), pieces, strict=True):
            shares.setdefault(clusters[owner], []).append(piece)
        return shares

    def _place(self, selectors: Iterable[_Selector]) -> dict[_Selector, int]:
        """In L1, none of them in two banks."""
        bank, places, top = self._machine.bank_entries, {}, 0
        for each in selectors:
            places[each] = top if top % bank + each.entries <= bank else round_up(top, bank)
            top = places[each] + each.entries
        if top > self._machine.l1_banks * bank:
            raise refuse(
                self._fusion, "too-large", "its layouts differ in more ways than L1 has selectors for"
            )
        return places

    def _buffers(self, site: str, pages: list[Page], places: dict[_Selector, int]) -> list[choreo.Fifo]:
        size = max(page.entries for page in pages)
        depth = min(_PAGES, self._machine.l1_banks * (self._machine.bank_entries // size))
        return [
            choreo.Fifo(site, depth, size, "a"),
            choreo.Fifo(site, 1, max(place + each.entries for each, place in places.items()), "b"),
            choreo.Fifo(
                site, 1, WORDS * max(each.entries for page in pages for each in page.drains), "virtual"
            ),
        ]


def _pages(pieces: Iterable[Piece]) -> list[Page]:
    return [kind for kind, _ in pieces if isinstance(kind, Page)]


def _gemms(picks: Sequence[Pick]) -> list[tuple[Pick, _Selector, int]]:
    return [
        (pick, _Selector(pick.lanes, pick.stride, sign), shift)
        for operand, sign, shift in _GEMMS
        for pick in picks
        if pick.operand == operand
    ]


def _selectors(pieces: Iterable[Piece]) -> list[_Selector]:
    drains = (drain for page in dict.fromkeys(_pages(pieces)) for drain in page.drains)
    return list(dict.fromkeys(each for drain in drains for _, each, _ in _gemms(drain.picks)))


def _write_reader(
    program: Program, pieces: list[Piece], operands: list[choreo.Param], a: choreo.Fifo
) -> None:
    for page, (_, *starts) in each_piece(program, pieces):
        program.add(choreo.Reserve(a))
        offset = 0
        for read in page.reads:
            pattern = choreo.Pattern(starts[read.operand] + read.first, read.dims)
            program.add(choreo.ReadTiles(operands[read.operand], pattern, a, offset))
            offset += read.entries
        program.add(choreo.ReadBarrier(), choreo.Push(a))


def _write_compute(
    program: Program,
    pieces: list[Piece],
    places: dict[_Selector, int],
    a: choreo.Fifo,
    b: choreo.Fifo,
    tile: choreo.Fifo,
) -> None:
    program.add(choreo.Wait(b))
    for page, _ in each_piece(program, pieces):
        program.add(choreo.Wait(a))
        for _, entries, picks in page.drains:
            program.add(choreo.AcquireAcc(WORDS * entries))
            for pick, each, shift in _gemms(picks):
                views = (
                    choreo.View(a, 0, pick.offset),
                    choreo.View(b, 0, places[each] + pick.stride - 1 - pick.block),
                )
                program.add(choreo.Compute(choreo.Gemm(entries, WORDS, pick.stride, shift), views))
            program.add(choreo.Reserve(tile), choreo.PackAcc(tile, WORDS * entries))
            program.add(choreo.ReleaseAcc(), choreo.Push(tile))
        program.add(choreo.Pop(a))
    program.add(choreo.Pop(b))


def _write_writer(program: Program, pieces: list[Piece], tile: choreo.Fifo, result: choreo.Param) -> None:
    for page, (start, *_) in each_piece(program, pieces):
        for first, entries, _ in page.drains:
            store = choreo.WriteTiles(tile, result, choreo.Pattern(start + first, ((WORDS * entries, 1),)))
            program.add(choreo.Wait(tile), store, choreo.Flush(), choreo.Pop(tile))
    program.add(choreo.WriteBarrier())
