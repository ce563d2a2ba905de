"""Gathers the runs of a gate's result that read the same entries, so that those are fetched once."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects.choreo.access import Dims, simplest
from kohaku_ir.passes.lowering.progressions import progressions
from kohaku_ir.passes.lowering.rolling import Piece
from kohaku_ir.passes.lowering.selector.entries import LaneMap, Run, Term

WORDS = 8
"""Of an entry."""
_USUAL_PAGE, _LARGEST_PAGE = 120, 256
_FEWEST_BETWEEN_JUMPS = 4
LONGEST_STRIDE = 6
"""A GEMM of so many K blocks picks every sixth entry. Further apart, a FILL for each is quicker."""


class Read(NamedTuple):
    operand: int
    first: int
    """In words, from where the page starts in that operand."""
    dims: Dims

    @property
    def entries(self) -> int:
        return math.prod(count for count, _ in self.dims) // WORDS

    @property
    def fills(self) -> int:
        """A FILL takes only consecutive words."""
        return math.prod(count for count, _ in self.dims[:-1])


class Pick(NamedTuple):
    """A GEMM that takes entry `block` of every `stride`, from `offset` in the page on."""

    operand: int
    lanes: LaneMap
    offset: int
    stride: int
    block: int


class Drain(NamedTuple):
    first: int
    """In words, from where the page starts in the result."""
    entries: int
    picks: tuple[Pick, ...]


class Page(NamedTuple):
    """As the kind of a piece, which starts at a word of the result and at one of each operand."""

    reads: tuple[Read, ...]
    drains: tuple[Drain, ...]

    @property
    def entries(self) -> int:
        return sum(read.entries for read in self.reads)


class _Window(NamedTuple):
    """The entries that a term's GEMM goes over, and which of them it takes."""

    term: Term
    entries: Sequence[int]
    stride: int = 1
    block: int = 0


class _Part(NamedTuple):
    first: int
    length: int
    windows: list[_Window]

    @property
    def widest(self) -> _Window:
        return max(self.windows, key=lambda window: window.stride)


def pages_of(runs: Sequence[Run], ends: Sequence[int], most: int) -> list[Piece]:
    """`ends` are the entries that each operand has. A drain has at most `most`."""
    parts = [part for run in runs for even in _evenly_spaced(run) for part in _parts(even, ends, most)]
    parts.sort(key=lambda part: (part.widest.term.operand, part.widest.entries[0]))
    groups: list[list[_Part]] = []
    for part in parts:
        if (
            groups
            and _overlap(groups[-1][0].widest, part.widest)
            and _size([*groups[-1], part]) <= _LARGEST_PAGE
        ):
            groups[-1].append(part)
        else:
            groups.append([part])
    return [_page(group, len(ends)) for group in groups]


def _evenly_spaced(run: Run) -> Iterator[Run]:
    """The run, cut where an operand jumps, unless it jumps all the time."""
    cuts = {0, run.length}
    for term in run.terms if run.length > 2 else ():
        steps = np.diff(term.entries)
        jumps = np.flatnonzero(steps != np.median(steps)) + 1
        cuts.update(jumps.tolist() if _FEWEST_BETWEEN_JUMPS * len(jumps) < run.length else ())
    for start, end in itertools.pairwise(sorted(cuts)):
        yield Run(
            run.first + start,
            end - start,
            [term._replace(entries=term.entries[start:end]) for term in run.terms],
        )


def _parts(run: Run, ends: Sequence[int], most: int) -> Iterator[_Part]:
    """Zeros are made of any entry, by a selector that takes nothing."""
    terms = run.terms or [Term(0, (-1,) * 4, np.arange(run.length) % ends[0])]
    size = min(most, _USUAL_PAGE // sum(_stride(term.entries) or 1 for term in terms))
    size = math.ceil(run.length / math.ceil(run.length / size))
    for first in range(0, run.length, size):
        windows = [
            _window(term._replace(entries=term.entries[first : first + size]), ends[term.operand])
            for term in terms
        ]
        yield _Part(run.first + first, min(size, run.length - first), windows)


def _stride(entries: np.ndarray) -> int | None:
    steps = np.diff(entries)
    stride = int(steps[0]) if len(steps) else 1
    return stride if 1 <= stride <= LONGEST_STRIDE and (steps == stride).all() else None


def _window(term: Term, end: int) -> _Window:
    stride, first = _stride(term.entries), int(term.entries[0])
    if stride is None or stride * len(term.entries) > end:
        return _Window(term, tuple(term.entries.tolist()))
    start = min(first, end - stride * len(term.entries))
    return _Window(term, range(start, start + stride * len(term.entries)), stride, first - start)


def _overlap(one: _Window, other: _Window) -> bool:
    """Whether the other, which starts no earlier, has mostly the same entries."""
    return one.term.operand == other.term.operand and other.entries[0] - one.entries[0] < other.stride


def _spans(parts: Sequence[_Part]) -> list[tuple[int, Sequence[int]]]:
    """What they read of each operand, with windows that overlap joined."""
    windows = dict.fromkeys((each.term.operand, each.entries) for part in parts for each in part.windows)
    spans: list[tuple[int, Sequence[int]]] = []
    for operand, entries in sorted(
        windows, key=lambda each: (each[0], isinstance(each[1], range), each[1][0])
    ):
        last = spans[-1][1] if spans and spans[-1][0] == operand else None
        if isinstance(last, range) and isinstance(entries, range) and entries.start <= last.stop:
            spans[-1] = operand, range(last.start, max(last.stop, entries.stop))
        else:
            spans.append((operand, entries))
    return spans


def _size(parts: Sequence[_Part]) -> int:
    return sum(len(entries) for _, entries in _spans(parts))


def _page(parts: Sequence[_Part], operands: int) -> Piece:
    spans = _spans(parts)
    starts = [next((entries[0] for k, entries in spans if k == operand), 0) for operand in range(operands)]

    def pick(window: _Window) -> Pick:
        (operand, lanes, _), own, offset = window.term, window.entries, 0
        for k, entries in spans:
            is_within = isinstance(entries, range) and isinstance(own, range) and own[0] in entries
            if k == operand and (is_within or entries == own):
                offset += own[0] - entries[0]
                break
            offset += len(entries)
        return Pick(operand, lanes, offset, window.stride, window.block)

    reads = (
        Read(operand, WORDS * (entries[0] - starts[operand]) + first, dims)
        for operand, entries in spans
        for first, dims in _walks(tuple(entry - entries[0] for entry in entries))
    )
    drains = (
        Drain(WORDS * (part.first - parts[0].first), part.length, tuple(map(pick, part.windows)))
        for part in parts
    )
    return Piece(
        Page(tuple(reads), tuple(drains)), tuple(WORDS * start for start in (parts[0].first, *starts))
    )


@functools.lru_cache(maxsize=1024)
def _walks(entries: tuple[int, ...]) -> list[tuple[int, Dims]]:
    return [
        (WORDS * first, simplest((*((count, WORDS * step) for count, (step,) in loops), (WORDS, 1))))
        for (first,), loops in progressions((entry,) for entry in entries)
    ]
