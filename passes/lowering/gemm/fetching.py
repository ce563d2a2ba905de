"""The buffers of a contraction's clusters, and how each operand gets from memory into them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import Dims
from kohaku_ir.dialects.choreo.builder import Channel, Program, SectionBuilder
from kohaku_ir.dialects.choreo.resources import ENTRY_WORDS
from kohaku_ir.ir.affine import Index
from kohaku_ir.passes.lowering.gemm.placement import Side
from kohaku_ir.passes.lowering.gemm.shares import Share
from kohaku_ir.passes.lowering.progressions import dot

Read = tuple[Index, Dims, int]
"""A base and dimensions in words, and the offset in the page."""


class TileIndex(NamedTuple):
    """The row and the column count from the start of a cluster's share."""

    outer: list[Index]
    row: Index
    column: Index


class _Fetch(NamedTuple):
    """One part of an operand on its way from memory to the clusters that use it."""

    fetcher: int
    first_entry: int
    users: tuple[int, ...]
    channel: Channel | None


class Operand:
    def __init__(
        self,
        section: SectionBuilder,
        side: Side,
        buffers: Mapping[int, choreo.Fifo],
        shares: Mapping[int, Share],
        channels: dict[tuple[object, ...], Channel],
    ) -> None:
        """It declares its parameter. `channels` are those that other operands have declared."""
        self.side, self.buffers = side, buffers
        self.param = section.declare(choreo.Param(side.layout.dtype))
        self.entry_words = ENTRY_WORDS[self.param.dtype]
        users: dict[tuple[int, int], list[int]] = {}
        for cluster, share in shares.items():
            first = side.first + share.rows.start * side.row_tile + share.columns.start * side.column_tile
            users.setdefault((share.fetchers[buffers[cluster].space == "b"], first), []).append(cluster)
        fetches = []
        for (fetcher, first), clusters in users.items():
            receivers = tuple(buffers[cluster] for cluster in clusters if cluster != fetcher)
            if receivers and (fetcher, receivers) not in channels:
                channels[fetcher, receivers] = section.channel(choreo.cluster_site(fetcher), receivers)
            fetches.append(_Fetch(fetcher, first, tuple(clusters), channels.get((fetcher, receivers))))
        # What a leader fetches for others passes through the page that its own part then takes.
        self._fetches = sorted(fetches, key=lambda fetch: fetch.fetcher in fetch.users)

    @property
    def chunk_words(self) -> int:
        return self.side.chunk * self.entry_words

    def fetch(self, cluster: int, program: Program, index: TileIndex, reads: Sequence[Read]) -> None:
        """Append what the cluster's reader does for one page."""
        buffer, side = self.buffers[cluster], self.side
        entry = dot([*index.outer, index.row, index.column], [*side.outer, side.row_tile, side.column_tile])
        for fetch in self._fetches:
            if fetch.fetcher == cluster:
                base = (entry + fetch.first_entry) * self.entry_words
                program.add(choreo.Reserve(buffer))
                for start, dims, offset in reads:
                    program.add(
                        choreo.ReadTiles(self.param, choreo.Pattern(base + start, dims), buffer, offset)
                    )
                program.add(choreo.ReadBarrier())
                if fetch.channel is not None:
                    program.add(*fetch.channel.send(buffer, discard=cluster not in fetch.users))
                if cluster in fetch.users:
                    program.add(choreo.Push(buffer))
            elif cluster in fetch.users and fetch.channel is not None:
                program.add(*fetch.channel.receive(buffer))

    def fetch_chunk(
        self, cluster: int, program: Program, index: TileIndex, chunk: Index, entries: int
    ) -> None:
        self.fetch(
            cluster, program, index, [(chunk * self.chunk_words, ((entries * self.entry_words, 1),), 0)]
        )

    def fetch_table(self, cluster: int, program: Program) -> None:
        side = self.side
        whole = (-side.first * self.entry_words, ((side.table_entries * self.entry_words, 1),), 0)
        self.fetch(cluster, program, TileIndex([0] * len(side.outer), 0, 0), [whole])
