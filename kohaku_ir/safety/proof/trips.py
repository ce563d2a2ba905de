"""Which counts of a section's run-time loops must be proved so that all are."""

import itertools
import math
from collections import Counter

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.steps import PageStep
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.safety.proof.faults import title
from kohaku_ir.safety.proof.protocol import Use
from kohaku_ir.support.limits import limits


def counts_to_prove(trips: list[choreo.Trip], uses: list[Use]) -> list[dict[choreo.Trip, int]]:
    """Each trip from its least count until its buffers must have settled, and its greatest.

    All depths are summed: slack adds up along a path, so the deepest buffer alone is too short a window.
    """
    choices = []
    for trip in trips:
        least, most = trip.rounds(trip.least), trip.rounds(trip.most)
        window = range(least, min(most, least + _slack(trip, uses) + 1))
        limits.require("trip_combinations", len(window), "the number of counts to prove for this trip")
        choices.append([*window, most])
    limits.require("trip_combinations", math.prod(map(len, choices)), "the number of counts to prove")
    return [dict(zip(trips, counts, strict=True)) for counts in itertools.product(*choices)]


def _slack(trip: choreo.Trip, uses: list[Use]) -> int:
    inside: dict[choreo.Fifo, Counter[type]] = {}
    first: dict[choreo.Fifo, PageStep] = {}
    outside: Counter[choreo.Fifo] = Counter()
    for use in uses:
        step = use.step
        if isinstance(step, PageStep):
            if any(loop.count == trip for loop in use.loops):
                each_round = step.pages * use.times // trip.rounds(trip.most)
                inside.setdefault(step.buffer, Counter())[type(step)] += each_round
                first.setdefault(step.buffer, step)
            elif isinstance(step, choreo.Push | choreo.Pop):
                # Pages that another trip moves balance within it.
                fixed = all(isinstance(loop.count, int) for loop in use.loops)
                outside[step.buffer] += step.pages * use.times * fixed
    for buffer, pages in inside.items():
        moved = [pages[kind] for kind in (choreo.Reserve, choreo.Push, choreo.Pop)]
        if len(set(moved)) > 1:
            message = "each round reserves {}, pushes {} and pops {} pages of ".format(*moved) + title(buffer)
            hint = "its producer and its consumer must loop on the same trip, and move as many pages a round"
            raise refuse(first[buffer], "trip", message, hint)
    return sum(buffer.depth + outside[buffer] + 1 for buffer in inside) + 1
