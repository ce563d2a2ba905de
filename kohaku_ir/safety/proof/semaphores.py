"""Semaphores and barriers as the prover runs them.

A post orders a wait only if the wait cannot pass without it. That holds, and one run speaks for all, if
- a set is ordered against every other access to its cell;
- a change that an exact wait has not seen comes after that wait;
- a post that a wait has not needed comes after all that it has needed.
"""

from collections import deque
from typing import NamedTuple

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.control import Step
from kohaku_ir.safety.proof.engines import EngineState, Event, Snapshot
from kohaku_ir.safety.proof.faults import fault, title
from kohaku_ir.support.errors import KohakuError

_GROW = "wait for a count that grows with the round, or make the next post wait for an answer"
_SEPARATE = "wait for the total of all that post, or give each a semaphore of its own"


class Change(NamedTuple):
    event: Event
    clock: int
    amount: int
    is_set: bool


class Waiter:
    """One engine's view of a cell: the value that it has come to, and the changes beyond."""

    def __init__(self, thread: EngineState, value: int) -> None:
        self.thread, self.value = thread, value
        self.pending: deque[Change] = deque()
        self.needed: dict[int, Change] = {}
        """By engine, the last change that the present wait has had to wait for."""
        self.cut: list[Event] = []
        """The same of the last wait that had to."""
        self.passed: Event | None = None
        self.passed_exact: Event | None = None
        self.held: list[EngineState] = []

    def let_go(self) -> None:
        for thread in self.held:
            if thread.blocked_on is self:
                thread.wake()
        self.held = []


