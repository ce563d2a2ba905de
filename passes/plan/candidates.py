"""What `kir.candidates` gives for each kind of fusion."""

import math

import attrs

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.plan.editing import outside
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.steering import Candidate, register_planner
from kohaku_ir.passes.analysis.host_values import is_host_packed
from kohaku_ir.passes.analysis.layouts import compact, is_regular
from kohaku_ir.passes.lowering.interface import Setting
from kohaku_ir.passes.lowering.kinds import KINDS
from kohaku_ir.passes.lowering.streams import pairs_of
from kohaku_ir.passes.plan.autotune import Tuner
from kohaku_ir.passes.plan.gemm_choices import in_proportion
from kohaku_ir.passes.plan.twins import could_stream
from kohaku_ir.support.errors import KohakuError

_MOST_LISTED = 32


def _gemm_candidates(fusion: plan.Fusion, ctx: Context) -> list[Candidate]:
    """If its only user could take its tiles, the cycles of every candidate count that user too."""
    tuner = Tuner(ctx.machine, ctx.cost_model)
    ranked = KINDS["gemm"].candidates(fusion, Setting(()), ctx.machine)
    if not ranked:
        return []
    found = _headed_by(tuner.best(fusion, Setting(())), ranked)
    if not could_stream(fusion):
        return found
    (consumer,) = fusion.users
    assert isinstance(consumer, plan.Fusion)
    alone = _on_the_cores(consumer, ctx, {fusion: found[0].layout})
    found = [attrs.evolve(each, cycles=each.cycles + min(c.cycles for c in alone)) for each in found]
    # A convolution that reads the user's result wants channels along its lanes.
    receiving = next((each for each in alone if each.layout == compact(consumer.shape)), alone[0])
    if pairs := pairs_of(fusion, (), consumer, receiving, consumer.inputs.index(fusion), ctx.machine):
        found += _headed_by(tuner.best_pair(pairs).sending, [pair.sending for pair in pairs])
    return _distinct(found)


def _headed_by(fastest: Candidate, ranked: list[Candidate]) -> list[Candidate]:
    return _distinct([fastest, *(in_proportion(each, fastest, ranked[0]) for each in ranked[:_MOST_LISTED])])


def _distinct(candidates: list[Candidate]) -> list[Candidate]:
    """The cheapest for each schedule."""
    by_schedule: dict[plan.Schedule, Candidate] = {}
    for candidate in sorted(candidates, key=lambda each: each.cycles):
        by_schedule.setdefault(candidate.schedule, candidate)
    return list(by_schedule.values())[:_MOST_LISTED]


def _on_the_cores(
    fusion: plan.Fusion, ctx: Context, known: dict[Op, Layout] | None = None
) -> list[Candidate]:
    """An operand that has no layout yet is taken to come in the one that it most likely will."""
    kind, values = KINDS[fusion.kind], [outside(value) for value in fusion.inputs]
    likely = [None if is_host_packed(v) else (known or {}).get(v) or _likely_layout(v, ctx) for v in values]
    offered = tuple(() if layout is None else (layout,) for layout in likely)
    candidates = []
    for candidate in kind.candidates(fusion, Setting(offered), ctx.machine):
        layouts = (needed or given for needed, given in zip(candidate.operand_layouts, likely, strict=True))
        candidates.append(attrs.evolve(candidate, operand_layouts=tuple(layouts)))
    without_copies = [
        each
        for each in candidates
        if all(given in (None, layout) for given, layout in zip(likely, each.operand_layouts, strict=True))
    ]
    found = []
    for candidate in without_copies or candidates:
        try:
            found.append(attrs.evolve(candidate, cycles=kind.cycles(fusion, candidate, ctx.machine)))
        except KohakuError:
            found.append(attrs.evolve(candidate, cycles=math.inf))
    return _distinct([each for each in found if math.isfinite(each.cycles)] or found)


def _likely_layout(value: Op, ctx: Context) -> Layout:
    if value.tensor_type.layout is not None and is_regular(value.tensor_type.layout, value.shape):
        return value.tensor_type.layout
    if isinstance(value, plan.Fusion) and value.kind == "gemm":
        for candidate in KINDS["gemm"].candidates(value, Setting((), (), value.schedule), ctx.machine):
            return candidate.layout
    return compact(value.shape)


register_planner("gemm", _gemm_candidates)
for _kind in ("vector", "copy", "window", "attention"):
    register_planner(_kind, _on_the_cores)
