"""Cuts the clusters' loads into pieces, each marked with the GEMM that first needs it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import simplest, walk
from kohaku_ir.machine import Machine
from kohaku_ir.targets.tpu.codegen.actions import Action, Compute, Load, Words, inexpressible
from kohaku_ir.targets.tpu.isa import cluster

_NEVER = 1 << 60
_FEWEST_ENTRIES = 4
"""Fewer take less time than a FILL of their own takes to start."""


@attrs.define(eq=False)
class Piece:
    """Consecutive entries, in memory and in L1."""

    need: int
    """The number of the action that it must come before."""
    issued: int
    load: Load
    sites: tuple[str, ...]
    """The fetcher, then the others that get it."""
    side: str
    words: Words
    entry_words: int
    entries: tuple[int, ...]
    """Where it starts in the L1 of each site."""
    count: int
    kept: bool
    """The fetcher uses its own copy."""
    replaced_in: tuple[choreo.Fifo, ...]
    """The buffers in which a later load overwrites part of its load before any GEMM has read it."""
    is_early: bool = False

    def __lt__(self, other: "Piece") -> bool:
        return (self.need, self.issued, self.entries) < (other.need, other.issued, other.entries)

    def cut(self, count: int) -> "Piece":
        """Split off the first entries."""
        head = attrs.evolve(self, count=count)
        self.words = self.words._replace(start=self.words.start + count * self.entry_words)
        self.entries, self.count = tuple(entry + count for entry in self.entries), self.count - count
        return head

    def overwrites(self, other: "Piece") -> bool:
        firsts = dict(zip(other.sites, other.entries, strict=True))
        return (self.side == other.side and self.issued > other.issued) and any(
            site in firsts and -self.count < first - firsts[site] < other.count
            for site, first in zip(self.sites, self.entries, strict=True)
        )

    def follows(self, other: "Piece") -> bool:
        return (
            self.words.start == other.words.start + other.count * self.entry_words
            and (self.sites, self.side, self.words.base) == (other.sites, other.side, other.words.base)
            and all(
                own == first + other.count for own, first in zip(self.entries, other.entries, strict=True)
            )
        )


def operand_ranges(action: Compute, starts: Mapping[choreo.Fifo, int]) -> list[range]:
    gemm = action.op.function
    assert isinstance(gemm, choreo.Gemm)
    firsts = [starts[buffer] + tile for buffer, tile in action.ins]
    return [
        range(first, first + n * gemm.blocks)
        for first, n in zip(firsts, (gemm.rows, gemm.columns), strict=True)
    ]


def pieces_of(
    actions: Sequence[Action], starts: Mapping[choreo.Fifo, int], machine: Machine
) -> dict[Load, list[Piece]]:
    """Goes backwards, keeping for each entry of L1 the next action that needs it to be as it is."""
    size = machine.l1_banks * machine.bank_entries
    read: defaultdict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.full(size, _NEVER))
    overwritten: defaultdict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.full(size, _NEVER))
    pieces: dict[Load, list[Piece]] = {}
    for number in reversed(range(len(actions))):
        action = actions[number]
        if isinstance(action, Compute) and isinstance(action.op.function, choreo.Gemm):
            for side, entries in zip("ab", operand_ranges(action, starts), strict=True):
                read[action.site, side][entries.start : entries.stop] = number
        elif isinstance(action, Load) and action.op.buffer.holds_entries:
            _check(action, starts, machine)
            spans = [
                (
                    (buffer.site, buffer.space),
                    slice(starts[buffer] + tile, starts[buffer] + tile + action.tiles),
                )
                for buffer, tile in action.places
            ]
            needs = np.minimum.reduce([read[memory][span] for memory, span in spans])
            unused = needs == _NEVER
            kept = bool(read[spans[0][0]][spans[0][1]].min() < _NEVER)
            # A copy that the fetcher discards is due with the load that overwrites it.
            needs = np.where(unused, _NEVER, np.minimum(needs, overwritten[spans[0][0]][spans[0][1]]))
            # What no site reads is never fetched, so the order matters only where a fetch is shared.
            replaced_in = tuple(
                buffer
                for (buffer, _), (memory, span) in zip(action.places, spans, strict=True)
                if len(spans) > 1
                and (~unused & (read[memory][span] == _NEVER) & (overwritten[memory][span] < _NEVER)).any()
            )
            for memory, span in spans:
                read[memory][span] = _NEVER
                overwritten[memory][span] = np.minimum(needs, overwritten[memory][span])
            firsts = tuple(span.start for _, span in spans)
            pieces[action] = list(_cut(action, number, needs, firsts, kept, replaced_in))
    return pieces


def _check(load: Load, starts: Mapping[choreo.Fifo, int], machine: Machine) -> None:
    if load.words is None or load.words.bounds:
        raise inexpressible(
            load.op, "a cluster reads neither zeros nor within bounds", "put the padding in memory"
        )
    if len(load.places) == 1:
        return
    if len(load.places) > 1 + cluster.MAX_PEERS:
        raise inexpressible(load.op, f"a fetch is shared by at most {1 + cluster.MAX_PEERS} clusters")
    if (
        len({(buffer.space, (starts[buffer] + tile) % machine.bank_entries) for buffer, tile in load.places})
        > 1
    ):
        reason = "a shared fetch lands on the same side and at the same offset in every cluster"
        raise inexpressible(
            load.op, reason, "give sender and receivers the same buffers, and push every page in all"
        )


def _cut(
    load: Load,
    issued: int,
    needs: np.ndarray,
    entries: tuple[int, ...],
    kept: bool,
    replaced_in: tuple[choreo.Fifo, ...],
) -> Iterator[Piece]:
    assert load.words is not None
    entry_words = load.op.buffer.tile_words(load.op.tensor)
    *outer, (run, stride) = simplest(load.words.dims) or ((1, 1),)
    if stride != 1 or run % entry_words:
        raise inexpressible(load.op, f"a cluster reads whole entries of {entry_words} consecutive words")
    each, firsts = run // entry_words, walk(tuple(outer)).tolist() if outer else [0]
    cuts = sorted({*range(0, load.tiles + 1, each), *(np.flatnonzero(needs[1:] != needs[:-1]) + 1).tolist()})
    scraps = {
        low
        for low, high in itertools.pairwise(cuts)
        if low % each and high - low < _FEWEST_ENTRIES and needs[low - 1] < needs[low] < _NEVER
    }
    cuts = [cut for cut in cuts if cut not in scraps]
    sites = tuple(buffer.site for buffer, _ in load.places)
    for low, high in itertools.pairwise(cuts):
        if needs[low] < _NEVER:
            start = load.words.start + firsts[low // each] + low % each * entry_words
            words = Words(load.words.base, start, ())
            at = tuple(entry + low for entry in entries)
            yield Piece(
                int(needs[low]),
                issued,
                load,
                sites,
                load.op.buffer.space,
                words,
                entry_words,
                at,
                high - low,
                kept,
                replaced_in,
            )


def early_pieces(
    actions: Sequence[Action],
    pieces: dict[Load, list[Piece]],
    starts: Mapping[choreo.Fifo, int],
    may_move: Callable[[Load], bool],
) -> dict[int, list[Piece]]:
    """Takes out of `pieces` those that replace part of a buffer's only page, by the last GEMM that reads it.

    The page is popped only when all of it is done with, but each part can be fetched anew before that.
    """
    # A copy that nothing reads, such as one that the fetcher discards, would overwrite what came early.
    passed_through = {buffer for some in pieces.values() for piece in some for buffer in piece.replaced_in}
    single = [
        load
        for load in pieces
        if load.op.buffer.depth == 1 and passed_through.isdisjoint(buffer for buffer, _ in load.places)
    ]
    movable = dict.fromkeys(filter(may_move, single))
    if len({load.op for load in movable}) == len(movable):
        return {}
    last_read: defaultdict[tuple[str, str], dict[range, int]] = defaultdict(dict)
    early = defaultdict(list)
    for number, action in enumerate(actions):
        if isinstance(action, Compute) and isinstance(action.op.function, choreo.Gemm):
            for side, entries in zip("ab", operand_ranges(action, starts), strict=True):
                last_read[action.site, side][entries] = number
        elif isinstance(action, Load) and action in movable:
            for piece in list(pieces[action]):
                readers = [
                    reader
                    for site, first in zip(piece.sites, piece.entries, strict=True)
                    for entries, reader in last_read[site, piece.side].items()
                    if entries.start < first + piece.count and first < entries.stop
                ]
                if readers:
                    pieces[action].remove(piece)
                    piece.is_early = True
                    early[max(readers)].append(piece)
    return early
