"""The simulated machine as numpy records, which Python and compiled code both read by field name.

Stores are sized for the largest machine that can be simulated. The memory behind them is mapped
lazily, so only what a program touches costs anything.
"""

import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np

from kohaku_ir.machine.ports import WRITE_SLOTS
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.tpu.isa import Field, cluster, core, mover, vector
from kohaku_ir.targets.tpu.sim.jit import viewer

Record = Any
"""A numpy record, passed by reference."""

MAX_UNITS = 256
LIMITS = {
    "l1_banks": 2,
    "bank_entries": 2048,
    "fill_entries": 2048,
    "acc_subtiles": 65536,
    "core_l1_words": 8192,
    "core_program_words": 512,
    "core_registers": 16,
    "core_descriptors": 8,
    "walk_words": 8192,
    "staging_slots": 4096,
    "cluster_fence_words": 1 << 20,
    "core_fence_words": 1 << 20,
    "dram_latency": 10_000,
    "dram_bytes": 1 << 36,
    "core_burst_words": 128,
    "reads_in_flight": 64,
    "writes_in_flight": WRITE_SLOTS,
}
"""The fields of a `Machine` that the state copies, each with its greatest value."""

# Lengths of rings.
QUEUED_FLITS, QUEUED_KICKS, QUEUED_ENTRIES = 8192, 512, 4096
FENCE_MARKS, HISTORY, TASKS, READS = 256, 1024, 1 << 18, 1 << 22
MAX_STEPS, MAX_NOTICES = 1024, 64
BANK = LIMITS["bank_entries"]
"""The distance between banks in a cluster's `entries`."""

ENTRY_QUEUE = 128
"""The entries that can wait at a cluster before they block the way for its instructions."""
OUTGOING_FLITS = 514
"""The flits that can wait to leave a unit, or the units at x = 2."""

CLUSTER, CORE, MOVER = range(3)
"""Kinds of unit."""
DONE, SENT, LANDED, DELIVERED = range(4)
"""The columns of a clock; see `ordering`."""
IDLE, FETCH, RECEIVE, SWEEP, EMIT, SEND, CLOSE, READ, STORE, BARRIER, HALT = range(11)
"""Kinds of task; see `TASK`."""
SATURATED, FLUSHED, NONZERO, PEAK, MACS = range(5)
"""A round's `results`. All but the last are also the rows of the `tally`, which counts by lane."""
MEMORY = -1
"""The `target` of results that go to DRAM."""


def record(scalars: str = "", **arrays: tuple[Any, ...]) -> np.dtype:
    """A record of arrays, each given as (dtype, *shape), and of int64 scalars."""
    fields: list[Any] = [(name, kind, tuple(shape)) for name, (kind, *shape) in arrays.items()]
    fields += [(name, np.int64) for name in scalars.split()]
    packed = np.dtype(fields)
    if packed.itemsize < mmap.PAGESIZE:
        return packed
    # In an array of large records, keep the stores at the start of each on cache lines.
    return np.dtype([*fields, ("padding", np.uint8, -packed.itemsize % 64 + 64)])


def _decoded(fields: Mapping[str, Field]) -> tuple[np.dtype, np.ndarray]:
    """A record of these, and the table from which `common.decode` fills their alias, `fields`."""
    layout: Any = {name: (np.int64, 8 * i) for i, name in enumerate(fields)}
    layout["fields"] = ((np.int64, len(fields)), 0)
    return np.dtype(layout), np.array([*fields.values()])


_OPCODE = {"op": cluster.FLIT_OPCODE}
CLUSTER_FLIT, CLUSTER_FIELDS = _decoded(
    {**_OPCODE, **cluster.FILL.fields, **cluster.GEMM.fields, **cluster.DRAIN.fields}
)
CORE_FLIT, CORE_FIELDS = _decoded(
    {**_OPCODE, **core.IMEM.fields, **core.DESC_BASE.fields, **core.DESC_DIM.fields}
)
WORD, WORD_FIELDS = _decoded(
    {"op": vector.OPCODE, "bits": Field(0, 32), **vector.IMMEDIATE.fields, **vector.GENERAL_FIELDS}
    | {**vector.LD.fields, **vector.DRAIN.fields}
)

