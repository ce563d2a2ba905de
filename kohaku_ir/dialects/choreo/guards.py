"""Which calls run, where sections have guards."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from kohaku_ir.dialects.choreo.memory import Tensor
from kohaku_ir.dialects.choreo.resources import Guard
from kohaku_ir.dialects.choreo.sections import Invocation, Section
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.support.limits import limits

Selector = tuple[Tensor, int]
"""An integer tensor, and the element that a guard reads."""


def tests_of(calls: Iterable[Invocation]) -> list[list[tuple[Selector, Guard]]]:
    """For each call, its guards and what they read."""

    @functools.cache
    def guards(section: Section) -> list[tuple[int, Guard]]:
        return [(section.params.index(guard.source), guard) for guard in section.guards]

    return [[(call.bindings[param], guard) for param, guard in guards(call.section)] for call in calls]


def selected(calls: Sequence[Invocation], case_of: Callable[[Selector, Guard], int]) -> list[Invocation]:
    return [
        call
        for call, tests in zip(calls, tests_of(calls), strict=True)
        if [case_of(selector, guard) for selector, guard in tests] == [guard.case for _, guard in tests]
    ]


def every_selection(calls: Sequence[Invocation]) -> Iterator[list[Invocation]]:
    """The calls that run, for each combination of values that the guards admit."""
    # The host refuses a value that any guard does not admit, so one guard's cases cover those of a selector.
    counts: dict[Selector, int] = {}
    for (tensor, element), guard in itertools.chain(*tests_of(calls)):
        if tensor.role != "input" or not 0 <= element < tensor.tensor_type.size:
            raise refuse(guard, "trip", "a guard reads an element of an input")
        counts[tensor, element] = guard.cases
    limits.require("trip_combinations", math.prod(counts.values()), "the number of cases to prove")
    for cases in itertools.product(*map(range, counts.values())):
        picked = dict(zip(counts, cases, strict=True))
        yield selected(calls, lambda selector, _, picked=picked: picked[selector])  # type: ignore[misc]
