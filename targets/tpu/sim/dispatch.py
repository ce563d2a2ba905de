"""The host's steps. Each kick is run at once, as far as its unit can get without another."""

from kohaku_ir.targets.tpu.isa import mover as mover_isa
from kohaku_ir.targets.tpu.isa.agent import QUEUE_INSTRUCTIONS
from kohaku_ir.targets.tpu.sim import cluster, completions, core, mover, ordering, rounds
from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.cache import kernel
from kohaku_ir.targets.tpu.sim.jit import check_signals, compiled, hazard, refuse
from kohaku_ir.targets.tpu.sim.state import DELIVERED, DONE, LANDED, SENT, Record

_FAULT, _BURSTS, _DONE = (mover_isa.STATUS.fields[name].low for name in ("fault", "bursts", "done"))


@compiled
def _run_units(s: Record) -> None:
    moved = True
    while moved:
        moved = False
        for index in range(s.n_units - 1):
            u = st.units_at(s.units)[index]
            while u.queue_head < u.queue_tail:
                kick = completions.point_at_next(s, u)
                if kick >= 0:
                    ordering.learn(s, u.clock, u.kick_clocks[kick])
                if u.kind == st.CORE:
                    core.execute(s, u)
                elif not cluster.execute(s, u):
                    break
                completions.complete(s, u)
                u.queue_head += 1
                u.kicks_queued -= kick >= 0
                s.instructions += 1
                moved = True
                check_signals()
    s.unit = -1


@compiled
def _unfinished(s: Record, u: Record) -> int:
    """The instructions kicked to the unit that the host does not know to have completed."""
    return u.executed + u.queue_tail - u.queue_head - s.clock[u.index, DONE]


@compiled
def _all_unfinished(s: Record) -> int:
    count = 0
    for index in range(s.n_units - 1):
        count += _unfinished(s, st.units_at(s.units)[index])
    return count


@compiled
def _held_credits(s: Record) -> int:
    """Those that waiting flits have yet to return."""
    held = 0
    for index in range(s.n_units):
        u = st.units_at(s.units)[index]
        held += max(u.queue_tail - u.queue_head - max(u.kicks_queued, 1), 0)
    return held


@compiled
def _seed(s: Record, credits: int) -> None:
    """Credits bound what is unfinished, but those that are out come back on top of a seed."""
    s.credits, s.seeded = credits + _held_credits(s), 1
    s.most_unfinished = credits + _all_unfinished(s)


@compiled
def _kick(s: Record, u: Record, first: int, count: int) -> None:
    if first + count > s.staged:
        hazard(
            s, "stale read: it sends slot {0}, and the round stages {1} flits", first + count - 1, s.staged
        )
    if not s.seeded:
        hazard(s, "the round must seed the credits before its first kick")
    if u.entries_tail - u.entries_head > st.ENTRY_QUEUE:
        hazard(s, "hang: entries from {0:unit} fill the queue of {1:unit}, so its FILL cannot get in; "
               "kick followers before leaders", u.last_leader, u.index)  # fmt: skip
    if min(_unfinished(s, u) + count, s.most_unfinished) > QUEUE_INSTRUCTIONS:
        hazard(s, "hang: {0:unit} may then have {1} unfinished instructions, and its queue holds {2}; "
               "poll its count first", u.index, _unfinished(s, u) + count, QUEUE_INSTRUCTIONS)  # fmt: skip
    s.sending_to = u.index
    if u.queue_head == u.queue_tail:
        u.queue_head = u.queue_tail = u.kicks_made = 0
    if u.queue_tail - u.queue_head + count > st.QUEUED_FLITS or u.kicks_queued == st.QUEUED_KICKS:
        refuse(s, "hang: the instruction queue of {0:unit} is full", u.index)
    kick = u.kicks_made % st.QUEUED_KICKS
    u.kicks_made += 1
    u.kicks_queued += 1
    # What the place held before is older knowledge of the host's.
    ordering.learn(s, u.kick_clocks[kick], s.clock)
    for slot in range(first, first + count):
        queued = u.queue[u.queue_tail % st.QUEUED_FLITS]
        u.queue_tail += 1
        queued.round, queued.slot, queued.kick = s.round, slot, kick if slot == first else -1
        for i in range(4):
            queued.flit[i] = s.staging[slot, i]
    _run_units(s)
    # The last flit of a kick never returns its credit.
    s.credits -= 1
    if s.credits < _held_credits(s):
        refuse(s, "hang: the agent has run out of credits; seed more, such as 512")


