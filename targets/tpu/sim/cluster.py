"""What a matmul cluster's instructions do."""

from kohaku_ir.targets.tpu.isa import cluster as isa
from kohaku_ir.targets.tpu.sim import cluster_math, completions, entries, ordering, sharing, transfers
from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.common import decode, note_task, tally, wrapped
from kohaku_ir.targets.tpu.sim.jit import compiled, hazard, refuse
from kohaku_ir.targets.tpu.sim.simd import load, store
from kohaku_ir.targets.tpu.sim.state import BANK, DELIVERED, Record

_FILL, _GEMM, _DRAIN = isa.FILL.code, isa.GEMM.code, isa.DRAIN.code
_L1_OFFSETS = 1 << 16
"""The offset of a burst in a core's L1 wraps here."""


@compiled
def _bank_start(s: Record, side: int, bank: int) -> int:
    if bank >= s.l1_banks:
        refuse(s, "this machine has no bank {0}", bank)
    return (2 * side + bank) * BANK


@compiled
def _first_word(s: Record, f: Record) -> int:
    if f.addr % 32:
        hazard(s, "address {0:#x} is not a multiple of 32, and would be rounded down", f.addr)
    return f.addr >> 5


@compiled
def _peer(s: Record, f: Record, i: int) -> int:
    node = f.peers >> 8 * i & 255
    index = s.unit_of[node]
    if index < 0 or st.units_at(s.units)[index].kind != st.CLUSTER or index == s.unit:
        refuse(s, "peer ({0},{1}) is not another cluster", node & 15, node >> 4)
    return index


@compiled
def _fetch(s: Record, u: Record, f: Record, bank: int) -> None:
    if u.entries_tail > u.entries_head:
        hazard(s, "race: it fetches for itself while entries from {0:unit} are on their way, and could "
               "swap the operands; await the clusters between private and shared FILLs",
               u.last_leader)  # fmt: skip
    first, size = _first_word(s, f), 4 if f.preq else 8
    ordering.read_words(s, u, first, f.n * size)
    for i in range(f.n):
        word = first + size * i
        s.crossings += word % 128 + size > 128
        if s.with_data:
            entry = bank + wrapped(f.eoff + i, s.bank_entries)
            entries.load_entry(
                s, u, entry, st.halves_at(s.dram), 16 * word, f.sel if f.preq else entries.FP16
            )
    u.last_fetch = u.executed
    task = u.tasks[note_task(s, u, st.FETCH, f.n)]
    task.prequantised = f.preq
    for i in range(isa.MAX_PEERS):
        task.followers[i] = _peer(s, f, i) if i < f.npeer else -1
        if i < f.npeer:
            sharing.share(s, u, f, st.units_at(s.units)[task.followers[i]])


@compiled
def _fill(s: Record, u: Record, f: Record) -> bool:
    if f.n > s.fill_entries:
        refuse(s, "hang: a FILL of more than {0} entries never completes", s.fill_entries)
    leads, backed_up = True, False
    for i in range(f.npeer):
        peer = st.units_at(s.units)[_peer(s, f, i)]
        leads &= u.node < peer.node
        backed_up |= peer.entries_tail - peer.entries_head > st.QUEUED_ENTRIES - s.fill_entries
    if backed_up if leads else u.entries_tail - u.entries_head < f.n:
        return False
    if f.eoff + f.n > s.bank_entries:
        hazard(s, "wrap: eoff + n is {0}, and a bank has {1} entries", f.eoff + f.n, s.bank_entries)
    bank = _bank_start(s, f.sel, f.fbank)
    if u.sweeping and bank + f.eoff < u.sweep_stop[f.sel] and u.sweep_start[f.sel] < bank + f.eoff + f.n:
        hazard(s, "race: it overwrites entries that the last GEMM may still be sweeping; fill the other "
               "bank, or put a GEMM or DRAIN between them")  # fmt: skip
    if u.last_stream > u.clock[u.index, DELIVERED]:
        hazard(s, "race: {0:unit} may still be sending entries to this cluster, and they would mix with "
               "these; await the acknowledgement first", u.last_sender)  # fmt: skip
    u.executed += 1
    if leads:
        _fetch(s, u, f, bank)
    else:
        sharing.receive(s, u, f, bank)
    return True


