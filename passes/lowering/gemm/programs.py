"""The engine programs of a tiled contraction."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import Dims, simplest
from kohaku_ir.dialects.choreo.builder import Channel, Program, SectionBuilder
from kohaku_ir.dialects.choreo.resources import ENTRY_WORDS
from kohaku_ir.ir.affine import Index
from kohaku_ir.ir.layout import Shape
from kohaku_ir.layouts.convolution import Strips
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.mappings import Tap, TapPage, tap_pages
from kohaku_ir.passes.lowering.gemm.schedule import streamed_tile
from kohaku_ir.passes.lowering.gemm.shares import Share, shares_of
from kohaku_ir.passes.lowering.gemm.tiling import Tiling
from kohaku_ir.passes.lowering.interface import CHANNELS, IMAGES, ROWS, Deliver, TileOrder
from kohaku_ir.passes.lowering.progressions import dot, progressions

A, B = 0, 1
MOST_PAGES = 4
"""In a short ring the same flits come round again soon, and can share staging slots."""


class TileIndex(NamedTuple):
    """The row and the column count from the start of a cluster's share."""

    outer: list[Index]
    row: Index
    column: Index


class _Fetch(NamedTuple):
    """One part of an operand on its way from memory to the clusters that use it."""

    fetcher: int
    first_tile: int
    users: tuple[int, ...]
    channel: Channel | None


class _Step(NamedTuple):
    """A page of A for `runs` chunks of K. Words are in memory, and offsets within a resident operand."""

    page: TapPage
    runs: int
    a_word: Index
    a_offset: Index
    b_word: Index
    b_offset: Index


Read = tuple[Index, Dims, int]
"""A base and dimensions in words, and the offset in the page."""