@compiled
def _poll_mover(s: Record, u: Record, want: int, mask: int) -> None:
    status = s.mover_fault << _FAULT | (s.bursts & 0xFFFF) << _BURSTS | s.mover_done << _DONE
    if status & mask != want:
        refuse(s, "hang: the status comes to rest with {0} commands done, fault {1} and {2} bursts",
               s.mover_done & 0xFFFFFF, s.mover_fault, s.bursts & 0xFFFF)  # fmt: skip
    if mask & mover.PROGRESS:
        s.mover_busy = 0
        ordering.learn(s, s.clock, u.clock)
    if mask & mover.BURST_COUNTER == mover.BURST_COUNTER:
        # The counter runs ahead of memory by at most one burst a port.
        for index in range(s.n_units - 1):
            writer = st.units_at(s.units)[index]
            landed = writer.written - (8 if writer.kind == st.CLUSTER else 1)
            s.clock[index, LANDED] = max(s.clock[index, LANDED], landed)


@compiled
def _begin_round(s: Record, flits: int) -> None:
    if flits and s.sending_to >= 0 and _unfinished(s, st.units_at(s.units)[s.sending_to]):
        hazard(s, "race: the last kick, to {0:unit}, may still be being sent from the slots; end its round "
               "with a poll of the kick register, or await it", s.sending_to)  # fmt: skip
    s.staged, s.seeded = flits, 0
    for index in range(s.n_units - 1):
        completions.begin_round(st.units_at(s.units)[index])


@compiled
def _end_round(s: Record) -> None:
    if not _all_unfinished(s):
        s.reads_retired = max(s.reads_retired, s.reads_at_command) if s.mover_busy else s.reads_made
    for row in range(4):
        total = 0
        for i in range(16 * row, 16 * row + 16):
            total = max(total, s.tally[i]) if row == st.PEAK else total + s.tally[i]
            s.tally[i] = 0
        s.results[row] = total
    s.results[st.MACS], s.macs = s.macs, 0


@compiled
def _finish(s: Record) -> None:
    for index in range(s.n_units - 1):
        u = st.units_at(s.units)[index]
        completions.refuse_if_stuck(s, u)
        if u.seen < completions.total(u):
            hazard(s, "the program ends with work unfinished: the host has seen only {0} of the {1} "
                   "completions of {2:unit}; await them, or poll its count",
                   u.seen, completions.total(u), index)  # fmt: skip
        if u.emitting:
            hazard(s, "the emitting GEMM of {0:unit} is never closed by a DRAIN with fuse=1", index)
        if u.entries_tail > u.entries_head:
            hazard(s, "no FILL of {0:unit} takes the entries that {1:unit} sent it", index, u.last_leader)


@compiled
def _settle(s: Record) -> None:
    """Between runs the machine is at rest, and what a failed run left waiting is dropped."""
    for index in range(s.n_units):
        u = st.units_at(s.units)[index]
        u.queue_head = u.queue_tail = u.kicks_queued = u.marks_head = u.marks_tail = 0
        u.entries_head = u.entries_tail = u.tasks_head = u.tasks_tail = u.receipts_head = u.receipts_tail = 0
        u.sweeping = u.emitting = u.filling = 0
        s.clock[index, DONE], s.clock[index, DELIVERED] = u.executed, u.transfers
        u.seen = completions.total(u)
        s.clock[index, SENT] = s.clock[index, LANDED] = u.written
    s.mover_busy = s.mover_early = s.commands_head = s.commands_tail = s.n_notices = 0
    s.instructions = s.vector_instructions = s.host_waits = s.macs = s.crossings = 0
    s.reads_retired, s.sending_to = s.reads_made, -1
    for i in range(len(s.tally)):
        s.tally[i] = 0


@kernel
def execute_steps(address: int) -> None:
    s = st.state_at(address)[0]
    the_mover = st.units_at(s.units)[s.n_units - 1]
    for index in range(s.n_steps):
        step = s.steps[index]
        s.step, s.unit, s.slot, s.pc = index, -1, -1, -1
        s.host_waits += rounds.AWAIT <= step.kind <= rounds.POLL_MOVER
        if step.kind == rounds.KICK:
            if step.count:
                _kick(s, st.units_at(s.units)[step.unit], step.first, step.count)
        elif step.kind == rounds.AWAIT:
            step.count = completions.await_count(s, st.units_at(s.units)[step.unit], step.count)
        elif step.kind == rounds.POLL_COUNT:
            step.count = completions.poll_count(s, st.units_at(s.units)[step.unit], step.want, step.mask)
        elif step.kind == rounds.POLL_KICK:
            s.sending_to = -1
        elif step.kind == rounds.SEED:
            _seed(s, step.count)
        elif step.kind == rounds.WRITE:
            s.unit = the_mover.index
            mover.write_register(s, the_mover, step)
        elif step.kind == rounds.POLL_MOVER:
            s.unit = the_mover.index
            _poll_mover(s, the_mover, step.want, step.mask)
            step.count = s.bursts
        elif step.kind == rounds.BEGIN:
            _begin_round(s, step.count)
        elif step.kind == rounds.END:
            _end_round(s)
        elif step.kind == rounds.START:
            _settle(s)
        else:
            _finish(s)
