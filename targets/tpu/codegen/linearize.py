"""Runs a section's engines on tokens alone, to put all that they do in one order.

The host takes a step only when no other engine can, so its program decides how the sites interleave.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import attrs

from kohaku_ir.dialects import choreo
from kohaku_ir.ir.affine import value_at
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.op import Op
from kohaku_ir.targets.tpu.codegen.actions import (
    Action,
    Base,
    Compute,
    Drain,
    Indirection,
    Load,
    Move,
    Place,
    Store,
    Tick,
    Words,
    inexpressible,
)
from kohaku_ir.targets.tpu.codegen.aliases import Aliases

Blocker = Hashable | None
"""What an engine waits for, or None if its op ran."""


@attrs.define(eq=False)
class _Page:
    """What a page was filled with. Its reads become actions late, since a send may share them."""

    loads: list[Load] = attrs.Factory(list)
    is_fetched: bool = False
    """It holds nothing but what its own site read."""
    packed: int = 0
    """Tiles of the accumulator."""
    issued: int = 0
    """How many of the loads are actions already."""
    overwriter: choreo.WriteTiles | None = None
    """A write that has since changed words which it read, so that they cannot be read again."""


@attrs.define
class _Ring:
    """A buffer's counts of pages since the section began, and what its live pages were filled with."""

    buffer: choreo.Fifo
    depth: int
    reserved: int = 0
    filled: int = 0
    pushed: int = 0
    popped: int = 0
    pages: dict[int, _Page] = attrs.Factory(dict)

    def place(self, page: int, tile: int = 0) -> Place:
        return Place(self.buffer, page % self.depth * self.buffer.page_tiles + tile)

    def fill(self, contents: _Page) -> Place:
        self.pages[self.filled] = contents
        self.filled += 1
        return self.place(self.filled - 1)


@attrs.define(eq=False)
class _Engine:
    site: str
    ops: Iterator[Op]
    counters: dict[Op, int]
    waiting: Op | None = None
    at_barrier: int = 0


