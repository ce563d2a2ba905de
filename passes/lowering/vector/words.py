"""One word of a vector op's result while its formula is traced: where each of its lanes reads from."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kohaku_ir.formula import LANES, Term, argument
from kohaku_ir.ir.layout import ABSENT
from kohaku_ir.passes.lowering.vector.lanes import gather, mask

Tap = tuple[int, ...]
"""An index into a window, for each axis."""
Load = tuple[int, tuple[int, ...]]
"""A source, and a word of it as one distance from the group's start along each axis."""
Moves = tuple[tuple[int, int, int], ...]
"""A lane, which of a tap's words it reads, and the lane there."""
Combine = Callable[[Term, Term], Term]


class WordGroup(NamedTuple):
    """What a few indices of one axis touch. Tables are [index, tap], in elements from the group's start."""

    frame: np.ndarray
    sources: tuple[np.ndarray, ...]
    weights: np.ndarray
    bits: tuple[np.ndarray | None, ...]
    """For each source that is a mask in `Bits`."""

    def first(self) -> "WordGroup":
        """Its first index alone."""
        bits = tuple(None if table is None else table[:1] for table in self.bits)
        return WordGroup(self.frame[:1], tuple(table[:1] for table in self.sources), self.weights[:1], bits)


class AlikeTaps(NamedTuple):
    """Taps of one source whose elements come from the same lanes."""

    source: int
    moves: Moves
    words: dict[Tap, list[tuple[int, ...]]]


