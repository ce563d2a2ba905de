"""Buffers as the prover runs them: counters, which tiles hold data, and the transfers that touch a slot."""

from __future__ import annotations

import math
from collections import deque

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.control import Step
from kohaku_ir.safety.proof.engines import EngineState, Event, Snapshot
from kohaku_ir.safety.proof.faults import count_of, fault, title
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.integers import ceil_div

_HANDSHAKE = "a receiver reserves and then posts; the sender waits for all of them, sends, and sets valid"


class Page:
    __slots__ = ("arrivals", "clock", "departures", "filled", "freed", "tiles")

    def __init__(self, tiles: int) -> None:
        self.tiles = tiles
        """A bit for each tile that holds data."""
        self.arrivals: tuple[Event, ...] = ()
        self.departures: tuple[Event, ...] = ()
        self.filled: Event | None = None
        self.freed: Event | None = None
        self.clock = 0


def _with(events: tuple[Event, ...], event: Event) -> tuple[Event, ...]:
    if not events:
        return (event,)
    return (*(other for other in events if other.done is not event.done), event)


class BufferState:
    def __init__(self, buffer: choreo.Fifo) -> None:
        self.buffer, self.depth = buffer, buffer.depth
        self.producer: EngineState | None = None
        self.consumer: EngineState | None = None
        self.receives = self.accumulates = False
        self.aliases: list[BufferState] = []

        self.fresh = buffer.depth
        """Free pages that no pop had to give."""
        self.freed: deque[int] = deque()
        self.unfilled: deque[Event | None] = deque()
        self.filled: deque[Page] = deque()
        self.queue: deque[Page] = deque()
        self.visible = self.head = self.peak = self.pops = 0
        self.slots: dict[int, Page] = {}
        self.last_fill: Event | None = None

    def reserve(self, thread: EngineState, step: choreo.Reserve) -> bool:
        pages, freed = step.pages, self.freed
        lacking = pages - self.fresh
        if lacking > len(freed):
            return thread.block(self)
        if lacking > 0:
            self.fresh = 0
            for _ in range(lacking):
                clock = freed.popleft()
            thread.join(clock)
        else:
            self.fresh = -lacking
        self.unfilled.extend([Event(thread, step) if self.receives else None] * pages)
        self.peak = max(self.peak, self.depth - self.fresh - len(freed))
        return False

    def push(self, thread: EngineState, step: choreo.Push) -> None:
        if len(self.filled) < step.pages:
            raise self._not_filled(thread, step, step.pages)
        clock = thread.release()
        for _ in range(step.pages):
            page = self.filled.popleft()
            if page.filled is not None and not page.filled.precedes(clock):
                raise self._race(page.filled, "fills the page", thread, step, "pushes it", _HANDSHAKE)
            page.filled, page.clock = None, clock
            self.queue.append(page)
        self.head = (self.head + step.pages) % self.depth
        if self.consumer is not None and self.consumer.blocked_on is self:
            self.consumer.wake()

    def wait(self, thread: EngineState, step: choreo.Wait) -> bool:
        pages = step.pages
        if len(self.queue) < pages:
            return thread.block(self)
        if pages > self.visible:
            thread.join(self.queue[pages - 1].clock)
            self.visible = pages
        return False

    def pop(self, thread: EngineState, step: choreo.Pop) -> None:
        if self.visible < step.pages:
            raise self._not_visible(thread, step, step.pages)
        event = Event(thread, step) if self.aliases else None
        clock = thread.release()
        for _ in range(step.pages):
            self.queue.popleft().freed = event
            self.freed.append(clock)
        self.visible -= step.pages
        self.pops += 1
        if self.producer is not None and self.producer.blocked_on is self:
            self.producer.wake()

    def fill(self, thread: EngineState, step: Step, tiles: int, adding: bool = False) -> Page:
        """Start on the oldest unfilled reserved page."""
        if not self.unfilled:
            raise self._not_reserved(thread, step)
        page, reservation = Page(tiles), self.unfilled.popleft()
        if reservation is not None:
            if not reservation.precedes(thread.clock):
                raise self._race(reservation, "reserves the page", thread, step, "fills it", _HANDSHAKE)
            page.filled = self._take_turn(thread, step)
        slot = (self.head + len(self.filled)) % self.depth
        previous = self.slots.get(slot)
        if previous is not None and (previous.arrivals or previous.departures):
            self._require_idle(previous, thread, step)
        if adding:
            self._require_tiles(previous or Page(0), tiles, thread, step)
        for other in self.aliases:
            other._give_way(self, slot, thread, step)
        self.slots[slot] = page
        self.filled.append(page)
        return page

    def read(self, thread: EngineState, step: choreo.ReadTiles, tiles: int) -> Event:
        if not step.offset:
            page = self.fill(thread, step, tiles)
        else:
            page = self._newest(thread, step, 1)[0]
            if page.tiles & tiles or page.departures:
                self._require_idle(page, thread, step)
            page.tiles |= tiles
        event = thread.start_read(step)
        page.arrivals = _with(page.arrivals, event)
        return event

    def use(self, thread: EngineState, step: Step, position: int, tiles: int) -> Page:
        """Read tiles of a visible page."""
        if position >= self.visible:
            raise self._not_visible(thread, step, position + 1)
        page = self.queue[position]
        if page.arrivals:
            self._require_arrived(page, thread, step)
        if tiles & page.tiles != tiles:
            self._require_tiles(page, tiles, thread, step)
        return page

    def write(self, thread: EngineState, step: choreo.WriteTiles, tiles: int) -> list[float]:
        page = self.use(thread, step, 0, tiles)
        page.departures = _with(page.departures, thread.start_departure(step))
        return thread.start_landing(step, page)

    def send(self, thread: EngineState, step: choreo.McastSend, receivers: list[BufferState]) -> None:
        departure, arrival = thread.start_departure(step), Event(thread, step, [math.inf])
        thread.sends.append((step.group, arrival, None if step.hold_path else departure))
        for page in self._newest(thread, step, step.pages):
            self._require_arrived(page, thread, step)
            page.departures = _with(page.departures, departure)
            for ring in receivers:
                if page.tiles >> ring.buffer.page_tiles:
                    sent = f"sends {page.tiles.bit_length()} tiles"
                    message = f"a page of {title(ring.buffer)} has only {ring.buffer.page_tiles} tiles"
                    raise fault("out-of-page", message, (Event(thread, step), sent))
                ring.fill(thread, step, page.tiles).arrivals = (arrival,)
        if step.discard:
            for _ in range(step.pages):
                self.filled.pop().freed = Event(thread, step) if self.aliases else None
            self.fresh += step.pages

    def counts(self) -> tuple[int, ...]:
        head = self.head if self.aliases else 0
        return self.fresh, len(self.unfilled), len(self.filled), len(self.queue), self.visible, head

    def describe(self, snapshot: Snapshot) -> None:
        snapshot.clocks += self.freed
        snapshot.clocks += [page.clock for page in list(self.queue)[self.visible :]]
        snapshot.add_events(self.last_fill, *self.unfilled)
        snapshot.shape.append([page.tiles for page in (*self.queue, *self.filled)])
        marked = {
            (slot - self.head) % self.depth: page
            for slot, page in self.slots.items()
            if page.arrivals or page.departures or page.filled or page.freed or self.accumulates
        }
        for place, page in sorted(marked.items()):
            snapshot.shape.append((place, page.tiles, len(page.arrivals)))
            snapshot.add_events(page.filled, page.freed, *page.arrivals, *page.departures)
        if self.aliases:
            snapshot.shape.append(sorted(self.slots))

    def _take_turn(self, thread: EngineState, step: Step) -> Event:
        """Where several engines fill pages, their order decides which page each gets."""
        if self.last_fill is not None and not self.last_fill.precedes(thread.clock):
            raise self._race(self.last_fill, "fills a page", thread, step, "takes the next", _HANDSHAKE)
        self.last_fill = Event(thread, step)
        return self.last_fill

    def _newest(self, thread: EngineState, step: Step, pages: int) -> list[Page]:
        if len(self.filled) < pages:
            raise self._not_filled(thread, step, pages)
        if self.receives:
            self._take_turn(thread, step)
        return [self.filled[-1]] if pages == 1 else list(self.filled)[-pages:]

    def _give_way(self, other: BufferState, slot: int, thread: EngineState, step: Step) -> None:
        size, own = other.buffer.page_tiles, self.buffer.page_tiles
        for covered in range(slot * size // own, ceil_div((slot + 1) * size, own)):
            page = self.slots.get(covered)
            if page is None:
                continue
            if page.freed is None or not page.freed.precedes(thread.clock):
                message = f"{title(other.buffer)} overwrites a page that {title(self.buffer)} may still hold"
                popped = [(page.freed, "frees the page")] if page.freed else []
                hint = "order the pop before the fill with a semaphore, or give each buffer its own memory"
                raise fault("aliased-memory", message, *popped, (Event(thread, step), "fills"), hint=hint)
            self._require_idle(page, thread, step)
            page.tiles = 0

    def _require_arrived(self, page: Page, thread: EngineState, step: Step, act: str = "reads it") -> None:
        for event in page.arrivals:
            if not event.precedes(thread.clock):
                hint = "put a read_barrier between the read and the push"
                if isinstance(event.step, choreo.McastSend):
                    hint = "flush after the send, then set valid; the receiver waits for that, then pushes"
                raise self._race(event, "may still be filling the page", thread, step, act, hint)
        page.arrivals = ()

    def _require_idle(self, page: Page, thread: EngineState, step: Step) -> None:
        for event in page.departures:
            if not event.precedes(thread.clock):
                hint = "put a flush between that op and the pop or push of its page"
                raise self._race(event, "may still be reading the slot", thread, step, "refills it", hint)
        arrivals = page.arrivals
        self._require_arrived(page, thread, step, "refills it")
        # Another engine may come to the same slot through an alias, and must pass the same test.
        page.arrivals = arrivals

    def _require_tiles(self, page: Page, tiles: int, thread: EngineState, step: Step) -> None:
        missing = tiles & ~page.tiles
        if missing:
            message = f"tile {(missing & -missing).bit_length() - 1} of {title(self.buffer)} holds no data"
            raise fault("unfilled", message, (Event(thread, step), "reads it"))

    def _race(
        self, first: Event, does: str, thread: EngineState, step: Step, act: str, hint: str
    ) -> KohakuError:
        message = f"nothing orders two accesses to a page of {title(self.buffer)}"
        return fault("race", message, (first, does), (Event(thread, step), act), hint=hint)

    def _not_reserved(self, thread: EngineState, step: Step) -> KohakuError:
        here, name = Event(thread, step), title(self.buffer)
        if thread is not self.producer and self.producer is not None:
            message = f"a multicast may reach {name} before {self.buffer.site} has reserved a page for it"
            return fault("race", message, (here, "sends"), hint=_HANDSHAKE)
        hint = "each fill takes a reserved page of its own"
        return fault("not-reserved", f"{name} has no reserved page left to fill", (here, ""), hint=hint)

    def _not_filled(self, thread: EngineState, step: Step, pages: int) -> KohakuError:
        here, name = (Event(thread, step), f"needs {count_of(pages, 'filled page')}"), title(self.buffer)
        reserved = len(self.filled) + len(self.unfilled)
        if reserved < pages:
            return fault("not-reserved", f"{name} has {count_of(reserved, 'reserved page')}", here)
        if self.receives:
            return fault("race", f"a page of {name} may be used before it is sent", here, hint=_HANDSHAKE)
        return fault("unfilled", f"{name} has {count_of(len(self.filled), 'filled page')}", here)

    def _not_visible(self, thread: EngineState, step: Step, pages: int) -> KohakuError:
        message = f"{title(self.buffer)} shows {count_of(self.visible, 'page')}"
        hint = "a page is visible from the wait for it until its pop; the producer must push it first"
        return fault("not-visible", message, (Event(thread, step), f"needs {pages}"), hint=hint)
