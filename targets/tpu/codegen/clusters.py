"""Merges each cluster's engines into one stream of FILLs, GEMMs and DRAINs.

A cluster blocks on a FILL until it has landed, and on a GEMM until the last sweep has ended. So a fetch
overlaps only the sweep before it, and loads that buffers have room for are spread between the GEMMs.
"""

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import simplest
from kohaku_ir.support.integers import ceil_div
from kohaku_ir.targets.tpu.codegen.actions import (
    SCRATCH,
    Action,
    Compute,
    Drain,
    Load,
    Place,
    Words,
    inexpressible,
)
from kohaku_ir.targets.tpu.codegen.fills import Piece, early_pieces, operand_ranges, pieces_of
from kohaku_ir.targets.tpu.codegen.stream import Flit, Stream, addressed
from kohaku_ir.targets.tpu.isa import cluster

_ADDRESS = cluster.FILL.fields["addr"]
_gemm, _fill = (functools.lru_cache(maxsize=4096)(form) for form in (cluster.GEMM, cluster.FILL))
_BURST_WORDS = 8
_SHIFTS = range(-32, cluster.TRUE_ANCHOR + 1)
"""A term's exponent wraps and does not saturate, so shifts are kept to about what has run on the RTL."""
_SHORT_FILL = 32
"""Where cores read too, a FILL has at most so many entries, since their reads wait for all of it."""
_LEAST_PREFETCH = 150
"""Cycles of overlap that are worth one more FILL."""


