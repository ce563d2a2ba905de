"""A vector core's walks, and the instructions that move words: LD, ST, FILL and DRAIN."""

from typing import Any

import numpy as np

from kohaku_ir.targets.tpu.isa import vector
from kohaku_ir.targets.tpu.isa.cluster import TO_ACCUMULATOR
from kohaku_ir.targets.tpu.sim import completions, core_math, ordering, sharing, transfers
from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.common import note_task, tally, wrapped
from kohaku_ir.targets.tpu.sim.jit import compiled, hazard, refuse
from kohaku_ir.targets.tpu.sim.simd import load, store
from kohaku_ir.targets.tpu.sim.state import DELIVERED, Record

_ADDRESS_MASK = (1 << 40) - 1
_LEAST_READ_CYCLES = 19
_PAGE_WORDS = 128
"""No burst crosses a boundary of 4 KB."""


@compiled
def walk(u: Record, desc: int, offsets: Any, count: int) -> None:
    """A descriptor's first `count` steps, without its base. Past the end the last one repeats."""
    offsets[0], made = 0, 1
    for dimension in range(4):
        period, stride = made, u.strides[desc, dimension]
        made = min(count, period * u.bounds[desc, dimension])
        for step in range(period, made):
            offsets[step] = offsets[step - period] + stride
    for step in range(made, count):
        offsets[step] = offsets[made - 1]


@compiled
def walk_length(u: Record, desc: int) -> int:
    bounds = u.bounds
    return min(bounds[desc, 0] * bounds[desc, 1], 1 << 30) * min(bounds[desc, 2] * bounds[desc, 3], 1 << 30)


@compiled
def _walk_memory(s: Record, u: Record, desc: int, count: int) -> int:
    """Leave the words of a FILL or DRAIN in `s.walk`, and give the number of its bursts."""
    walk(u, desc, s.walk, count)
    bursts = length = 0
    for step in range(count):
        word = s.walk[step] = ((u.bases[desc] + s.walk[step]) & _ADDRESS_MASK) >> 5
        follows = step > 0 and word == s.walk[step - 1] + 1 and word % _PAGE_WORDS != 0
        length = length + 1 if follows and length < s.core_burst_words else 1
        bursts += length == 1
    return bursts


@compiled
def note_wait(s: Record, u: Record, kind: int, count: int) -> int:
    """Add a task that follows the computing since the last one."""
    place = note_task(s, u, kind, count)
    u.tasks[place].delay = u.t - u.noted
    if kind != st.STORE and u.filling:
        # The core's own clock leaves out all stalls but the part of this wait that is certain.
        u.t, u.filling = max(u.t, u.fill_end), 0
    u.noted = u.t
    return place


@compiled
def _use_word(s: Record, u: Record, index: int) -> int:
    word = wrapped(index, s.core_l1_words)
    if s.strict:
        if u.filling and u.l1_fill[word] == u.fills:
            hazard(s, "race: a FILL may still be writing L1 word {0}; put a BAR between them", word)
        if u.l1_transfer[word] > u.clock[u.index, DELIVERED]:
            hazard(s, "race: {1:unit} may still be writing L1 word {0}; have it ask for acknowledgements, "
                   "and await them on this core first", word, u.last_sender)  # fmt: skip
        u.l1_used[word] = u.executed
    return word


@compiled
def load_register(s: Record, u: Record, w: Record, chunks: int) -> None:
    base, row = u.bases[w.desc] + w.offset, 128 * w.reg
    if w.type == vector.FP16:
        for chunk in range(chunks):
            word = _use_word(s, u, base + u.first_steps[w.desc, chunk])
            store(u.lanes, row + 16 * chunk, core_math.from_fp16(load(u.l1, 16 * word)))
        return
    for step in range(2 * chunks):
        at = 16 * _use_word(s, u, base + u.first_steps[w.desc, step])
        for lane in range(8):
            bits = np.int64(u.l1[at + 2 * lane]) | np.int64(u.l1[at + 2 * lane + 1]) << 16
            u.lanes[row + 8 * step + lane] = core_math.from_fp32(bits)


