"""Skips the iterations of a loop once the section's state has been seen to repeat.

Two states are compared in two ways: the counts of their buffers and semaphores, and for each vector clock,
which of the pending events it has passed. A clock's value matters for nothing else, so states that agree in
both go on alike, and the stretch between them repeats until a loop in it runs out.
"""

import math
from bisect import bisect_right
from collections import deque
from typing import NamedTuple

from kohaku_ir.safety.proof.engines import EngineState, Event, Snapshot
from kohaku_ir.safety.proof.programs import LoopEnd, Programs
from kohaku_ir.safety.proof.semaphores import SemaphoreState

_WORTHWHILE_STEPS = 400
_VISITS_KEPT = 24


class Skip(NamedTuple):
    since: int
    """The length of the order when the period began."""
    times: int


class _Move(NamedTuple):
    thread: EngineState
    depth: int
    rounds: int


class _State:
    """A snapshot that later changes to the run leave alone."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.shape, self.events, self._clocks = snapshot.shape, snapshot.events, snapshot.clocks
        self.counters = [event.counters for event in self.events]
        self._times = [event.done[0] for event in self.events]
        # Transfers in flight are alike if the same barrier will end them.
        pending: dict[int, int] = {}
        self.shape.append(
            [
                (event.thread, time == math.inf and pending.setdefault(id(event.done), len(pending) + 1))
                for event, time in zip(self.events, self._times, strict=True)
            ]
        )
        self._ranks: list[list[int]] | None = None

    def ranks(self) -> list[list[int]]:
        """For each engine, where its events and every clock stand among those events."""
        if self._ranks is None:
            by_thread: dict[EngineState, list[float]] = {}
            for event, time in zip(self.events, self._times, strict=True):
                if time != math.inf:
                    by_thread.setdefault(event.thread, []).append(time)
            self._ranks = []
            for thread, times in by_thread.items():
                ordered, field = sorted(times), thread.field
                self._ranks.append([bisect_right(ordered, time) for time in times])
                self._ranks.append([bisect_right(ordered, clock & field) for clock in self._clocks])
        return self._ranks


class _Visit(NamedTuple):
    counters: list[tuple[int, ...]]
    values: list[int]
    order: int
    state: _State | None


class _History:
    def __init__(self, work: int) -> None:
        self.work, self.last_seen = work, 0
        self.visits: dict[object, deque[_Visit]] = {}


class Periods:
    def __init__(self, programs: Programs) -> None:
        self.programs, self.threads = programs, programs.threads
        self.cells = list(programs.cells.values())
        self.histories: dict[LoopEnd, _History] = {}
        self.spent = 0
        # Of engines that run in step only one looks for periods: the one with the richest loops.
        depths = [max(map(len, loops)) for loops in programs.loops_at]
        ranked = sorted(self.threads, key=lambda thread: -depths[thread.index])
        self.seniors = {thread: ranked[:rank] for rank, thread in enumerate(ranked)}

    def visit(self, thread: EngineState, loop: LoopEnd, steps: int, order: int) -> Skip | None:
        """Called as a thread starts another round, `steps` into the run. It may advance the counters."""
        history = self.histories.get(loop)
        if history is None:
            history = self.histories[loop] = _History(4 * (loop.end - loop.start))
        counter, previous, history.last_seen = thread.counters[-1], history.last_seen, steps
        if counter == 1:
            history.visits = {}
        else:
            history.work = steps - previous
        if history.work * (loop.rounds - counter - 1) < _WORTHWHILE_STEPS or self.spent > 2000 + steps // 2:
            return None
        for senior in self.seniors[thread]:
            if senior.moved_at > previous:
                return None
        return self._look(history, order)

    def _look(self, history: _History, order: int) -> Skip | None:
        programs = self.programs
        key = (
            *(thread.pc for thread in self.threads),
            *(ring.counts() for ring in programs.rings.values()),
            *((accumulator.acquired, accumulator.computed) for accumulator in programs.accumulators),
        )
        self.spent += len(key) // 8
        visits = history.visits.setdefault(key, deque(maxlen=_VISITS_KEPT))
        counters, values = [thread.counters for thread in self.threads], [cell.value for cell in self.cells]
        state = self._state() if history.work > _WORTHWHILE_STEPS // 2 else None
        for earlier in visits:
            moves = self._moves(earlier)
            if not moves:
                continue
            growth = {cell: cell.value - old for cell, old in zip(self.cells, earlier.values, strict=True)}
            times = self._repeats(moves, growth)
            if times < 1:
                continue
            state = state or self._state()
            before = earlier.state
            if before is not None and before.shape == state.shape and before.ranks() == state.ranks():
                self._advance(moves, growth, times, before, state)
                history.visits = {}
                return Skip(earlier.order, times)
        visits.appendleft(_Visit(counters, values, order, state))
        return None

    def _state(self) -> _State:
        snapshot, programs = Snapshot(), self.programs
        for part in (*self.threads, *programs.rings.values(), *self.cells, *programs.gates.values()):
            part.describe(snapshot)  # type: ignore[attr-defined]
        self.spent += len(snapshot.shape) + len(snapshot.clocks) // 2
        return _State(snapshot)

    def _moves(self, earlier: _Visit) -> list[_Move] | None:
        """How far each thread has come, if for each that is whole rounds of one loop."""
        moves = []
        for thread, old in zip(self.threads, earlier.counters, strict=True):
            if thread.counters != old:
                depth = next(at for at, counter in enumerate(old) if counter != thread.counters[at])
                if old[depth + 1 :] != thread.counters[depth + 1 :]:
                    return None
                moves.append(_Move(thread, depth, thread.counters[depth] - old[depth]))
        return moves

    def _repeats(self, moves: list[_Move], growth: dict[SemaphoreState, int]) -> int:
        """How often the period can be repeated with every loop and semaphore behaving as it did."""
        programs, limits = self.programs, []
        for thread, depth, rounds in moves:
            loop = programs.loops_at[thread.index][thread.pc][depth]
            limits.append((loop.rounds - 1 - thread.counters[depth]) // rounds)
            for _, step in thread.code[loop.start : loop.end]:
                threshold = programs.thresholds.get(step)
                if threshold is not None:
                    rise = rounds * sum(factor for at, factor in threshold.terms if at == depth)
                    if rise != growth[threshold.cell]:
                        return 0
                elif step in programs.sets and any(growth[cell] for cell in programs.sets[step]):
                    return 0
        moved = {move.thread for move in moves}
        for thread in self.threads:
            threshold = None if thread in moved else programs.thresholds.get(thread.code[thread.pc][1])
            if threshold is not None and growth[threshold.cell]:
                gap = threshold.at(thread.counters) - 1 - threshold.cell.value
                limits.append(gap // growth[threshold.cell])
        return min(limits)

    def _advance(
        self, moves: list[_Move], growth: dict[SemaphoreState, int], times: int, old: _State, new: _State
    ) -> None:
        for thread, depth, rounds in moves:
            counters = thread.counters
            thread.counters = (*counters[:depth], counters[depth] + times * rounds, *counters[depth + 1 :])
        for cell, rise in growth.items():
            cell.value += times * rise
            for waiter in cell.waiters:
                waiter.value += times * rise
        # Only so that a later diagnostic names the right rounds.
        event: Event
        for event, twin, now, then in zip(new.events, old.events, new.counters, old.counters, strict=True):
            if event.step is twin.step:
                event.counters = tuple(a + times * (a - b) for a, b in zip(now, then, strict=True))
