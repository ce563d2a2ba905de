"""A call's cycles and traffic, shared among the fusions that it runs."""

import operator
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import Invocation
from kohaku_ir.dialects.fusion_note import FusionNote
from kohaku_ir.ir.op import Op


@attrs.frozen
class Fusion:
    """One run of a fusion. Those of a group run at once, so they share its cycles, bound and limit."""

    layer: str
    kind: str
    ops: tuple[str, ...]
    schedule: str
    cycles: int
    bound: int
    """The cycles for which `limit` is busy: no order of this work could take fewer."""
    limit: str
    """The busiest resource."""
    words: int
    """Those that it reads from DRAM and writes to it. A word has 32 bytes."""
    macs: int
    call: int
    """Its call's place in the run, from 0. The fusions of a group have the same."""


def resource_kind(resource: str) -> str:
    """Its name without the number, as "port writer" for "port2 writer"."""
    return re.sub(r"\d+", "", resource)


def busiest(busy: Mapping[str, int], cycles: int) -> tuple[str, int]:
    """A resource and its busy cycles. Work counts where it begins, and a call's last write may outlast it."""
    limit = max(busy, key=busy.__getitem__, default="")
    return limit, min(busy.get(limit, 0), cycles)


def words_moved(section: choreo.Section, trips: Mapping[choreo.Trip, int]) -> Counter[str]:
    """To and from DRAM in one call, by kind of site."""
    times: dict[Op | None, int] = {}
    words: Counter[str] = Counter()
    for engine in section.engines:
        kind = resource_kind(engine.site)
        for op in engine.nested():
            if isinstance(op, choreo.Loop):
                times[op] = times.get(op.parent, 1) * op.rounds(trips)
            elif isinstance(op, choreo.ReadTiles | choreo.WriteTiles) and op.tensor is not None:
                words[kind] += times.get(op.parent, 1) * op.pattern.words
    return words


def fusions_of(
    call: Invocation, number: int, cycles: int, macs: int, busy: Mapping[str, int], words: Counter[str]
) -> tuple[Fusion, ...]:
    # A choreography that was written by hand, or by an earlier release, has no notes.
    notes = call.fusions or (FusionNote("gemm" if macs else "vector"),)
    limit, bound = busiest(busy, cycles)
    whole = _Share(cycles, bound, words.total(), macs)
    shares = _split(whole, busy, words) if len(notes) == 2 else (whole,)
    return tuple(
        Fusion(call.origin, note.kind, note.ops, note.schedule, limit=limit, call=number, **share._asdict())
        for note, share in zip(notes, shares, strict=False)
    )


class _Share(NamedTuple):
    cycles: int
    bound: int
    words: int
    macs: int


def _split(whole: _Share, busy: Mapping[str, int], words: Counter[str]) -> tuple[_Share, _Share]:
    """A group is a gemm on the clusters that feeds the cores. Each pays by how long its units work."""
    clusters, cores = (
        max((cycles for name, cycles in busy.items() if resource_kind(name) == kind), default=0)
        for kind in ("cluster", "core")
    )
    cycles = whole.cycles * clusters // max(1, clusters + cores)
    gemm = _Share(cycles, whole.bound * cycles // max(1, whole.cycles), words["cluster"], whole.macs)
    return gemm, _Share(*map(operator.sub, whole, gemm))