class GemmPrograms:
    """Declares the operands of a section, and writes every cluster's programs into it."""

    def __init__(self, section: SectionBuilder, tiling: Tiling, shape: Shape, machine: Machine) -> None:
        self.section, self.tiling, self.shape, self.machine = section, tiling, shape, machine
        self.mapping, self.gm, self.gn, self.nk = tiling.mapping, tiling.gm, tiling.gn, tiling.nk
        *self.sides, self.result = tiling.places
        self.params = [section.declare(choreo.Param(side.layout.dtype)) for side in self.sides]
        self.entry_words = [ENTRY_WORDS[param.dtype] for param in self.params]
        self.chunks = self.mapping.blocks // self.nk
        self.resident = {"a": A, "b": B}.get(tiling.resident)
        self.all_taps = sorted(itertools.chain(*self.mapping.phases), key=lambda tap: tap.slot)
        self.kept_pages = tap_pages(self.all_taps, tiling.halo)
        self.shares = shares_of(tiling)
        self.buffers = {cluster: self._declare_buffers(cluster) for cluster in self.shares}
        self.fetches = [self._declare_fetches(side) for side in (A, B)]

    @property
    def clusters(self) -> list[int]:
        return list(self.shares)

    @property
    def tile(self) -> Shape:
        return streamed_tile(self.tiling, self.shape)

    @property
    def tile_words(self) -> int:
        return self.gm * self.gn

    @property
    def strips(self) -> Strips | None:
        return self.mapping.strips

    def tile_order(self, cluster: int) -> TileOrder:
        share = self.shares[cluster]
        rows, columns = (ROWS, share.rows), (CHANNELS, share.columns)
        return [(IMAGES, share.batch[0]), *((columns, rows) if self.resident == B else (rows, columns))]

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

    def _declare_buffers(self, cluster: int) -> list[choreo.Fifo]:
        machine = self.machine
        halo = max(page.halo for taps in self.mapping.phases for page in self._tap_pages(taps))
        pages = [groups * self.nk * self.tiling.runs for groups in (self.gm + halo, self.gn)]
        depths = [min(MOST_PAGES, machine.l1_banks * (machine.bank_entries // page)) for page in pages]
        if self.resident is not None:
            kept = pages[self.resident] = self.chunks * self._kept_chunk()
            depths[self.resident] = min(2, max(1, machine.l1_banks * (machine.bank_entries // kept)))
        site = choreo.cluster_site(cluster)
        return [
            self.section.declare(choreo.Fifo(site, depths[side], pages[side], "b" if side else "a"))
            for side in (A, B)
        ]

    def _declare_fetches(self, side: int) -> list[_Fetch]:
        users: dict[tuple[int, int], list[int]] = {}
        for cluster, share in self.shares.items():
            tiles = share.columns if side == B else share.rows
            users.setdefault((share.fetchers[side], tiles.start), []).append(cluster)
        fetches = []
        for (fetcher, first_tile), clusters in users.items():
            receivers = [self.buffers[cluster][side] for cluster in clusters if cluster != fetcher]
            channel = self.section.channel(choreo.cluster_site(fetcher), receivers) if receivers else None
            fetches.append(_Fetch(fetcher, first_tile, tuple(clusters), channel))
        # What a leader fetches for others passes through the page that its own part then takes.
        return sorted(fetches, key=lambda fetch: fetch.fetcher in fetch.users)

    def _tap_pages(self, taps: Sequence[Tap]) -> list[TapPage]:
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

    def _chunk_words(self, side: int) -> int:
        return self.sides[side].chunk * self.entry_words[side]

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
        entries = tap.plane * self.sides[A].plane + tap.group * self.nk
        return entries * self.entry_words[A] + 2 * tap.lane

    def _each_chunk(self, program: Program) -> Iterator[tuple[Index, int]]:
        """Loops over the fetches along K. It gives each one's first chunk, and how many it takes."""
        whole, rest = divmod(self.chunks, self.tiling.runs)
        with program.loops([whole]) as (counter,):
            yield counter * self.tiling.runs, self.tiling.runs
        if rest:
            yield self.chunks - rest, rest

    def _each_step(self, program: Program, taps: Sequence[Tap]) -> Iterator[_Step]:
        b_page, starts = self.gn * self.nk, [page.start for page in self.kept_pages]
        for chunk, runs in self._each_chunk(program):
            kept = chunk * self._kept_chunk()
            a_chunk, b_chunk = (chunk * self._chunk_words(side) for side in (A, B))
            for _, alike in itertools.groupby(
                self._tap_pages(taps), lambda p: (p.halo, self._tap_vectors(p))
            ):
                pages = list(alike)
                vectors = [
                    (
                        self._page_word(page.start),
                        starts.index(page.start) * self._kept_page() if self.resident == A else 0,
                        page.taps[0].slot * b_page * self.entry_words[B],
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
                            kept + a_offset,
                            b_chunk + b_word,
                            kept + b_offset,
                        )

    def _tap_vectors(self, page: TapPage) -> list[tuple[int, ...]]:
        """Each tap's offset in the page of A, and its word and offset for B from the page's first tap."""
        first, b_page = page.taps[0], self.gn * self.nk
        return [
            (
                (tap.group - page.start.group) * self.nk,
                (tap.slot - first.slot) * b_page * self.entry_words[B],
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
            self.entry_words[self.resident],
            self._kept_page(),
            self._chunk_words(self.resident),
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
        words = self._run_entries(side, step.page) * self.entry_words[side]
        return [(word, simplest(((step.runs, self._chunk_words(side)), (words, 1))), 0)]

    def _fetch(self, cluster: int, program: Program, side: int, index: TileIndex, reads: list[Read]) -> None:
        buffer, strides = self.buffers[cluster][side], self.sides[side]
        for fetch in self.fetches[side]:
            if fetch.fetcher == cluster:
                tile = (index.column if side == B else index.row) + fetch.first_tile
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
                    program.add(*fetch.channel.send(buffer, discard=cluster not in fetch.users))
                if cluster in fetch.users:
                    program.add(choreo.Push(buffer))
            elif cluster in fetch.users and fetch.channel is not None:
                program.add(*fetch.channel.receive(buffer))

    def _write_reader(self, share: Share, program: Program) -> None:
        cluster = share.cluster
        with self._each_pass(share, program) as (outer, kept):
            if self.resident is not None:
                self._fetch(cluster, program, self.resident, TileIndex(outer, kept, kept), self._kept_reads())
            with self._each_of_pass(share, program, outer, kept) as index:
                for taps in self.mapping.phases:
                    for step in self._each_step(program, taps):
                        if self.resident != A:
                            self._fetch(cluster, program, A, index, self._passing_read(A, step, step.a_word))
                        if self.resident != B:
                            for _, tap_word, _ in self._each_tap(program, step.page):
                                self._fetch(
                                    cluster,
                                    program,
                                    B,
                                    index,
                                    self._passing_read(B, step, step.b_word + tap_word),
                                )

    def _write_compute(
        self, share: Share, program: Program, tile: choreo.Fifo, deliver: Deliver | None
    ) -> None:
        buffers = self.buffers[share.cluster]
        with (
            self._each_pass(share, program) as (outer, kept),
            _holding(program, None if self.resident is None else buffers[self.resident]),
            self._each_of_pass(share, program, outer, kept),
        ):
            for taps in self.mapping.phases:
                program.add(choreo.AcquireAcc(tile.page_tiles))
                for step in self._each_step(program, taps):
                    self._write_gemms(program, buffers, step)
                program.add(choreo.Reserve(tile), choreo.PackAcc(tile, tile.page_tiles), choreo.ReleaseAcc())
                if deliver is None:
                    program.add(choreo.Push(tile))
                else:
                    deliver(share.cluster, program, tile)

    def _write_gemms(self, program: Program, buffers: list[choreo.Fifo], step: _Step) -> None:
        gemm = choreo.Gemm(self.gm, self.gn, self.nk)
        a_start = step.a_offset if self.resident == A else 0
        b_start = step.b_offset if self.resident == B else 0
        with _holding(program, None if self.resident == A else buffers[A]):
            for a_tap, _, b_tap in self._each_tap(program, step.page):
                with (
                    _holding(program, None if self.resident == B else buffers[B]),
                    program.loops([step.runs]) as (run,),
                ):
                    a = choreo.View(buffers[A], 0, a_tap + a_start + run * self._run_entries(A, step.page))
                    b = choreo.View(buffers[B], 0, b_tap + b_start + run * self._run_entries(B, step.page))
                    program.add(choreo.Compute(gemm, (a, b)))

    def _write_writer(self, share: Share, program: Program, tile: choreo.Fifo, output: choreo.Param) -> None:
        result = self.result
        with (
            self._each_pass(share, program) as (outer, kept),
            self._each_of_pass(share, program, outer, kept) as index,
            program.loops([len(self.mapping.phases)]) as (phase,),
        ):
            row, column = index.row + share.rows.start, index.column + share.columns.start
            base = dot(index.outer, result.outer) + row * result.row_tile + column * result.column_tile
            pattern = choreo.Pattern(base + phase * result.phase, ((tile.page_tiles, 1),))
            program.add(
                choreo.Wait(tile), choreo.WriteTiles(tile, output, pattern), choreo.Flush(), choreo.Pop(tile)
            )
        program.add(choreo.WriteBarrier())


@contextlib.contextmanager
def _holding(program: Program, buffer: choreo.Fifo | None) -> Iterator[None]:
    """Wait for a page of the buffer, if there is one, and free it afterwards."""
    if buffer is not None:
        program.add(choreo.Wait(buffer))
    yield
    if buffer is not None:
        program.add(choreo.Pop(buffer))
