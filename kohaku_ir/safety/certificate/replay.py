"""A counter machine that runs one section in a given order, every round, and checks each step."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import bits
from kohaku_ir.ir.affine import value_at
from kohaku_ir.safety.certificate.marks import Clock, Mark, require
from kohaku_ir.safety.certificate.semaphores import SemaphoreState


class Access(NamedTuple):
    param: choreo.Param
    words: np.ndarray
    writes: bool
    certain: bool
    clock: Clock
    mark: Mark


class _Buffer:
    def __init__(self, fifo: choreo.Fifo) -> None:
        self.fifo = fifo
        self.pushes: list[Clock] = []
        self.pops: list[Clock] = []
        self.reservations: list[Mark] = []
        self.fills: list[Mark] = []
        self.vacated: dict[int, Mark] = {}
        self.turn = Mark(0, 0)
        self.visible = self.peak = 0

    def tiles(self, page: int, mask: int = -1) -> int:
        """Of the page that is or will be pushed as that number."""
        size = self.fifo.page_tiles
        return (mask & (1 << size) - 1) << page % self.fifo.depth * size


class Replay:
    def __init__(self, section: choreo.Section, trips: Mapping[choreo.Trip, int]) -> None:
        self.engines = section.engines
        self.counters: list[dict] = [{} for _ in self.engines]
        self.programs = [e.unroll(c, trips) for e, c in zip(self.engines, self.counters, strict=True)]
        self.next: list[Any] = [next(program, None) for program in self.programs]
        self.clocks: list[Clock] = [[0] * len(self.engines) for _ in self.engines]
        self.buffers = {op: _Buffer(op) for op in section.body if isinstance(op, choreo.Fifo)}
        self.aliases = {
            own: [b for f, b in self.buffers.items() if b is not own and (f.alias or f) is (op.alias or op)]
            for op, own in self.buffers.items()
        }
        semaphores = [op for op in section.body if isinstance(op, choreo.Semaphore)]
        self.cells = {(s, site): SemaphoreState(s.init) for s in semaphores for site in s.sites}
        self.owners: dict[object, int] = {}
        self.touches: defaultdict[choreo.Fifo, list[tuple[int, bool, Mark]]] = defaultdict(list)
        self.valid: Counter[choreo.Fifo] = Counter()
        self.flying: defaultdict[tuple[int, str], list[tuple[Mark, Any]]] = defaultdict(list)
        self.held: dict[str, int] = {}
        self.released: dict[int, Clock] = {}
        self.accesses: list[Access] = []

    def run(self, order: list[Any]) -> None:
        for engine, count in _stretches(order):
            require(type(engine) is int and 0 <= engine < len(self.engines), "an order names no engine")
            for _ in range(count):
                require(self.next[engine] is not None, "an order runs an engine past its end")
                self.me, self.site, self.clock = engine, self.engines[engine].site, self.clocks[engine]
                self.clock[engine] += 1
                self.now = Mark(engine, self.clock[engine])
                self._step(self.next[engine])
                self.next[engine] = next(self.programs[engine], None)
        require(not any(self.next), "an order leaves ops out")
        require(not any(self.flying.values()) and not self.held, "a transfer or an accumulator is left over")
        for buffer in self.buffers.values():
            require(len(buffer.reservations) == len(buffer.pushes) == len(buffer.pops), "pages are left over")
        for cell in self.cells.values():
            cell.check()

    def _step(self, op: Any) -> None:
        match op:
            case choreo.Reserve():
                buffer = self._side(op.buffer, "producer")
                buffer.reservations += [self.now] * min(op.pages, op.buffer.depth + 1)
                self._after(buffer.pops, len(buffer.reservations) - op.buffer.depth)
                buffer.peak = max(buffer.peak, len(buffer.reservations) - len(buffer.pops))
            case choreo.Push():
                buffer = self._side(op.buffer, "producer")
                last = len(buffer.pushes) + op.pages - 1
                require(last < len(buffer.fills) and buffer.fills[last].before(self.clock), "an early push")
                buffer.pushes += [list(self.clock)] * op.pages
            case choreo.Wait():
                buffer = self._side(op.buffer, "consumer")
                self._after(buffer.pushes, len(buffer.pops) + op.pages)
                buffer.visible = max(buffer.visible, op.pages)
            case choreo.Pop():
                buffer = self._side(op.buffer, "consumer")
                require(op.pages <= buffer.visible, "a page is popped that is not visible")
                buffer.visible -= op.pages
                for _ in range(op.pages):
                    buffer.vacated[len(buffer.pops) % op.buffer.depth] = self.now
                    buffer.pops.append(list(self.clock))
            case choreo.ReadTiles():
                buffer = self._side(op.buffer, "producer")
                page = self._newest(buffer, 1)[0] if op.offset else self._fill(buffer)
                mark = self._fly("read")
                self._touch(buffer, buffer.tiles(page, (1 << op.tiles) - 1 << op.offset), True, mark)
                self._access(op, False, mark)
            case choreo.WriteTiles():
                self._use(op.buffer, 0, (1 << op.pattern.words) - 1 << op.offset, self._fly("leave"))
                self._access(op, True, self._fly("land", (op.buffer, len(self.buffers[op.buffer].pops))))
            case choreo.ReadBarrier() | choreo.Flush():
                self._end("read" if isinstance(op, choreo.ReadBarrier) else "leave")
            case choreo.WriteBarrier():
                landing = self.flying[self.me, "land"]
                pages = [len(list(run)) for _, run in itertools.groupby(page for _, page in landing)]
                self._end("land", landing[: sum(pages[: max(0, len(pages) - op.keep)])])
                for kind in () if op.keep else ("leave", "send"):
                    self._end(kind)
            case choreo.McastSend():
                self._send(op)
            case choreo.McastSetValid():
                sends = self.flying[self.me, "send"]
                self._end("send", [s for s in sends if s[1][0] is op.group and s[1][1].before(self.clock)])
                for fifo in op.group.receivers:
                    self.cells[op.semaphore, fifo.site].change(self.now, self.clock, 1)
            case choreo.SemSet():
                self.cells[op.semaphore, self.site].change(self.now, self.clock, op.value)
            case choreo.SemInc():
                cell = self.cells[op.semaphore, op.at]
                cell.change(self.now, self.clock, cell.value + op.by, op.by)
            case choreo.SemWait():
                wanted = value_at(op.value, self.counters[self.me])
                self.cells[op.semaphore, self.site].wait(self.now, self.clock, wanted, op.exact)
            case choreo.Barrier():
                self._barrier(op.group)
            case choreo.AcquireAcc():
                require(self.site not in self.held, "an accumulator is acquired twice")
                self.held[self.site] = op.tiles
                self._accumulate(op.tiles)
            case choreo.ReleaseAcc():
                self._accumulate(1)
                del self.held[self.site]
            case choreo.PackAcc():
                self._accumulate(op.tiles)
                buffer = self._side(op.buffer, "producer")
                tiles = buffer.tiles(len(buffer.fills), (1 << op.tiles) - 1)
                if op.accumulate:
                    self._touch(buffer, tiles, False, self.now)
                self._fill(buffer)
                self._touch(buffer, tiles, True, self.now)
            case choreo.Compute():
                self._compute(op)
            case _:
                require(False, f"{op.name} has no meaning here")

    def _own(self, part: object) -> None:
        require(self.owners.setdefault(part, self.me) == self.me, "two engines play one part")

    def _side(self, fifo: choreo.Fifo, role: str) -> _Buffer:
        self._own((fifo, role))
        return self.buffers[fifo]

    def _join(self, clock: Clock) -> None:
        self.clock[:] = map(max, self.clock, clock)

    def _after(self, clocks: list[Clock], count: int) -> None:
        require(count <= len(clocks), "an order runs an op that has to wait")
        if count > 0:
            self._join(clocks[count - 1])

    def _fly(self, kind: str, about: object = None) -> Mark:
        self.flying[self.me, kind].append((Mark(self.me), about))
        return self.flying[self.me, kind][-1][0]

    def _end(self, kind: str, which: list[tuple[Mark, Any]] | None = None) -> None:
        flying = self.flying[self.me, kind]
        for mark, _ in flying if which is None else which:
            mark.ops = self.now.ops
        flying[:] = [transfer for transfer in flying if transfer[0].ops == math.inf]

    def _touch(self, buffer: _Buffer, tiles: int, writes: bool, mark: Mark) -> None:
        memory = buffer.fifo.alias or buffer.fifo
        require(writes or self.valid[memory] & tiles == tiles, "tiles are read that hold no data")
        self.valid[memory] |= tiles
        kept = [(tiles, writes, mark)]
        for other, wrote, earlier in self.touches[memory]:
            if other & tiles:
                over = earlier.before(self.clock)
                require(over or not (writes or wrote), "two accesses to a buffer race")
                if writes or (over and not wrote):
                    other &= ~tiles
            if other:
                kept.append((other, wrote, earlier))
        self.touches[memory] = kept

    def _turn(self, buffer: _Buffer) -> None:
        require(buffer.turn.before(self.clock), "two fills race for a page")
        buffer.turn = self.now

    def _fill(self, buffer: _Buffer) -> int:
        page, memory = len(buffer.fills), buffer.fifo.alias or buffer.fifo
        reserved = page < len(buffer.reservations) and buffer.reservations[page].before(self.clock)
        require(reserved, "a page is filled that may not be reserved")
        self._turn(buffer)
        for other in self.aliases[buffer]:
            for held in range(len(other.pops), len(other.fills)):
                require(not other.tiles(held) & buffer.tiles(page), "an alias still holds the slot")
            for slot, mark in other.vacated.items():
                require(mark.before(self.clock) or not other.tiles(slot) & buffer.tiles(page), "aliases race")
        buffer.fills.append(self.now)
        self.valid[memory] &= ~buffer.tiles(page)
        return page

    def _newest(self, buffer: _Buffer, pages: int) -> range:
        require(len(buffer.fills) - len(buffer.pushes) >= pages, "too few pages are filled")
        self._turn(buffer)
        return range(len(buffer.fills) - pages, len(buffer.fills))

    def _use(self, fifo: choreo.Fifo, position: int, mask: int, mark: Mark) -> None:
        buffer = self._side(fifo, "consumer")
        require(position < buffer.visible, "a page is used that is not visible")
        self._touch(buffer, buffer.tiles(len(buffer.pops) + position, mask), False, mark)

    def _send(self, op: choreo.McastSend) -> None:
        buffer, left = self._side(op.buffer, "producer"), self._fly("leave")
        arrived = self._fly("send", (op.group, self.now if op.hold_path else left))
        for page in self._newest(buffer, op.pages):
            tiles = self.valid[op.buffer.alias or op.buffer] & buffer.tiles(page)
            self._touch(buffer, tiles, False, left)
            mask = tiles >> page % op.buffer.depth * op.buffer.page_tiles
            for receiver in map(self.buffers.__getitem__, op.group.receivers):
                require(not mask >> receiver.fifo.page_tiles, "a multicast overflows a page")
                self._touch(receiver, receiver.tiles(self._fill(receiver), mask), True, arrived)
        for _ in range(op.pages * op.discard):
            del buffer.fills[-1], buffer.reservations[len(buffer.fills)]
            buffer.vacated[len(buffer.fills) % op.buffer.depth] = self.now

    def _accumulate(self, tiles: int) -> None:
        if tiles:
            self._own(self.site)
            require(tiles <= self.held.get(self.site, 0), "too little of an accumulator is held")

    def _compute(self, op: choreo.Compute) -> None:
        body, counters = op.function, self.counters[self.me]
        self._accumulate(body.acc_tiles)
        for view, start, dims in op.reads():
            mask = bits(dims, start + value_at(view.offset, counters))
            self._use(view.buffer, value_at(view.page, counters), mask, self.now)
        buffers = [self._side(fifo, "producer") for fifo in op.outs]
        pages = [self._fill(buffer) for buffer in buffers]
        if isinstance(body, choreo.Kernel):
            for store in body.stores:
                buffer, mask = buffers[store.view], bits(body.dims(store), store.offset)
                self._touch(buffer, buffer.tiles(pages[store.view], mask), True, self.now)

    def _access(self, op: choreo.ReadTiles | choreo.WriteTiles, writes: bool, mark: Mark) -> None:
        if op.tensor is not None:
            words, inside = op.pattern.addresses(self.counters[self.me])
            words, lookup = words if inside is None else words[inside], op.pattern.lookup
            require(not writes or len(np.unique(words)) == len(words), "a write stores a word twice")
            if lookup is not None:
                words = np.add.outer(np.arange(lookup.extent) * lookup.stride, words).reshape(-1)
            if len(words):
                self.accesses.append(Access(op.tensor, words, writes, not lookup, list(self.clock), mark))

    def _barrier(self, group: choreo.Group) -> None:
        self._own((group, self.site))
        if self.me not in self.released:
            members = [
                engine
                for engine, op in enumerate(self.next)
                if isinstance(op, choreo.Barrier) and op.group is group and engine not in self.released
            ]
            sites = sorted(self.engines[engine].site for engine in members)
            require(sites == sorted(group.sites), "an order passes a barrier too early")
            for engine in members:
                self._join(self.clocks[engine])
            self.released |= {engine: list(self.clock) for engine in members}
        self._join(self.released.pop(self.me))


def _stretches(order: list[Any]) -> Iterator[tuple[int, int]]:
    stack: list[Iterator[int]] = [iter(range(len(order)))]
    while stack:
        at = next(stack[-1], None)
        if at is None:
            stack.pop()
        elif isinstance(order[at], dict):
            since, times = order[at]["since"], order[at]["times"]
            require(0 <= since < at and 0 < times < 1 << 62, "an order repeats nothing")
            stack.append(itertools.chain.from_iterable(itertools.repeat(range(since, at), times)))
        else:
            engine, count = order[at]
            require(count > 0, "an order has an empty stretch")
            yield engine, count
