"""A unit's count of completions, and what the host learns by awaiting or polling it.

The count is the unit's finished instructions plus the acknowledgements that it has given. Since kicks run
at once here, `total` is the count at which the unit will come to rest. On the machine the count may be
anything from `u.seen`, the most that the host is sure of, up to that.
"""

from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.jit import compiled, hazard, refuse
from kohaku_ir.targets.tpu.sim.state import DELIVERED, DONE, Record


@compiled
def total(u: Record) -> int:
    return u.executed + u.acknowledged


@compiled
def _past_clock(s: Record, u: Record, instruction: int) -> int:
    """Its first row in `u.past_clocks`. The ring starts afresh after each rest, to touch few pages."""
    return (instruction - u.rested_at) % st.HISTORY * s.n_units


@compiled
def complete(s: Record, u: Record) -> None:
    """Keep what the completion of the unit's latest instruction tells whoever sees it."""
    u.clock[u.index, DONE] = u.executed
    if s.strict:
        place = u.executed % st.HISTORY
        u.offered += 1
        u.past_received[place], u.past_offered[place] = u.received, u.offered
        first = _past_clock(s, u, u.executed)
        for other in range(s.n_units):
            for column in range(4):
                u.past_clocks[first + other, column] = u.clock[other, column]


@compiled
def acknowledge(s: Record, u: Record, receiver: Record, count: int) -> None:
    """An acknowledgement does not pass the sender's port, so it says nothing of the sender's writes."""
    receiver.acknowledged += count
    if not s.strict:
        return
    # In a full ring the newest receipt stands for this transfer too.
    receiver.receipts_tail += receiver.receipts_tail - receiver.receipts_head < st.HISTORY
    place = (receiver.receipts_tail - 1) % st.HISTORY
    receiver.receipts[place].acknowledged = receiver.acknowledged
    receiver.receipts[place].transfers = receiver.transfers
    for other in range(s.n_units):
        receiver.receipt_done[place * s.n_units + other] = u.clock[other, DONE]


@compiled
def _see(s: Record, u: Record, count: int) -> None:
    """The count has reached `count`. Instructions and acknowledgements may have come in any mixture."""
    u.seen = max(u.seen, count)
    if not s.strict:
        return
    finished = count - u.acknowledged
    if finished > max(u.executed - st.HISTORY, u.rested_at):
        first = _past_clock(s, u, finished)
        for other in range(s.n_units):
            for column in range(4):
                s.clock[other, column] = max(s.clock[other, column], u.past_clocks[first + other, column])
    while u.receipts_head < u.receipts_tail:
        place = u.receipts_head % st.HISTORY
        if u.receipts[place].acknowledged > count - u.executed:
            break
        u.receipts_head += 1
        s.clock[u.index, DELIVERED] = max(s.clock[u.index, DELIVERED], u.receipts[place].transfers)
        for other in range(s.n_units):
            s.clock[other, DONE] = max(s.clock[other, DONE], u.receipt_done[place * s.n_units + other])


@compiled
def point_at_next(s: Record, u: Record) -> int:
    """Make the unit's oldest waiting flit the one that runs, or that a message names."""
    queued = u.queue[u.queue_head % st.QUEUED_FLITS]
    s.unit, s.slot, s.flit_round = u.index, queued.slot, queued.round
    for i in range(4):
        s.flit[i] = queued.flit[i]
    return queued.kick


@compiled
def refuse_if_stuck(s: Record, u: Record) -> None:
    if u.queue_head < u.queue_tail:
        point_at_next(s, u)
        refuse(s, "hang: this shared FILL waits for a cluster that has not been sent the matching one")


@compiled
def begin_round(u: Record) -> None:
    u.round_count, u.awaited, u.unseen = total(u), 0, total(u) - u.seen
    if not u.unseen:
        u.rested_at = u.executed


@compiled
def await_count(s: Record, u: Record, count: int) -> int:
    """Gives the count since reset for which the host waits."""
    if u.unseen:
        hazard(s, "race: an await counts from the start of its round, when {0} completions of {1:unit} may "
               "still have been on their way; bring it to rest in an earlier round, or poll its count",
               u.unseen, u.index)  # fmt: skip
    u.awaited += count
    coming = total(u) - u.round_count
    if coming < u.awaited:
        refuse_if_stuck(s, u)
        refuse(s, "hang: it waits for {0} completions of {2:unit} in this round, and only {1} will come",
               u.awaited, coming, u.index)  # fmt: skip
    if coming > u.awaited:
        hazard(s, "hang: it waits for exactly {0} completions of {2:unit} in this round, and may miss that "
               "count on the way to {1}", u.awaited, coming, u.index)  # fmt: skip
    _see(s, u, u.round_count + u.awaited)
    return u.round_count + u.awaited


@compiled
def poll_count(s: Record, u: Record, want: int, mask: int) -> int:
    """Gives the start of the last run of counts that pass the test."""
    first = start = last = -2
    for count in range(u.seen, total(u) + 1):
        if count & mask == want:
            first = count if first < 0 else first
            start = start if count == last + 1 else count
            last = count
    if first < 0:
        refuse_if_stuck(s, u)
        refuse(s, "hang: the count of {0:unit} since reset goes from {1} to {2}, and never passes this test",
               u.index, u.seen, total(u))  # fmt: skip
    if last < total(u):
        hazard(s, "hang: the count of {0:unit} passes this test at {1}, and the host may miss that on the "
               "way to {2}; test for something that stays true", u.index, last, total(u))  # fmt: skip
    if first < start:
        hazard(s, "race: the count of {0:unit} may pass this test too early, at {1} instead of {2}; poll "
               "for a count between them first, or test a higher bit", u.index, first, start)  # fmt: skip
    _see(s, u, first)
    return start