class Clusters:
    def __init__(self, stream: Stream, actions: Sequence[Action], starts: Mapping[choreo.Fifo, int]) -> None:
        self._stream, self._machine, self._starts = stream, stream.machine, starts
        self._pieces = pieces_of(actions, starts, stream.machine)
        self._pending: defaultdict[str, list[Piece]] = defaultdict(list)
        """By fetcher, a heap of what has room in L1 and is not yet sent."""
        self._fetchers: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for load in self._pieces:
            for buffer, _ in load.places:
                self._fetchers[buffer.site][load.op.buffer.site] = None
        self._alternating = any(len(fetchers) > 1 for fetchers in self._fetchers.values())
        self._early = early_pieces(actions, self._pieces, starts, self._may_move)
        self._feeders = {a.site for a in actions if isinstance(a, Drain) and isinstance(a.to, Place)}
        """Clusters that wait for a core after each tile, and so have time to spare."""
        cores_read = any(isinstance(a, Load) and a.op.buffer.space == "local" for a in actions)
        self._longest_fill = _SHORT_FILL if cores_read else self._machine.fill_entries
        self._source: dict[str, str] = {}
        self._sweeping: dict[str, list[range]] = {}
        self._idle: defaultdict[str, float] = defaultdict(float)
        """By fetcher, the cycles for which it could fetch without holding up its next GEMM."""
        self._backlog: defaultdict[str, float] = defaultdict(float)
        """By cluster, about how long its port will take over the results that it has drained."""
        writers = {a.site for a in actions if isinstance(a, Drain) and isinstance(a.to, Words)}
        self._ports = {site: self._machine.port_of(stream.units[site]) for site in writers}
        self._emitting: dict[str, Flit] = {}
        """The DRAIN that closes each cluster's fused emit."""
        self._emitted_last: dict[str, bool] = {}

    def load(self, load: Load) -> None:
        self._release(self._pieces[load])

    def _release(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            heapq.heappush(self._pending[piece.sites[0]], piece)

    def _may_move(self, load: Load) -> bool:
        is_constant = load.words is not None and not self._stream.aliases.is_written(load.words)
        return is_constant and not any(buffer.alias for buffer in self._starts)

    def sweep(self, number: int, action: Compute, following: Action | None) -> bool:
        """Returns whether the GEMM also does the drain that follows it."""
        site, gemm, machine = action.site, action.op.function, self._machine
        assert isinstance(gemm, choreo.Gemm)
        if gemm.acc_tiles > machine.acc_subtiles or max(gemm.rows, gemm.columns, gemm.blocks) > 255:
            reason = f"a GEMM has at most {machine.acc_subtiles} sub-tiles, and 255 groups or blocks each way"
            raise inexpressible(action.op, reason)
        if gemm.shift not in _SHIFTS:
            raise inexpressible(action.op, f"a GEMM shifts by {_SHIFTS[0]} to {_SHIFTS[-1]} bits")
        self._fill(self._due(number, site))
        ranges = operand_ranges(action, self._starts)
        (abank, aoff), (bbank, boff) = (divmod(entries.start, machine.bank_entries) for entries in ranges)
        fields = {"gm": gemm.rows, "gn": gemm.columns, "nk": gemm.blocks, "acc": int(not action.fresh)}
        fields["anchor"] = cluster.TRUE_ANCHOR - gemm.shift
        fields |= {"abank": abank, "aoff": aoff, "bbank": bbank, "boff": boff}
        flits: list[Flit] = [_gemm(**fields)]
        emits = (
            isinstance(following, Drain)
            and isinstance(following.to, Words)
            and (following.site, following.tiles) == (site, gemm.acc_tiles)
            and (gemm.blocks > 1 or not action.fresh)
        )
        if emits:
            assert isinstance(following, Drain)
            to = self._destination(following)
            flits = [
                *self._closing(site),
                addressed(cluster.GEMM(**fields, emit=1), _ADDRESS, to.base, to.start),
            ]
            self._emitting[site] = addressed(
                cluster.DRAIN(n=gemm.acc_tiles, fuse=1), _ADDRESS, to.base, to.start
            )
        self._stream.send({site: flits})
        self._release(self._early.get(number, ()))
        self._sweeping[site] = ranges
        self._emitted_last[site] = emits
        # A FILL waits until the port has accepted the cluster's earlier results, and holds up all after it.
        blocked = max(0, self._backlog[site] - self._write_cycles(machine.costs.port_queue_words))
        self._idle[site] = gemm.acc_tiles * gemm.blocks - blocked
        self._idle[site] += self._write_cycles(gemm.acc_tiles) if emits else 0
        self._elapse(site, gemm.acc_tiles * gemm.blocks + machine.costs.sweep_gap)
        if emits:
            self._queue_writes(site, gemm.acc_tiles)
        return emits

    def _write_cycles(self, words: int) -> float:
        return words * self._machine.burst_write_cycles(_BURST_WORDS) / _BURST_WORDS

    def _queue_writes(self, site: str, words: int) -> None:
        """The clusters of a port are taken to write at the same time."""
        self._backlog[site] += self._write_cycles(words) * list(self._ports.values()).count(self._ports[site])

    def _elapse(self, site: str, cycles: float) -> None:
        self._backlog[site] = max(0, self._backlog[site] - cycles)

    def fetch_during_sweep(self, site: str) -> None:
        """A drain is next, which would leave the port idle until the sweep has ended."""
        self._fill(self._ahead(site, {}))

    def drain(self, action: Drain) -> None:
        site, stream = action.site, self._stream
        if isinstance(action.to, Place):
            core, word = action.to.buffer.site, self._starts[action.to.buffer] + action.to.tile
            to_core = cluster.sent_to(stream.units[core], cluster.TO_CORE_L1, self._machine.agent)
            flit: Flit = cluster.DRAIN(n=action.tiles, addr=32 * word, **to_core)
            stream.send({site: [*self._closing(site), flit]}, (core, ceil_div(action.tiles, _BURST_WORDS)))
        else:
            to = self._destination(action)
            flit = addressed(cluster.DRAIN(n=action.tiles), _ADDRESS, to.base, to.start)
            stream.send({site: [*self._closing(site), flit]})
            self._queue_writes(site, action.tiles)
        self._sweeping.pop(site, None)

    def fetch_all_of(self, tensor: int) -> None:
        """Send the loads of a tensor that is about to be overwritten."""
        pending = [piece for heap in self._pending.values() for piece in sorted(heap)]
        if any(self._stream.aliases.tensor_of(piece.words) == tensor for piece in pending):
            for heap in self._pending.values():
                heap.clear()
            self._fill(pending)

    def close(self) -> None:
        for site in list(self._emitting):
            self._stream.send({site: self._closing(site)})

    def finish(self) -> None:
        """The next section may fill any entry, so no sweep may still be running."""
        for site in list(self._sweeping):
            self._end_sweep(site)
        self.close()

    def _closing(self, site: str) -> list[Flit]:
        return [self._emitting.pop(site)] if site in self._emitting else []

    def _destination(self, action: Drain) -> Words:
        to = action.to
        assert isinstance(to, Words)
        if to.bounds or simplest(to.dims) not in ((), ((action.tiles, 1),)):
            raise inexpressible(action.op, "a cluster writes consecutive words only")
        self._stream.before_write(action.site, to)
        return to

    def _due(self, number: int, site: str) -> list[Piece]:
        """What this GEMM needs, and as much more as can be fetched during the last sweep."""
        due = []
        for fetcher in self._fetchers[site]:
            heap = self._pending[fetcher]
            while heap and heap[0].need <= number:
                due.append(heapq.heappop(heap))
        if self._alternating and due:
            # Changing a cluster's fetcher costs an await, so all fetchers change together.
            rank = max(piece.load.rank for piece in due)
            for heap in self._pending.values():
                due += [piece for piece in heap if piece.load.rank < rank]
                heap[:] = sorted(piece for piece in heap if piece.load.rank >= rank)
        for piece in due:
            self._idle[piece.sites[0]] -= piece.count * self._entry_cycles(piece)
        sources = {other: piece.sites[0] for piece in sorted(due, key=_order) for other in piece.sites}
        return due + self._ahead(site, sources)

    def _ahead(self, site: str, sources: Mapping[str, str]) -> list[Piece]:
        """What the site has time to fetch before it is needed. `sources` are the fetchers that come first."""
        heap, due = self._pending[site], []
        while heap and heap[0].is_early and site in self._feeders and self._can_prefetch(heap[0], sources):
            due.append(heapq.heappop(heap))
        while heap and self._idle[site] >= _LEAST_PREFETCH and self._can_prefetch(heap[0], sources):
            count = math.ceil(self._idle[site] / self._entry_cycles(heap[0]))
            due.append(heap[0].cut(count) if 3 * count < 2 * heap[0].count else heapq.heappop(heap))
            self._idle[site] -= due[-1].count * self._entry_cycles(due[-1])
        return due

    def _entry_cycles(self, piece: Piece) -> int:
        return self._machine.entry_read_cycles(piece.entry_words == 4)

    def _can_prefetch(self, piece: Piece, sources: Mapping[str, str]) -> bool:
        fetcher = piece.sites[0]
        same = all(sources.get(site, self._source.get(site, fetcher)) == fetcher for site in piece.sites)
        rivals = (other for site in piece.sites for other in self._fetchers[site] if other != fetcher)
        contested = any(set(piece.sites) & set(p.sites) for other in rivals for p in self._pending[other])
        return same and not contested and not self._swept(piece)

    def _swept(self, piece: Piece) -> list[str]:
        """The sites whose running sweep may still read what the piece overwrites."""
        return [
            site
            for site, first in zip(piece.sites, piece.entries, strict=True)
            if site in self._sweeping
            and (busy := self._sweeping[site][piece.side == "b"]).start < first + piece.count
            and first < busy.stop
        ]

    def _end_sweep(self, site: str) -> None:
        """Only a DRAIN waits for a sweep: the one that closes it, or one of a single word to scratch."""
        word = len(self._machine.ports) * self._machine.cluster_fence_words + list(self._stream.units).index(
            site
        )
        flits = self._closing(site)
        if not (flits and self._emitted_last[site]):
            flits.append(addressed(cluster.DRAIN(n=1), _ADDRESS, SCRATCH, word))
        self._stream.send({site: flits})
        del self._sweeping[site]

    def _fill(self, pieces: Iterable[Piece]) -> None:
        merged: list[Piece] = []
        for piece in self._after_overwritten(sorted(pieces, key=_order if self._alternating else _by_stream)):
            if merged and piece.follows(merged[-1]):
                merged[-1].count += piece.count
            else:
                merged.append(piece)
        bank = self._machine.bank_entries
        for piece in merged:
            for site in self._swept(piece):
                self._end_sweep(site)
            while piece.count:
                self._send_fill(
                    piece.cut(min(piece.count, self._longest_fill, bank - piece.entries[0] % bank))
                )

    def _after_overwritten(self, pieces: list[Piece]) -> list[Piece]:
        """The pieces in their order, but each after all unsent ones that it overwrites, due or not."""
        replaced = [p for p in itertools.chain(pieces, *self._pending.values()) if p.replaced_in]
        if not replaced:
            return pieces
        ordered: dict[Piece, None] = {}
        stack = pieces[::-1]
        while stack:
            earlier = next((p for p in replaced if p not in ordered and stack[-1].overwrites(p)), None)
            if earlier is None:
                ordered[stack.pop()] = None
            else:
                stack.append(earlier)
        if len(ordered) > len(pieces):
            for heap in self._pending.values():
                heap[:] = sorted(piece for piece in heap if piece not in ordered)
        return list(ordered)

    def _send_fill(self, piece: Piece) -> None:
        stream, (fetcher, *followers) = self._stream, piece.sites
        units = [stream.units[site] for site in piece.sites]
        if min(units, key=lambda unit: unit[::-1]) != units[0]:
            raise inexpressible(
                piece.load.op, "the lowest-numbered cluster of a group must be the one that fetches"
            )
        stream.before_read(fetcher, piece.words._replace(dims=((piece.count * piece.entry_words, 1),)))
        for site in followers:
            # Entries carry no mark of their FILL, so two sources must never feed one cluster at once.
            if self._source.get(site, fetcher) != fetcher:
                stream.wait_for(site)
        flits: dict[str, list[Flit]] = {}
        for site, unit, entry in zip(piece.sites, units, piece.entries, strict=True):
            bank, offset = divmod(entry, self._machine.bank_entries)
            peers = cluster.shared_with([other for other in units if other != unit])
            flit = _fill(
                n=piece.count,
                sel=int(piece.side == "b"),
                fbank=bank,
                eoff=offset,
                preq=int(piece.entry_words == 4),
                **peers,
            )
            flits[site] = [
                addressed(flit, _ADDRESS, piece.words.base, piece.words.start) if site == fetcher else flit
            ]
            self._source[site] = fetcher
        stream.send(flits)
        if not self._emitted_last.get(fetcher):
            self._backlog[fetcher] = 0


def _order(piece: Piece) -> tuple[object, ...]:
    return piece.load.rank, piece.issued, piece.entries


def _by_stream(piece: Piece) -> tuple[object, ...]:
    """Keeps neighbouring pages together to be merged, and discarded copies before what replaces them."""
    return piece.kept, piece.side, piece.sites, piece.issued, piece.entries