STEP = record("kind unit first count want mask")
"""SEED has `count`; KICK `unit`, `first`, `count`; AWAIT `unit`, `count`; WRITE the offset in `first`
and the value in `want`; POLL_MOVER `want`, `mask`; POLL_COUNT `unit`, and `want` and `mask` over its count;
BEGIN the number of staged flits in `count`. For the timing, `dispatch` leaves in the `count` of an await
or a poll the completions or bursts since reset that end it."""

TASK = record(
    "kind delay count bursts depth target adds acknowledged dropped prequantised", followers=(np.int64, 3)
)
"""What the timing needs to know of an instruction.

A cluster has one task for each: IDLE, FETCH or RECEIVE `count` entries, SWEEP or EMIT `count` sub-tiles
`depth` times, SEND them to `target`, or CLOSE an emit. A core has IDLE for each flit but a RUN,
which is any number of READ, STORE and BARRIER and then a HALT, each after `delay` cycles of computing.
A READ or STORE moves its `count` words in `bursts` parts.
Of the bursts sent to a unit, `acknowledged` are acknowledged after the first `dropped`; `adds` says that
they go to its accumulator.
"""

QUEUED = record("round slot kick", flit=(np.uint64, 4))
ENTRY = record("index side prequantised count leader", halves=(np.uint16, 128))
"""An entry on its way from a leader to a follower, as it was in memory."""
RECEIPT = record("acknowledged transfers")
"""A receiver's totals once it has acknowledged the whole of a transfer."""
READ_NODE = record("unit instruction earlier successor")
NOTICE = record("round unit pc code")
STALE_GATHER = -1
"""The `code` of a notice that is not a fault number."""

SIDE = record(
    "base dims",
    count=(np.int64, 8),
    stride=(np.int64, 8),
    axis=(np.int64, 8),
    step=(np.int64, 8),
    start=(np.int64, 2),
    extent=(np.int64, 2),
)
COMMAND = record(
    "mode width bursts cap index_address index_count seed_low seed_high pattern pitch row_words words",
    sides=(SIDE, 2),
)
"""The mover's registers, and in `words` the number of steps that its loops took."""
WALKER = record("address inside", index=(np.int64, mover.DIMENSIONS), position=(np.int64, 3))

SCALARS, CONSTANTS, RESULT, LEFT, RIGHT, ROWS = 16, 32, 36, 37, 38, 39
"""Rows of a core's `lanes`, after the vector registers. A scalar fills its row; RESULT on are scratch."""

