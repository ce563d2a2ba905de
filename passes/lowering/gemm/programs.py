"""The engine programs of a tiled contraction."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from kohaku_ir.dialects import choreo, plan
from kohaku_ir.dialects.choreo.access import simplest
from kohaku_ir.dialects.choreo.builder import Channel, Program, SectionBuilder
from kohaku_ir.formula import LANES
from kohaku_ir.ir.affine import Index
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.fetching import Operand, Read, TileIndex
from kohaku_ir.passes.lowering.gemm.mappings import Tap, TapPage, tap_pages
from kohaku_ir.passes.lowering.gemm.placement import Addend, Side
from kohaku_ir.passes.lowering.gemm.problems import Convolution
from kohaku_ir.passes.lowering.gemm.room import FURTHER_PAGES
from kohaku_ir.passes.lowering.gemm.shares import Share, sampled_shares
from kohaku_ir.passes.lowering.gemm.signs import STEP_NUMBERS, step_shifts
from kohaku_ir.passes.lowering.gemm.sliding import first_group, planes_of, sliding_pages, window_of
from kohaku_ir.passes.lowering.gemm.streaming import each_tile
from kohaku_ir.passes.lowering.gemm.tiling import Tiling
from kohaku_ir.passes.lowering.interface import Deliver, Source, Table, TileCuts
from kohaku_ir.passes.lowering.progressions import dot, progressions

A, B = 0, 1
MOST_PAGES = 4
"""In a short ring the same flits come round again soon, and can share staging slots."""


class _Step(NamedTuple):
    """A page of A for `runs` chunks of K. Words are in memory, and offsets within a resident operand.

    Where tiles slide, `a_offset` is the number of a page among those that the tile sees.
    """

    page: TapPage
    runs: int
    a_word: Index
    a_offset: Index
    b_word: Index
    b_offset: Index


class GemmPrograms:
    """Declares the operands of a section, and writes every cluster's programs into it."""

    def __init__(
        self, section: SectionBuilder, fusion: plan.Fusion, tiling: Tiling, machine: Machine, part: float = 1
    ) -> None:
        """A trial may take only a `part` of the tiles."""
        self.is_whole = part >= 1
        self.section, self.tiling, self.shape, self.machine = section, tiling, fusion.shape, machine
        self.mapping, self.gm, self.gn, self.nk = tiling.mapping, tiling.gm, tiling.gn, tiling.nk
        self.places, self.shares = tiling.places, sampled_shares(tiling, part)
        self.chunks = self.mapping.blocks // self.nk
        self.resident = {"a": A, "b": B}.get(tiling.resident)
        self.all_taps = sorted(itertools.chain(*self.mapping.phases), key=lambda tap: tap.slot)
        self.kept_pages = tap_pages(self.all_taps, tiling.halo)
        self.shift = self.mapping.problem.shift if isinstance(self.mapping.problem, Convolution) else None
        self.planes = planes_of(self.mapping)
        self.earlier_pieces, self.overlap = map(int, window_of(self.mapping, self.gm))
        self.rooms = [tiling.room("a", machine), tiling.room("b", machine)]
        self.held = [
            side
            for side in self.places.sides
            if side.table is not None and self.rooms[self._space(side)].holds_tables
        ]
        self.operands = self._declare_operands()
        self.factors = [self.operands[side] for side in (self.places.a, self.places.b)]
        arguments = iter(fusion.arguments)
        self.reads: list[Source] = [
            next(arguments) if side.table is None else Table(side.table, side.layout)
            for side in self.operands
        ]

    @property
    def clusters(self) -> list[int]:
        return list(self.shares)

    @property
    def tile_words(self) -> int:
        return self.gm * self.gn

    @property
    def history(self) -> int:
        return self.mapping.history

    def tiles(self, cluster: int) -> Iterator[TileCuts]:
        return each_tile(self.tiling, self.shape, self.shares[cluster])

    def write(self, deliver: Deliver | None = None) -> None:
        """Without `deliver`, tiles are written to one more parameter."""
        output = None if deliver else self.section.declare(choreo.Param())
        for cluster, share in self.shares.items():
            site = choreo.cluster_site(cluster)
            tile = self.section.declare(choreo.Fifo(site, 1, self.tile_words, "virtual"))
            self._write_reader(share, self.section.program(site, "read"))
            self._write_compute(share, self.section.program(site, "compute"), tile, deliver)
            if output is not None:
                self._write_writer(share, self.section.program(site, "write"), tile, output)

    def _declare_operands(self) -> dict[Side, Operand]:
        places = self.places
        own = [self._declare_buffers(side, *self._ring(side)) for side in (A, B)]
        further = [
            self._declare_buffers(side, FURTHER_PAGES, groups)
            if self.rooms[side].has_further_ring
            else own[side]
            for side, groups in enumerate((self.gm, self.gn))
        ]
        buffers = {side: further[self._space(side)] for side in places.sides}
        buffers |= {
            side: self._declare_buffers(self._space(side), 1, side.table_entries) for side in self.held
        }
        buffers |= {places.a: own[A], places.b: own[B]}
        channels: dict[tuple[object, ...], Channel] = {}
        return {
            side: Operand(self.section, side, each, self.shares, channels) for side, each in buffers.items()
        }

    def _space(self, side: Side) -> int:
        places = self.places
        return A if side in (places.a, places.ones, *(addend.a for addend in places.addends)) else B

    def _ring(self, side: int) -> tuple[int, int]:
        """The pages of a factor's buffer, and their entries."""
        room = int(self.rooms[side].pages)
        if side == self.resident:
            page = self.chunks * self._kept_chunk()
            has_room_for_two = page <= self.machine.bank_entries and room * self._kept_page() >= 2 * page
            return 2 if has_room_for_two else 1, page
        if side == A and self.tiling.slides:
            return min(room, (self.earlier_pieces + 2) * self._piece_pages), (
                self.gm + self.overlap
            ) * self.nk
        halo = max(page.halo for taps in self.mapping.phases for page in self._tap_pages(taps))
        return min(MOST_PAGES, room), (self.gn if side == B else self.gm + halo) * self.nk * self.tiling.runs

    def _declare_buffers(self, side: int, depth: int, page: int) -> dict[int, choreo.Fifo]:
        space: Literal["a", "b"] = "b" if side == B else "a"
        return {
            cluster: self.section.declare(choreo.Fifo(choreo.cluster_site(cluster), depth, page, space))
            for cluster in self.shares
        }

    @property
    def _piece_pages(self) -> int:
        """The pages of A that each tile fetches, if tiles slide."""
        return self.chunks * len(self.planes) if self.tiling.slides else 0

    def _tap_pages(self, taps: Sequence[Tap]) -> list[TapPage]:
        if self.tiling.slides:
            return sliding_pages(self.mapping, taps, self.gm)
        if self.resident != A:
            return tap_pages(taps, self.tiling.halo)
        kept = [
            page._replace(taps=tuple(tap for tap in page.taps if tap in taps)) for page in self.kept_pages
        ]
        return [page for page in kept if page.taps]

    def _kept_page(self) -> int:
        """The entries of the resident operand that belong to one tap, or one page of taps."""
        groups = self.gn if self.resident == B else self.gm + max(page.halo for page in self.kept_pages)
        return groups * self.nk

    def _kept_chunk(self) -> int:
        return self._kept_page() * len(self.all_taps if self.resident == B else self.kept_pages)

    def _run_entries(self, side: int, page: TapPage) -> int:
        """The distance in L1 from one chunk of K to the next."""
        if side == self.resident:
            return self._kept_chunk()
        return (self.gn if side == B else self.gm + page.halo) * self.nk

    @contextlib.contextmanager
    def _each_pass(self, share: Share, program: Program) -> Iterator[tuple[list[Index], Index]]:
        """Loops over the batch and over the tiles of the operand that changes least often."""
        slowest = share.columns if self.resident == B else share.rows
        with program.loops(map(len, [*share.batch, slowest])) as (*outer, kept):
            yield [counter + part.start for counter, part in zip(outer, share.batch, strict=True)], kept

    @contextlib.contextmanager
    def _each_of_pass(
        self, share: Share, program: Program, outer: list[Index], kept: Index
    ) -> Iterator[TileIndex]:
        with program.loops([len(share.rows if self.resident == B else share.columns)]) as (other,):
            yield TileIndex(outer, other, kept) if self.resident == B else TileIndex(outer, kept, other)

    def _page_word(self, tap: Tap) -> int:
        entries = tap.plane * self.places.a.plane + tap.group * self.nk
        return entries * self.factors[A].entry_words + 2 * tap.lane

    def _each_chunk(self, program: Program) -> Iterator[tuple[Index, int]]:
        """Loops over the fetches along K. It gives each one's first chunk, and how many it takes."""
        whole, rest = divmod(self.chunks, self.tiling.runs)
        with program.loops([whole]) as (counter,):
            yield counter * self.tiling.runs, self.tiling.runs
        if rest:
            yield self.chunks - rest, rest

    def _kept_at(self, page: TapPage) -> int:
        """Where A's page for the first chunk is, if it stays in L1."""
        if self.tiling.slides:
            piece = (page.start.group - first_group(self.mapping)) // self.gm
            return piece * self._piece_pages + self.planes.index(page.start.plane)
        return (
            [each.start for each in self.kept_pages].index(page.start) * self._kept_page()
            if self.resident == A
            else 0
        )

    def _each_step(self, program: Program, taps: Sequence[Tap]) -> Iterator[_Step]:
        b_page = self.gn * self.nk
        for chunk, runs in self._each_chunk(program):
            kept = chunk * self._kept_chunk()
            a_chunk, b_chunk = (chunk * self.factors[side].chunk_words for side in (A, B))
            for _, alike in itertools.groupby(
                self._tap_pages(taps), lambda p: (p.halo, self._tap_vectors(p))
            ):
                pages = list(alike)
                vectors = [
                    (
                        self._page_word(page.start),
                        self._kept_at(page),
                        page.taps[0].slot * b_page * self.factors[B].entry_words,
                        self.all_taps.index(page.taps[0]) * b_page if self.resident == B else 0,
                    )
                    for page in pages
                ]
                for progression in progressions(vectors):
                    with program.loops(progression.counts) as counters:
                        a_word, a_offset, b_word, b_offset = progression.at(counters)
                        yield _Step(
                            pages[0],
                            runs,
                            a_chunk + a_word,
                            (chunk * len(self.planes) if self.tiling.slides else kept) + a_offset,
                            b_chunk + b_word,
                            kept + b_offset,
                        )

    def _tap_vectors(self, page: TapPage) -> list[tuple[int, ...]]:
        """Each tap's offset in the page of A, and its word and offset for B from the page's first tap."""
        first, b_page = page.taps[0], self.gn * self.nk
        return [
            (
                (tap.group - page.start.group) * self.nk,
                (tap.slot - first.slot) * b_page * self.factors[B].entry_words,
                (self.all_taps.index(tap) - self.all_taps.index(first)) * b_page if self.resident == B else 0,
            )
            for tap in page.taps
        ]

    def _each_tap(self, program: Program, page: TapPage) -> Iterator[list[Index]]:
        for progression in progressions(self._tap_vectors(page)):
            with program.loops(progression.counts) as counters:
                yield progression.at(counters)

    def _kept_reads(self) -> list[Read]:
        assert self.resident is not None
        words, page, chunk = (
            self.factors[self.resident].entry_words,
            self._kept_page(),
            self.factors[self.resident].chunk_words,
        )
        if self.resident == A:
            runs = [
                (self._page_word(each.start), (self.gm + each.halo) * self.nk) for each in self.kept_pages
            ]
        else:
            runs = [(tap.slot * page * words, page) for tap in self.all_taps]
        found = progressions([(start,) for start, _ in runs])
        if len(found) == 1 and len(found[0].loops) <= 4 and all(entries == page for _, entries in runs):
            dims = (
                (self.chunks, chunk),
                *((count, step[0]) for count, step in found[0].loops),
                (page * words, 1),
            )
            return [(runs[0][0], simplest(dims), 0)]
        listed = itertools.product(range(self.chunks), runs)
        return [
            (k * chunk + start, ((size * words, 1),), at * page)
            for at, (k, (start, size)) in enumerate(listed)
        ]

    def _passing_read(self, side: int, step: _Step, word: Index) -> list[Read]:
        """A page of an operand that is not resident."""
        words = self._run_entries(side, step.page) * self.factors[side].entry_words
        return [(word, simplest(((step.runs, self.factors[side].chunk_words), (words, 1))), 0)]

    def _write_reader(self, share: Share, program: Program) -> None:
        cluster, (a, b) = share.cluster, self.factors
        for side in self.held:
            self.operands[side].fetch_table(cluster, program)
        with self._each_pass(share, program) as (outer, kept):
            if self.resident is not None:
                self.factors[self.resident].fetch(
                    cluster, program, TileIndex(outer, kept, kept), self._kept_reads()
                )
            if self.tiling.slides:
                with program.loops([self.earlier_pieces]) as (piece,):
                    self._read_piece(cluster, program, TileIndex(outer, piece, kept))
            with self._each_of_pass(share, program, outer, kept) as index:
                if self.tiling.slides:
                    self._read_piece(cluster, program, index._replace(row=index.row + self.earlier_pieces))
                for phase, taps in enumerate(self.mapping.phases):
                    for step in () if self.tiling.slides else self._each_step(program, taps):
                        if self.resident != A:
                            a.fetch(cluster, program, index, self._passing_read(A, step, step.a_word))
                        if self.resident != B:
                            for _, tap_word, _ in self._each_tap(program, step.page):
                                b.fetch(
                                    cluster,
                                    program,
                                    index,
                                    self._passing_read(B, step, step.b_word + tap_word),
                                )
                    self._read_further_blocks(cluster, program, index, phase)

    def _read_piece(self, cluster: int, program: Program, index: TileIndex) -> None:
        a, first = self.factors[A], first_group(self.mapping)
        words = (((self.gm + self.overlap) * self.nk * a.entry_words, 1),)
        with program.loops([self.chunks]) as (chunk,):
            for plane in self.planes:
                word = chunk * a.chunk_words + self._page_word(Tap(plane, 0, first, 0))
                a.fetch(cluster, program, index, [(word, words, 0)])

    def _read_further_blocks(self, cluster: int, program: Program, index: TileIndex, phase: int) -> None:
        def fetch(side: Side | None, chunk: Index, entries: int) -> None:
            if side is not None and side not in self.held:
                self.operands[side].fetch_chunk(cluster, program, index, chunk, entries)

        for addend in self._addends(phase):
            with program.loops([addend.blocks]) as (block,):
                fetch(addend.a, block, self.gm)
                fetch(addend.b, block, self.gn)
        fetch(self.places.ones, 0, self.gm)
        fetch(self.places.bias, 0, self.gn)
        for number in range(len(STEP_NUMBERS)):
            fetch(self.places.steps, number, self.gn)

    def _addends(self, phase: int) -> list[Addend]:
        return [addend for addend in self.places.addends if addend.phase == phase]

    def _write_compute(
        self, share: Share, program: Program, tile: choreo.Fifo, deliver: Deliver | None
    ) -> None:
        buffers = [factor.buffers[share.cluster] for factor in self.factors]

        def hand_over() -> None:
            program.add(choreo.Reserve(tile), choreo.PackAcc(tile, tile.page_tiles))
            if deliver is None:
                program.add(choreo.Push(tile))
            else:
                deliver(share.cluster, program, tile)

        with (
            _holding(program, *(self.operands[side].buffers[share.cluster] for side in self.held)),
            self._each_pass(share, program) as (outer, kept),
            _holding(program, None if self.resident is None else buffers[self.resident]),
            _holding_pages(program, buffers[A], 0, self.earlier_pieces * self._piece_pages),
            self._each_of_pass(share, program, outer, kept),
            _holding_pages(
                program, buffers[A], (self.earlier_pieces + 1) * self._piece_pages, self._piece_pages
            ),
        ):
            for phase, taps in enumerate(self.mapping.phases):
                program.add(choreo.AcquireAcc(tile.page_tiles))
                for step in self._each_step(program, taps):
                    self._write_gemms(program, buffers, step)
                self._finish_sum(share.cluster, program, phase, hand_over)
                program.add(choreo.ReleaseAcc())

    def _write_gemms(self, program: Program, buffers: list[choreo.Fifo], step: _Step) -> None:
        gemm = choreo.Gemm(self.gm, self.gn, self.nk, self.shift or 0)
        a_start = step.a_offset if self.resident == A else 0
        b_start = step.b_offset if self.resident == B else 0
        a_page = step.a_offset if self.tiling.slides else 0
        with _holding(program, None if self.tiling.keeps("a") else buffers[A]):
            for a_tap, _, b_tap in self._each_tap(program, step.page):
                with (
                    _holding(program, None if self.resident == B else buffers[B]),
                    program.loops([step.runs]) as (run,),
                ):
                    a = choreo.View(
                        buffers[A], a_page, a_tap + a_start + run * self._run_entries(A, step.page)
                    )
                    b = choreo.View(buffers[B], 0, b_tap + b_start + run * self._run_entries(B, step.page))
                    program.add(choreo.Compute(gemm, (a, b)))

    def _finish_sum(self, cluster: int, program: Program, phase: int, hand_over: Callable[[], None]) -> None:
        """Add the further blocks, and hand over the sum and then its signs."""
        ones, bias, steps = self.places.ones, self.places.bias, self.places.steps

        def passing(side: Side | None) -> choreo.Fifo | None:
            return None if side is None or side in self.held else self.operands[side].buffers[cluster]

        def multiply(a: Side, b: Side, chunk: Index, shifts: Sequence[int]) -> None:
            views = (
                choreo.View(self.operands[a].buffers[cluster]),
                choreo.View(
                    self.operands[b].buffers[cluster], 0, b.first + chunk * b.chunk if b in self.held else 0
                ),
            )
            with _holding(program, passing(b)):
                program.add(
                    *(choreo.Compute(choreo.Gemm(self.gm, self.gn, 1, shift), views) for shift in shifts)
                )

        for addend in self._addends(phase):
            with program.loops([addend.blocks]) as (block,), _holding(program, passing(addend.a)):
                multiply(addend.a, addend.b, block, [self.shift or 0])
        with _holding(program, passing(ones)):
            if ones and bias:
                multiply(ones, bias, 0, [self.shift or 0])
            hand_over()
            if ones and steps:
                for number, shifts in enumerate(step_shifts(self.shift is not None)):
                    multiply(ones, steps, number, shifts)
                hand_over()

    def _write_writer(self, share: Share, program: Program, tile: choreo.Fifo, output: choreo.Param) -> None:
        result = self.places.result
        # Each start, and whether what is written there is meant to saturate.
        parts = [(0, self.shift is not None)]
        if result.layout.has_signs:
            parts.append((result.layout.elements(self.shape) // 2 // LANES, True))
        with (
            self._each_pass(share, program) as (outer, kept),
            self._each_of_pass(share, program, outer, kept) as index,
            program.loops([len(self.mapping.phases)]) as (phase,),
        ):
            row, column = index.row + share.rows.start, index.column + share.columns.start
            base = dot(index.outer, result.outer) + row * result.row_tile + column * result.column_tile
            for start, saturates in parts:
                pattern = choreo.Pattern(base + phase * result.phase + start, ((tile.page_tiles, 1),))
                store = choreo.WriteTiles(tile, output, pattern, saturates=saturates)
                program.add(choreo.Wait(tile), store, choreo.Flush(), choreo.Pop(tile))
        program.add(choreo.WriteBarrier())


@contextlib.contextmanager
def _holding(program: Program, *buffers: choreo.Fifo | None) -> Iterator[None]:
    """Wait for a page of each buffer that is given, and free it afterwards."""
    given = [buffer for buffer in buffers if buffer is not None]
    program.add(*map(choreo.Wait, given))
    yield
    program.add(*map(choreo.Pop, given))


@contextlib.contextmanager
def _holding_pages(program: Program, buffer: choreo.Fifo, seen: int, freed: int) -> Iterator[None]:
    if seen:
        program.add(choreo.Wait(buffer, seen))
    yield
    if freed:
        program.add(choreo.Pop(buffer, freed))
