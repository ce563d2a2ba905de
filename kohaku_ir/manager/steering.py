"""What a pass needs to steer the plan: the ways in which a fusion could run."""

from collections.abc import Callable

import attrs

from kohaku_ir.dialects import plan
from kohaku_ir.ir.layout import Layout
from kohaku_ir.manager.context import Context
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.plugins import load_plugins


@attrs.frozen(cache_hash=True)
class Candidate:
    """One way to run a fusion."""

    schedule: plan.Schedule
    layout: Layout
    """That of the result."""
    operand_layouts: tuple[Layout | None, ...]
    """What each input must be in. With None, it is read in whatever layout it has."""
    cycles: float = attrs.field(default=0, eq=False)
    """An estimate, without the copies that its layouts may cost its neighbours."""


Planner = Callable[[plan.Fusion, Context], list[Candidate]]

_PLANNERS: dict[str, Planner] = {}


def register_planner(kind: str, planner: Planner) -> None:
    _PLANNERS[kind] = planner


def candidates(fusion: plan.Fusion, ctx: Context) -> list[Candidate]:
    """Schedules for the fusion on `ctx.machine`, the cheapest first."""
    if not isinstance(fusion, plan.Fusion):
        raise KohakuError(f"candidates takes a plan.fusion, which form-fusions makes, not {fusion!r:.80}")
    if not isinstance(ctx, Context):
        raise KohakuError(f"candidates takes the ctx that a pass is given, not {ctx!r:.80}")
    load_plugins()
    return sorted(_PLANNERS[fusion.kind](fusion, ctx), key=lambda candidate: candidate.cycles)
