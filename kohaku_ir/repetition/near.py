"""Says why calls that look alike are not in one loop."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator

import attrs

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.canonical import form_digest, form_of
from kohaku_ir.dialects.choreo.sections import Invocation, invocations
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.verifier import check_form
from kohaku_ir.module import Module
from kohaku_ir.repetition import differences
from kohaku_ir.repetition.differences import Difference
from kohaku_ir.repetition.loops import CallLoop, Calls
from kohaku_ir.repetition.runs import numbered

_LONGEST_VALUE = 100
_LONGEST_UNIT = 1000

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
            f"call {at}" + (f" ({origin})" if origin else "")
            for at, origin in zip(self.calls, self.origins, strict=True)
        )
        a, b = (text[:_LONGEST_VALUE] + ("…" if len(text) > _LONGEST_VALUE else "") for text in self.values)
        return f"{first} and {second} differ in {self.field} of {self.op.name}: {a} against {b}"


def near_repeats(module: Module) -> list[NearRepeat]:
    """The first difference in each run of a choreography that nearly rolls. It may be rolled already."""
    check_form(module)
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
        self.explained = bytearray(len(self.calls))
        work = functools.cache(_work)
        self.likenesses = [
            numbered(likeness(call, work(call.section)) for call in self.calls)
            for likeness in (_by_sizes, _by_weights)
        ]

    def misses(self) -> Iterator[Miss]:
        """The units on either side of each loop, and then look-alikes where there is no loop."""
        outermost = self.exact.loops()
        stretches = [(0, len(self.calls), outermost)]
        for start, stop, loops in stretches:
            for loop in loops:
                stretches.append((loop.start, loop.start + loop.period, loop.inner))
                yield from self._beside(loop, start, stop)
        edges = [0, *(edge for loop in outermost for edge in (loop.start, loop.stop)), len(self.calls)]
        for keys in (self.exact.keys, *self.likenesses):
            for start, stop in zip(edges[::2], edges[1::2], strict=True):
                yield from self._among(keys, start, stop)

    def _beside(self, loop: CallLoop, start: int, stop: int) -> Iterator[Miss]:
        """Of the differences from a unit that is half alike or more, the one nearest to the loop."""
        period = loop.period
        inside = [(keys, set(keys[loop.start : loop.start + period])) for keys in self.likenesses]
        before = range(loop.start - 1, max(start, loop.start - period) - 1, -1)
        after = range(loop.stop - period, min(loop.stop, stop - period))
        for firsts, outward, inward in ((before, 0, period), (after, period, -period)):
            alike = sum(any(keys[at + outward] in known for keys, known in inside) for at in firsts)
            if firsts and 2 * alike >= len(firsts):
                yield from self._first(firsts, period, inward)

    def _among(self, keys: list[int], start: int, stop: int) -> Iterator[Miss]:
        """A unit reaches from a call to the next with its key. It is near if most of its calls are alike."""
        for at, period in sorted(_following(keys, start, stop).items()):
            firsts = range(at, min(at + period, stop - period))
            if not self.explained[at + period]:
                alike = sum(any(each[k] == each[k + period] for each in self.likenesses) for k in firsts)
                if 2 * alike > period:
                    yield from self._first(firsts, period, 0)

    def _first(self, firsts: range, period: int, inside: int) -> Iterator[Miss]:
        for miss in itertools.islice(self._compare(firsts, period, inside), 1):
            for at in firsts:
                self.explained[at] = self.explained[at + period] = True
            yield miss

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


def _following(keys: list[int], start: int, stop: int) -> dict[int, int]:
    """How far it is from each place to the next with its key."""
    latest: dict[int, int] = {}
    distances = {}
    for at in range(start, stop):
        if keys[at] in latest and at - latest[keys[at]] <= _LONGEST_UNIT:
            distances[latest[keys[at]]] = at - latest[keys[at]]
        latest[keys[at]] = at
    return distances


def _work(section: choreo.Section) -> tuple[bool, Hashable]:
    """Whether it multiplies matrices, and the kinds of step in its formulas."""
    bodies = [op.function for op in section.nested() if isinstance(op, choreo.Compute)]
    formulas = {body.formula for body in bodies if isinstance(body, choreo.Kernel)}
    kinds = frozenset(step.kind for formula in formulas for step in formula.steps)
    return any(isinstance(body, choreo.Gemm) for body in bodies), kinds


def _by_sizes(call: Invocation, work: tuple[bool, Hashable]) -> Hashable:
    """Equal where only layouts, roles or the schedule differ."""
    return work[0] or work[1], *sorted(tensor.shape for tensor, _ in call.bindings)


def _by_weights(call: Invocation, work: tuple[bool, Hashable]) -> Hashable:
    """Equal also where the activations have other sizes, as after another stride."""
    given = [tensor.shape for tensor, _ in call.bindings if tensor.role != "activation"]
    weights = max(given, key=math.prod, default=None)
    return weights if work[0] and weights else (work, weights)
