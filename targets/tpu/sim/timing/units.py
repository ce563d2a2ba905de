"""When clusters and vector cores start and end their tasks, and offer their flits."""

from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.jit import compiled
from kohaku_ir.targets.tpu.sim.state import Record
from kohaku_ir.targets.tpu.sim.timing import model
from kohaku_ir.targets.tpu.sim.timing.model import NEVER, occupy, push, wake

# The phases of a task. A unit moves on once `due` has come and nothing else holds it.
_NEXT, _BEGIN, _OFFER, _WAIT, _COMPLETE = range(5)
_HELD_RESULTS = 112
"""An emitting sweep stalls while more results than this wait to be queued."""


@compiled
def _has_room(s: Record, t: Record, index: int, flits: int, ready: int) -> bool:
    """If so, the router looks at the queue at `ready`. If not, it wakes the unit when there is more."""
    a, queue = t.units[index], t.queues[index]
    if queue.tail - queue.head + flits > st.OUTGOING_FLITS:
        a.stalled = 1
        return False
    if queue.tail == queue.head:
        wake(t, s.n_units + a.port, ready)
    return True


@compiled
def _push_write(queue: Record, index: int, words: int, ready: int) -> None:
    push(queue, model.HEAD, index, words, ready)
    for word in range(words):
        push(queue, model.DATA, index, word == words - 1, ready)


@compiled
def _start_bursts(a: Record, task: Record, due: int) -> None:
    a.unsent, a.burst_due, a.burst_target, a.burst_acks = task.count, due, task.target, task.acknowledged
    a.burst_drops, a.burst_adds, a.emitting = task.dropped, task.adds, task.kind == st.EMIT


@compiled
def _offer_burst(s: Record, t: Record, index: int) -> None:
    """A cluster's results leave in bursts, while an emitting one goes on with its instructions."""
    a, queue = t.units[index], t.queues[index]
    tiles = min(a.unsent, 4 if a.burst_adds else 8)
    words = 2 * tiles if a.burst_adds else tiles
    if not _has_room(s, t, index, words + 1, t.now):
        return
    if a.burst_target == st.MEMORY:
        _push_write(queue, index, words, t.now)
    else:
        acknowledged = a.burst_acks > 0 and not a.burst_drops
        kind = model.ADDEND if a.burst_adds else model.DIRECT
        for word in range(words + 1):
            push(queue, kind, index, 1 + a.burst_target if word == words and acknowledged else 0, t.now)
        a.burst_acks, a.burst_drops = a.burst_acks - acknowledged, max(a.burst_drops - 1, 0)
    if a.emitting and a.unsent > _HELD_RESULTS >= a.unsent - tiles:
        a.sweep_end = max(a.sweep_end, t.now)
    a.unsent -= tiles
    a.burst_due, a.burst_end = t.now + words + 2, t.now + words + 5


@compiled
def _begin_sweep(t: Record, index: int, task: Record) -> bool:
    a, tiles = t.units[index], task.count
    if a.unsent > (_HELD_RESULTS if task.kind == st.SWEEP else 0):
        return False
    # A tile of few sub-tiles must wait for the accumulator's pipeline.
    pace = 1 if task.depth == 1 or tiles >= 5 else 2 if tiles >= 3 else 3 if tiles == 2 else 5
    a.due = max(a.started + 6, a.sweep_end + (22 if tiles >= 5 else 33), t.now)
    a.sweep_end = a.due + (tiles * task.depth - 1) * pace + 1
    occupy(t, index, a.due, a.sweep_end, model.GEMM, a.sweep_end - a.due)
    if task.kind == st.EMIT:
        _start_bursts(a, task, a.sweep_end - tiles + 36)
    return True


