"""What the memory mover's registers and commands do."""

import numpy as np

from kohaku_ir.targets.tpu.isa import mover as isa
from kohaku_ir.targets.tpu.sim import ordering
from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.common import note_fault
from kohaku_ir.targets.tpu.sim.jit import check_signals, compiled, hazard, refuse
from kohaku_ir.targets.tpu.sim.state import DONE, LANDED, Record

BURST_COUNTER, PROGRESS = isa.STATUS(bursts=0xFFFF), isa.STATUS(busy=1, done=0xFFFFFF)
"""Masks of the status word."""
_TOO_MANY_INDICES, _NO_SUCH_MODE, _BAD_WIDTH, _MISALIGNED = 1, 4, 5, 6
_ADDRESS_MASK, _LOW = (1 << 40) - 1, (1 << 32) - 1
_REGISTERS = (
    isa.CONTROL,
    isa.HEADER,
    isa.DIMENSION,
    isa.COMMIT,
    isa.BOUND,
    isa.INDICES,
    isa.SEED,
    isa.PATTERN,
)
_CONTROL, _HEADER, _DIMENSION, _COMMIT, _BOUND, _INDICES, _SEED, _PATTERN = (r.code for r in _REGISTERS)
_FIELDS = np.zeros((max(isa.FORMATS) // 8 - _CONTROL // 8 + 1, 5, 3), np.int64)
for _form in isa.FORMATS.values():
    _FIELDS[(_form.code - _CONTROL) // 8, : len(_form.fields)] = [f[:3] for f in _form.fields.values()]


@compiled
def _field(register: int, value: int, position: int) -> int:
    """A register's field, by its position in the format."""
    row = (register - _CONTROL) // 8
    low, width = _FIELDS[row, position, 0], _FIELDS[row, position, 1]
    field = value << (64 - low - width) >> (64 - width)
    return field if _FIELDS[row, position, 2] else field & ((1 << width) - 1)


@compiled
def starts_command(step: Record) -> bool:
    return step.first == _CONTROL and _field(_CONTROL, step.want, 4) != 0


@compiled
def _locate(side: Record, walker: Record) -> None:
    walker.inside = 1
    for axis in range(2):
        if side.extent[axis] and not 0 <= side.start[axis] + walker.position[axis + 1] < side.extent[axis]:
            walker.inside = 0


@compiled
def start_walk(side: Record, walker: Record) -> None:
    walker.address = side.base
    for i in range(isa.DIMENSIONS):
        walker.index[i] = walker.position[i % 3] = 0
    _locate(side, walker)


@compiled
def advance(side: Record, walker: Record) -> bool:
    """Take one step, or stay on the last word and say so."""
    last = side.dims - 1
    if last >= 0 and walker.index[last] + 1 < side.count[last] and not side.axis[last]:
        walker.index[last] += 1
        walker.address += side.stride[last]
        return True
    return _carry(side, walker)


@compiled
def _carry(side: Record, walker: Record) -> bool:
    moving = side.dims - 1
    while moving >= 0 and walker.index[moving] + 1 >= side.count[moving]:
        moving -= 1
    if moving < 0:
        return False
    for dim in range(moving, side.dims):
        change = 1 if dim == moving else -walker.index[dim]
        walker.index[dim] += change
        walker.address += change * side.stride[dim]
        walker.position[side.axis[dim]] += change * side.step[dim]
    _locate(side, walker)
    return True


@compiled
def burst_limit(command: Record) -> int:
    return 1 if not command.bursts else 1 << (command.cap - 1) if command.cap else 128


@compiled
def _random_word(s: Record, c: Record, word: int) -> None:
    """Two blocks of Philox-4x32-10."""
    for half in range(2):
        x0, x1, x2, x3, k0, k1 = word & _LOW, half, 0, 0, c.seed_low, c.seed_high
        for _ in range(10):
            p, q = 0xD2511F53 * x0, 0xCD9E8D57 * x2
            x0, x1, x2, x3 = (q >> 32 & _LOW) ^ x1 ^ k0, q & _LOW, (p >> 32 & _LOW) ^ x3 ^ k1, p & _LOW
            k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
        for i, x in enumerate((x0, x1, x2, x3)):
            s.halves[8 * half + 2 * i], s.halves[8 * half + 2 * i + 1] = x, x >> 16


@compiled
def _gathered(s: Record, u: Record, c: Record, step: int) -> int:
    """The address that a gather reads at that step."""
    row, word = divmod(step, max(c.row_words, 1))
    if row >= c.index_count:
        refuse(s, "the destination has more rows than the {0} indices", c.index_count)
    # The hardware fetches eight indices at a time, and uses each new batch one word late.
    stale = word == 0 and row > 0 and row % 8 == 0
    at = c.index_address // 4 + (row - 8 if stale else row)
    ordering.read_words(s, u, at // 8, 1)
    if stale and s.stale_gather != u.executed:
        s.stale_gather = u.executed
        note_fault(s, st.STALE_GATHER)
    offset = (np.int64(st.int32s_at(s.dram)[at]) * c.pitch) & _LOW
    return c.sides[isa.SOURCE].base + offset + 32 * word


@compiled
def _move(s: Record, u: Record, c: Record) -> int:
    source, destination = s.walkers[isa.SOURCE], s.walkers[isa.DESTINATION]
    start_walk(c.sides[isa.SOURCE], source)
    start_walk(c.sides[isa.DESTINATION], destination)
    unit = c.pattern & ((1 << (8 << c.width)) - 1)
    pattern = unit * (0x01010101 if c.width == 0 else 0x00010001 if c.width == 1 else 1)
    for i in range(16):
        s.halves[i] = pattern >> 16 * (i % 2)
    step = bursts = run = fault = 0
    last, patterns_only, more = -2, c.mode != isa.RANDOM, True
    while more:
        if destination.inside:
            if destination.address % 32:
                fault = _MISALIGNED
                break
            word = (destination.address & _ADDRESS_MASK) >> 5
            ordering.check_range(s, word, 1)
            if c.mode == isa.GATHER or (c.mode == isa.COPY and source.inside):
                address = _gathered(s, u, c, step) if c.mode == isa.GATHER else source.address
                read = (address & _ADDRESS_MASK) >> 5
                ordering.read_words(s, u, read, 1)
                ordering.write_word(s, u, word, st.halves_at(s.dram), 16 * read)
                patterns_only = False
            else:
                if c.mode == isa.RANDOM:
                    _random_word(s, c, word)
                ordering.write_word(s, u, word, s.halves, 0)
            run = run + 1 if word == last + 1 and word % 128 and run < burst_limit(c) else 1
            bursts += run == 1
            last = word
        step += 1
        if step % 65536 == 0:
            check_signals()
        advance(c.sides[isa.SOURCE], source)
        more = advance(c.sides[isa.DESTINATION], destination)
    c.words = step
    # One burst of pattern words is reported done before it is written.
    if bursts:
        s.mover_early = patterns_only and bursts == 1
    return fault


@compiled
def _start(s: Record, u: Record, c: Record) -> None:
    ordering.learn(s, u.clock, s.clock)
    u.executed += 1
    s.mover_busy, s.reads_at_command, c.words = 1, s.reads_made, 0
    if c.mode == 1 or c.mode > isa.FILL:
        s.mover_fault = _NO_SUCH_MODE
    elif c.width == 3:
        s.mover_fault = _BAD_WIDTH
    elif c.mode == isa.GATHER and c.index_count > isa.MAX_INDICES:
        s.mover_fault = _TOO_MANY_INDICES
    elif s.with_data:
        s.mover_fault = _move(s, u, c)
    else:
        destination, s.mover_fault, c.words = c.sides[isa.DESTINATION], 0, 1
        for dim in range(destination.dims):
            c.words = min(c.words * max(destination.count[dim], 1), 1 << 46)
    if s.mover_fault:
        note_fault(s, s.mover_fault)
    else:
        s.mover_done += 1
    u.clock[u.index, DONE] = u.executed
    if not s.mover_early:
        u.clock[u.index, LANDED] = u.written
    s.commands[s.commands_tail % len(s.commands)] = c
    s.commands_tail += 1


@compiled
def write_register(s: Record, u: Record, step: Record) -> None:
    if s.mover_busy:
        hazard(s, "race: the last command may still be running, and this write would change it or be lost; "
               "poll for it first")  # fmt: skip
    c, register, value = s.registers[0], step.first, step.want
    first = _field(register, value, 0)
    second = 0 if register == _PATTERN else _field(register, value, 1)
    if register == _CONTROL:
        c.mode, c.width, c.bursts, c.cap = (
            first,
            second,
            _field(register, value, 2),
            _field(register, value, 3),
        )
        if starts_command(step):
            _start(s, u, c)
    elif register == _HEADER:
        c.sides[first].base, c.sides[first].dims = second, _field(register, value, 2)
        if not 1 <= c.sides[first].dims <= isa.DIMENSIONS:
            refuse(s, "a side must have 1 to {0} dimensions", isa.DIMENSIONS)
    elif register == _DIMENSION:
        s.mover_dimension = value
    elif register == _COMMIT:
        held = s.mover_dimension
        side, dim = c.sides[_field(_DIMENSION, held, 0)], _field(_DIMENSION, held, 1)
        side.count[dim], side.stride[dim] = _field(_DIMENSION, held, 2), _field(_DIMENSION, held, 3)
        side.axis[dim], side.step[dim] = first % 3, second
    elif register == _BOUND:
        c.sides[first].start[second] = _field(register, value, 2)
        c.sides[first].extent[second] = _field(register, value, 3)
    elif register == _INDICES:
        c.index_address, c.index_count = first, second
    elif register == _SEED:
        c.seed_low, c.seed_high = first, second
    elif register == _PATTERN:
        if s.mover_early and first != c.pattern:
            hazard(s, "race: the last command was one burst of pattern words, which is reported done "
                   "early, and would take this pattern; follow it with a command that reads")  # fmt: skip
        c.pattern = first
    else:
        c.pitch, c.row_words = first, second
