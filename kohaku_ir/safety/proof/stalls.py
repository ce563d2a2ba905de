"""Says who waits for whom when no engine can go on."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.control import Step
from kohaku_ir.ir.diagnostics import VerifyError
from kohaku_ir.ir.op import Op
from kohaku_ir.safety.proof.faults import count_of, engine_name, fault, title


class Stall(NamedTuple):
    step: Step
    counters: Sequence[int]
    has: int
    """The free or queued pages, or the cell's value."""
    wants: int


def explain(stalls: Sequence[Stall], trips: Mapping[choreo.Trip, int]) -> VerifyError:
    """Starvation if some engine waits for what none has left to give; otherwise a ring of engines."""
    ahead = [_ahead(stall, trips) for stall in stalls]
    givers = [
        [other for other, steps in enumerate(ahead) if any(_gives(step, stall.step) for step in steps)]
        for stall in stalls
    ]
    for index, stall in enumerate(stalls):
        if isinstance(stall.step, choreo.Barrier):
            waiting = [at for at, other in enumerate(stalls) if _gives(other.step, stall.step)]
            givers[index] = [giver for giver in givers[index] if giver not in waiting]
        if not givers[index]:
            message = f"{engine_name(stall.step.engine)} waits for what no engine has left to give"
            hint = "compare the totals on both sides, and the counts of the loops around them"
            return fault("starvation", message, (stall, _need(stall)), hint=hint)
    for stall in stalls:
        awaited, posted = _handshake_totals(stall.step, trips)
        if awaited > posted:
            message = (
                f"{engine_name(stall.step.engine)} waits for {awaited} posts in all, but {posted} are made"
            )
            hint = "count only the engines that post, which leaves out the sender of a multicast"
            return fault("starvation", message, (stall, _need(stall)), hint=hint)
    path = [0]
    while (giver := _other_first(givers[path[-1]], path[-1])) not in path:
        path.append(giver)
    ring = [stalls[index] for index in path[path.index(giver) :]]
    if len(ring) == 1:
        message = f"{engine_name(ring[0].step.engine)} waits for a later op of its own"
        hint = "move the op that gives above the one that waits"
        return fault("deadlock", message, (ring[0], _need(ring[0])), hint=hint)
    culprits = [
        (stall, f"{_need(stall)}; waits for {engine_name(following.step.engine)}")
        for stall, following in zip(ring, [*ring[1:], ring[0]], strict=True)
    ]
    full = [title(stall.step.buffer) for stall in ring if isinstance(stall.step, choreo.Reserve)]
    hint = "reorder the ops of one of them" + (f", or deepen {' or '.join(full)}" if full else "")
    return fault("deadlock", f"{len(ring)} engines wait for each other", *culprits, hint=hint)


def _handshake_totals(wait: Step, trips: Mapping[choreo.Trip, int]) -> tuple[int, int]:
    """For a count that is awaited and then reset in every round: all that is awaited, and all posted."""
    if not isinstance(wait, choreo.SemWait) or not isinstance(wait.value, int):
        return 0, 0
    users = [user for user in wait.semaphore.users if isinstance(user, Step)]
    givers = [user for user in users if _gives(user, wait)]
    if not any(isinstance(user, choreo.SemSet) and user.parent is wait.parent for user in users):
        return 0, 0
    posts = [(giver, giver.by) for giver in givers if isinstance(giver, choreo.SemInc)]
    if len(posts) < len(givers):
        return 0, 0

    def times(step: Step) -> int:
        return math.prod(loop.rounds(trips) for loop in step.loops)

    return wait.value * times(wait), wait.semaphore.init + sum(by * times(post) for post, by in posts)


def _other_first(givers: list[int], own: int) -> int:
    return next((giver for giver in givers if giver != own), own)


def _ahead(stall: Stall, trips: Mapping[choreo.Trip, int]) -> list[Op]:
    """The ops that its engine has still to run."""
    steps, start = stall.step.engine.nested(), stall.step
    for loop, counter in zip(stall.step.loops, stall.counters, strict=True):
        if counter + 1 < loop.rounds(trips):
            start = loop
            break
    later = steps[steps.index(start) :]
    return [step for step in later if isinstance(step, Step) and all(loop.count for loop in step.loops)]


def _gives(step: Op, waiting: Step) -> bool:
    match waiting, step:
        case (choreo.Reserve(), choreo.Pop()) | (choreo.Wait(), choreo.Push()):
            return step.operands == waiting.operands
        case choreo.Barrier(group=wanted), choreo.Barrier(group=group):
            return group is wanted
        case choreo.SemWait(semaphore=wanted), choreo.SemInc(semaphore=semaphore, at=site):
            return semaphore is wanted and site == waiting.site
        case choreo.SemWait(semaphore=wanted, value=threshold), choreo.SemSet() as setter:
            helps = setter.value > 0 or threshold == 0
            return setter.semaphore is wanted and setter.site == waiting.site and helps
        case choreo.SemWait(semaphore=wanted), choreo.McastSetValid(semaphore=semaphore, group=group):
            return semaphore is wanted and any(buffer.site == waiting.site for buffer in group.receivers)
    return False


def _need(stall: Stall) -> str:
    step = stall.step
    match step:
        case choreo.Reserve():
            return (
                f"needs {count_of(stall.wants, 'free page')} of {title(step.buffer)}, which has {stall.has}"
            )
        case choreo.Wait():
            return f"needs {count_of(stall.wants, 'page')} of {title(step.buffer)}, which holds {stall.has}"
        case choreo.SemWait():
            test = "==" if step.exact else ">="
            return f"needs {title(step.semaphore)} {test} {stall.wants}, and it is {stall.has}"
    return f"is at a barrier of {title(step.operands[0])}"
