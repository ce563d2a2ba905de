"""Tiles that slide down an image: each fetches one new piece of A, and finds the earlier ones in L1."""

import itertools
from collections.abc import Iterable

import numpy as np

from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, Tap, TapPage

_FEWEST_GROUPS = 8


def sliding_sizes(mapping: GemmMapping) -> list[int]:
    """The groups that such a tile may have: a row, or an even part of one."""
    if mapping.name not in ("bands", "fused-bands") or max(reaches(mapping)) < mapping.row_groups:
        return []
    row = mapping.row_groups
    return [size for size in range(min(row, _FEWEST_GROUPS), row + 1) if row % size == 0]


def first_group(mapping: GemmMapping) -> int:
    return min(tap.group for tap in itertools.chain(*mapping.phases))


def reaches(mapping: GemmMapping) -> list[int]:
    """How many groups after the first tap each one starts."""
    first = first_group(mapping)
    return [tap.group - first for tap in itertools.chain(*mapping.phases)]


def planes_of(mapping: GemmMapping) -> list[int]:
    return sorted({tap.plane for tap in itertools.chain(*mapping.phases)})


def window_of(mapping: GemmMapping, gm: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pieces that a tile reads before its newest, and the groups by which a piece overlaps the next."""
    return np.asarray(max(reaches(mapping)) // gm), np.remainder.outer(reaches(mapping), gm).max(0)


def sliding_pages(mapping: GemmMapping, taps: Iterable[Tap], gm: int) -> list[TapPage]:
    """The taps by the piece that they read."""
    first, overlap = first_group(mapping), int(window_of(mapping, gm)[1])
    pages: dict[Tap, list[Tap]] = {}
    for tap in sorted(taps):
        pages.setdefault(Tap(tap.plane, 0, tap.group - (tap.group - first) % gm, 0), []).append(tap)
    return [TapPage(start, overlap, tuple(own)) for start, own in pages.items()]
