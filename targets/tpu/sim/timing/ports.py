"""A memory port with its two routers: one for the far units, and one in front of the port."""

from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.jit import compiled
from kohaku_ir.targets.tpu.sim.state import OUTGOING_FLITS, PORT_FLITS, Record
from kohaku_ir.targets.tpu.sim.timing import model
from kohaku_ir.targets.tpu.sim.timing.model import HOP, NEVER, RANKS, RING, occupy, push, wake

_SLOTS = 16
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
            if port.slots_used == _SLOTS:
                return
            port.slots_used += 1
            port.open_words[flit.unit] = flit.value
        elif flit.value:
            slot = port.ready_tail % _SLOTS
            port.ready_at[slot], port.ready_words[slot] = t.now + 6, port.open_words[flit.unit]
            port.ready_tail += 1
        writes.head += 1


@compiled
def _deliver(t: Record, unit: int, count: int, end: int) -> None:
    a = t.units[unit]
    a.fill_waiting, a.fill_end = a.fill_waiting - count, end
    if a.fill_waiting <= 0:
        wake(t, unit, t.now)


@compiled
def _read_entries(s: Record, t: Record, number: int) -> None:
    """The reader's next entry of a cluster's FILL, or the end of its turn."""
    port = t.ports[number]
    index = port.reader_unit - 1
    u = st.units_at(s.units)[index]
    task = u.tasks[u.tasks_head % st.TASKS]
    if port.entries_left:
        port.entries_left -= 1
        cycles = t.packed_entry_cycles if task.prequantised else t.entry_cycles
        if not port.entries_left:
            cycles += 6 if task.prequantised else 16
        port.reader_due = t.now + cycles + model.wait_to_read(t, 4 if task.prequantised else 8)
        occupy(t, s.n_units + number, t.now, port.reader_due, model.READ, cycles)
        return
    port.reader_unit, end = 0, t.now + 12 + HOP * t.units[index].far
    _deliver(t, index, task.count, end)
    for i in range(len(task.followers)):
        if task.followers[i] >= 0:
            _deliver(t, task.followers[i], task.count, end + 10)


@compiled
def _serve(s: Record, t: Record, number: int) -> int:
    """Start what the two engines can. `*_unit` is 1 + the unit read for, -1 in a write, and 0 if free."""
    port = t.ports[number]
    reads, writer = port.reads[0], s.n_units + t.n_ports + 1 + number
    if port.reader_unit and port.reader_due <= t.now:
        _read_entries(s, t, number)
    if port.writer_unit and port.writer_due <= t.now:
        if port.writer_unit > 0:
            _deliver(t, port.writer_unit - 1, 1, t.now + 14 + HOP * t.units[port.writer_unit - 1].far)
        else:
            port.slots_used -= 1
        port.writer_unit = 0
    _fill_slots(t, port)
    due = NEVER
    if reads.head < reads.tail and not port.reader_unit and port.writer_unit <= 0:
        request = reads.flits[reads.head & (RING - 1)]
        if request.ready > t.now:
            due = request.ready
        elif request.kind == model.FILL_REQUEST:
            u = st.units_at(s.units)[request.unit]
            port.reader_unit, port.entries_left = 1 + request.unit, u.tasks[u.tasks_head % st.TASKS].count
            reads.head += 1
            _read_entries(s, t, number)
        elif not port.writer_unit:
            port.writer_unit = 1 + request.unit
            port.writer_due = t.now + t.word_read_cycles + model.wait_to_read(t, 1)
            reads.head += 1
            occupy(t, s.n_units + number, t.now, port.writer_due, model.READ, t.word_read_cycles)
            occupy(t, writer, t.now, port.writer_due, model.READ, t.word_read_cycles)
    if not port.writer_unit and port.ready_head < port.ready_tail:
        slot = port.ready_head % _SLOTS
        if port.ready_at[slot] > t.now:
            due = min(due, port.ready_at[slot])
        else:
            words = port.ready_words[slot]
            port.ready_head += 1
            port.writer_unit = -1
            port.writer_due = t.now + t.burst_cycles + words + model.wait_to_write(t, words)
            t.last_event = max(t.last_event, port.writer_due - 10 - s.dram_latency)
            t.bursts += 1
            if t.bursts == t.bursts_polled:
                wake(t, s.n_units + t.n_ports, t.now)
            occupy(t, writer, t.now, port.writer_due, model.WRITE, t.burst_cycles + words)
    if port.reader_unit:
        due = min(due, port.reader_due)
    return min(due, port.writer_due) if port.writer_unit else due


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