class Linearizer:
    def __init__(
        self,
        section: choreo.Section,
        depths: Mapping[choreo.Fifo, int],
        trips: Mapping[choreo.Trip, int],
        aliases: Aliases,
    ) -> None:
        self.actions: list[Action] = []
        self._aliases = aliases
        self._params = {param: number for number, param in enumerate(section.params)}
        self._rings = {buffer: _Ring(buffer, depth) for buffer, depth in depths.items()}
        self._cells = {
            (op, site): op.init
            for op in section.body
            if isinstance(op, choreo.Semaphore)
            for site in op.sites
        }
        self._arrivals: Counter[Op] = Counter()
        self._pushes: Counter[str] = Counter()
        self._first: dict[str, choreo.Gemm | choreo.Kernel] = {}
        """The first body to use each accumulator since it was acquired. It zeroes only what it uses."""
        self._packed: defaultdict[str, dict[choreo.Fifo, None]] = defaultdict(dict)
        """By site, the virtual buffers with a page for which the accumulator still stands."""
        self._posted: set[str] = set()
        self._waiters: defaultdict[Hashable, list[_Engine]] = defaultdict(list)
        self._engines = []
        for engine in section.engines:
            counters: dict[Op, int] = {}
            self._engines.append(_Engine(engine.site, engine.unroll(counters, trips), counters))
        self._ready = deque(engine for engine in self._engines if engine.site != choreo.HOST)
        self._hosts = deque(engine for engine in self._engines if engine.site == choreo.HOST)

    def run(self) -> list[Action]:
        while self._ready or self._hosts:
            self._advance((self._ready or self._hosts).popleft())
        for engine in self._engines:
            if engine.waiting is not None:
                raise inexpressible(
                    engine.waiting, "with the room that the machine has, this op would wait for ever"
                )
        return self.actions

    def _advance(self, engine: _Engine) -> None:
        op = engine.waiting or next(engine.ops, None)
        while op is not None:
            if type(op) not in _STEPS:
                raise inexpressible(op, "it has no instruction for this op")
            blocker = _STEPS[type(op)](self, engine, op)
            engine.waiting = op if blocker else None
            if blocker:
                self._waiters[blocker].append(engine)
                return
            # Giving way after a compute keeps sites in step, and after a pop lets loads run ahead.
            frees_a_core_page = type(op) is choreo.Pop and op.buffer.space == "local"
            if engine.site == choreo.HOST or type(op) is choreo.Compute or frees_a_core_page:
                self._schedule(engine)
                return
            op = next(engine.ops, None)

    def _schedule(self, engine: _Engine) -> None:
        (self._hosts if engine.site == choreo.HOST else self._ready).append(engine)

    def _wake(self, key: Hashable) -> None:
        for engine in self._waiters.pop(key, ()):
            self._schedule(engine)

    def _words(self, tensor: choreo.Param, pattern: choreo.Pattern, counters: Mapping[Op, int]) -> Words:
        lookup, indirection = pattern.lookup, None
        if lookup is not None:
            element = value_at(lookup.element, counters)
            indirection = Indirection(self._params[lookup.source], element, lookup.stride, lookup.extent)
        bounds = tuple(attrs.evolve(bound, start=value_at(bound.start, counters)) for bound in pattern.bounds)
        return Words(
            Base(self._params[tensor], indirection), value_at(pattern.base, counters), pattern.dims, bounds
        )

    def _already_ordered(self, engine: _Engine, op: Op) -> None:
        """It needs no instruction: a unit works in order, and `stream` fences what others read."""

    def _reserve(self, engine: _Engine, op: choreo.Reserve) -> Blocker:
        ring = self._rings[op.buffer]
        if ring.reserved + op.pages - ring.popped > ring.depth:
            return op.buffer
        ring.reserved += op.pages
        return None

    def _push(self, engine: _Engine, op: choreo.Push) -> None:
        ring = self._rings[op.buffer]
        for page in range(ring.pushed, ring.pushed + op.pages):
            self._issue(ring.pages[page], op.buffer)
            self._pushes[engine.site] += 1
        ring.pushed += op.pages
        self._wake(op.buffer)

    def _issue(self, page: _Page, buffer: choreo.Fifo) -> None:
        if buffer.space != "virtual":
            for load in page.loads[page.issued :]:
                load.rank = self._pushes[buffer.site]
                self.actions.append(load)
            page.issued = len(page.loads)

    def _before_overwriting(self, op: choreo.WriteTiles, words: Words) -> None:
        """Reads of these words that are still held back must come first."""
        for buffer, ring in self._rings.items() if self._aliases.is_read(words) else ():
            for number in range(ring.popped if buffer.space == "virtual" else ring.pushed, ring.filled):
                page = ring.pages[number]
                if any(load.words and self._aliases.overlap(load.words, words) for load in page.loads):
                    self._issue(page, buffer)
                    page.overwriter = op

    def _wait(self, engine: _Engine, op: choreo.Wait) -> Blocker:
        ring = self._rings[op.buffer]
        return op.buffer if ring.pushed - ring.popped < op.pages else None

    def _pop(self, engine: _Engine, op: choreo.Pop) -> None:
        ring = self._rings[op.buffer]
        for page in range(ring.popped, ring.popped + op.pages):
            del ring.pages[page]
        ring.popped += op.pages
        self._emptied(ring)

    def _emptied(self, ring: _Ring) -> None:
        if not ring.pages:
            self._packed[ring.buffer.site].pop(ring.buffer, None)
        self._wake(ring.buffer)

    def _read(self, engine: _Engine, op: choreo.ReadTiles) -> None:
        ring = self._rings[op.buffer]
        if not op.offset:
            ring.fill(_Page(is_fetched=True))
        words = None if op.tensor is None else self._words(op.tensor, op.pattern, engine.counters)
        page = ring.pages[ring.filled - 1]
        if page.packed:
            raise inexpressible(op, "a page that stands for the accumulator cannot be read into")
        page.loads.append(Load(op, words, op.tiles, [ring.place(ring.filled - 1, op.offset)]))

    def _write(self, engine: _Engine, op: choreo.WriteTiles) -> None:
        ring = self._rings[op.buffer]
        words, page = self._words(op.tensor, op.pattern, engine.counters), ring.pages[ring.popped]
        self._before_overwriting(op, words)
        if op.buffer.space == "local":
            self.actions.append(Store(op, ring.place(ring.popped, op.offset), words))
        elif page.packed and not op.offset:
            self.actions.append(Drain(op, engine.site, op.pattern.words, words))
        elif engine.site == choreo.MOVER and len(page.loads) == 1 and not op.offset:
            _require_intact(page, op, "the mover reads as it writes")
            self.actions.append(Move(op, page.loads[0].words, words))
        else:
            raise inexpressible(
                op, "a cluster writes only its accumulator, and the mover only one read, from the start"
            )

    def _send(self, engine: _Engine, op: choreo.McastSend) -> None:
        ring, receivers = self._rings[op.buffer], [self._rings[buffer] for buffer in op.group.receivers]
        sent = range(ring.filled - op.pages, ring.filled)
        for number in sent:
            page, places = ring.pages[number], [receiver.fill(_Page()) for receiver in receivers]
            if page.packed:
                if any(place.buffer.space != "local" for place in places):
                    raise inexpressible(op, "a cluster sends its results only to vector cores")
                self.actions += [Drain(op, engine.site, page.packed, place) for place in places]
            elif page.is_fetched and op.buffer.holds_entries:
                self._share(op, page, places)
            else:
                raise inexpressible(op, "only what a cluster has itself fetched or computed can be sent on")
        if op.discard:
            for number in sent:
                del ring.pages[number]
            ring.filled -= op.pages
            ring.reserved -= op.pages
            self._emptied(ring)

    def _share(self, op: choreo.McastSend, page: _Page, places: list[Place]) -> None:
        _require_intact(page, op, "a cluster sends entries as it fetches them")
        for load in page.loads:
            copies = [place._replace(tile=place.tile + load.op.offset) for place in places]
            rank = self._pushes[places[0].buffer.site]
            self.actions.append(attrs.evolve(load, places=[*load.places, *copies], rank=rank))
        page.issued = len(page.loads)

    def _post(self, semaphore: choreo.Semaphore, site: str, value: int) -> None:
        self._cells[semaphore, site] = value
        self._wake((semaphore, site))

    def _set_valid(self, engine: _Engine, op: choreo.McastSetValid) -> None:
        for buffer in op.group.receivers:
            self._post(op.semaphore, buffer.site, 1)

    def _set(self, engine: _Engine, op: choreo.SemSet) -> None:
        self._post(op.semaphore, engine.site, op.value)

    def _increment(self, engine: _Engine, op: choreo.SemInc) -> None:
        if engine.site == choreo.HOST:
            if op.at in self._posted:
                self.actions.append(Tick())
                self._posted.clear()
            self._posted.add(op.at)
        self._post(op.semaphore, op.at, self._cells[op.semaphore, op.at] + op.by)

    def _await(self, engine: _Engine, op: choreo.SemWait) -> Blocker:
        cell, value = self._cells[op.semaphore, engine.site], value_at(op.value, engine.counters)
        return None if cell == value or (cell > value and not op.exact) else (op.semaphore, engine.site)

    def _barrier(self, engine: _Engine, op: choreo.Barrier) -> Blocker:
        members = len(op.group.sites)
        if engine.waiting is not op:
            engine.at_barrier = self._arrivals[op.group] // members + 1
            self._arrivals[op.group] += 1
            self._wake(op.group)
        return op.group if self._arrivals[op.group] < engine.at_barrier * members else None

    def _acquire(self, engine: _Engine, op: choreo.AcquireAcc) -> None:
        self._first.pop(engine.site, None)

    def _compute(self, engine: _Engine, op: choreo.Compute) -> Blocker:
        if op.acc_reload is not None:
            raise inexpressible(op, "an accumulator cannot be reloaded", "keep it held across the whole sum")
        if self._packed[engine.site]:
            return next(iter(self._packed[engine.site]))
        counters = engine.counters
        ins = [
            (ring := self._rings[view.buffer]).place(
                ring.popped + value_at(view.page, counters), value_at(view.offset, counters)
            )
            for view in op.ins
        ]
        outs = [self._rings[buffer].fill(_Page()) for buffer in op.outs]
        fresh = bool(op.function.acc_tiles) and engine.site not in self._first
        if op.function.acc_tiles and not _lies_within(
            op.function, self._first.setdefault(engine.site, op.function)
        ):
            reason = "under one acquire, later computes keep to the accumulator tiles of the first"
            raise inexpressible(op, reason, "start with the largest, and give all kernels as many points")
        self.actions.append(Compute(op, engine.site, ins, outs, fresh))
        return None

    def _pack(self, engine: _Engine, op: choreo.PackAcc) -> None:
        if op.accumulate or op.buffer.space != "virtual" or op.buffer.dtype != "fp16":
            raise inexpressible(op, "an accumulator leaves a cluster only as FP16, through a virtual buffer")
        self._rings[op.buffer].fill(_Page(packed=op.tiles))
        self._packed[engine.site][op.buffer] = None


