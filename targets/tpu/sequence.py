"""The report of several runs, one after another."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs

from kohaku_ir.targets.tpu.sim.report import Report


def joined(reports: Sequence[Report]) -> Report:
    def chained(by_round: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        return tuple(itertools.chain(*by_round))

    fields: dict[str, Any] = {}
    for name, first in attrs.asdict(reports[0], recurse=False).items():
        values = [getattr(report, name) for report in reports]
        if isinstance(first, dict):
            fields[name] = {key: chained([value[key] for value in values]) for key in first}
        elif isinstance(first, tuple):
            fields[name] = chained(values)
        elif isinstance(first, int):
            fields[name] = sum(values)
    starts = itertools.accumulate((report.total_cycles for report in reports), initial=0)
    fields["round_ends"] = tuple(
        start + end for start, report in zip(starts, reports, strict=False) for end in report.round_ends
    )
    return attrs.evolve(reports[0], **fields)
