"""What a unit sends straight to another: into a core's L1, or a cluster's L1 or accumulator."""

from typing import Any

import numpy as np

from kohaku_ir.targets.tpu.isa import cluster as isa
from kohaku_ir.targets.tpu.sim import cluster_math, entries
from kohaku_ir.targets.tpu.sim.common import wrapped
from kohaku_ir.targets.tpu.sim.jit import compiled, hazard, refuse
from kohaku_ir.targets.tpu.sim.simd import load, store
from kohaku_ir.targets.tpu.sim.state import BANK, DELIVERED, DONE, Record

L1_OVERRUN = 9
"""A vector core's fault for a burst that it had to drop."""


@compiled
def begin(s: Record, u: Record, receiver: Record) -> None:
    if receiver.last_sender != u.index and receiver.transfers > u.clock[receiver.index, DELIVERED]:
        hazard(s, "race: {0:unit} may still be receiving from {1:unit}, and takes one sender at a time; "
               "await its acknowledgements first", receiver.index, receiver.last_sender)  # fmt: skip
    receiver.transfers += 1
    receiver.last_sender = u.index


@compiled
def drop_burst(s: Record, core: Record) -> None:
    hazard(s, "{0:unit} drops bursts that are not for buffer 0 or pass the end of its L1", core.index)
    core.pending_fault = L1_OVERRUN


@compiled
def deliver_word(s: Record, core: Record, u: Record, word: int, source: Any, start: int) -> None:
    """Unit `u` writes a word of a core's L1."""
    if max(core.l1_used[word], core.fp32_stored) > u.clock[core.index, DONE]:
        if core.l1_used[word] > u.clock[core.index, DONE]:
            hazard(s, "race: it writes L1 word {0} of {1:unit}, whose RUN may still be using it; "
                   "await that core first", word, core.index)  # fmt: skip
        hazard(s, "race: it writes the L1 of {0:unit}, whose RUN may still be storing FP32; "
               "await that core first", core.index)  # fmt: skip
    core.l1_transfer[word] = core.transfers
    if s.with_data:
        store(core.l1, 16 * word, load(source, start))


@compiled
def begin_adding(s: Record, u: Record, receiver: Record, first: int, count: int) -> None:
    """Unit `u` is about to add to `count` of a cluster's sub-tiles."""
    if first + count > s.acc_subtiles:
        hazard(s, "wrap: it passes the end of the accumulator of {0:unit}", receiver.index)
    if receiver.accumulator_used > u.clock[receiver.index, DONE]:
        hazard(s, "race: {0:unit} may still be using its accumulator; await it first", receiver.index)
    receiver.last_add, receiver.extreme = receiver.transfers, max(receiver.extreme, first + count)


@compiled
def add_sub_tile(s: Record, receiver: Record, tile: int, source: Any, start: int) -> None:
    at = 16 * wrapped(tile, s.acc_subtiles)
    store(receiver.accumulator, at, cluster_math.add(load(receiver.accumulator, at), load(source, start)))


@compiled
def _gather(s: Record, core: Record, first: int, words: int) -> None:
    """Bring words of a core's L1 together in `s.packed`, since they may wrap."""
    for word in range(words):
        store(s.packed, 16 * word, load(core.l1, 16 * wrapped(first + word, s.core_l1_words)))


@compiled
def _add_words(s: Record, core: Record, receiver: Record, source: int, first: int, count: int) -> None:
    if first % 2 or count % 2:
        refuse(s, "an accumulator takes two words for each sub-tile; make the first word and the count even")
    begin_adding(s, core, receiver, first // 2, count // 2)
    for tile in range(count // 2 if s.with_data else 0):
        _gather(s, core, source + 2 * tile, 2)
        for element in range(16):
            at, shift = divmod(22 * element, 16)
            bits = (
                np.int64(s.packed[at]) | np.int64(s.packed[at + 1]) << 16 | np.int64(s.packed[at + 2]) << 32
            )
            s.scratch[element] = cluster_math.from_fp22(int(bits >> shift))
        add_sub_tile(s, receiver, first // 2 + tile, s.scratch, 0)


@compiled
def _store_entries(
    s: Record, core: Record, receiver: Record, side: int, source: int, first: int, count: int
) -> None:
    if first % 4 or count % 4:
        refuse(s, "a cluster's L1 takes four words for each entry; make the first word and the count "
               "multiples of 4")  # fmt: skip
    known = core.clock[receiver.index, DONE]
    waiting = receiver.queue_head < receiver.queue_tail or receiver.entries_head < receiver.entries_tail
    if waiting or max(receiver.last_fetch, receiver.last_receive) > known:
        hazard(s, "race: a FILL of {0:unit} may still be running, and would mix its entries with these; "
               "await it first", receiver.index)  # fmt: skip
    receiver.last_stream = receiver.transfers
    for i in range(count // 4):
        number, offset = divmod(first // 4 + i, s.bank_entries)
        if number >= s.l1_banks:
            refuse(s, "it passes the end of the L1 of {0:unit}", receiver.index)
        bank = 2 * side + number
        entry = bank * BANK + offset
        swept = receiver.sweeping and receiver.sweep_start[side] <= entry < receiver.sweep_stop[side]
        if swept or receiver.bank_freed[bank] > known:
            hazard(s, "race: it overwrites entries that a GEMM of {0:unit} may still be sweeping; send to "
                   "the other bank, or await a later GEMM or DRAIN", receiver.index)  # fmt: skip
        receiver.bank_stream[bank] = receiver.transfers
        if s.with_data:
            _gather(s, core, source + 4 * i, 4)
            entries.load_entry(s, receiver, entry, s.packed, 0, side)


@compiled
def core_to_cluster(
    s: Record, core: Record, receiver: Record, buffer: int, source: int, first: int, count: int
) -> None:
    """`count` words go from `source` on in the core's L1 to `first` on in the cluster's buffer."""
    if buffer == isa.TO_ACCUMULATOR:
        _add_words(s, core, receiver, source, first, count)
    elif buffer in (isa.SIDE_A, isa.SIDE_B):
        _store_entries(s, core, receiver, buffer, source, first, count)
    else:
        refuse(s, "a cluster has buffers 0 and 1, its sides, and 2, its accumulator, but not {0}", buffer)