def _require_intact(page: _Page, op: Op, limit: str) -> None:
    if page.overwriter is op:
        reason = f"{limit}, so its source and its destination must not overlap"
        raise inexpressible(op, reason, "copy through another tensor, or through a vector core")
    if page.overwriter is not None:
        reason = f"{limit}, and by now {describe(page.overwriter)} has overwritten the source"
        raise inexpressible(op, reason, "order that write after this op")


def _lies_within(body: choreo.Gemm | choreo.Kernel, first: choreo.Gemm | choreo.Kernel) -> bool:
    if isinstance(body, choreo.Kernel) and isinstance(first, choreo.Kernel) and body.points != first.points:
        return body.acc_tiles == body.points < first.points
    return body.acc_tiles <= first.acc_tiles


_STEPS: dict[type, Callable[[Linearizer, _Engine, Any], Blocker]] = {
    choreo.Reserve: Linearizer._reserve,
    choreo.Push: Linearizer._push,
    choreo.Wait: Linearizer._wait,
    choreo.Pop: Linearizer._pop,
    choreo.ReadTiles: Linearizer._read,
    choreo.WriteTiles: Linearizer._write,
    choreo.McastSend: Linearizer._send,
    choreo.McastSetValid: Linearizer._set_valid,
    choreo.SemSet: Linearizer._set,
    choreo.SemInc: Linearizer._increment,
    choreo.SemWait: Linearizer._await,
    choreo.Barrier: Linearizer._barrier,
    choreo.AcquireAcc: Linearizer._acquire,
    choreo.Compute: Linearizer._compute,
    choreo.PackAcc: Linearizer._pack,
    choreo.ReadBarrier: Linearizer._already_ordered,
    choreo.WriteBarrier: Linearizer._already_ordered,
    choreo.Flush: Linearizer._already_ordered,
    choreo.ReleaseAcc: Linearizer._already_ordered,
}
