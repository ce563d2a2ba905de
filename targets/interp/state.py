"""Buffers with their contents, engines, and transfers that are under way."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.control import Step
from kohaku_ir.formula import LANES
from kohaku_ir.ir.op import Op


class Buffer:
    """What no op has written is NaN, so that a race shows in the results."""

    def __init__(self, fifo: choreo.Fifo, shared: "Buffer | None") -> None:
        self.fifo = fifo
        tiles, width = fifo.depth * fifo.page_tiles, 128 if fifo.holds_entries else LANES
        self.tiles: np.ndarray = np.full((tiles, width), np.nan) if shared is None else shared.tiles[:tiles]
        self.family: list[Buffer] = [] if shared is None else shared.family
        """All buffers in this memory."""
        self.family.append(self)
        self.reserved = self.filled = self.queued = self.visible = self.popped = 0

    @property
    def free(self) -> int:
        return self.fifo.depth - self.queued - self.reserved

    def start_of(self, position: int) -> int:
        """The first tile of a page, counted from the front of the queue on into the reservation."""
        return (self.popped + position) % self.fifo.depth * self.fifo.page_tiles

    def page(self, position: int) -> np.ndarray:
        start = self.start_of(position)
        return self.tiles[start : start + self.fifo.page_tiles]

    def holds(self, start: int, stop: int) -> bool:
        starts = map(self.start_of, range(self.queued + self.filled))
        return any(first < stop and start < first + self.fifo.page_tiles for first in starts)


class At(NamedTuple):
    step: Step
    counters: tuple[int, ...]


class Transfer:
    """A copy in two steps: it leaves its source, and later it lands."""

    def __init__(
        self, at: At, take: Callable[[], np.ndarray], put: Callable[[np.ndarray], None], page: object = None
    ) -> None:
        self.at, self.page, self._take, self._put = at, page, take, put
        self.data: np.ndarray | None = None
        self.landed = False

    def leave(self) -> np.ndarray:
        if self.data is None:
            self.data = self._take()
        return self.data

    def land(self) -> None:
        if not self.landed:
            self._put(self.leave())
            self.landed = True


class Running:
    """An engine at some op of its program."""

    def __init__(self, engine: choreo.Engine, trips: Mapping[choreo.Trip, int]) -> None:
        self.engine, self.site = engine, engine.site
        self.counters: dict[Op, int] = {}
        self._steps = engine.unroll(self.counters, trips)
        self.step: Step | None = next(self._steps, None)
        self.reads: list[Transfer] = []
        self.writes: list[Transfer] = []
        self.sends: list[Transfer] = []
        self.unflushed: list[Transfer] = []
        self.at_barrier = False

    @property
    def at(self) -> At:
        assert self.step is not None
        return At(self.step, tuple(self.counters[loop] for loop in self.step.loops))

    def advance(self) -> None:
        self.step = next(self._steps, None)
