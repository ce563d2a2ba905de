"""An engine as the prover runs it: its place in its program, and what it knows to have happened.

What it knows is a vector clock (Fidge and Mattern), packed into one integer with a field for each engine.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Any

from kohaku_ir.dialects.choreo import Engine, Group
from kohaku_ir.dialects.choreo.control import Step

_BITS = 48

Completion = list[float]
"""One number: the owner's field of its clock when the thing was certainly over, until then infinity."""

Action = Callable[["EngineState", Any], bool | None]
"""Performs an op. It returns True, having done nothing, if the thread must wait."""


class Event:
    """An op that has run, or a transfer that it has started."""

    __slots__ = ("counters", "done", "step", "thread")

    def __init__(self, thread: EngineState, step: Step, done: Completion | None = None) -> None:
        self.thread, self.step, self.counters = thread, step, thread.counters
        self.done: Completion = done or [thread.clock & thread.field]

    def precedes(self, clock: int) -> bool:
        """Whether it is over, under every schedule, when an engine's clock reads so."""
        return clock & self.thread.field >= self.done[0]


class Snapshot:
    """All that decides how a run goes on, loop counters and the values of semaphores aside."""

    def __init__(self) -> None:
        self.shape: list[object] = []
        self.events: list[Event] = []
        self.clocks: list[int] = []

    def add_events(self, *events: Event | None) -> None:
        self.shape.append([event is None for event in events])
        self.events += [event for event in events if event is not None]


class Agenda:
    """The threads that a thread has just woken, and those that are held back from running far ahead."""

    def __init__(self, engines: int) -> None:
        self.woken: list[EngineState] = []
        self.held: dict[EngineState, None] = {}
        self.effort = 0
        self.guards = sum(1 << _BITS * index + _BITS - 1 for index in range(engines))


class EngineState:
    def __init__(self, engine: Engine, index: int, agenda: Agenda) -> None:
        self.engine, self.index, self.agenda = engine, index, agenda
        self.code: list[tuple[Action, Any]] = []
        self.pc = 0
        self.counters: tuple[int, ...] = ()
        self.blocked_on: object = None
        self.forced = self.finished = False
        self.moved_at = 0

        self.clock = self.unit = 1 << _BITS * index
        self.field = self.unit * ((1 << _BITS - 1) - 1)

        # Transfers end in order, so all since the last barrier share one completion.
        self.reading: Completion = [math.inf]
        self.leaving: Completion = [math.inf]
        self.last_read: Event | None = None
        self.last_departure: Event | None = None
        self.landing: deque[tuple[object, Event]] = deque()
        """The first write of each page that may not be in memory yet."""
        self.sends: list[tuple[Group, Event, Event | None]] = []
        """Multicasts that may not have arrived, each with its departure unless it holds the path."""

    def release(self) -> int:
        """The clock to hand to another thread. What this one does next is not part of it."""
        clock = self.clock
        self.clock = clock + self.unit
        return clock

    def join(self, other: int) -> None:
        """The greater of each field: a subtraction leaves a field's guard bit set where this is no less."""
        own, guards = self.clock, self.agenda.guards
        kept = ((own | guards) - other) & guards
        self.clock = other ^ ((own ^ other) & (kept - (kept >> _BITS - 1)))

    def block(self, reason: object) -> bool:
        self.blocked_on = reason
        return True

    def wake(self) -> None:
        self.blocked_on = None
        self.agenda.held.pop(self, None)
        self.agenda.woken.append(self)

    def start_read(self, step: Step) -> Event:
        self.last_read = Event(self, step, self.reading)
        return self.last_read

    def start_departure(self, step: Step) -> Event:
        self.last_departure = Event(self, step, self.leaving)
        return self.last_departure

    def start_landing(self, step: Step, page: object) -> Completion:
        if not self.landing or self.landing[-1][0] is not page:
            self.landing.append((page, Event(self, step, [math.inf])))
        return self.landing[-1][1].done

    def tick(self) -> int:
        """A moment later than all that this thread has done, the transfers that it has started too."""
        self.clock += self.unit
        return self.clock & self.field

    def read_barrier(self, step: Step) -> None:
        self.reading[0] = self.tick()
        self.reading, self.last_read = [math.inf], None

    def flush(self, step: Step) -> None:
        self.leaving[0] = self.tick()
        self.leaving, self.last_departure = [math.inf], None

    def write_barrier(self, step: Any) -> None:
        now = self.tick()
        while len(self.landing) > step.keep:
            self.landing.popleft()[1].done[0] = now
        if not step.keep:
            self.flush(step)
            for _, arrival, _ in self.sends:
                arrival.done[0] = now
            self.sends = []

    def land_sends(self, group: Group) -> None:
        """A valid flag cannot overtake data that has left, or that holds the path."""
        remaining = []
        for send in self.sends:
            to, arrival, departure = send
            if to is group and (departure is None or departure.precedes(self.clock)):
                arrival.done[0] = self.tick()
            else:
                remaining.append(send)
        self.sends = remaining
        self.agenda.effort += len(remaining)

    def describe(self, snapshot: Snapshot) -> None:
        snapshot.shape.append((bool(self.landing), [group for group, _, _ in self.sends]))
        snapshot.clocks.append(self.clock)
        sent = [event for _, *events in self.sends for event in events]
        snapshot.add_events(self.last_read, self.last_departure, *sent)
