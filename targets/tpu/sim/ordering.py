"""Strict mode's judgement of races, by what is ordered and never by timing.

The host and each unit keep a vector clock: what they can be sure of about every unit.

| column    | counts that unit's                             | learnt from                          |
|-----------|------------------------------------------------|--------------------------------------|
| DONE      | completed instructions                         | awaits, polls, kicks, shared FILLs   |
| SENT      | written words that its port has accepted       | the same                             |
| LANDED    | written words that are in memory               | a fence's worth of later words       |
| DELIVERED | incoming transfers that have arrived           | acknowledgements awaited or polled   |

Each word of DRAM remembers its last write, and a chain of the reads that may still be running.
Words that were read together share the nodes of their chains.
"""

from typing import Any

from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.jit import compiled, hazard, refuse
from kohaku_ir.targets.tpu.sim.simd import Lanes, greatest, lanewise, load, store
from kohaku_ir.targets.tpu.sim.state import DONE, LANDED, SENT, Record

# A last write is its number among the unit's words, then this bit, then the unit in the low byte.
CONTESTED = 1 << 8
"""Unordered writes gave the word different values. That is harmless until it is read, as in fence scratch."""
_NUMBER_SHIFT = 9


@lanewise
def _difference(a: Lanes, b: Lanes) -> Lanes:
    return a ^ b


@compiled
def learn(s: Record, clock: Any, other: Any) -> None:
    if s.strict:
        for unit in range(s.n_units):
            for column in range(4):
                clock[unit, column] = max(clock[unit, column], other[unit, column])


@compiled
def check_range(s: Record, word: int, count: int) -> None:
    if word < 0 or (word + count) * 32 > s.dram_bytes:
        refuse(
            s,
            "address {0:#x} (+{1} bytes) is outside the {2:#x} of DRAM",
            word * 32,
            count * 32,
            s.dram_bytes,
        )


@compiled
def read_words(s: Record, u: Record, first: int, count: int) -> None:
    check_range(s, first, count)
    if not s.strict:
        return
    writes, reads, nodes = st.int64s_at(s.last_writes), st.int64s_at(s.last_reads), st.reads_at(s.reads)
    for word in range(first, first + count):
        write = writes[word]
        if write & CONTESTED:
            hazard(s, "race: it reads {0:#x}, which {1:unit} and another unit wrote in no fixed order; "
                   "await and fence the first writer before kicking the second",
                   word * 32, write & 255)  # fmt: skip
        if write >> _NUMBER_SHIFT > u.clock[write & 255, LANDED]:
            if write & 255 == u.index and u.kind == st.MOVER and not s.mover_early:
                hazard(s, "race: the source and the destination overlap at {0:#x}", word * 32)
            hazard(s, "stale read: it reads {0:#x}, where a write by {1:unit} may not have landed; "
                   "follow that write with {1:fence}", word * 32, write & 255)  # fmt: skip
        # Place 0 of the ring stands for all retired reads.
        earlier = reads[word] if reads[word] > s.reads_retired else 0
        old = nodes[earlier % st.READS + 1 if earlier else 0]
        if earlier and old.unit == u.index and old.instruction == u.executed:
            continue
        new = nodes[old.successor % st.READS + 1]
        if old.successor <= s.reads_retired or new.unit != u.index or new.instruction != u.executed:
            s.reads_made += 1
            if s.reads_made - s.reads_retired >= st.READS:
                refuse(s, "there are too many scattered reads for strict mode to follow; end a round with "
                       "every unit at rest sooner")  # fmt: skip
            old.successor = s.reads_made
            new = nodes[s.reads_made % st.READS + 1]
            new.unit, new.instruction, new.successor = u.index, u.executed, 0
            new.earlier = old.earlier if earlier and old.unit == u.index else earlier
        reads[word] = old.successor


@compiled
def write_word(s: Record, u: Record, word: int, source: Any, start: int) -> None:
    """Write the 16 halves of `source` from `start` on. The caller has checked the range."""
    u.written += 1
    if not s.with_data:
        return
    old, new = load(st.halves_at(s.dram), 16 * word), load(source, start)
    store(st.halves_at(s.dram), 16 * word, new)
    if not s.strict:
        return
    read = st.int64s_at(s.last_reads)[word]
    while read > s.reads_retired:
        node = st.reads_at(s.reads)[read % st.READS + 1]
        if node.instruction > u.clock[node.unit, DONE]:
            if node.unit != u.index:
                hazard(s, "race: it overwrites {0:#x}, which {1:unit} may still be reading; "
                       "await that unit first", word * 32, node.unit)  # fmt: skip
            if u.kind == st.MOVER:
                hazard(s, "race: the source and the destination overlap at {0:#x}", word * 32)
        read = node.earlier
    writes = st.int64s_at(s.last_writes)
    writer, number, contested = writes[word] & 255, writes[word] >> _NUMBER_SHIFT, 0
    # A port writes in the order in which it accepted.
    column = SENT if st.units_at(s.units)[writer].port == u.port else LANDED
    if number > u.clock[writer, column] and writer != u.index:
        contested = CONTESTED if greatest(_difference(old, new)) else writes[word] & CONTESTED
        s.contested |= contested
    writes[word] = u.written << _NUMBER_SHIFT | contested | u.index


@compiled
def begin_writes(s: Record, u: Record) -> None:
    """The words to come also fence what other units are known to have sent through the port."""
    if s.strict and u.marks_tail - u.marks_head < st.FENCE_MARKS:
        mark = u.marks_tail % st.FENCE_MARKS
        u.marks_tail += 1
        u.mark_written[mark] = u.written
        for other in range(s.n_units):
            same_port = st.units_at(s.units)[other].port == u.port
            u.mark_sent[mark, other] = u.clock[other, SENT] if same_port else 0


@compiled
def end_writes(s: Record, u: Record) -> None:
    """All the unit's words have left it, and whatever it sends next queues behind them."""
    landed = u.written - u.fence_words
    u.clock[u.index, SENT] = u.written
    u.clock[u.index, LANDED] = max(u.clock[u.index, LANDED], landed)
    while u.marks_head < u.marks_tail and u.mark_written[u.marks_head % st.FENCE_MARKS] <= landed:
        mark = u.marks_head % st.FENCE_MARKS
        u.marks_head += 1
        for other in range(s.n_units):
            u.clock[other, LANDED] = max(u.clock[other, LANDED], u.mark_sent[mark, other])
