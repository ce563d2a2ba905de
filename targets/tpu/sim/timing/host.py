"""The host and the agent, and the loop that wakes every actor in turn."""

from kohaku_ir.targets.tpu.isa.agent import QUEUE_INSTRUCTIONS
from kohaku_ir.targets.tpu.sim import rounds
from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.cache import kernel
from kohaku_ir.targets.tpu.sim.jit import check_signals, compiled, refuse
from kohaku_ir.targets.tpu.sim.mover import BURST_COUNTER, PROGRESS, starts_command
from kohaku_ir.targets.tpu.sim.state import Record
from kohaku_ir.targets.tpu.sim.timing import model
from kohaku_ir.targets.tpu.sim.timing.model import HOP, NEVER, occupy
from kohaku_ir.targets.tpu.sim.timing.mover import advance_mover, start_command
from kohaku_ir.targets.tpu.sim.timing.ports import advance_port
from kohaku_ir.targets.tpu.sim.timing.units import advance_unit

_REGISTER, _FLIT, _KICK_GAP, _DELIVERY = 3, 5, 16, 40


@compiled
def _send_flit(s: Record, t: Record) -> None:
    a = t.units[t.kick_unit]
    t.credits, t.kick_left = t.credits - 1, t.kick_left - 1
    arrival = t.now + _DELIVERY + HOP * a.far
    # The low bit says whether its completion returns a credit.
    a.arrivals[a.arrived % st.QUEUED_FLITS] = arrival << 1 | (t.kick_left > 0)
    a.arrived += 1
    if a.arrived == a.taken + 1:
        model.wake(t, t.kick_unit, arrival)
    t.kick_due = t.now + _FLIT + (0 if t.kick_left else _KICK_GAP)
    occupy(t, s.n_units + t.n_ports, t.now, t.kick_due, model.KICK, t.kick_due - t.now)


@compiled
def _take_step(s: Record, t: Record, step: Record) -> bool:
    """False if the host must wait for something else."""
    host = s.n_units + t.n_ports
    if step.kind == rounds.KICK and step.count:
        if t.kick_left:
            return False
        t.kick_unit, t.kick_left, t.kick_due = step.unit, step.count, max(t.kick_due, t.now)
        t.host_due = t.kick_due + 4 * _REGISTER
    elif step.kind in (rounds.AWAIT, rounds.POLL_COUNT):
        seen = t.units[step.unit].seen
        if seen < step.count and (step.kind == rounds.AWAIT or seen & step.mask != step.want):
            return False
        t.host_due = t.now + t.host_wait_cycles
    elif step.kind == rounds.POLL_KICK:
        if t.kick_left:
            return False
        t.host_due = max(t.kick_due, t.now) + t.host_wait_cycles
    elif step.kind == rounds.SEED:
        t.credits = step.count
    elif step.kind == rounds.WRITE:
        if starts_command(step):
            if t.mover[0].running:
                return False
            start_command(s, t)
        t.host_due = t.now + _REGISTER
        t.busy[host] += _REGISTER
    elif step.kind == rounds.POLL_MOVER:
        t.bursts_polled = step.count if step.mask & BURST_COUNTER else 0
        if t.bursts < t.bursts_polled or (step.mask & PROGRESS and t.mover[0].running):
            return False
        t.host_due = t.now + t.host_wait_cycles
    elif step.kind == rounds.BEGIN:
        if t.rounds_begun and step.count:
            t.host_due = t.now + _FLIT * step.count + _KICK_GAP
            occupy(t, host, t.now, t.host_due, model.STAGE, t.host_due - t.now)
        t.previous_start, t.previous_cycles = t.round_start, t.round_cycles
        t.rounds_begun, t.round_start = t.rounds_begun + 1, max(t.host_due, t.now)
    elif step.kind == rounds.END:
        if t.kick_left:
            return False
        t.round_cycles, t.last_event = t.now - t.round_start, max(t.last_event, t.now)
    elif step.kind == rounds.START:
        for index in range(s.n_units - 1):
            t.units[index].seen = st.units_at(s.units)[index].seen
    return step.kind != rounds.FINISH


@compiled
def _advance_host(s: Record, t: Record) -> None:
    while t.step < s.n_steps and t.host_due <= t.now and _take_step(s, t, s.steps[t.step]):
        t.step += 1
    due = t.host_due if t.host_due > t.now else NEVER
    a = t.units[t.kick_unit]
    # Outside strict mode a round may leave the credits unseeded.
    if t.kick_left and (t.credits > 0 or not s.seeded) and a.arrived - a.taken < QUEUE_INSTRUCTIONS:
        if t.kick_due <= t.now:
            _send_flit(s, t)
        due = min(due, t.kick_due if t.kick_left else t.now)
    t.wake[s.n_units + t.n_ports] = due


@kernel
def time_steps(address: int) -> None:
    """Let time pass until the host has taken the steps, or after FINISH until nothing moves."""
    s = st.state_at(address)[0]
    t = model.timing_at(s.timing)[0]
    mover, host = s.n_units - 1, s.n_units + t.n_ports
    for actor in range(host + 1):
        t.wake[actor] = t.now
    t.step = passes = 0
    t.earliest = t.now
    while t.step < s.n_steps:
        if t.earliest == NEVER:
            if s.steps[t.step].kind != rounds.FINISH:
                s.step, s.unit = t.step, -1
                if s.seeded and t.credits <= 0:
                    refuse(s, "hang: the agent has run out of credits; seed more, such as 512")
                refuse(s, "hang: the queues of the mesh are full, and nothing can move")
            return
        now, t.earliest, earliest = t.earliest, NEVER, NEVER
        t.now = now
        for actor in range(host + 1):
            if t.wake[actor] <= now:
                if actor < mover:
                    advance_unit(s, t, actor)
                elif actor == mover:
                    advance_mover(s, t)
                elif actor < host:
                    advance_port(s, t, actor - s.n_units)
                else:
                    _advance_host(s, t)
            earliest = min(earliest, t.wake[actor])
        t.earliest = min(t.earliest, earliest)
        passes += 1
        if passes % 65536 == 0:
            check_signals()
