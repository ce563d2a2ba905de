"""A memory port with its two routers: one for the far units, and one in front of the port."""

from kohaku_ir.machine.ports import PORT_FLITS, WRITE_SLOTS
from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.jit import compiled
from kohaku_ir.targets.tpu.sim.state import OUTGOING_FLITS, Record
from kohaku_ir.targets.tpu.sim.timing import model
from kohaku_ir.targets.tpu.sim.timing.model import HOP, IN_FLIGHT, NEVER, RANKS, RING, occupy, push, wake

_NEAR, _FAR = 0, 1
_PHASE = 1
"""The routers' turn at the first kick. Of the five, this one is nearest to the RTL over all recordings."""


@compiled
def _acknowledge(t: Record, sender: int, receiver: int, adds: bool) -> None:
    a, b = t.units[sender], t.units[receiver]
    hops = abs(a.far - b.far) + abs(t.ports[a.port].distance - t.ports[b.port].distance)
    due = t.now + 10 + HOP * hops
    if adds:
        # Adding a burst to the accumulator takes 23 cycles, and waits for the sweep.
        due = b.absorbed = max(due, b.absorbed + 23, b.sweep_end + 23)
    b.acks[b.acks_tail % model.ACKNOWLEDGEMENTS] = due
    b.acks_tail += 1
    wake(t, receiver, due)


@compiled
def _pop(s: Record, t: Record, queue: int) -> None:
    t.queues[queue].head += 1
    if queue < s.n_units and t.units[queue].stalled:
        t.units[queue].stalled = 0
        wake(t, queue, t.now + 1)


@compiled
def _route(s: Record, t: Record, number: int, which: int) -> int:
    """Pass one flit towards the port, and let off those bound elsewhere. Gives the time to look again."""
    port = t.ports[number]
    router, east, south = port.routers[which], t.queues[s.n_units + number], t.queues[s.n_units + t.n_ports]
    free = east.tail - east.head < OUTGOING_FLITS if which == _FAR else not port.holding
    # Dividing by a constant is much quicker.
    turn = (t.now + _PHASE) % RANKS if router.n_turns == RANKS else (t.now + _PHASE) % router.n_turns
    due, place, passed = NEVER, router.firsts[turn], False
    for _ in range(router.n_inputs):
        source = router.inputs[place]
        place = place + 1 if place + 1 < router.n_inputs else 0
        queue = t.queues[source]
        if queue.head == queue.tail:
            continue
        flit = queue.flits[queue.head & (RING - 1)]
        if flit.ready > t.now:
            due = min(due, flit.ready)
            continue
        if flit.kind >= model.DIRECT:
            if flit.value:
                _acknowledge(t, flit.unit, flit.value - 1, flit.kind == model.ADDEND)
        elif flit.kind == model.COMPLETION and number and which == _NEAR:
            if south.tail - south.head == RING:
                due = t.now + 1
                continue
            push(south, flit.kind, flit.unit, flit.value, t.now + HOP * port.distance)
            wake(t, s.n_units, t.now + HOP * port.distance)
        elif not free:
            due = t.now + 1 if passed else due
            continue
        else:
            free, passed = False, True
            if which == _FAR:
                push(east, flit.kind, flit.unit, flit.value, t.now + HOP)
            else:
                port.held[0], port.holding = flit, 1
        _pop(s, t, source)
        if queue.head < queue.tail:
            due = min(due, max(t.now + 1, queue.flits[queue.head & (RING - 1)].ready))
    return due


@compiled
def _accept(s: Record, t: Record, port: Record) -> bool:
    flit, reads, writes = port.held[0], port.reads[0], port.writes[0]
    if flit.kind == model.COMPLETION:
        t.units[flit.unit].seen += 1
        t.credits += flit.value
        if t.now < t.round_start:
            # What completes during staging still belongs to the round before.
            t.previous_cycles = t.now - t.previous_start
        t.last_event = max(t.last_event, t.now)
        wake(t, s.n_units + t.n_ports, t.now)
    elif max(reads.tail - reads.head, writes.tail - writes.head) >= PORT_FLITS:
        return False
    else:
        push(writes if flit.kind >= model.HEAD else reads, flit.kind, flit.unit, flit.value, t.now + 2)
    port.holding = 0
    return True


@compiled
def _fill_slots(t: Record, port: Record) -> None:
    # Flits could move on no faster than the router brings more, so they may as well all move at once.
    writes = port.writes[0]
    while writes.head < writes.tail:
        flit = writes.flits[writes.head & (RING - 1)]
        if flit.kind == model.HEAD:
            if port.slots_used == WRITE_SLOTS:
                return
            port.slots_used += 1
            port.open_words[flit.unit] = flit.value
        elif flit.value:
            slot = port.ready_tail % WRITE_SLOTS
            port.slot_due[slot], port.slot_words[slot] = t.now + 6, port.open_words[flit.unit]
            port.ready_tail += 1
        writes.head += 1


@compiled
def _deliver(t: Record, unit: int, count: int, end: int) -> None:
    a = t.units[unit]
    a.fill_waiting, a.fill_end = a.fill_waiting - count, end
    if a.fill_waiting <= 0:
        wake(t, unit, t.now)


