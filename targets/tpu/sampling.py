"""Times a loop from two of its iterations.

Every call ends with all units at rest, so an iteration takes as long as the one before.
Only the first follows other work.
"""

import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import attrs

from kohaku_ir.targets.tpu.codegen.program import Stage
from kohaku_ir.targets.tpu.sim.report import Report


def sample(stages: Sequence[Stage]) -> tuple[list[Stage], list[int]]:
    """The stages to time, and for each round of the whole program, which of their rounds stands for it."""
    timed: list[Stage] = []
    firsts: dict[Hashable, int] = {}
    picks: list[int] = []
    rounds = 0
    for stage in stages:
        call = stage.invocation
        key = (call.call, id(stage.rounds), *(counter > 0 for counter in call.iteration))
        if key not in firsts:
            timed.append(stage)
            firsts[key] = rounds
            rounds += len(stage.rounds)
        picks += range(firsts[key], firsts[key] + len(stage.rounds))
    return timed, picks


def spread(report: Report, picks: Sequence[int]) -> Report:
    """The report of a run that is made of those rounds of this one."""

    def picked(by_round: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(by_round.__getitem__, picks))

    fields: dict[str, Any] = {}
    for name, value in attrs.asdict(report, recurse=False).items():
        if name.startswith("round_"):
            fields[name] = (
                {k: picked(v) for k, v in value.items()} if isinstance(value, dict) else picked(value)
            )
    lengths = list(map(operator.sub, report.round_ends, (0, *report.round_ends)))
    fields["round_ends"] = tuple(itertools.accumulate(picked(lengths)))
    fields |= {name: sum(counts) for name, counts in fields["round_counts"].items()}
    return attrs.evolve(report, total_cycles=sum(picked(lengths)), **fields)