class Word:
    def __init__(
        self,
        groups: Sequence[WordGroup],
        members: Sequence[np.ndarray],
        frame_repeats: Sequence[int],
        source_repeats: Sequence[int],
        source_bits: Sequence[int],
        loads: dict[Load, int],
    ) -> None:
        """`members` are the indices of each axis that stand in this word. `loads` numbers the arguments."""
        self._groups, self._source_repeats, self._loads = groups, source_repeats, loads
        self._source_bits = source_bits
        *grid, repeat = np.array(list(itertools.product(*members, frame_repeats))).T
        self._indices = grid
        self.lanes: list[int] = (
            repeat + sum(c.frame[i] % LANES for c, i in zip(groups, grid, strict=True))
        ).tolist()

    @functools.cached_property
    def taps(self) -> list[tuple[int, Tap, np.ndarray]]:
        """The row-major number, the index and the lanes' weights of each tap that any lane has."""
        found = []
        for number, tap in enumerate(np.ndindex(*(group.weights.shape[1] for group in self._groups))):
            weights = np.ones(len(self.lanes))
            for group, index, t in zip(self._groups, self._indices, tap, strict=True):
                weights = weights * group.weights[index, t]
            if weights.any():
                found.append((number, tap, weights))
        return found

    def where(self, chosen: np.ndarray, value: Term, otherwise: Term | float) -> Term:
        return value if chosen.all() else mask(np.array(self.lanes)[chosen].tolist()).select(value, otherwise)

    def padded(self, value: Term, padding: float) -> Term:
        """The value, with `padding` in the lanes that hold no element."""
        return value if len(self.lanes) == LANES else mask(self.lanes).select(value, padding)

    def scaled(self, value: Term, weights: np.ndarray) -> Term:
        if (weights == weights[0]).all():
            return value if weights[0] == 1 else value * float(weights[0])
        numbers = np.zeros(LANES)
        numbers[self.lanes] = weights
        return value * Term("lanes", numbers=numbers.tolist())

    def fetch(self, source: int, tap: Tap = ()) -> Term | None:
        """The source's element for each lane, zero where it is absent; None if it is in all."""
        term, positions = self.fold(source, [tap], Term.max), self._bit_positions(source, tap)
        if term is None or positions is None:
            return term
        (first, *others), most = dict.fromkeys(positions.tolist()), self._source_bits[source]
        chosen = bit_of(term, first, most)
        for position in others:
            chosen = self.where(positions == position, bit_of(term, position, most), chosen)
        return chosen

    def computed_in_place(
        self, reads: Sequence[tuple[int, Tap]], function: Callable[[list[Term]], Term]
    ) -> Term | None:
        """A function of taps of sources, worked out in the lanes of the first, and only then moved.

        It is None unless each word of the first meets just one word of each other, lane for lane.
        """
        places = self._places(*reads[0])
        if len(places) < len(self.lanes) or any(self._source_bits[source] for source, _ in reads):
            return None
        met: dict[tuple[int, ...], list[Load]] = {word: [(reads[0][0], word)] for _, word, _ in places}
        for source, tap in reads[1:]:
            own, free = self._places(source, tap), self._source_repeats[source]
            pairs = {(word, other) for (_, word, _), (_, other, _) in zip(places, own, strict=False)}
            is_aligned = all(
                (at ^ lane) & ~free == 0 for (*_, at), (*_, lane) in zip(places, own, strict=False)
            )
            if len(own) < len(places) or len(pairs) > len(met) or not is_aligned:
                return None
            for word, other in pairs:
                met[word].append((source, other))

        @functools.cache
        def computed(word: tuple[int, ...]) -> Term:
            return function([argument(self._loads.setdefault(load, len(self._loads))) for load in met[word]])

        return gather({lane: (word, at) for lane, word, at in places}, computed)

    def share_of(self, source: int, value: Term) -> tuple[Load, Term]:
        """The word of a further result that takes the value, and what that adds to it."""
        (_, word, _), *_ = self._places(source, ())
        positions = self._bit_positions(source, ())
        share = value if positions is None else value.select(2.0 ** positions[0], 0)
        return (source, word), self.padded(share, 0)

    def _bit_positions(self, source: int, tap: Tap) -> np.ndarray | None:
        if not self._source_bits[source]:
            return None
        tables = [table for group in self._groups if (table := group.bits[source]) is not None]
        return np.maximum(0, self._picked(tables, tap).sum(1))

    def fold(self, source: int, taps: Iterable[Tap], combine: Combine) -> Term | None:
        """The taps combined. Those whose lanes lie alike are combined first, and so moved only once."""
        groups = self.alike(source, taps)
        terms = [
            self.moved(group, lambda words: functools.reduce(combine, words))
            for group in groups
            if group.moves
        ]
        if terms and len(terms) < len(groups):
            terms.append(Term("const", numbers=[0]))
        return functools.reduce(combine, terms) if terms else None

    def alike(self, source: int, taps: Iterable[Tap]) -> list[AlikeTaps]:
        groups: dict[Moves, AlikeTaps] = {}
        for tap in taps:
            words: dict[tuple[int, ...], int] = {}
            moves = tuple(
                (lane, words.setdefault(word, len(words)), at) for lane, word, at in self._places(source, tap)
            )
            groups.setdefault(moves, AlikeTaps(source, moves, {})).words[tap] = list(words)
        return list(groups.values())

    def moved(self, group: AlikeTaps, function: Callable[[list[Term]], Term]) -> Term:
        """A function of the taps' words, worked out where they lie, then moved; 0 where they are absent."""

        @functools.cache
        def word(number: int) -> Term:
            loads = ((group.source, words[number]) for words in group.words.values())
            return function([argument(self._loads.setdefault(load, len(self._loads))) for load in loads])

        moved = gather({lane: (number, at) for lane, number, at in group.moves}, word)
        present = [lane for lane, _, _ in group.moves]
        return moved if len(present) == len(self.lanes) else mask(present).select(moved, 0)

    def _picked(self, tables: Sequence[np.ndarray], tap: Tap) -> np.ndarray:
        """[lane, axis]: each table's entry."""
        entries = [
            table[index, tap[axis] if tap and table.shape[1] > 1 else 0]
            for axis, (table, index) in enumerate(zip(tables, self._indices, strict=True))
        ]
        return np.array(entries, np.int64).reshape(len(tables), len(self.lanes)).T

    def _places(self, source: int, tap: Tap) -> list[tuple[int, tuple[int, ...], int]]:
        """For each lane whose element is present: the lane, the element's word, and its lane there."""
        offsets = self._picked([group.sources[source] for group in self._groups], tap)
        words, lanes = np.divmod(offsets, LANES)
        free, is_present = self._source_repeats[source], offsets.min(1, initial=0) > ABSENT // 2
        rows = zip(self.lanes, words.tolist(), lanes.sum(1).tolist(), strict=True)
        return [
            (lane, tuple(word), at | lane & free)
            for lane, word, at in itertools.compress(rows, is_present.tolist())
        ]


def bit_of(number: Term, position: int, count: int) -> Term:
    """Of a whole number of `count` bits. A core has no integers, so the higher bits are taken away first."""
    for higher in range(count - 1, position, -1):
        number = (number > 2**higher - 0.5).select(number - 2**higher, number)
    return number > 2**position - 0.5
