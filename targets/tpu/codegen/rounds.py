"""Cuts the host's program into rounds.

Staging a flit takes time, so runs of flits that are staged already are kicked again. Where it may, a round
awaits nothing, and the units work on while the next is staged. Otherwise it ends with all units at rest,
and so only where all sites have come equally far.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kohaku_ir.machine import Coord, Machine
from kohaku_ir.targets.tpu.codegen.actions import Tick
from kohaku_ir.targets.tpu.codegen.stream import Await, AwaitMover, Command, Flit, Item, Send

CREDITS = 512
_MOST_QUEUED = 500
"""The most instructions that a unit has held on the RTL. Its queue has room for 512."""
_LEAST_SHARED = 8
"""On a slow host, the fewest flits that are worth a kick of their own."""
_PROGRAM_PART = 32
POLL, SENT = ("poll",), ("sent",)
"""Wait for the mover; and until the last kick has been sent."""
COUNT = "count"
"""Like an await, for a unit that was not at rest when the round began. It polls the count since reset."""


class Round(NamedTuple):
    """As the driver takes it, except that addresses and counts since reset are still to be filled in."""

    flits: list[Flit]
    steps: list[tuple[Any, ...]]


def rounds_of(items: Iterable[Item], machine: Machine, runs_on: bool = False) -> list[Round]:
    ticks = [tick for tick in _ticks(items) if tick]
    rounds, at, unfinished = [], 0, _Unfinished(Counter(), False)
    while at < len(ticks):
        draft = _Draft(machine, unfinished)
        at = _fill(draft, ticks, at, machine)
        rounds.append(draft.finish(at_rest=at == len(ticks) or not runs_on))
        unfinished = draft.unfinished
    return rounds


def _fill(draft: "_Draft", ticks: list[list[Item]], at: int, machine: Machine) -> int:
    """Add ticks from `at` on, and return where the next round starts."""
    handover: tuple[int, _Mark] | None = None
    # Short slices first, so that every unit starts soon; longer ones later, so that kicks are few.
    size, slices = machine.staging_slots if machine.host_wait_cycles else 1, 0
    while at < len(ticks) and size:
        chosen = ticks[at : at + size]
        count = next((k for k, tick in enumerate(chosen, 1) if _hands_over(tick)), len(chosen))
        if draft.add(list(itertools.chain(*chosen[:count]))):
            at, slices = at + count, slices + 1
            size = max(size, slices)
            handover = (at, draft.mark()) if _hands_over(chosen[count - 1]) else handover
        elif count == 1 and not draft.steps:
            ticks[at : at + 1] = _halves(ticks[at])
        else:
            size = count // 2
    # When tiles pass to the cores, all wait for each other anyway, so a round ends there at little cost.
    if handover and at < len(ticks):
        at = handover[0]
        draft.back_to(handover[1])
    return at


def _hands_over(tick: list[Item]) -> bool:
    return any(isinstance(item, Send) and item.acknowledged for item in tick)


def _ticks(items: Iterable[Item]) -> Iterator[list[Item]]:
    for is_tick, group in itertools.groupby(items, lambda item: isinstance(item, Tick)):
        if not is_tick:
            yield from _interleaved(list(group))


def _interleaved(items: list[Item]) -> Iterator[list[Item]]:
    """Where several cores load programs, take part by part of all, so that they share the slots."""
    tick: list[Item] = []
    for alone, group in itertools.groupby(items, lambda item: isinstance(item, Send) and _is_alone(item)):
        members = list(group)
        by_unit = _by_unit(members) if alone else {}
        if (
            not any(len(flits) > _PROGRAM_PART for send in _sends(members) for flits in send.flits.values())
            or not alone
        ):
            tick += members
            continue
        for end in reversed(range(0, max(map(len, by_unit.values())), _PROGRAM_PART)):
            yield tick
            parts = {unit: flits[-end - _PROGRAM_PART : -end or None] for unit, flits in by_unit.items()}
            tick = [Send({unit: part}) for unit, part in parts.items() if part]
    yield tick


def _sends(items: Iterable[Item]) -> list[Send]:
    return [item for item in items if isinstance(item, Send)]


def _is_alone(send: Send) -> bool:
    return len(send.flits) == 1 and send.acknowledged is None


def _halves(tick: list[Item]) -> list[list[Item]]:
    if len(tick) > 1:
        return [tick[: len(tick) // 2], tick[len(tick) // 2 :]]
    (send,) = tick
    assert isinstance(send, Send) and _is_alone(send)
    ((unit, flits),) = send.flits.items()
    return [[Send({unit: part})] for part in (flits[: len(flits) // 2], flits[len(flits) // 2 :])]


def _by_unit(items: Iterable[Item]) -> dict[Coord, list[Flit]]:
    flits: dict[Coord, list[Flit]] = {}
    for send in _sends(items):
        for unit, some in send.flits.items():
            flits.setdefault(unit, []).extend(some)
    return flits


class _Unfinished(NamedTuple):
    """What the host has not seen the end of."""

    owed: Counter[Coord]
    moving: bool


class _Mark(NamedTuple):
    slots: int
    steps: int
    owed: Counter[Coord]
    sent: int
    moving: bool


class _Draft:
    def __init__(self, machine: Machine, earlier: _Unfinished) -> None:
        self._machine, self._restless = machine, set(earlier.owed)
        self._slots: list[Flit] = []
        self._where: dict[Flit, list[int]] = {}
        self._owed, self._moving = earlier.owed.copy(), earlier.moving
        self._sent = 0
        self.steps: list[tuple[Any, ...]] = []

    @property
    def unfinished(self) -> _Unfinished:
        return _Unfinished(self._owed, self._moving)

    def mark(self) -> _Mark:
        return _Mark(len(self._slots), len(self.steps), self._owed.copy(), self._sent, self._moving)

    def back_to(self, mark: _Mark) -> None:
        slots, steps, self._owed, self._sent, self._moving = mark
        while len(self._slots) > slots:
            self._where[self._slots.pop()].pop()
        del self.steps[steps:]

    def add(self, items: Sequence[Item]) -> bool:
        """Add all the items, or none if they do not fit."""
        before = self.mark()
        for are_sends, group in itertools.groupby(items, lambda item: isinstance(item, Send)):
            if are_sends:
                self._send(_sends(group))
            else:
                for item in group:
                    self._step(item)
            queued = max(self._owed.values(), default=0)
            if len(self._slots) > self._machine.staging_slots or queued > _MOST_QUEUED:
                self.back_to(before)
                return False
        return True

    def finish(self, at_rest: bool) -> Round:
        if at_rest:
            self._step(AwaitMover())
            for unit in list(self._owed):
                self._step(Await(unit))
        else:
            self.steps.append(SENT)
        seed = [("seed", max(CREDITS, self._sent))] if self._slots else []
        return Round(self._slots, [*seed, *_with_common_ends(self.steps)])

    def _step(self, item: Item) -> None:
        if isinstance(item, Await) and item.unit in self._owed:
            kind = COUNT if item.unit in self._restless else "await"
            self.steps.append((kind, *item.unit, self._owed.pop(item.unit)))
        elif isinstance(item, AwaitMover) and self._moving:
            self.steps.append(POLL)
            self._moving = False
        elif isinstance(item, Command):
            self.steps += [("wr", offset, value) for offset, value in item.writes]
            self._moving = True

    def _send(self, sends: list[Send]) -> None:
        by_unit = _by_unit(sends)
        coming = Counter({unit: len(flits) for unit, flits in by_unit.items()})
        coming.update(dict(send.acknowledged for send in sends if send.acknowledged))
        for unit, count in coming.items():
            if unit in self._restless and self._owed[unit] + count > _MOST_QUEUED:
                self._step(Await(unit))
        # A follower must have its FILL before its leader's data comes, and a leader has the lowest node byte.
        for unit in _kick_order(sends, by_unit):
            flits = by_unit[unit]
            self._owed[unit] += len(flits)
            self._sent += len(flits)
            for first, count in self._staged(flits):
                self.steps.append(("kick", *unit, first, count))
        for send in sends:
            if send.acknowledged:
                self._owed[send.acknowledged[0]] += send.acknowledged[1]

    def _staged(self, flits: list[Flit]) -> list[tuple[int, int]]:
        """Runs of slots that hold these flits. New ones are staged."""
        slots, at = self._slots, 0
        runs: list[tuple[int, int]] = []
        while at < len(flits):
            first, count = 0, 0
            for slot in self._where.get(flits[at], ()):
                length = 1
                while (
                    at + length < len(flits)
                    and slot + length < len(slots)
                    and slots[slot + length] == flits[at + length]
                ):
                    length += 1
                first, count = (slot, length) if length > count else (first, count)
            if count < (min(_LEAST_SHARED, len(flits)) if self._machine.host_wait_cycles else 1):
                first, count = len(slots), 1
                self._where.setdefault(flits[at], []).append(first)
                slots.append(flits[at])
            if runs and sum(runs[-1]) == first:
                runs[-1] = (runs[-1][0], runs[-1][1] + count)
            else:
                runs.append((first, count))
            at += count
        return runs


def _with_common_ends(steps: list[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """A slot has one `last` bit for all its kicks, so where one kick ends, all that cover it must end."""
    ends = sorted({sum(step[3:]) for step in steps if step[0] == "kick"})
    for step in steps:
        if step[0] != "kick":
            yield step
            continue
        first, count = step[3:]
        for end in ends[bisect.bisect(ends, first) : bisect.bisect(ends, first + count)]:
            yield (*step[:3], first, end - first)
            first = end


def _kick_order(sends: list[Send], units: Iterable[Coord]) -> list[Coord]:
    """The units in the order of their first flits, but each leader after all its followers."""
    followers: dict[Coord, list[Coord]] = {unit: [] for unit in units}
    for send in sends:
        leader, *others = send.flits
        followers[leader] += others
    order: dict[Coord, None] = {}
    for unit in followers:
        team = [unit]
        for member in team:
            team += [other for other in followers[member] if other not in team]
        order |= dict.fromkeys(sorted(team, key=lambda at: at[::-1], reverse=True))
    return list(order)
