"""What a vector core's flits and programs do, and how long the core itself takes over them.

`u.t` is the cycle of the next fetch if memory never makes the core wait. The hazards between
instructions are judged by it, since a wait can only move them apart.
"""

from kohaku_ir.targets.tpu.isa import core as flits
from kohaku_ir.targets.tpu.isa import vector
from kohaku_ir.targets.tpu.sim import core_math, core_memory
from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.common import decode, note_fault, note_task
from kohaku_ir.targets.tpu.sim.core_math import CMPEQ, CMPLT, EXP2, MUL, ONE, RSQRT, alu
from kohaku_ir.targets.tpu.sim.jit import check_signals, compiled, hazard, refuse
from kohaku_ir.targets.tpu.sim.simd import Lanes, lanewise, load, splat, store, where
from kohaku_ir.targets.tpu.sim.state import RESULT, SCALARS, Record

_IMEM, _DESC, _RUN = flits.IMEM.code, flits.DESC_BASE.code, flits.RUN.code
_CVT, _RED, _LD, _ST, _BCAST, _SHUF, _SETVL, _SETMD, _SETI, _LOOP, _BAR, _FILL, _DRAIN, _HALT = sorted(
    form.code for form in vector.FORMATS.values() if form not in vector.ALU_OPERANDS
)
_BAD_TYPE, _VECTOR_IN_CHAIN, _CHAIN_IN_FIRST, _NOT_TREE, _LONG_WALK, _NESTED_LOOP, _BAD_LENGTH, _RAGGED = (
    range(1, 9)
)


@compiled
def _row(source: int, field: int) -> int:
    if source == vector.FROM_V:
        return field
    if source == vector.FROM_S:
        return SCALARS + field
    return RESULT if source == vector.FROM_CHAIN else st.CONSTANTS + field % 4


@compiled
def _fill_row(u: Record, row: int, value: int, chunks: int) -> None:
    for chunk in range(chunks):
        store(u.lanes, 128 * row + 16 * chunk, splat(value))


@compiled
def _set_scalar(u: Record, index: int, value: int, from_data: int) -> None:
    _fill_row(u, SCALARS + index, value, 8)
    u.from_data = u.from_data & ~(1 << index) | from_data << index


@compiled
def _integer(s: Record, u: Record, index: int) -> int:
    if not s.with_data and u.from_data >> index & 1:
        refuse(s, "S{0} comes from the data, so the cycles cannot be estimated; run the program", index)
    return u.lanes[128 * (SCALARS + index)] >> 8 & 0xFFFFFF


@lanewise
def _merged(new: Lanes, old: Lanes, predicate: Lanes, pm: Lanes, length: Lanes) -> Lanes:
    chosen = (pm == vector.ALWAYS) | ((predicate == 0) ^ (pm == vector.WHERE_SET))
    return where(chosen & (length > list(range(16))), new, old)


@compiled
def _write_result(u: Record, vd: int, pr: int, pm: int) -> None:
    for i in range(0, u.length, 16):
        new, old = load(u.lanes, 128 * RESULT + i), load(u.lanes, 128 * vd + i)
        store(u.lanes, 128 * vd + i, _merged(new, old, load(u.predicates, 128 * pr + i), pm, u.length - i))


@compiled
def _wait_for_lanes(u: Record, cycles: int) -> None:
    u.t = max(u.t + 3, u.idle) + cycles
    u.unsettled = 0


@compiled
def _check_chain(s: Record, u: Record, pc: int, depth: int) -> int:
    same = True
    for stage in range(1, depth):
        w = u.program[(pc + stage) % s.core_program_words]
        if w.op > RSQRT:
            refuse(s, "word {0} of the chain is not an ALU instruction", stage)
        if w.sa == vector.FROM_V or w.sb == vector.FROM_V or w.sc == vector.FROM_V:
            return _VECTOR_IN_CHAIN
        same &= w.bits == u.program[(u.chain_pc + stage) % s.core_program_words].bits
    gap = 8 if depth == 2 else 32
    if not same and u.t < u.chain_end + gap:
        hazard(s, "race: it replaces the stages of a chain that is still running; leave {0} cycles of "
               "other instructions, or a SETMD, between them", gap)  # fmt: skip
    return 0


