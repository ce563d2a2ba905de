"""A semaphore's cell as its whole history, in which each wait must depend on the same posts in any order."""

import bisect
from collections import Counter, defaultdict
from typing import NamedTuple

from kohaku_ir.safety.certificate.marks import Clock, Mark, require


class Change(NamedTuple):
    mark: Mark
    clock: Clock
    value: int
    """The cell's, after it."""
    added: int | None


class SemaphoreState:
    def __init__(self, init: int) -> None:
        self.changes = [Change(Mark(0, 0), [], init, None)]
        self.seen: Counter[int] = Counter()
        self.waits: list[tuple[Mark, int, bool, list[Mark]]] = []

    @property
    def value(self) -> int:
        return self.changes[-1].value

    def change(self, now: Mark, clock: Clock, value: int, added: int | None = None) -> None:
        self.changes.append(Change(now, list(clock), value, added))

    def wait(self, now: Mark, clock: Clock, wanted: int, exact: bool) -> None:
        """Advances the clock past the changes that the wait needs."""
        changes, at = self.changes, self.seen[now.engine]
        needed: dict[int, Change] = {}
        while True:
            value = changes[at].value
            passes = value == wanted if exact else value >= wanted
            known = at + 1 < len(changes) and changes[at + 1].mark.before(clock)
            if passes and not known:
                break
            at += 1
            require(at < len(changes), "an order passes a semaphore too early")
            if not known:
                skips = exact and changes[at].added and value < wanted < changes[at].value
                require(not skips, "a semaphore may or may not take the value that is waited for")
                needed[changes[at].mark.engine] = changes[at]
                clock[:] = map(max, clock, changes[at].clock)
        for change in needed.values():
            implied = sum(change.mark.before(other.clock) for other in needed.values()) > 1
            require(implied or not change.added or value - change.added < wanted, "a post is not needed")
        self.seen[now.engine] = at
        self.waits.append((now, at, exact, [change.mark for change in needed.values()]))

    def check(self) -> None:
        """Each set is ordered against every access, and nothing that a wait has not seen can stand in."""
        changes = self.changes
        by_engine: defaultdict[int, list[int]] = defaultdict(list)
        sets = [0]
        for at, change in enumerate(changes[1:], 1):
            earlier = [sets[-1]] if change.added else [numbers[-1] for numbers in by_engine.values()]
            require(all(changes[each].mark.before(change.clock) for each in earlier), "a set races")
            by_engine[change.mark.engine].append(at)
            if not change.added:
                sets.append(at)
        for wait, seen, exact, needed in self.waits:
            for numbers in (sets, *by_engine.values()):
                for at in numbers[(start := bisect.bisect_right(numbers, seen)) : start + 1]:
                    marks = [wait] if exact or numbers is sets else needed
                    require(all(mark.before(changes[at].clock) for mark in marks), "a wait depends on timing")
