"""The engine programs of a scheduled contraction."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import Dims, simplest
from kohaku_ir.dialects.choreo.builder import Channel, Program, SectionBuilder
from kohaku_ir.dialects.choreo.resources import ENTRY_WORDS
from kohaku_ir.ir.affine import Index
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, Tap, TapPage, tap_pages
from kohaku_ir.passes.lowering.gemm.schedule import Schedule, Worker
from kohaku_ir.passes.lowering.progressions import dot, progressions
from kohaku_ir.support.integers import ceil_div

A, B = 0, 1
MOST_PAGES = 4
"""In a short ring the same flits come round again soon, and can share staging slots."""


class TileIndex(NamedTuple):
    outer: list[Index]
    row: Index
    column: Index


class _Fetch(NamedTuple):
    """One part of an operand on its way from memory to the workers that use it."""

    fetcher: int
    part: tuple[int, ...]
    users: tuple[int, ...]
    channel: Channel | None


Read = tuple[Index, Dims, int]
"""A base and dimensions in words, and the offset in the page."""
Deliver = Callable[[Worker, Program, choreo.Fifo], None]
"""Adds the ops that take a finished tile out of a worker's buffer."""


class GemmPrograms:
    """Declares the operands of a section, and writes every worker's programs into it."""

    def __init__(
        self, section: SectionBuilder, mapping: GemmMapping, schedule: Schedule, machine: Machine
    ) -> None:
        self.section, self.mapping, self.schedule, self.machine = section, mapping, schedule, machine
        *self.sides, self.result = mapping.place(schedule.gm, schedule.gn, schedule.nk)
        self.params = [section.declare(choreo.Param(side.layout.dtype)) for side in self.sides]
        self.entry_words = [ENTRY_WORDS[param.dtype] for param in self.params]
        self.chunks = mapping.blocks // schedule.nk
        self.resident = {"a": A, "b": B}.get(schedule.resident)
        self.tiles = (
            ceil_div(mapping.rows, schedule.gm) // schedule.parts[1],
            ceil_div(mapping.columns, schedule.gn) // schedule.parts[2],
        )
        self.all_taps = sorted(itertools.chain(*mapping.phases), key=lambda tap: tap.slot)
        self.kept_tap_pages = tap_pages(self.all_taps, schedule.reach)
        self.buffers = {worker.cluster: self._declare_buffers(worker) for worker in schedule.workers}
        self.fetches = [self._declare_fetches(side) for side in (A, B)]

    def write(self, deliver: Deliver | None = None) -> None:
        """Without `deliver`, tiles are written to one more parameter."""
        output = None if deliver else self.section.declare(choreo.Param())
        span = self.schedule.gm * self.schedule.gn
        for worker in self.schedule.workers:
            site = choreo.cluster_site(worker.cluster)
            tile = self.section.declare(choreo.Fifo(site, 1, span, "virtual"))
            self._write_reader(worker, self.section.program(site, "read"))
            self._write_compute(worker, self.section.program(site, "compute"), tile, deliver)
            if output is not None:
                self._write_writer(worker, self.section.program(site, "write"), tile, output)

    def tile_order(self, worker: Worker, names: tuple[int, int, int]) -> list[tuple[int, range]]:
        """The worker's images, row tiles and column tiles under these names, the slowest to change first."""
        own = [range(part * n, (part + 1) * n) for part, n in zip(worker.part[1:], self.tiles, strict=True)]
        images, *tiles = zip(names, self._batch_of(worker) + own, strict=True)
        return [images, *tiles[:: -1 if self.resident == B else 1]]

    @contextlib.contextmanager
    def _each_tile(self, worker: Worker, program: Program) -> Iterator[TileIndex]:
        """Loops over a worker's tiles in the order that it finishes them."""
        with (
            self._each_pass(worker, program) as (outer, kept),
            self._each_of_pass(program, outer, kept) as index,
        ):
            yield self._in_part(index, worker.part)

    def _declare_buffers(self, worker: Worker) -> list[choreo.Fifo]:
        schedule, machine = self.schedule, self.machine
        halo = max(tap_page.halo for taps in self.mapping.phases for tap_page in self._tap_pages(taps))
        pages = [(schedule.gm + halo) * schedule.nk, schedule.gn * schedule.nk]
        depths = [min(MOST_PAGES, machine.l1_banks * (machine.bank_entries // page)) for page in pages]
        if self.resident is not None:
            pages[self.resident] = self.chunks * self._kept_chunk()
            depths[self.resident] = min(
                2, max(1, machine.l1_banks * (machine.bank_entries // pages[self.resident]))
            )
        site = choreo.cluster_site(worker.cluster)
        return [
            self.section.declare(choreo.Fifo(site, depths[side], pages[side], "b" if side else "a"))
            for side in (A, B)
        ]

    def _declare_fetches(self, side: int) -> list[_Fetch]:
        users: dict[tuple[int, tuple[int, ...]], list[int]] = {}
        for worker in self.schedule.workers:
            part = (worker.part[0], *((worker.part[1], 0), (0, worker.part[2]))[side])
            users.setdefault(((worker.a_from, worker.b_from)[side], part), []).append(worker.cluster)
        fetches = []
        for (fetcher, shared), clusters in users.items():
            receivers = [self.buffers[cluster][side] for cluster in clusters if cluster != fetcher]
            channel = self.section.channel(choreo.cluster_site(fetcher), receivers) if receivers else None
            fetches.append(_Fetch(fetcher, shared, tuple(clusters), channel))
        # What a leader fetches for others passes through the page that its own part then takes.
        return sorted(fetches, key=lambda fetch: fetch.fetcher in fetch.users)

    def _tap_pages(self, taps: Sequence[Tap]) -> list[TapPage]:
        if self.resident != A:
            return tap_pages(taps, self.schedule.reach)
        kept = [
            tap_page._replace(taps=tuple(tap for tap in tap_page.taps if tap in taps))
            for tap_page in self.kept_tap_pages
        ]
        return [tap_page for tap_page in kept if tap_page.taps]

    def _kept_page(self) -> int:
        """The entries of the resident operand that belong to one tap_page or tap."""
        schedule = self.schedule
        groups = schedule.gn if self.resident == B else schedule.gm + max(s.halo for s in self.kept_tap_pages)
        return groups * schedule.nk

    def _kept_chunk(self) -> int:
        return self._kept_page() * len(self.all_taps if self.resident == B else self.kept_tap_pages)

    @contextlib.contextmanager
    def _each_pass(self, worker: Worker, program: Program) -> Iterator[tuple[list[Index], Index]]:
        """Loops over the batch and over the tiles of the operand that changes least often."""
        batch = self._batch_of(worker)
        with program.loops([*map(len, batch), self.tiles[self.resident == B]]) as (*outer, kept):
            yield [counter + part.start for counter, part in zip(outer, batch, strict=True)], kept

    def _batch_of(self, worker: Worker) -> list[range]:
        """Workers divide the longest axis of the batch."""
        outer, part, parts = self.mapping.outer, worker.part[0], self.schedule.parts[0]
        batch = list(map(range, outer))
        if outer:
            batch[outer.index(max(outer))] = range(
                part * max(outer) // parts, (part + 1) * max(outer) // parts
            )
        return batch

    @contextlib.contextmanager
    def _each_of_pass(self, program: Program, outer: list[Index], kept: Index) -> Iterator[TileIndex]:
        with program.loops([self.tiles[self.resident != B]]) as (other,):
            yield TileIndex(outer, other, kept) if self.resident == B else TileIndex(outer, kept, other)

    def _in_part(self, index: TileIndex, part: Sequence[int]) -> TileIndex:
        return TileIndex(
            index.outer, index.row + part[1] * self.tiles[0], index.column + part[2] * self.tiles[1]
        )

    def _tap_page_word(self, tap: Tap) -> int:
        entries = tap.plane * self.sides[A].plane + tap.group * self.schedule.nk
        return entries * self.entry_words[A] + 2 * tap.lane

    def _each_tap_page(
        self, program: Program, taps: Sequence[Tap]
    ) -> Iterator[tuple[TapPage, Index, Index, Index, Index]]:
        """A tap_page, its word in A and its offset in a resident A, and its word and offset for B."""
        schedule = self.schedule
        page = schedule.gn * schedule.nk

        def shape(tap_page: TapPage) -> tuple[object, ...]:
            return tap_page.halo, self._tap_vectors(tap_page)

        with program.loops([self.chunks]) as (chunk,):
            kept = chunk * self._kept_chunk()
            a_chunk, b_chunk = (chunk * (self.sides[side].chunk * self.entry_words[side]) for side in (A, B))
            for _, run in itertools.groupby(self._tap_pages(taps), shape):
                own_pages = list(run)
                starts = [tap_page.start for tap_page in self.kept_tap_pages]
                vectors = [
                    (
                        self._tap_page_word(tap_page.start),
                        starts.index(tap_page.start) * self._kept_page() if self.resident == A else 0,
                        tap_page.taps[0].slot * page * self.entry_words[B],
                        self.all_taps.index(tap_page.taps[0]) * page if self.resident == B else 0,
                    )
                    for tap_page in own_pages
                ]
                for progression in progressions(vectors):
                    with program.loops(progression.counts) as counters:
                        a_word, a_offset, b_word, b_offset = progression.at(counters)
                        yield (
                            own_pages[0],
                            a_chunk + a_word,
                            kept + a_offset,
                            b_chunk + b_word,
                            kept + b_offset,
                        )

    def _tap_vectors(self, tap_page: TapPage) -> list[tuple[int, ...]]:
        """Each tap's offset in the page of A, and its word and offset for B from the tap_page's first."""
        nk, first = self.schedule.nk, tap_page.taps[0]
        page = self.schedule.gn * nk
        return [
            (
                (tap.group - tap_page.start.group) * nk,
                (tap.slot - first.slot) * page * self.entry_words[B],
                (self.all_taps.index(tap) - self.all_taps.index(first)) * page if self.resident == B else 0,
            )
            for tap in tap_page.taps
        ]

    def _each_tap(self, program: Program, tap_page: TapPage) -> Iterator[list[Index]]:
        for progression in progressions(self._tap_vectors(tap_page)):
            with program.loops(progression.counts) as counters:
                yield progression.at(counters)

    def _kept_reads(self) -> list[Read]:
        assert self.resident is not None
        schedule, words, page = self.schedule, self.entry_words[self.resident], self._kept_page()
        if self.resident == A:
            runs = [
                (self._tap_page_word(s.start), (schedule.gm + s.halo) * schedule.nk)
                for s in self.kept_tap_pages
            ]
        else:
            runs = [(tap.slot * page * words, page) for tap in self.all_taps]
        chunk = self.sides[self.resident].chunk * words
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

    def _fetch(
        self, worker: Worker, program: Program, side: int, index: TileIndex, reads: list[Read]
    ) -> None:
        buffer, strides = self.buffers[worker.cluster][side], self.sides[side]
        for fetch in self.fetches[side]:
            if fetch.fetcher == worker.cluster:
                own = self._in_part(index, fetch.part)
                tile = own.column if side == B else own.row
                base = (dot(index.outer, strides.outer) + tile * strides.tile) * self.entry_words[side]
                program.add(choreo.Reserve(buffer))
                for start, dims, offset in reads:
                    program.add(
                        choreo.ReadTiles(
                            self.params[side], choreo.Pattern(base + start, dims), buffer, offset
                        )
                    )
                program.add(choreo.ReadBarrier())
                if fetch.channel is not None:
                    program.add(*fetch.channel.send(buffer, discard=worker.cluster not in fetch.users))
                if worker.cluster in fetch.users:
                    program.add(choreo.Push(buffer))
            elif worker.cluster in fetch.users and fetch.channel is not None:
                program.add(*fetch.channel.receive(buffer))

    def _write_reader(self, worker: Worker, program: Program) -> None:
        schedule = self.schedule
        b_dims = ((schedule.gn * schedule.nk * self.entry_words[B], 1),)
        with self._each_pass(worker, program) as (outer, kept):
            if self.resident is not None:
                self._fetch(worker, program, self.resident, TileIndex(outer, kept, kept), self._kept_reads())
            with self._each_of_pass(program, outer, kept) as index:
                for taps in self.mapping.phases:
                    for tap_page, a_word, _, b_word, _ in self._each_tap_page(program, taps):
                        if self.resident != A:
                            words = (schedule.gm + tap_page.halo) * schedule.nk * self.entry_words[A]
                            self._fetch(worker, program, A, index, [(a_word, ((words, 1),), 0)])
                        if self.resident != B:
                            for _, tap_word, _ in self._each_tap(program, tap_page):
                                self._fetch(worker, program, B, index, [(b_word + tap_word, b_dims, 0)])

    def _write_compute(
        self, worker: Worker, program: Program, tile: choreo.Fifo, deliver: Deliver | None
    ) -> None:
        schedule, buffers = self.schedule, self.buffers[worker.cluster]
        gemm = choreo.Gemm(schedule.gm, schedule.gn, schedule.nk)

        @contextlib.contextmanager
        def holding(side: int, now: bool) -> Iterator[None]:
            program.add(*([choreo.Wait(buffers[side])] if now else []))
            yield
            program.add(*([choreo.Pop(buffers[side])] if now else []))

        with (
            self._each_pass(worker, program) as (outer, kept),
            holding(self.resident or A, self.resident is not None),
            self._each_of_pass(program, outer, kept),
        ):
            for taps in self.mapping.phases:
                program.add(choreo.AcquireAcc(tile.page_tiles))
                for tap_page, _, a_kept, _, b_kept in self._each_tap_page(program, taps):
                    with holding(A, self.resident != A):
                        for a_tap, _, b_tap in self._each_tap(program, tap_page):
                            a = choreo.View(buffers[A], 0, a_tap + (a_kept if self.resident == A else 0))
                            b = choreo.View(buffers[B], 0, b_tap + (b_kept if self.resident == B else 0))
                            with holding(B, self.resident != B):
                                program.add(choreo.Compute(gemm, (a, b)))
                program.add(choreo.Reserve(tile), choreo.PackAcc(tile, tile.page_tiles), choreo.ReleaseAcc())
                if deliver is None:
                    program.add(choreo.Push(tile))
                else:
                    deliver(worker, program, tile)

    def _write_writer(
        self, worker: Worker, program: Program, tile: choreo.Fifo, output: choreo.Param
    ) -> None:
        result = self.result
        with self._each_tile(worker, program) as index, program.loops([len(self.mapping.phases)]) as (phase,):
            base = (
                dot(index.outer, result.outer)
                + index.row * result.row_tile
                + index.column * result.column_tile
            )
            pattern = choreo.Pattern(base + phase * result.phase, ((tile.page_tiles, 1),))
            program.add(
                choreo.Wait(tile), choreo.WriteTiles(tile, output, pattern), choreo.Flush(), choreo.Pop(tile)
            )
        program.add(choreo.WriteBarrier())