@compiled
def _arithmetic(s: Record, u: Record, pc: int, depth: int, chunks: int) -> int:
    """An ALU instruction of `depth` words. Like the functions below, it gives a fault number or 0."""
    w, last = u.program[pc], u.program[(pc + depth - 1) % s.core_program_words if depth > 1 else pc]
    if w.sa == vector.FROM_CHAIN or w.sb == vector.FROM_CHAIN or w.sc == vector.FROM_CHAIN:
        return _CHAIN_IN_FIRST
    if u.mode == vector.TREE:
        hazard(s, "an ALU instruction cannot run in TREE mode; SETMD FLAT first")
    if depth > 1 and _check_chain(s, u, pc, depth):
        return _VECTOR_IN_CHAIN
    if u.unsettled & ((w.sa == 0) << w.va | (w.sb == 0) << w.vb | (w.sc == 0) << w.vc):
        hazard(s, "stale read: nothing waits for the result of a D4 chain of more than 112 elements; "
               "put a SETMD between them")  # fmt: skip
    first = max(u.t + 4 * depth, u.ready[w.va], u.ready[w.vb], u.ready[w.vc], u.ready[last.vd])
    end = first + chunks * depth - 1
    compares = CMPLT <= last.op <= CMPEQ
    if compares:
        u.predicate_ready[last.pr], u.predicate_whole[last.pr] = first + 1 + 15 * depth, end + 3 + 15 * depth
    elif last.pm and first < u.predicate_ready[last.pr]:
        hazard(s, "stale read: the compare that sets P{0} is {1} cycles short of finishing; put other "
               "instructions between them", last.pr, u.predicate_ready[last.pr] - first)  # fmt: skip
    elif chunks * depth == 32:
        u.unsettled |= 1 << last.vd
    else:
        u.ready[last.vd] = end + 3 + 15 * depth
    u.t, u.idle, u.last_pr, u.last_pm = end + 2, end + 79, last.pr, last.pm
    if depth > 1:
        u.chain_pc, u.chain_end = pc, u.t
    if s.with_data:
        direct = depth == 1 and not compares and last.pm == vector.ALWAYS and u.length % 16 == 0
        for stage in range(depth):
            w = u.program[(pc + stage) % s.core_program_words if stage else pc]
            out = w.vd if direct else RESULT
            alu(u, w.op, out, _row(w.sa, w.va), _row(w.sb, w.vb), _row(w.sc, w.vc), u.length)
        if compares:
            for i in range(u.length):
                u.predicates[128 * last.pr + i] = u.lanes[128 * RESULT + i]
        elif not direct:
            _write_result(u, last.vd, last.pr, last.pm)
    return 0


@compiled
def _reduction(s: Record, u: Record, w: Record) -> int:
    kind, value = w.vc % 8, 0
    if kind >= vector.RED_ANY:
        if u.t + 3 < u.predicate_whole[u.last_pr]:
            hazard(
                s,
                "stale read: the compare that sets P{0} has not finished; put a SETMD between them",
                u.last_pr,
            )
        true = 0
        for i in range(u.length):
            true += u.predicates[128 * u.last_pr + i] != 0
        value = ONE if (true > 0 if kind == vector.RED_ANY else true == u.length) else 0
        u.t += 4
    elif u.length % 16:
        return _RAGGED
    elif u.mode != vector.TREE:
        return _NOT_TREE
    else:
        groups = u.length // (16 if kind <= vector.RED_MIN else 8)
        u.t += 145 + groups
        u.idle = u.t + 16
        if s.with_data:
            if kind <= vector.RED_MIN:
                for i in range(0, u.length, 16):
                    store(u.lanes, 128 * RESULT + i, load(u.lanes, 128 * w.va + i))
            else:
                alu(u, EXP2 if kind == vector.RED_EXPSUM else MUL, RESULT, w.va, w.vb, w.vb, u.length)
            if kind == vector.RED_EXPSUM:
                _write_result(u, w.vb, w.pr, u.last_pm)
            value = core_math.reduce(u, kind, groups)
    _set_scalar(u, w.vd, value, 1)
    u.last_pr = w.pr
    return 0


@compiled
def _rotate(s: Record, u: Record, vd: int, va: int, by: int, chunks: int) -> None:
    # Each chunk is laid out twice in a row, so that one load rotates it.
    for chunk in range(chunks):
        lanes = load(u.lanes, 128 * va + 16 * chunk)
        store(s.scratch, 32 * chunk, lanes)
        store(s.scratch, 32 * chunk + 16, lanes)
    for chunk in range(chunks):
        store(u.lanes, 128 * vd + 16 * chunk, load(s.scratch, 32 * chunk + by))


@compiled
def _move(s: Record, u: Record, w: Record, chunks: int) -> int:
    """The instructions that wait for the lanes and then take whole chunks."""
    if w.op <= _ST and w.type != vector.FP16 and w.type != vector.FP32:
        return _BAD_TYPE
    if w.op == _BCAST and w.sa != vector.FROM_S:
        _wait_for_lanes(u, 5)
        _set_scalar(u, w.vd, u.lanes[128 * w.va], 1)
        return 0
    wide = w.type == vector.FP32
    _wait_for_lanes(u, 2 + chunks * (4 + 4 * wide if w.op == _LD else 3 + wide if w.op == _ST else 3))
    if w.op == _CVT and not wide:
        refuse(s, "stale read: the hardware's CVT to FP16 is broken; round with ST and LD")
    if not s.with_data:
        return 0
    if w.op == _LD:
        core_memory.load_register(s, u, w, chunks)
    elif w.op == _ST:
        core_memory.store_register(s, u, w, chunks)
    elif w.op == _BCAST:
        _fill_row(u, w.vd, u.lanes[128 * (SCALARS + w.va)], chunks)
    else:
        _rotate(s, u, w.vd, w.va, _integer(s, u, w.vb) % 16 if w.op == _SHUF else 0, chunks)
    return 0


