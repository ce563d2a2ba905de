"""What every kind of unit does: decode, note tasks and faults, and tally results."""

from typing import Any

import numpy as np

from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.jit import compiled, refuse
from kohaku_ir.targets.tpu.sim.simd import I32, Lanes, lanewise, load, maximum, store, where
from kohaku_ir.targets.tpu.sim.state import Record


@compiled
def _bits(flit: Any, low: int, width: int) -> int:
    part, shift = low >> 6, low & 63
    value = flit[part] >> np.uint64(shift)
    if shift + width > 64:
        value |= flit[part + 1] << np.uint64(64 - shift)
    return int(np.int64(value) & ((1 << width) - 1))


@compiled
def decode(flit: Any, table: Any, values: Any) -> None:
    """Read each `isa.Field` of the table."""
    for i in range(len(table)):
        width = table[i, 1]
        value = _bits(flit, table[i, 0], width)
        if table[i, 4]:
            value |= _bits(flit, table[i, 3], table[i, 4]) << width
        values[i] = value - (table[i, 2] << width if value >> (width - 1) else 0)


@compiled
def note_task(s: Record, u: Record, kind: int, count: int) -> int:
    """Add a task for the timing, and give its place in `u.tasks`."""
    if u.tasks_tail - u.tasks_head == st.TASKS:
        refuse(s, "the round gives this unit more than {0} transfers; split it", st.TASKS)
    place = u.tasks_tail % st.TASKS
    u.tasks_tail += 1
    task = u.tasks[place]
    task.kind, task.count, task.bursts, task.target = kind, count, count, st.MEMORY
    task.delay = task.adds = task.acknowledged = task.dropped = 0
    return place


@compiled
def note_fault(s: Record, code: int) -> None:
    if s.n_notices < st.MAX_NOTICES:
        notice = s.notices[s.n_notices]
        notice.round, notice.unit, notice.pc, notice.code = s.round, s.unit, s.pc, code
        s.n_notices += 1


@compiled
def wrapped(index: int, size: int) -> int:
    return index if 0 <= index < size else index % size


@lanewise
def _tallied(
    saturations: Lanes, flushes: Lanes, nonzero: Lanes, peak: Lanes, exact: Lanes, half: Lanes, over: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    size = half & 0x7FFF
    flushed = ((exact & 0x7F800000) != 0) & (size == 0)
    finite = where(size < 0x7C00, size, 0)
    return saturations + over, flushes + flushed.to(I32), nonzero + (size != 0).to(I32), maximum(peak, finite)


@compiled
def tally(s: Record, exact: Any, half: Any, saturated: Any) -> None:
    """Count sixteen results that were rounded from `exact` to the FP16 `half`."""
    t = s.tally
    counts = _tallied(load(t, 0), load(t, 16), load(t, 32), load(t, 48), exact, half, saturated)
    store(t, 16 * st.SATURATED, counts[0])
    store(t, 16 * st.FLUSHED, counts[1])
    store(t, 16 * st.NONZERO, counts[2])
    store(t, 16 * st.PEAK, counts[3])
