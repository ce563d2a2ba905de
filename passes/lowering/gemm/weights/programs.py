"""The engine programs of a weight gradient."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import simplest
from kohaku_ir.dialects.choreo.builder import Channel, Program, SectionBuilder
from kohaku_ir.ir.affine import Index
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.fetching import Operand, Read, TileIndex
from kohaku_ir.passes.lowering.gemm.programs import MOST_PAGES, A, B
from kohaku_ir.passes.lowering.gemm.shares import Share, sampled_shares
from kohaku_ir.passes.lowering.gemm.weights.tiling import SlotTiling
from kohaku_ir.passes.lowering.progressions import dot


class SlotPrograms:
    """Its parameters are the gradient, the input and the result."""

    def __init__(
        self, section: SectionBuilder, tiling: SlotTiling, machine: Machine, part: float = 1
    ) -> None:
        self.section, self.tiling, self.mapping, self.machine = section, tiling, tiling.mapping, machine
        self.places, self.shares = tiling.places, sampled_shares(tiling, part)
        channels: dict[tuple[object, ...], Channel] = {}
        self.factors = [
            Operand(section, side, self._declare_buffers(number), self.shares, channels)
            for number, side in enumerate((self.places.a, self.places.b))
        ]

    def write(self) -> None:
        output = self.section.declare(choreo.Param())
        for cluster, share in self.shares.items():
            site = choreo.cluster_site(cluster)
            tile = self.section.declare(choreo.Fifo(site, 1, self.tiling.gm * self.tiling.gn, "virtual"))
            self._write_reader(share, self.section.program(site, "read"))
            self._write_compute(share, self.section.program(site, "compute"), tile)
            self._write_writer(share, self.section.program(site, "write"), tile, output)

    def _declare_buffers(self, side: int) -> dict[int, choreo.Fifo]:
        page = self.tiling.page_entries(side, self.tiling.runs)
        depth = min(MOST_PAGES, self.machine.l1_banks * (self.machine.bank_entries // page))
        space: Literal["a", "b"] = "b" if side == B else "a"
        return {
            cluster: self.section.declare(choreo.Fifo(choreo.cluster_site(cluster), depth, page, space))
            for cluster in self.shares
        }

    @contextlib.contextmanager
    def _each_tile(self, share: Share, program: Program) -> Iterator[TileIndex]:
        with program.loops(map(len, [*share.batch, share.rows, share.columns])) as (*outer, row, column):
            starts = [counter + part.start for counter, part in zip(outer, share.batch, strict=True)]
            yield TileIndex(starts, row, column)

    def _each_fetch(self, program: Program) -> Iterator[tuple[list[Index], int]]:
        """Gives the set of images, the row and the column of each one's first position, and their number."""
        (images, rows, columns), runs = self.mapping.positions, self.tiling.runs
        whole, rest = divmod(columns, runs)
        with program.loops([images, rows]) as counters:
            with program.loops([whole]) as (fetch,):
                yield [*counters, fetch * runs], runs
            if rest:
                yield [*counters, columns - rest], rest

    def _read(self, side: int, position: list[Index], runs: int) -> Read:
        mapping, words = self.mapping, self.factors[side].entry_words
        _, images, row, column = (
            words * each for each in self.tiling.slots(side).strides(mapping.conv.images)
        )
        channels = self.tiling.channel_groups[side] * words, 1
        if side == A:
            return dot(position, [images, row, column]), simplest(((runs, column), channels)), 0
        (y_stride, y_dilation), (x_stride, x_dilation) = mapping.steps
        columns = (
            [((runs - 1) * mapping.advance + mapping.across, column)]
            if mapping.advance < mapping.across
            else [(runs, x_stride * column), (mapping.across, x_dilation * column)]
        )
        dims = *columns, (mapping.down, y_dilation * row), channels
        return dot(position, [images, y_stride * row, x_stride * column]), simplest(dims), 0

    def _write_reader(self, share: Share, program: Program) -> None:
        with self._each_tile(share, program) as index:
            for position, runs in self._each_fetch(program):
                for side, factor in enumerate(self.factors):
                    factor.fetch(share.cluster, program, index, [self._read(side, position, runs)])

    def _write_compute(self, share: Share, program: Program, tile: choreo.Fifo) -> None:
        tiling, (a, b) = self.tiling, (factor.buffers[share.cluster] for factor in self.factors)
        advance = self.mapping.advance * self.mapping.down * tiling.channel_groups[B]
        with self._each_tile(share, program):
            program.add(choreo.AcquireAcc(tile.page_tiles))
            for _, runs in self._each_fetch(program):
                program.add(choreo.Wait(a), choreo.Wait(b))
                with program.loops([runs]) as (run,):
                    views = choreo.View(a, 0, run * tiling.gm), choreo.View(b, 0, run * advance)
                    program.add(choreo.Compute(choreo.Gemm(tiling.gm, tiling.gn, 1, 0), views))
                program.add(choreo.Pop(a), choreo.Pop(b))
            program.add(choreo.Reserve(tile), choreo.PackAcc(tile, tile.page_tiles), choreo.Push(tile))
            program.add(choreo.ReleaseAcc())

    def _write_writer(self, share: Share, program: Program, tile: choreo.Fifo, output: choreo.Param) -> None:
        result = self.places.result
        with self._each_tile(share, program) as index:
            row, column = index.row + share.rows.start, index.column + share.columns.start
            base = dot(index.outer, result.outer) + row * result.row_tile + column * result.column_tile
            store = choreo.WriteTiles(tile, output, choreo.Pattern(base, ((tile.page_tiles, 1),)))
            program.add(choreo.Wait(tile), store, choreo.Flush(), choreo.Pop(tile))
        program.add(choreo.WriteBarrier())