@compiled
def _step_cluster(s: Record, t: Record, index: int, task: Record) -> bool:
    a, kind = t.units[index], task.kind
    if kind in (st.SWEEP, st.EMIT):
        if not _begin_sweep(t, index, task):
            return False
    elif kind == st.FETCH and a.phase == _BEGIN:
        a.phase, a.due = _OFFER, t.now + 10
        return True
    elif kind == st.FETCH and a.phase == _OFFER:
        if not _has_room(s, t, index, 1, t.now):
            return False
        push(t.queues[index], model.FILL_REQUEST, index, 0, t.now)
        a.phase, a.fill_waiting = _WAIT, a.fill_waiting + task.count
        return True
    elif kind in (st.FETCH, st.RECEIVE):
        if a.phase == _BEGIN:
            a.phase, a.fill_waiting = _WAIT, a.fill_waiting + task.count
        if a.fill_waiting > 0:
            return False
        a.due = max(a.started + 4 * task.count + 6, a.fill_end, t.now)
        occupy(t, index, a.started, a.due, model.FILL, 0)
    elif a.unsent:
        return False
    elif kind != st.CLOSE and a.phase == _BEGIN:
        _start_bursts(a, task, max(t.now, a.sweep_end + 27) + 16 + min(task.count, 8))
        a.phase = _WAIT
        return True
    else:
        a.due = max(a.started + 6, a.burst_end)
        occupy(t, index, a.started, a.due, model.DRAIN, 0)
    a.phase = _COMPLETE
    return True


@compiled
def _step_core(s: Record, t: Record, index: int, task: Record) -> bool:
    a, queue, kind = t.units[index], t.queues[index], task.kind
    if a.phase == _BEGIN:
        a.phase, a.due = _WAIT, t.now + task.delay
        t.busy[index] += task.delay + 3 * task.count
    elif a.phase == _WAIT:
        if kind != st.STORE:
            if a.fill_waiting:
                return False
            a.due = max(t.now, a.fill_end)
        a.phase, a.offered = _OFFER, 0
        if kind == st.READ:
            a.fill_waiting = task.count
        elif kind == st.HALT:
            a.phase, a.due = _COMPLETE, a.due + 5
            occupy(t, index, a.started, a.due, model.RUN, 5)
    elif a.offered == task.bursts:
        a.phase, a.due = _BEGIN, t.now + (0 if kind == st.BARRIER else 8 if kind == st.READ else 10)
        st.units_at(s.units)[index].tasks_head += 1
    else:
        # The bursts of one walk are taken to be equally long.
        words = 1 if task.bursts == task.count else (task.count + a.offered) // task.bursts
        ready = t.now + (14 if kind == st.READ else 5 + 3 * words)
        if not _has_room(s, t, index, 1 if kind == st.READ else 1 + words, ready):
            return False
        a.offered += 1
        a.due = t.now + 3 * words
        if kind == st.READ:
            push(queue, model.CORE_REQUEST, index, words, ready)
        elif task.target == st.MEMORY:
            _push_write(queue, index, words, ready)
        else:
            acknowledged = task.acknowledged and a.offered == task.count
            flit_kind = model.ADDEND if task.adds else model.DIRECT
            push(queue, flit_kind, index, 1 + task.target if acknowledged else 0, ready)
    return True


@compiled
def advance_unit(s: Record, t: Record, index: int) -> None:
    u, a = st.units_at(s.units)[index], t.units[index]
    due = NEVER
    while a.acks_head < a.acks_tail:
        if a.acks[a.acks_head % model.ACKNOWLEDGEMENTS] > t.now:
            due = a.acks[a.acks_head % model.ACKNOWLEDGEMENTS]
            break
        if not _has_room(s, t, index, 1, t.now):
            break
        push(t.queues[index], model.COMPLETION, index, 0, t.now)
        a.acks_head += 1
    if a.unsent and a.burst_due <= t.now:
        _offer_burst(s, t, index)
    moved = True
    while moved and a.due <= t.now and u.tasks_head < u.tasks_tail:
        task = u.tasks[u.tasks_head % st.TASKS]
        if a.phase == _NEXT:
            moved = a.taken < a.arrived
            if moved:
                a.started = max(t.now, a.arrivals[a.taken % st.QUEUED_FLITS] >> 1)
                a.phase, a.due = (_COMPLETE, a.started + 3) if task.kind == st.IDLE else (_BEGIN, a.started)
        elif a.phase == _COMPLETE:
            moved = _has_room(s, t, index, 1, t.now)
            if moved:
                push(
                    t.queues[index], model.COMPLETION, index, a.arrivals[a.taken % st.QUEUED_FLITS] & 1, t.now
                )
                a.phase, a.taken = _NEXT, a.taken + 1
                u.tasks_head += 1
        elif u.kind == st.CLUSTER:
            moved = _step_cluster(s, t, index, task)
        else:
            moved = _step_core(s, t, index, task)
    if a.due > t.now:
        due = min(due, a.due)
    if a.unsent and a.burst_due > t.now:
        due = min(due, a.burst_due)
    t.wake[index] = due