_UNIT_SCALARS = """
    kind index node port fence_words
    queue_head queue_tail kicks_queued kicks_made executed tasks_head tasks_tail
    acknowledged seen round_count unseen awaited rested_at receipts_head receipts_tail
    written marks_head marks_tail transfers last_sender
"""
_CLUSTER_SCALARS = """
    sweeping emitting emit_count emit_address emit_destination accumulator_used extreme
    entries_head entries_tail last_fetch last_receive last_leader last_add last_stream
    received offered first_stall lagging lag lag_leader
"""
_CORE_SCALARS = """
    length mode last_pr last_pm pending_fault from_data fp32_stored fills filling fill_end
    t noted idle chain_pc chain_end unsettled last_long_read
"""
UNIT = record(
    _UNIT_SCALARS + _CLUSTER_SCALARS + _CORE_SCALARS,
    # A cluster. Entries are indexed by side, bank and position; `entries` has their form.
    accumulator=(np.int32, LIMITS["acc_subtiles"] * 16),
    entries=(np.int32, 4 * LIMITS["bank_entries"] * 64),
    exponents=(np.int32, 4 * LIMITS["bank_entries"] * 4),
    # A core. Registers hold E8M15 values as float32 bits, and so do predicates.
    lanes=(np.int32, ROWS * 128),
    predicates=(np.int32, 4 * 128),
    l1=(np.uint16, LIMITS["core_l1_words"] * 16),
    program=(WORD, LIMITS["core_program_words"]),
    loaded=(np.int64, LIMITS["core_program_words"]),
    bases=(np.int64, 8),
    strides=(np.int64, 8, 4),
    bounds=(np.int64, 8, 4),
    first_steps=(np.int64, 8, 16),
    ready=(np.int64, 16),
    predicate_ready=(np.int64, 4),
    predicate_whole=(np.int64, 4),
    # By L1 word: the last RUN that used it, and the last FILL and transfer that wrote it.
    l1_used=(np.int64, LIMITS["core_l1_words"]),
    l1_fill=(np.int64, LIMITS["core_l1_words"]),
    l1_transfer=(np.int64, LIMITS["core_l1_words"]),
    # By side: the entries that the last sweep reads.
    sweep_start=(np.int64, 2),
    sweep_stop=(np.int64, 2),
    # By side and bank: the instruction that ended its last sweep, and the last transfer into it.
    bank_freed=(np.int64, 4),
    bank_stream=(np.int64, 4),
    # After each recent instruction: the entries received from leaders, and the flits offered to the mesh.
    past_received=(np.int64, HISTORY),
    past_offered=(np.int64, HISTORY),
    arriving=(ENTRY, QUEUED_ENTRIES),
    queue=(QUEUED, QUEUED_FLITS),
    tasks=(TASK, TASKS),
    clock=(np.int64, MAX_UNITS, 4),
    # The clock after each recent instruction, and the sender's DONE for each receipt, `n_units` rows apiece.
    past_clocks=(np.int64, HISTORY * MAX_UNITS, 4),
    receipts=(RECEIPT, HISTORY),
    receipt_done=(np.int64, HISTORY * MAX_UNITS),
    leader_clock=(np.int64, MAX_UNITS, 4),
    kick_clocks=(np.int64, QUEUED_KICKS, MAX_UNITS, 4),
    mark_written=(np.int64, FENCE_MARKS),
    mark_sent=(np.int64, FENCE_MARKS, MAX_UNITS),
)

STATE = record(
    " ".join(LIMITS)
    + """
    strict with_data n_units agent units dram last_writes last_reads reads timing
    uncounted contested
    round n_steps step staged seeded credits most_unfinished sending_to unit slot pc flit_round
    reads_made reads_retired reads_at_command
    instructions vector_instructions host_waits macs crossings bursts n_notices
    mover_busy mover_done mover_fault mover_dimension mover_early stale_gather commands_head commands_tail
    """,
    tally=(np.int32, 4 * 16),
    scratch=(np.int32, 256),
    dots=(np.int32, 256 * 16),
    columns=(np.int64, 256),
    halves=(np.uint16, 128),
    packed=(np.uint16, 64),
    results=(np.int64, 5),
    problem=(np.int64, 8),
    unit_of=(np.int64, 256),
    steps=(STEP, MAX_STEPS),
    staging=(np.uint64, LIMITS["staging_slots"], 4),
    flit=(np.uint64, 4),
    cluster_flit=(CLUSTER_FLIT, 1),
    core_flit=(CORE_FLIT, 1),
    walk=(np.int64, LIMITS["walk_words"]),
    clock=(np.int64, MAX_UNITS, 4),
    notices=(NOTICE, MAX_NOTICES),
    registers=(COMMAND, 1),
    commands=(COMMAND, 2 * MAX_STEPS),
    walkers=(WALKER, 2),
)
"""`units`, `dram`, `last_writes`, `last_reads`, `reads`, `timing` and `uncounted` are addresses. `unit`,
`slot`, `flit` and `pc` say what is running, for messages."""

state_at, units_at, reads_at = viewer(STATE), viewer(UNIT), viewer(READ_NODE)
halves_at, int32s_at, int64s_at = map(viewer, (np.uint16, np.int32, np.int64))


def lazy_zeros(dtype: Any, count: int) -> np.ndarray:
    """An array of zeros whose pages take memory only once they are written."""
    size = np.dtype(dtype).itemsize * count
    try:
        if hasattr(mmap, "MAP_PRIVATE"):
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
        else:
            pages = mmap.mmap(-1, size)
    except OSError as error:
        raise KohakuError(
            f"the simulator cannot reserve {size >> 20} MB of address space ({error.strerror}); "
            "raise the limit on virtual memory, or give the machine fewer dram_bytes"
        ) from error
    return np.frombuffer(pages, dtype)