@compiled
def _control(s: Record, u: Record, w: Record, following: Record) -> int:
    if w.op == _SETVL:
        length = _integer(s, u, w.va)
        if not 1 <= length <= 128:
            return _BAD_LENGTH
        u.length = length
        u.t += 4
    elif w.op == _SETMD:
        _wait_for_lanes(u, 1)
        u.mode = w.va % 4
    elif w.op == _SETI:
        if w.sa == vector.FROM_K:
            _fill_row(u, st.CONSTANTS + 3, following.value << 8, 8)
        else:
            _set_scalar(u, w.vd, following.value << 8, 0)
        u.t += 6
    elif w.op == _BAR:
        u.t += 5
        core_memory.note_wait(s, u, st.BARRIER, 0)
    else:
        count = core_memory.walk_length(u, w.desc)
        if count > s.walk_words:
            return _LONG_WALK
        if w.op == _FILL:
            core_memory.fill(s, u, w, count)
        else:
            core_memory.drain(s, u, w, count)
    return 0


@compiled
def _interpret(s: Record, u: Record, pc: int) -> int:
    size = s.core_program_words
    loop_start = loop_stop = trips = laps = 0
    while True:
        if pc >= size:
            if laps:
                refuse(s, "hang: the program has no HALT")
            hazard(s, "wrap: the program runs past the last of the {0} words; end it with HALT", size)
            pc, loop_start, loop_stop, laps = pc % size, loop_start - size, loop_stop - size, 1
        s.pc, w = pc, u.program[pc]
        if not u.loaded[pc]:
            hazard(s, "it runs into a word that no IMEM flit has written; end the program with HALT")
        s.vector_instructions += 1
        chunks, words, fault = (u.length + 15) >> 4, 1, 0
        if w.op <= RSQRT:
            words = 2 if u.mode == vector.D2 else 4 if u.mode == vector.D4 else 1
            fault = _arithmetic(s, u, pc, words, chunks)
        elif w.op == _RED:
            fault = _reduction(s, u, w)
        elif w.op <= _SHUF:
            fault = _move(s, u, w, chunks)
        elif w.op == _HALT:
            return 0
        elif w.op == _LOOP:
            if trips:
                return _NESTED_LOOP
            if w.vb == 0:
                refuse(s, "a LOOP must have 1 to 15 words")
            loop_start, loop_stop, trips = pc + 1, pc + 1 + w.vb, max(_integer(s, u, w.va), 1)
            u.t += 4
        else:
            words = 2 if w.op == _SETI else 1
            fault = _control(s, u, w, u.program[pc + 1 if pc + 1 < size else 0])
        if fault:
            return fault
        pc += words
        if trips and pc >= loop_stop:
            trips -= 1
            pc = loop_start if trips else pc
            if trips % 1024 == 1023:
                check_signals()


@compiled
def _run(s: Record, u: Record, pc: int) -> None:
    u.t = u.noted = -1
    u.idle = u.unsettled = 0
    u.chain_end = -64
    for i in range(16):
        u.ready[i] = u.predicate_ready[i % 4] = u.predicate_whole[i % 4] = 0
    fault = u.pending_fault if u.pending_fault else _interpret(s, u, pc)
    if fault:
        note_fault(s, fault)
    u.pending_fault, s.pc = 0, -1
    u.t = max(u.t + 4, u.idle)
    core_memory.note_wait(s, u, st.HALT, 0)


@compiled
def execute(s: Record, u: Record) -> None:
    f = s.core_flit[0]
    decode(s.flit, st.CORE_FIELDS, f.fields)
    u.executed += 1
    if (f.op == _RUN or f.op == _IMEM) and f.pc >= s.core_program_words:
        refuse(s, "this machine's programs have only {0} words", s.core_program_words)
    if f.op == _RUN:
        _run(s, u, f.pc)
        return
    note_task(s, u, st.IDLE, 0)
    if f.op == _IMEM:
        decode(s.flit, st.WORD_FIELDS, u.program[f.pc].fields)
        u.loaded[f.pc] = 1
    elif f.op == _DESC:
        if f.desc >= s.core_descriptors:
            refuse(s, "this machine's cores have only {0} descriptors", s.core_descriptors)
        if f.field == 0:
            u.bases[f.desc] = f.base
        elif f.field <= flits.DIMENSIONS:
            u.strides[f.desc, f.field - 1], u.bounds[f.desc, f.field - 1] = f.stride, max(f.bound, 1)
            core_memory.walk(u, f.desc, u.first_steps[f.desc], 16)
        else:
            hazard(s, "a descriptor has no field {0}", f.field)