@compiled
def _end_reads(s: Record, t: Record, port: Record) -> None:
    """They end in the order in which they began."""
    while port.reading_head < port.reading_tail:
        read = port.reading[port.reading_head % IN_FLIGHT]
        if read.due > t.now:
            return
        port.reading_head += 1
        if read.words:
            port.core_reads -= 1
            _deliver(t, read.unit, read.words, t.now + 14 + HOP * t.units[read.unit].far)
        elif read.unit >= 0:
            u = st.units_at(s.units)[read.unit]
            task, end = u.tasks[u.tasks_head % st.TASKS], t.now + 12 + HOP * t.units[read.unit].far
            _deliver(t, read.unit, task.count, end)
            for i in range(len(task.followers)):
                if task.followers[i] >= 0:
                    _deliver(t, task.followers[i], task.count, end + 10)


@compiled
def _read_entry(s: Record, t: Record, number: int) -> None:
    port = t.ports[number]
    u, read = st.units_at(s.units)[port.filling], port.reading[port.reading_tail % IN_FLIGHT]
    is_packed = u.tasks[u.tasks_head % st.TASKS].prequantised
    words = 4 if is_packed else 8
    cycles = t.entry_cycles + words
    port.entries_left, port.reading_tail = port.entries_left - 1, port.reading_tail + 1
    read.unit, read.words = -1, 0
    if not port.entries_left:
        cycles += 6 if is_packed else 16
        read.unit = port.filling
    read.due = t.now + cycles + model.wait_to_read(s, t, words)
    occupy(t, s.n_units + number, t.now, read.due, model.READ, cycles)


@compiled
def _read_for_core(s: Record, t: Record, number: int, request: Record) -> None:
    port, cycles = t.ports[number], t.core_read_cycles + request.value
    read = port.reading[port.reading_tail % IN_FLIGHT]
    port.core_reads, port.reading_tail = port.core_reads + 1, port.reading_tail + 1
    read.unit, read.words = request.unit, request.value
    read.due = t.now + cycles + model.wait_to_read(s, t, read.words)
    occupy(t, s.n_units + number, t.now, read.due, model.READ, cycles)
    occupy(t, s.n_units + t.n_ports + 1 + number, t.now, read.due, model.READ, cycles * s.writes_in_flight)


@compiled
def _write(s: Record, t: Record, number: int) -> None:
    port = t.ports[number]
    slot = port.ready_head % WRITE_SLOTS
    cycles = t.burst_cycles + port.slot_words[slot]
    port.ready_head += 1
    due = port.slot_due[slot] = t.now + cycles + model.wait_to_write(s, t, port.slot_words[slot])
    t.last_event = max(t.last_event, due - 10 - s.dram_latency)
    t.bursts += 1
    if t.bursts == t.bursts_polled:
        wake(t, s.n_units + t.n_ports, t.now)
    occupy(t, s.n_units + t.n_ports + 1 + number, t.now, due, model.WRITE, cycles * s.reads_in_flight)


@compiled
def _serve(s: Record, t: Record, number: int) -> int:
    """End what is due and start what can start. A core's read is never in flight beside a write."""
    port = t.ports[number]
    reads, due, core_waits = port.reads[0], NEVER, False
    _end_reads(s, t, port)
    while port.written < port.ready_head and port.slot_due[port.written % WRITE_SLOTS] <= t.now:
        port.written, port.slots_used = port.written + 1, port.slots_used - 1
    _fill_slots(t, port)
    while port.reading_tail - port.reading_head < s.reads_in_flight:
        if port.entries_left:
            _read_entry(s, t, number)
            continue
        if reads.head == reads.tail:
            break
        request = reads.flits[reads.head & (RING - 1)]
        if request.ready > t.now:
            due = request.ready
            break
        if request.kind == model.FILL_REQUEST:
            u = st.units_at(s.units)[request.unit]
            port.filling, port.entries_left = request.unit, u.tasks[u.tasks_head % st.TASKS].count
        elif port.written < port.ready_head:
            core_waits = True
            break
        else:
            _read_for_core(s, t, number, request)
        reads.head += 1
    room = 0 if core_waits or port.core_reads else s.writes_in_flight
    while port.ready_head < min(port.ready_tail, port.written + room):
        if port.slot_due[port.ready_head % WRITE_SLOTS] > t.now:
            due = min(due, port.slot_due[port.ready_head % WRITE_SLOTS])
            break
        _write(s, t, number)
    if port.reading_head < port.reading_tail:
        due = min(due, port.reading[port.reading_head % IN_FLIGHT].due)
    return min(due, port.slot_due[port.written % WRITE_SLOTS]) if port.written < port.ready_head else due


@compiled
def advance_port(s: Record, t: Record, number: int) -> None:
    port = t.ports[number]
    due = t.now + 1
    if port.routed_at < t.now:
        port.routed_at = t.now
        east = t.queues[s.n_units + number]
        was_holding, was_full = port.holding, east.tail - east.head >= OUTGOING_FLITS
        due = min(_route(s, t, number, _FAR), _route(s, t, number, _NEAR))
        accepted = port.holding and _accept(s, t, port)
        if (was_holding and accepted) or (was_full and east.tail - east.head < OUTGOING_FLITS):
            due = t.now + 1
    due = min(due, _serve(s, t, number))
    reads, writes = port.reads[0], port.writes[0]
    if port.holding and max(reads.tail - reads.head, writes.tail - writes.head) < PORT_FLITS:
        due = t.now + 1
    t.wake[s.n_units + number] = due
