"""Builds any word out of lanes of other words, with rotations and selections alone."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from kohaku_ir.formula import LANES, Formula, Term, argument

W = TypeVar("W", bound=Hashable)
Wanted = Mapping[int, tuple[int, int]]
"""For each lane, an argument and a lane of that."""


def mask(lanes: Iterable[int]) -> Term:
    chosen = set(lanes)
    return Term("lanes", numbers=[lane in chosen for lane in range(LANES)])


def gather(wanted: Mapping[int, tuple[W, int]], word: Callable[[W], Term]) -> Term:
    """A word whose lane `i` is the lane of the word that `wanted[i]` names. Other lanes are arbitrary."""
    numbers: dict[W, int] = {}
    pattern = tuple(
        (lane, (numbers.setdefault(source, len(numbers)), at)) for lane, (source, at) in wanted.items()
    )
    return _shuffle(pattern).apply(*map(word, numbers))[0]


@functools.lru_cache(maxsize=4096)
def _shuffle(pattern: tuple[tuple[int, tuple[int, int]], ...]) -> Formula:
    return Formula.of(_gathered(dict(pattern)))


def _gathered(wanted: Wanted) -> Term:
    moves: dict[tuple[int, int], list[int]] = {}
    for lane, (source, source_lane) in wanted.items():
        moves.setdefault((source, (source_lane - lane) % LANES), []).append(lane)
    for unit in (1, 4) if len(moves) > 2 else ():
        digits = {_digit(source_lane, unit) for _, source_lane in wanted.values()}
        if len(digits) == 1 and digits != {_digit(lane, unit) for lane in wanted}:
            return _exchange(wanted, unit, digits.pop())
    (first, distance), *others = moves
    merged = argument(first).rotate(distance)
    for source, distance in others:
        merged = mask(moves[source, distance]).select(argument(source).rotate(distance), merged)
    return merged


def _digit(lane: int, unit: int) -> int:
    return lane // unit % 4


def _exchange(wanted: Wanted, unit: int, digit: int) -> Term:
    """One of the four results of swapping a base-4 digit of the lane with the choice among four words.

    Only the last selection and rotation depend on which, so the four share the rest.
    """
    parts: list[dict[int, tuple[int, int]]] = [{} for _ in range(4)]
    for lane, (source, source_lane) in wanted.items():
        own = _digit(lane, unit)
        for other in range(4):
            parts[own][lane + (other - own) * unit] = (source, source_lane + (other - digit) * unit)
    skewed = [_gathered(part).rotate(-unit * j) if part else None for j, part in enumerate(parts)]

    def choose(bit: int, where_set: Term | None, where_clear: Term | None) -> Term | None:
        if where_set is None or where_clear is None:
            return where_clear if where_set is None else where_set
        return mask(lane for lane in range(LANES) if _digit(lane, unit) & bit).select(where_set, where_clear)

    low, high = (choose(1, skewed[(m + 1) % 4], skewed[m % 4]) for m in (-digit, 2 - digit))
    merged = choose(2, high, low)
    assert merged is not None
    return merged.rotate(unit * digit)