@compiled
def store_register(s: Record, u: Record, w: Record, chunks: int) -> None:
    base, row = u.bases[w.desc] + w.offset, 128 * w.reg
    if w.type == vector.FP16:
        for chunk in range(chunks):
            exact = load(u.lanes, row + 16 * chunk)
            half, saturated = core_math.to_fp16(exact)
            store(u.l1, 16 * _use_word(s, u, base + u.first_steps[w.desc, chunk]), half)
            tally(s, exact, half, saturated)
        return
    if u.filling or u.transfers > u.clock[u.index, DELIVERED]:
        hazard(s, "race: it stores FP32 while words may be arriving in L1; put a BAR or an await first")
    u.fp32_stored = u.executed
    # The hardware stores only the upper eight lanes of each chunk.
    for chunk in range(chunks):
        at = 16 * _use_word(s, u, base + u.first_steps[w.desc, 2 * chunk])
        for lane in range(8):
            bits = np.int64(u.lanes[row + 16 * chunk + 8 + lane])
            bits = bits if bits & core_math.INFINITY else bits & core_math.SIGN
            u.l1[at + 2 * lane], u.l1[at + 2 * lane + 1] = bits, bits >> 16


@compiled
def fill(s: Record, u: Record, w: Record, count: int) -> None:
    task = u.tasks[note_wait(s, u, st.READ, count)]
    task.bursts = _walk_memory(s, u, w.desc, count)
    u.fills += 1
    if s.strict:
        sharing.check_core_read(s, u, task.bursts)
    for step in range(count):
        source = s.walk[step]
        ordering.read_words(s, u, source, 1)
        if s.with_data:
            word = _use_word(s, u, w.first + step)
            u.l1_fill[word] = u.fills
            store(u.l1, 16 * word, load(st.halves_at(s.dram), 16 * source))
    u.filling, u.fill_end = 1, u.t + _LEAST_READ_CYCLES * task.bursts // s.reads_in_flight
    u.t = u.noted = u.t + 8 + 3 * count


@compiled
def _send_to_unit(s: Record, u: Record, w: Record, task: Record) -> None:
    task.target = s.unit_of[16 * w.y + w.x]
    base = u.bases[w.desc]
    if task.target < 0 or task.target == u.index or base >> 24:
        refuse(s, "there is no other unit at ({0},{1}) of this mesh to send to", w.x, w.y)
    receiver = st.units_at(s.units)[task.target]
    first, ack_node = base & 0xFFFF, base >> 16
    transfers.begin(s, u, receiver)
    if receiver.kind == st.CLUSTER:
        for step in range(task.count):
            _use_word(s, u, w.first + step)
        task.adds = w.buffer == TO_ACCUMULATOR
        transfers.core_to_cluster(s, u, receiver, w.buffer, w.first, first, task.count)
    elif w.buffer or first + task.count > s.core_l1_words:
        transfers.drop_burst(s, receiver)
        return
    else:
        for step in range(task.count):
            transfers.deliver_word(s, receiver, u, first + step, u.l1, 16 * _use_word(s, u, w.first + step))
    if w.ack and ack_node != s.agent:
        hazard(s, "its acknowledgement goes to ({0},{1}), not to the agent", ack_node & 15, ack_node >> 4)
    elif w.ack:
        task.acknowledged = 1
        completions.acknowledge(s, u, receiver, 1)


@compiled
def drain(s: Record, u: Record, w: Record, count: int) -> None:
    task = u.tasks[note_wait(s, u, st.STORE, count)]
    u.t = u.noted = u.t + 10 + 3 * count + w.to_unit
    if w.to_unit:
        _send_to_unit(s, u, w, task)
        return
    task.bursts = _walk_memory(s, u, w.desc, count)
    ordering.begin_writes(s, u)
    for step in range(count):
        word = s.walk[step]
        ordering.check_range(s, word, 1)
        ordering.write_word(s, u, word, u.l1, 16 * _use_word(s, u, w.first + step))
    s.bursts += task.bursts
    ordering.end_writes(s, u)
