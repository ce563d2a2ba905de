"""Shared FILLs: entries on their way from a leader to its followers.

Entries that a follower is not ready for back up into the mesh and stop the leader's port reading. That
alone only costs time. But cores' reads then fill the port, which takes nothing more, and a follower that
must send results before its next FILL never gets there. Strict mode refuses the three together.
"""

from kohaku_ir.machine.ports import PORT_FLITS
from kohaku_ir.targets.tpu.sim import entries, ordering
from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.common import note_task, wrapped
from kohaku_ir.targets.tpu.sim.jit import compiled, hazard, refuse
from kohaku_ir.targets.tpu.sim.simd import load, store
from kohaku_ir.targets.tpu.sim.state import DELIVERED, DONE, Record


@compiled
def _lag_while_sending(u: Record) -> int:
    """How many entries the leader can have sent ahead while this follower waits for room to send."""
    known = max(u.leader_clock[u.index, DONE], u.executed - st.HISTORY)
    room = u.past_offered[known % st.HISTORY] + st.OUTGOING_FLITS
    u.first_stall = max(u.first_stall, known + 1)
    while u.first_stall < u.executed and u.past_offered[u.first_stall % st.HISTORY] <= room:
        u.first_stall += 1
    return u.received - u.past_received[u.first_stall % st.HISTORY] if u.first_stall < u.executed else 0


@compiled
def _refuse_deadlock(s: Record, follower: Record, core: int) -> None:
    hazard(s, "hang: {0:unit} can fall {1} entries behind its leader {2:unit} while it drains, and only {3} "
           "fit its queue; with {4:unit} reading through the leader's port, the mesh can deadlock; wait for "
           "the follower before kicking the leader, or keep the core's reads apart",
           follower.index, follower.lag, follower.lag_leader, st.ENTRY_QUEUE, core)  # fmt: skip


@compiled
def _check_lag(s: Record, u: Record) -> None:
    lag = _lag_while_sending(u)
    if lag <= st.ENTRY_QUEUE:
        return
    u.lag, u.lag_leader, u.lagging = lag, u.last_leader, u.executed
    units = st.units_at(s.units)
    for index in range(s.n_units - 1):
        core = units[index]
        if core.port == units[u.last_leader].port and core.last_long_read > u.leader_clock[index, DONE]:
            _refuse_deadlock(s, u, index)


@compiled
def check_core_read(s: Record, core: Record, bursts: int) -> None:
    """A core's FILL, if it can fill the port, must not run while a follower of that port can lag."""
    units, requests = st.units_at(s.units), 0
    for index in range(s.n_units - 1):
        if units[index].port == core.port:
            requests += bursts if units[index].kind == st.CORE else 1
    if requests < PORT_FLITS:
        return
    core.last_long_read = core.executed
    for index in range(s.n_units - 1):
        follower = units[index]
        if follower.lagging > core.clock[index, DONE] and units[follower.lag_leader].port == core.port:
            _refuse_deadlock(s, follower, core.index)


@compiled
def receive(s: Record, u: Record, f: Record, bank: int) -> None:
    """Take a FILL's entries from the queue, whoever fetched them."""
    for i in range(f.n):
        entry = u.arriving[u.entries_head % st.QUEUED_ENTRIES]
        u.entries_head += 1
        if entry.side != f.sel and not entry.prequantised:
            refuse(s, "{0:unit} quantised the entries for the other side; make sel equal", entry.leader)
        if entry.side != f.sel or entry.count != f.n or entry.index != wrapped(f.eoff + i, s.bank_entries):
            hazard(
                s, "its sel, n or eoff differs from that of the FILL of its leader, {0:unit}", entry.leader
            )
        if s.with_data:
            side = f.sel if entry.prequantised else entries.FP16
            entries.load_entry(s, u, bank + entry.index, entry.halves, 0, side)
    u.last_receive, u.received = u.executed, u.received + f.n
    if s.strict:
        _check_lag(s, u)
    if u.entries_head == u.entries_tail:
        u.entries_head = u.entries_tail = 0
        ordering.learn(s, u.clock, u.leader_clock)
    note_task(s, u, st.RECEIVE, f.n)


@compiled
def share(s: Record, u: Record, f: Record, follower: Record) -> None:
    known = u.clock[follower.index, DONE]
    if follower.last_fetch > known:
        hazard(s, "race: its follower {0:unit} may still be fetching for itself, and could swap the "
               "operands; await it first", follower.index)  # fmt: skip
    waiting = follower.entries_tail > follower.entries_head
    if follower.last_leader != u.index and (waiting or follower.last_receive > known):
        hazard(s, "race: its follower {0:unit} may still be receiving from {1:unit}; await it before "
               "a change of leader", follower.index, follower.last_leader)  # fmt: skip
    if follower.last_stream > u.clock[follower.index, DELIVERED]:
        hazard(s, "race: {1:unit} may still be sending entries to its follower {0:unit}, and they would mix; "
               "await the acknowledgement first", follower.index, follower.last_sender)  # fmt: skip
    follower.last_leader = u.index
    dram, size = st.halves_at(s.dram), 64 if f.preq else 128
    for i in range(f.n):
        entry = follower.arriving[follower.entries_tail % st.QUEUED_ENTRIES]
        follower.entries_tail += 1
        entry.index = wrapped(f.eoff + i, s.bank_entries)
        entry.side, entry.prequantised, entry.count, entry.leader = f.sel, f.preq, f.n, u.index
        if s.with_data:
            for j in range(0, size, 16):
                store(entry.halves, j, load(dram, 16 * (f.addr >> 5) + size * i + j))
    # Once the follower has the entries, this FILL has finished reading.
    ordering.learn(s, follower.leader_clock, u.clock)
    follower.leader_clock[u.index, DONE] = u.executed