class SemaphoreState:
    def __init__(self, semaphore: choreo.Semaphore, site: str) -> None:
        self.semaphore, self.site, self.value = semaphore, site, semaphore.init
        self.waiters: list[Waiter] = []
        self.changers: set[EngineState] = set()
        self.is_ever_set = False
        self.last_changes: dict[int, Event] = {}
        self.last_set: Event | None = None

    def waiter(self, thread: EngineState) -> Waiter:
        if not self.waiters or self.waiters[-1].thread is not thread:
            self.waiters.append(Waiter(thread, self.value))
        return self.waiters[-1]

    def increment(self, thread: EngineState, step: choreo.SemInc) -> bool:
        # An engine that only posts could run to its end, and the state would never repeat.
        for waiter in () if thread.forced else self.waiters:
            if waiter.pending and waiter.pending[-1].event.thread is thread is not waiter.thread:
                waiter.held.append(thread)
                thread.agenda.held[thread] = None
                return thread.block(waiter)
        thread.forced = False
        self.change(thread, step, step.by, False)
        return False

    def change(self, thread: EngineState, step: Step, amount: int, is_set: bool) -> None:
        event = Event(thread, step)
        clock = thread.release()
        if self.is_ever_set:
            for earlier in self.last_changes.values() if is_set else (self.last_set,):
                if earlier is not None and not earlier.precedes(clock):
                    raise self._unordered(earlier, event, "a set may undo a change, or be undone", _GROW)
            if is_set:
                self.last_set, self.last_changes = event, {}
            self.last_changes[thread.index] = event
        self.value = amount if is_set else self.value + amount
        change = Change(event, clock, amount, is_set)
        for waiter in self.waiters:
            wait = waiter.passed if is_set else waiter.passed_exact
            if wait is not None and not wait.precedes(clock):
                raise self._unordered(wait, event, "the value may be gone before the wait sees it", _GROW)
            self._require_after_cut(waiter, change)
            if not waiter.thread.finished:
                waiter.pending.append(change)
                if waiter.thread.blocked_on is self:
                    waiter.thread.wake()

    def wait(self, waiter: Waiter, step: choreo.SemWait, wanted: int) -> bool:
        thread, pending, exact = waiter.thread, waiter.pending, step.exact
        if waiter.held:
            waiter.let_go()
        while pending:
            change, before = pending[0], waiter.value
            known = change.event.precedes(thread.clock)
            if not known and (before == wanted if exact else before >= wanted):
                break
            pending.popleft()
            waiter.value = change.amount if change.is_set else before + change.amount
            if not known:
                if exact and before < wanted < waiter.value and not change.is_set:
                    what = f"the value goes from {before} to {waiter.value}, past {wanted}"
                    raise self._unordered(Event(thread, step), change.event, what, _GROW)
                thread.join(change.clock)
                waiter.needed[change.event.thread.index] = change
        if waiter.value != wanted if exact else waiter.value < wanted:
            return thread.block(self)
        if exact or self.is_ever_set:
            self._require_stable(waiter, Event(thread, step), exact)
        if waiter.needed:
            if len(self.changers) > 1:
                self._require_all_needed(waiter, step, wanted)
            waiter.needed = {}
        return False

    def describe(self, snapshot: Snapshot) -> None:
        snapshot.add_events(self.last_set, *(event for _, event in sorted(self.last_changes.items())))
        for waiter in self.waiters:
            snapshot.add_events(waiter.passed, waiter.passed_exact, *waiter.cut)
            if not waiter.thread.finished:
                changes = [*waiter.pending, *(change for _, change in sorted(waiter.needed.items()))]
                snapshot.shape.append((self.value - waiter.value, len(waiter.pending)))
                snapshot.shape.append([(change.amount, change.is_set) for change in changes])
                snapshot.events += [change.event for change in changes]
                snapshot.clocks += [change.clock for change in changes]

    def _require_stable(self, waiter: Waiter, wait: Event, exact: bool) -> None:
        unseen = waiter.pending[0].event if exact and waiter.pending else None
        if self.last_set is not None and not self.last_set.precedes(waiter.thread.clock):
            unseen = self.last_set
        if unseen is not None:
            raise self._unordered(wait, unseen, "the value may be gone before the wait sees it", _GROW)
        waiter.passed = wait
        if exact:
            waiter.passed_exact = wait

    def _require_all_needed(self, waiter: Waiter, step: Step, wanted: int) -> None:
        needed = [change for _, change in sorted(waiter.needed.items())]
        for change in needed if len(needed) > 1 and waiter.value > wanted else ():
            implied = any(change.event.precedes(other.clock) for other in needed if other is not change)
            if not implied and not change.is_set and waiter.value - change.amount >= wanted:
                wait = Event(waiter.thread, step)
                raise self._unordered(wait, change.event, "the wait may pass without this post", _SEPARATE)
        waiter.cut = [change.event for change in needed]
        waiter.thread.agenda.effort += len(waiter.pending)
        for change in waiter.pending:
            self._require_after_cut(waiter, change)

    def _require_after_cut(self, waiter: Waiter, change: Change) -> None:
        for needed in waiter.cut:
            if not needed.precedes(change.clock):
                raise self._unordered(needed, change.event, "either post may let a wait pass", _SEPARATE)

    def _unordered(self, first: Event, second: Event, consequence: str, hint: str) -> KohakuError:
        message = f"nothing orders two accesses to {title(self.semaphore)} at {self.site}: {consequence}"
        return fault("schedule-dependent", message, (first, ""), (second, ""), hint=hint)


class Gate:
    """The barriers of one group."""

    def __init__(self, members: int) -> None:
        self.members = members
        self.arrived: dict[EngineState, int] = {}
        self.opened: dict[EngineState, int] = {}

    def barrier(self, thread: EngineState, step: Step) -> bool:
        if thread not in self.opened:
            self.arrived[thread] = thread.release()
            if len(self.arrived) < self.members:
                return thread.block(self)
            for clock in self.arrived.values():
                thread.join(clock)
            self.opened = dict.fromkeys(self.arrived, thread.release())
            for other in self.arrived:
                if other is not thread:
                    other.wake()
            self.arrived = {}
        thread.join(self.opened.pop(thread))
        return False

    def describe(self, snapshot: Snapshot) -> None:
        for clocks in (self.arrived, self.opened):
            threads = sorted(clocks, key=lambda thread: thread.index)
            snapshot.shape.append(threads)
            snapshot.clocks += [clocks[thread] for thread in threads]