@compiled
def _add_to_cluster(s: Record, u: Record, f: Record, receiver: Record, count: int) -> int:
    if f.dbuf != isa.TO_ACCUMULATOR or f.op == _GEMM:
        refuse(s, "a cluster can send to another only by a plain DRAIN, into its accumulator (dbuf=2)")
    if f.addr % 64:
        hazard(
            s, "address {0:#x} is not a multiple of 64, so {1:unit} drops the data", f.addr, receiver.index
        )
        return 0
    transfers.begin_adding(s, u, receiver, f.addr // 64, count)
    for tile in range(count if s.with_data else 0):
        transfers.add_sub_tile(
            s, receiver, f.addr // 64 + tile, u.accumulator, 16 * wrapped(tile, s.acc_subtiles)
        )
    return count


@compiled
def _convert(s: Record, u: Record, tile: int, counted: bool) -> None:
    """Leave a sub-tile in `s.halves` as FP16."""
    if s.with_data:
        exact = load(u.accumulator, 16 * wrapped(tile, s.acc_subtiles))
        half, saturated = cluster_math.to_fp16(exact)
        store(s.halves, 0, half)
        if counted:
            tally(s, exact, half, saturated)


@compiled
def _send_to_core(s: Record, u: Record, f: Record, core: Record, task: Record) -> int:
    """Gives the number of bursts that the core keeps."""
    first, kept = _first_word(s, f), 0
    if first >= _L1_OFFSETS:
        hazard(s, "wrap: address {0:#x} is far past the L1 of {1:unit}", f.addr, core.index)
    for start in range(0, task.count, 8):
        word, words = (first + start) % _L1_OFFSETS, min(task.count - start, 8)
        if f.dbuf != isa.TO_CORE_L1 or word + words > s.core_l1_words:
            transfers.drop_burst(s, core)
            task.dropped += kept == 0
            continue
        kept += 1
        for i in range(words):
            _convert(s, u, start + i, True)
            transfers.deliver_word(s, core, u, word + i, s.halves, 0)
    return kept


@compiled
def _send(s: Record, u: Record, f: Record, task: Record) -> None:
    """Send the task's sub-tiles where the instruction says."""
    u.offered += task.count + (task.count + 7) // 8
    if not f.dnode:
        first = _first_word(s, f)
        ordering.check_range(s, first, task.count)
        ordering.begin_writes(s, u)
        edges, passed = st.int64s_at(s.uncounted), 0
        for tile in range(task.count):
            word = first + tile
            if tile % 8 == 0:
                s.bursts += 1
                s.crossings += word % 128 + min(8, task.count - tile) > 128
            while edges[passed] <= 32 * word:
                passed += 1
            _convert(s, u, tile, passed % 2 == 0)
            ordering.write_word(s, u, word, s.halves, 0)
        return
    task.target = s.unit_of[16 * f.dst_y + f.dst_x]
    if task.target < 0 or task.target == u.index:
        refuse(s, "there is no other unit at ({0},{1}) to send to", f.dst_x, f.dst_y)
    receiver = st.units_at(s.units)[task.target]
    transfers.begin(s, u, receiver)
    if receiver.kind == st.CLUSTER:
        # A sub-tile of FP22 takes two words.
        task.adds, u.offered = True, u.offered + task.count + (task.count + 7) // 8
        bursts = (_add_to_cluster(s, u, f, receiver, task.count) + 3) // 4
    else:
        bursts = _send_to_core(s, u, f, receiver, task)
    if f.dflags & isa.ACKNOWLEDGE:
        if 16 * f.dack_y + f.dack_x != s.agent:
            hazard(s, "its acknowledgements go to ({0},{1}), not to the agent", f.dack_x, f.dack_y)
        else:
            task.acknowledged = bursts
            completions.acknowledge(s, u, receiver, bursts)


@compiled
def _destination(f: Record) -> int:
    unit = f.dst_x | f.dst_y << 4 | f.dbuf << 8 | f.dflags << 16 | f.dack_x << 24 | f.dack_y << 28
    return unit + 1 if f.dnode else 0


@compiled
def _use_accumulator(s: Record, u: Record, count: int) -> None:
    if count > s.acc_subtiles:
        hazard(s, "wrap: it takes {0} sub-tiles, and the accumulator has {1}", count, s.acc_subtiles)
    if u.last_add > u.clock[u.index, DELIVERED]:
        hazard(s, "race: {0:unit} may still be adding to this accumulator; await the acknowledgements first",
               u.last_sender)  # fmt: skip
    u.accumulator_used = u.executed


@compiled
def _end_sweep(u: Record) -> None:
    """The last sweep is over once the instruction that is running has completed."""
    if u.sweeping:
        for side in range(2):
            u.bank_freed[u.sweep_start[side] // BANK] = u.executed
    u.sweeping = 0


@compiled
def _gemm(s: Record, u: Record, f: Record) -> None:
    f.gm, f.gn, f.nk = max(f.gm, 1), max(f.gn, 1), max(f.nk, 1)
    tiles = f.gm * f.gn
    a_stop, b_stop = f.aoff + f.gm * f.nk, f.boff + f.gn * f.nk
    if max(a_stop, b_stop) > s.bank_entries:
        hazard(
            s,
            "wrap: an operand reaches entry {0}, and a bank has {1}",
            max(a_stop, b_stop) - 1,
            s.bank_entries,
        )
    _use_accumulator(s, u, tiles)
    emits = f.emit and (f.acc or f.nk > 1)
    if f.emit and not emits:
        hazard(s, "hang: nothing is emitted with acc=0 and nk=1; use a plain DRAIN")
    if emits and u.emitting:
        hazard(s, "the last emitting GEMM's results would go to this one's address; close it first with "
               "a DRAIN that has fuse=1")  # fmt: skip
    a_bank, b_bank = _bank_start(s, isa.SIDE_A, f.abank), _bank_start(s, isa.SIDE_B, f.bbank)
    if max(u.bank_stream[a_bank // BANK], u.bank_stream[b_bank // BANK]) > u.clock[u.index, DELIVERED]:
        hazard(s, "race: {0:unit} may still be sending entries to a bank that it reads; await the "
               "acknowledgement first", u.last_sender)  # fmt: skip
    _end_sweep(u)
    u.sweeping = u.executed
    u.sweep_start[isa.SIDE_A], u.sweep_stop[isa.SIDE_A] = a_bank + f.aoff, a_bank + a_stop
    u.sweep_start[isa.SIDE_B], u.sweep_stop[isa.SIDE_B] = b_bank + f.boff, b_bank + b_stop
    s.macs += 512 * tiles * f.nk
    if s.with_data and cluster_math.sweep(s, u, f, a_bank, b_bank):
        hazard(s, "wrap: with this anchor a term's exponent leaves the range of FP22")
    task = u.tasks[note_task(s, u, st.EMIT if emits else st.SWEEP, tiles)]
    task.depth = f.nk
    if emits:
        u.emitting, u.emit_count, u.emit_address, u.emit_destination = (
            u.executed,
            tiles,
            f.addr,
            _destination(f),
        )
        _send(s, u, f, task)


@compiled
def _drain(s: Record, u: Record, f: Record) -> None:
    if f.dmesh or f.dfin:
        refuse(s, "this machine has no other mesh; keep dmesh and dfin 0")
    if f.fuse:
        if not u.emitting or f.n > u.emit_count:
            emitted = u.emit_count if u.emitting else 0
            refuse(s, "hang: it waits for {0} emitted sub-tiles, and there are {1}", f.n, emitted)
        if f.n < u.emit_count:
            hazard(s, "it waits for only {0} of the {1} emitted sub-tiles", f.n, u.emit_count)
        if f.addr != u.emit_address or _destination(f) != u.emit_destination:
            hazard(s, "its destination differs from the emitting GEMM's ({0:#x}), and would take the "
                   "results not yet sent", u.emit_address)  # fmt: skip
        if u.sweeping == u.emitting:
            _end_sweep(u)
        u.emitting = 0
        note_task(s, u, st.CLOSE, f.n)
    else:
        if u.emitting:
            refuse(
                s, "hang: a plain DRAIN loses the results of an emitting GEMM; close that first with fuse=1"
            )
        _use_accumulator(s, u, f.n)
        _end_sweep(u)
        _send(s, u, f, u.tasks[note_task(s, u, st.SEND, f.n)])
    ordering.end_writes(s, u)


@compiled
def execute(s: Record, u: Record) -> bool:
    """Run `s.flit`, or say that it must wait for another cluster."""
    f = s.cluster_flit[0]
    decode(s.flit, st.CLUSTER_FIELDS, f.fields)
    f.n = max(f.n, 1)
    if f.op == _FILL:
        return _fill(s, u, f)
    u.executed += 1
    if f.op == _GEMM:
        _gemm(s, u, f)
    elif f.op == _DRAIN:
        _drain(s, u, f)
    else:
        note_task(s, u, st.IDLE, 0)
    return True
