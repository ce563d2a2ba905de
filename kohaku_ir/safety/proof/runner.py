"""Runs a section once, without data. If this run ends and all its accesses are ordered, every run does."""

import itertools

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.control import Step
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.safety.proof.engines import EngineState
from kohaku_ir.safety.proof.faults import count_of, engine_name, fault, title
from kohaku_ir.safety.proof.periods import Periods, Skip
from kohaku_ir.safety.proof.programs import LoopEnd, Programs
from kohaku_ir.safety.proof.stalls import Stall, explain
from kohaku_ir.support.limits import limits

Order = list[tuple[choreo.Engine, int] | Skip]
"""Stretches of so many ops of one engine, and repetitions of what came since some point."""


def run(programs: Programs) -> Order:
    threads, agenda = programs.threads, programs.agenda
    woken, held = agenda.woken, agenda.held
    periods = None if programs.watched else Periods(programs)
    ops_before = [
        list(itertools.accumulate((isinstance(step, Step) for _, step in thread.code), initial=0))
        for thread in threads
    ]
    order: Order = []
    steps, most = 0, limits.proof_steps
    # Last in, first out, and a turn ends with each round: so engines that feed each other stay in step,
    # and finish before unrelated ones begin.
    ready = threads[::-1]
    while ready or held:
        if not ready:
            thread = next(iter(held))
            thread.forced = True
            thread.wake()
            ready.append(woken.pop())
        thread = ready.pop()
        code, start = thread.code, thread.pc
        pc = start
        action, operand = code[pc]
        while not action(thread, operand):
            pc += 1
            action, operand = code[pc]
        thread.pc = pc
        ran = ops_before[thread.index][pc] - ops_before[thread.index][start]
        if ran:
            order.append((thread.engine, ran))
            thread.moved_at = steps = steps + ran
            if steps + agenda.effort > most:
                limits.require("proof_steps", steps + agenda.effort, _unrolled(programs))
        if operand is None:
            _finish(thread, programs)
        elif type(operand) is LoopEnd:
            ready.append(thread)
            counter = thread.counters[-1] + 1
            if counter == operand.rounds:
                thread.counters, thread.pc = thread.counters[:-1], pc + 1
            else:
                thread.counters, thread.pc = (*thread.counters[:-1], counter), operand.start
                if periods is not None and counter + 1 < operand.rounds:
                    skip = periods.visit(thread, operand, steps, len(order))
                    if skip is not None:
                        order.append(skip)
        if woken:
            ready += woken
            woken.clear()
    stalled = [_stall(thread, programs) for thread in threads if not thread.finished]
    if stalled:
        raise explain(stalled, programs.trips)
    _check_end(programs)
    return order


def _unrolled(programs: Programs) -> str:
    if programs.watched:
        return "a section that touches words of a tensor again is proved round by round, and this one"
    return "the state of this section does not repeat, so it is proved round by round, and that"


def _finish(thread: EngineState, programs: Programs) -> None:
    thread.finished = True
    for cell in programs.cells.values():
        for waiter in cell.waiters:
            if waiter.thread is thread:
                waiter.pending.clear()
                waiter.let_go()


def _stall(thread: EngineState, programs: Programs) -> Stall:
    step = thread.code[thread.pc][1]
    has = wants = 0
    if isinstance(step, choreo.Reserve | choreo.Wait):
        ring = programs.rings[step.buffer]
        has = len(ring.queue) if isinstance(step, choreo.Wait) else ring.fresh + len(ring.freed)
        wants = step.pages
    elif step in programs.thresholds:
        has, wants = programs.thresholds[step].cell.value, programs.thresholds[step].at(thread.counters)
    return Stall(step, thread.counters, has, wants)


def _check_end(programs: Programs) -> None:
    for thread, accumulator in zip(programs.threads, programs.accumulators, strict=True):
        name = engine_name(thread.engine)
        for event, remedy in (
            (thread.last_read, "read_barrier"),
            (thread.landing[-1][1] if thread.landing else None, "write_barrier"),
            (thread.sends[-1][1] if thread.sends else None, "flush and mcast_set_valid"),
            (thread.last_departure, "flush"),
        ):
            if event is not None:
                message, hint = f"{name} ends with a transfer in flight", f"add a {remedy} after it"
                raise fault("in-flight", message, (event, "starts it"), hint=hint)
        if accumulator.acquired is not None:
            raise refuse(accumulator.acquired, "leftover", f"{name} never releases the accumulator")
    for buffer, ring in programs.rings.items():
        reserved = len(ring.unfilled) + len(ring.filled)
        for pages, state in (
            (len(ring.queue), "pushed and not popped"),
            (reserved, "reserved and not pushed"),
        ):
            if pages:
                message = f"{title(buffer)} ends with {count_of(pages, 'page')} {state}"
                raise refuse(buffer, "leftover", message, "compare the totals of its producer and consumer")
