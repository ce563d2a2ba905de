"""Cuts a correlation into chunks that fit the cache, and then into bands for the threads."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kohaku_ir.support.integers import ceil_div
from kohaku_ir.targets.cpu import costs
from kohaku_ir.targets.cpu.correlation import Correlation


class Box(NamedTuple):
    """Counts of images, of positions along each axis, and of units, which are sets of channels."""

    images: int
    rows: int
    columns: int
    units: int

    def tasks(self, chunk: "Box") -> int:
        return math.prod(map(ceil_div, self, chunk))

    def finer(self, chunk: "Box", axis: str) -> "Box":
        """The chunk, cut down along one axis to the next size that halving this whole gives."""
        size = getattr(self, axis)
        while size >= getattr(chunk, axis):
            size = ceil_div(size, 2)
        return chunk._replace(**{axis: size})


def fit(whole: Box, fits: Callable[[Box], bool], least: Box) -> Box:
    """The largest chunk that fits, cut evenly: fewer images first, then fewer rows, then columns."""
    chunk = whole
    for axis, total, floor in zip(Box._fields[:3], whole, least, strict=False):
        low, high = min(floor, total), total
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if fits(chunk._replace(**{axis: middle})) else (low, middle - 1)
        even = ceil_div(total, ceil_div(total, low))
        chunk = chunk._replace(**{axis: min(ceil_div(even, floor) * floor, total)})
    return chunk


def share(whole: Box, chunk: Box, cycles: Callable[[Box], float], threads: int) -> tuple[Box, int]:
    """Halve the chunk to the depth with the least estimated time. Gives it, and the threads to use."""
    alone = cycles(chunk)
    threads = costs.worthwhile_threads(alone, threads)
    if threads == 1:
        return chunk, 1

    def elapsed(band: Box) -> float:
        tasks = whole.tasks(band)
        # Workers start late and run unevenly, so the end waits for a part of one more band.
        return cycles(band) / tasks * (ceil_div(tasks, threads) + 0.25) + costs.WAKE

    depths = [chunk]
    while True:
        halves = [whole.finer(depths[-1], axis) for axis in Box._fields if getattr(depths[-1], axis) > 1]
        halves = [band for band in halves if whole.tasks(band) <= costs.BANDS_PER_WORKER * threads]
        if not halves:
            break
        depths.append(min(halves, key=elapsed))
    best = min(depths, key=elapsed)
    return (best, threads) if elapsed(best) < alone else (chunk, 1)


def spans(total: int, size: int) -> np.ndarray:
    """The start and the length of each piece."""
    starts = np.arange(0, total, size)
    return np.stack([starts, np.minimum(size, total - starts)], 1)


def every_combination(*tables: np.ndarray) -> np.ndarray:
    """One row for each choice of a row from every table, the last table varying fastest."""
    picks = np.indices([len(table) for table in tables]).reshape(len(tables), -1)
    return np.concatenate([table[pick] for table, pick in zip(tables, picks, strict=True)], 1)


def whole_box(problem: Correlation, width: int) -> Box:
    """All the work, when a job takes `width` channels."""
    units = problem.groups * ceil_div(problem.channels, width)
    return Box(problem.images, problem.y.positions, problem.x.positions, units)
