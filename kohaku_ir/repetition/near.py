"""Says why calls that look alike are not in one loop."""

import functools
import itertools
from collections.abc import Iterator

import attrs

from kohaku_ir.dialects.choreo.canonical import form_digest, form_of
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.ir.module import Module
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.verifier import verify, without_proofs
from kohaku_ir.repetition import differences
from kohaku_ir.repetition.differences import Difference
from kohaku_ir.repetition.loops import Calls, Loop
from kohaku_ir.repetition.runs import numbered, runs_in

_LONGEST_VALUE = 100

Miss = tuple[int, int, Difference]


@attrs.frozen
class NearRepeat:
    """Two calls, one unit apart, whose difference keeps their units out of one loop."""

    calls: tuple[int, int]
    """Their positions, as in `section_shapes`."""
    origins: tuple[str, str]
    op: Op
    """The op that differs: the second call, one of its tensors, or an op of its section."""
    field: str
    values: tuple[str, str]

    def __str__(self) -> str:
        first, second = (
            f"call {at}" + f" ({origin})" * bool(origin)
            for at, origin in zip(self.calls, self.origins, strict=True)
        )
        a, b = (text[:_LONGEST_VALUE] + "…" * (len(text) > _LONGEST_VALUE) for text in self.values)
        return f"{first} and {second} differ in {self.field} of {self.op.name}: {a} against {b}"


def near_repeats(module: Module) -> list[NearRepeat]:
    """The first difference in each run of a choreography that nearly rolls. It may be rolled already."""
    with without_proofs():
        verify(module)
    search = _Search(module)
    misses = {(first, second): difference for first, second, difference in search.misses()}
    return [
        NearRepeat((first, second), (search.calls[first].origin, search.calls[second].origin), *difference)
        for (first, second), difference in sorted(misses.items(), key=lambda entry: entry[0])
    ]


class _Search:
    def __init__(self, module: Module) -> None:
        self.calls = list(invocations(module))
        self.exact = Calls(self.calls, [form_digest(call.section) for call in self.calls])
        self.form = functools.cache(form_of)
        self.likeness = numbered(map(functools.cache(differences.likeness), (c.section for c in self.calls)))

    def misses(self) -> Iterator[Miss]:
        """Of each stretch: the units on either side of its loops, and look-alikes where it has none."""
        stretches = [(0, len(self.calls), self.exact.loops())]
        for start, stop, loops in stretches:
            edges = [start, *(edge for loop in loops for edge in (loop.start, loop.stop)), stop]
            for loop in loops:
                stretches.append((loop.start, loop.start + loop.period, loop.inner))
                yield from self._beside(loop, start, stop)
            for first, end in zip(edges[::2], edges[1::2], strict=True):
                yield from self._among(first, end)

    def _beside(self, loop: Loop, start: int, stop: int) -> Iterator[Miss]:
        period = loop.period
        before = range(loop.start - 1, max(start, loop.start - period) - 1, -1)
        after = range(loop.stop - period, min(loop.stop, stop - period))
        for firsts, inside in ((before, period), (after, -period)):
            alike = sum(self.likeness[at] == self.likeness[at + period] for at in firsts)
            if firsts and 2 * alike >= len(firsts):
                yield from itertools.islice(self._compare(firsts, period, inside), 1)

    def _among(self, start: int, stop: int) -> Iterator[Miss]:
        taken = bytearray(stop - start)
        for run in sorted(runs_in(self.likeness[start:stop]), key=lambda run: run.start - run.stop):
            period = run.period
            for at in range(run.start, run.stop - 2 * period + 1, period):
                if not any(taken[at : at + period]):
                    taken[at : at + period] = b"\1" * period
                    firsts = range(start + at, start + at + period)
                    yield from itertools.islice(self._compare(firsts, period, 0), 1)

    def _compare(self, firsts: range, period: int, inside: int) -> Iterator[Miss]:
        """Differences between these calls and those a period on. `inside` leads to a pair within a loop."""
        for at in firsts:
            if self.exact.keys[at] != self.exact.keys[at + period]:
                yield from ((at, at + period, each) for each in self._between(at, at + period))
        if len(firsts) < period:
            return
        start = min(firsts)
        units = self.calls[start : start + period], self.calls[start + period : start + 2 * period]
        for offset, difference in differences.in_sharing(*units):
            yield start + offset, start + offset + period, difference
        for at in firsts if inside else ():
            steps = zip(self.exact.steps(at + inside, period), self.exact.steps(at, period), strict=True)
            for number, (even, own) in enumerate(steps):
                if even != own:
                    values = f"a step of {even} in the loop", f"a step of {own}"
                    yield (
                        at,
                        at + period,
                        Difference(self.calls[at + period].call, f"bases[{number}]", values),
                    )

    def _between(self, one: int, other: int) -> Iterator[Difference]:
        first, second = self.calls[one], self.calls[other]
        yield from differences.between_tensors(first, second)
        if first.section is not second.section:
            yield from differences.between_sections(self.form(first.section), self.form(second.section))
        yield from (difference for _, difference in differences.in_sharing([first], [second]))
        if first.call.macs != second.call.macs:
            yield Difference(second.call, "macs", (str(first.call.macs), str(second.call.macs)))
