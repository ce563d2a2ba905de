"""Chooses the stretches of a program's calls that become loops."""

import heapq
import itertools
from collections.abc import Hashable, Iterator, Sequence

import attrs

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import Invocation
from kohaku_ir.repetition.runs import PeriodicRun, numbered, runs_in

_MOST_MULTIPLES = 64


@attrs.frozen(order=True)
class CallLoop:
    """`count` units of `period` calls each. The loops in `inner` are those of the first unit."""

    start: int
    period: int
    count: int
    inner: tuple["CallLoop", ...] = ()

    @property
    def stop(self) -> int:
        return self.start + self.period * self.count


class Calls:
    """A program's calls in order, and what must be equal in two that one call of a loop stands for."""

    def __init__(self, calls: Sequence[Invocation], bodies: Sequence[Hashable]) -> None:
        """`bodies` has a value for each call, equal where the sections are."""
        self.calls = calls
        self._tensors = [[tensor for tensor, _ in call.bindings] for call in calls]
        firsts: dict[choreo.Tensor, int] = {}
        lasts: dict[choreo.Tensor, int] = {}
        for at, tensors in enumerate(self._tensors):
            for tensor in tensors:
                firsts.setdefault(tensor, at)
                lasts[tensor] = at
        kinds = dict(zip(firsts, numbered((tensor.type, tensor.role) for tensor in firsts), strict=True))
        self.keys = numbered(
            (body, call.call.macs, *numbered(tensors), *map(kinds.__getitem__, tensors))
            for body, call, tensors in zip(bodies, calls, self._tensors, strict=True)
        )
        changes = [0] * (len(calls) + 1)
        for tensor, first in firsts.items():
            changes[first + 1] += tensor.role == "activation"
            changes[lasts[tensor] + 1] -= tensor.role == "activation"
        self._live = list(itertools.accumulate(changes))
        """How many activations are in use both before and from each call."""

    def sharing(self, start: int, length: int) -> list[int]:
        """The tensors of these calls, numbered by first appearance."""
        return numbered(itertools.chain.from_iterable(self._tensors[start : start + length]))

    def steps(self, at: int, period: int) -> tuple[int, ...]:
        """How far a call's bases move in one period."""
        pairs = zip(self.calls[at].bindings, self.calls[at + period].bindings, strict=True)
        return tuple(later - base for (_, base), (_, later) in pairs)

    def loops(self, least: int = 2) -> tuple[CallLoop, ...]:
        """Loops of at least that many iterations, in order. Those that save most calls are chosen first."""
        return self._loops(0, self.keys, least)

    def _loops(self, origin: int, keys: Sequence[Hashable], least: int) -> tuple[CallLoop, ...]:
        # An entry's saving is an upper bound until its bindings have been looked at.
        queue: list[tuple[int, bool, int, int, PeriodicRun]] = []
        taken = bytearray(len(keys))
        chosen = []

        def offer(run: PeriodicRun, sound: bool) -> None:
            count = (run.stop - run.start) // run.period
            if count >= least:
                live = self._live[run.start + run.period]
                heapq.heappush(queue, ((1 - count) * run.period, sound, run.period, live, run))

        for start, stop, period in runs_in(keys):
            offer(PeriodicRun(origin + start, origin + stop, period), False)
        while queue:
            _, sound, period, _, run = heapq.heappop(queue)
            start, stop = run.start - origin, run.stop - origin
            if taken.find(1, start, stop) >= 0:
                for free_start, free_stop in _free(taken, start, stop):
                    offer(PeriodicRun(origin + free_start, origin + free_stop, period), False)
            elif not sound:
                for part in self._sound_parts(run):
                    offer(part, True)
            else:
                taken[start:stop] = b"\1" * (stop - start)
                # An inner loop must step its bases alike in every iteration of this one.
                unit = [(keys[start + at], self.steps(run.start + at, period)) for at in range(period)]
                inner = self._loops(run.start, unit, least)  # at most log2(calls) deep
                chosen.append(CallLoop(run.start, period, (stop - start) // period, inner))
        return tuple(sorted(chosen))

    def _sound_parts(self, run: PeriodicRun) -> Iterator[PeriodicRun]:
        """Whole units that share tensors alike and step their bases evenly. That may take a longer unit."""
        length = run.stop - run.start
        for period in range(run.period, min(length // 2, _MOST_MULTIPLES * run.period) + 1, run.period):
            # Fewest activations cross where one layer ends and the next begins.
            best = min(
                range(run.start, run.start + length % period + 1), key=lambda s: self._live[s + period]
            )
            for start in dict.fromkeys((best, run.start)):
                parts = list(self._even_units(start, length // period, period))
                yield from parts
                if parts == [PeriodicRun(start, start + length // period * period, period)]:
                    return

    def _even_units(self, start: int, count: int, period: int) -> Iterator[PeriodicRun]:
        starts = range(start, start + count * period, period)
        patterns = [self.sharing(at, period) for at in starts]
        links = [
            [self.steps(at + offset, period) for offset in range(period)] if before == after else None
            for at, before, after in zip(starts, patterns, patterns[1:], strict=False)
        ]
        for steps, group in itertools.groupby(links):
            stop = start + period * len(list(group))
            if steps is not None:
                yield PeriodicRun(start, stop + period, period)
            start = stop


def _free(taken: bytearray, start: int, stop: int) -> Iterator[tuple[int, int]]:
    while (start := taken.find(0, start, stop)) >= 0:
        end = taken.find(1, start, stop)
        yield start, (start := stop if end < 0 else end)
