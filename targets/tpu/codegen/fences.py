"""Leaves out the fence after a call where the next call's own output and fence do its work."""

import functools
from collections.abc import Sequence

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import Invocation
from kohaku_ir.targets.tpu.codegen.code import Routine


def needed_fences(calls: Sequence[Invocation], routines: Sequence[Routine]) -> list[bool]:
    """A fence can wait if the next call touches nothing that is in flight and fences the same ports."""
    directions = functools.cache(choreo.Section.directions)
    needed = []
    in_flight: list[range] = []
    for at, call in enumerate(calls[:-1]):
        written = zip(call.bindings, directions(call.section), strict=True)
        in_flight += [_words(tensor) for (tensor, _), (_, writes) in written if writes]
        touched = [_words(tensor) for tensor, _ in calls[at + 1].bindings]
        meets = any(a.start < b.stop and b.start < a.stop for a in in_flight for b in touched)
        needed.append(meets or not _fencers(routines[at]) <= _fencers(routines[at + 1]))
        if needed[-1]:
            in_flight = []
    return [*needed, False][: len(calls)]


def _words(tensor: choreo.Tensor) -> range:
    return range(tensor.address or 0, (tensor.address or 0) + tensor.words)


def _fencers(routine: Routine) -> set[tuple[int, ...]]:
    return {
        tuple(step[1:3])
        for one in routine.rounds[routine.unfenced :]
        for step in one.steps
        if step[0] == "kick"
    }
