"""Who uses what: the rules of a section that need no run."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.control import Step
from kohaku_ir.dialects.choreo.steps import PageStep
from kohaku_ir.ir.diagnostics import Diagnostic, VerifyError, refuse
from kohaku_ir.ir.op import Op
from kohaku_ir.safety.proof.faults import count_of, engine_name, title

_PRODUCING = (choreo.Reserve, choreo.Push, choreo.ReadTiles, choreo.McastSend, choreo.PackAcc)
_CONSUMING = (choreo.Wait, choreo.Pop, choreo.WriteTiles)
_SIDES: dict[type, str] = dict.fromkeys(_PRODUCING, "producer") | dict.fromkeys(_CONSUMING, "consumer")
_ON_ACCUMULATOR = frozenset((choreo.AcquireAcc, choreo.ReleaseAcc, choreo.PackAcc))


class Use(NamedTuple):
    """An op that runs at least once."""

    step: Step
    engine: choreo.Engine
    loops: tuple[choreo.Loop, ...]

    @property
    def times(self) -> int:
        return math.prod(loop.rounds() for loop in self.loops)


def uses_in(section: choreo.Section) -> list[Use]:
    """In the order of the text, loops aside."""
    uses = []
    for engine in section.engines:
        around: dict[Op | None, tuple[choreo.Loop, ...]] = {engine: ()}
        for step in engine.nested()[1:]:
            if not isinstance(step, Step) or getattr(choreo, type(step).__name__, None) is not type(step):
                raise refuse(step, "invalid-op", "an engine's program holds only the choreography's own ops")
            loops = around.get(step.parent)
            if loops is None:
                continue
            if not isinstance(step, choreo.Loop):
                uses.append(Use(step, engine, loops))
            elif step.rounds():
                around[step] = (*loops, step)
    return uses


def check_protocol(uses: list[Use]) -> None:
    owners: dict[tuple[object, str], Use] = {}
    for use in uses:
        step = use.step
        if isinstance(step, PageStep) and step.pages > step.buffer.depth:
            message = f"it needs {step.pages} pages of {title(step.buffer)}, which has {step.buffer.depth}"
            raise refuse(step, "exceeds-depth", message, f"give the buffer a depth of {step.pages} or more")
        for role in _roles(step, use.engine.site):
            owner = owners.setdefault(role, use)
            if owner.engine is not use.engine:
                raise _shared(*role, owner, use)
    _check_barriers([use for use in uses if isinstance(use.step, choreo.Barrier)])


def _roles(step: Step, site: str) -> Iterator[tuple[object, str]]:
    """The parts that an op plays, each of which belongs to one engine."""
    kind, accumulates = type(step), type(step) in _ON_ACCUMULATOR
    if kind in _SIDES:
        yield step.buffer, _SIDES[kind]  # type: ignore[attr-defined]
    elif isinstance(step, choreo.Compute):
        yield from ((buffer, "producer") for buffer in step.outs)
        yield from ((view.buffer, "consumer") for view, _, _ in step.reads())
        accumulates = step.function.acc_tiles > 0
    elif isinstance(step, choreo.Barrier):
        yield step.group, f"member at {site}"
    if accumulates:
        yield f"the accumulator of {site}", "user"


def _shared(resource: object, role: str, first: Use, second: Use) -> VerifyError:
    name = title(resource) if isinstance(resource, Op) else resource
    culprits = tuple((use.step, engine_name(use.engine)) for use in (first, second))
    hint = "give each engine a buffer of its own" if isinstance(resource, choreo.Fifo) else ""
    return VerifyError([Diagnostic("shared", f"{name} has more than one {role}", culprits, hint)])


def _check_barriers(uses: list[Use]) -> None:
    arrivals: dict[choreo.Group, Counter[str]] = {}
    for use in uses:
        assert isinstance(use.step, choreo.Barrier)
        arrivals.setdefault(use.step.group, Counter())[use.engine.site] += use.times
    for group, counts in arrivals.items():
        if len({counts[site] for site in group.sites}) > 1:
            listed = ", ".join(f"{site} reaches {count_of(counts[site], 'barrier')}" for site in group.sites)
            culprits = tuple(
                (use.step, engine_name(use.engine)) for use in uses if group in use.step.operands
            )
            message = f"the members of {title(group)} disagree: {listed}"
            raise VerifyError([Diagnostic("starvation", message, culprits)])
