"""The mover: its loops gather words into bursts, and its reads and writes share one request slot."""

from kohaku_ir.targets.tpu.isa import mover as isa
from kohaku_ir.targets.tpu.sim.jit import check_signals, compiled
from kohaku_ir.targets.tpu.sim.mover import advance, burst_limit, start_walk
from kohaku_ir.targets.tpu.sim.state import Record
from kohaku_ir.targets.tpu.sim.timing import model
from kohaku_ir.targets.tpu.sim.timing.model import NEVER, RING

_WORDS_IN_FLIGHT, _WAITING_WRITES, _PAGE_WORDS = 512, 128, 128


@compiled
def start_command(s: Record, t: Record) -> None:
    m, c = t.mover[0], s.commands[s.commands_head % len(s.commands)]
    m.running, m.started, m.clock, m.produced = 1, t.now, t.now, 0
    m.write_due = t.now
    if c.mode == isa.GATHER:
        m.clock += (18 + s.dram_latency) * ((c.index_count + 7) // 8)
    for side in range(2):
        start_walk(c.sides[side], m.walkers[side])
    model.wake(t, s.n_units - 1, t.now)


@compiled
def _close_read(m: Record) -> None:
    if m.open_read:
        burst = m.reads[m.reads_tail % RING]
        burst.words, burst.closed = m.open_read, m.clock
        m.reads_tail, m.open_read = m.reads_tail + 1, 0


@compiled
def _close_write(m: Record) -> None:
    if m.open_write:
        burst = m.writes[m.writes_tail % RING]
        burst.words, burst.closed, burst.needs = m.open_write, m.clock, m.read_count if m.write_kind else 0
        m.writes_tail, m.open_write = m.writes_tail + 1, 0


@compiled
def _produce(m: Record, c: Record, now: int) -> None:
    """Run the loops until they must pause. `m.clock` is their own time, which may be ahead."""
    source, destination = m.walkers[isa.SOURCE], m.walkers[isa.DESTINATION]
    gathers, limit = c.mode == isa.GATHER, 1 if c.mode == isa.RANDOM else burst_limit(c)
    m.clock = max(m.clock, now)
    while m.produced < c.words:
        if m.outstanding >= _WORDS_IN_FLIGHT or m.writes_tail - m.writes_head >= _WAITING_WRITES:
            oldest = m.writes[m.writes_head % RING]
            if m.writes_head == m.writes_tail or oldest.needs > m.read_count - m.open_read:
                _close_read(m)
            return
        if destination.inside:
            reads = gathers or (c.mode == isa.COPY and source.inside != 0)
            word = destination.address >> 5
            if (
                word != m.write_last + 1
                or word % _PAGE_WORDS == 0
                or m.open_write == limit
                or reads != m.write_kind
            ):
                _close_write(m)
            m.open_write, m.write_last, m.write_kind = m.open_write + 1, word, reads
            # Where a gather's rows lie depends on data, so each counts as a run from the start of a page.
            word = m.produced % max(c.row_words, 1) if gathers else source.address >> 5
            if not reads or word != m.read_last + 1 or word % _PAGE_WORDS == 0:
                _close_read(m)
            # The word that a gather takes from a stale index lies in another row.
            stale = gathers and word == 0 and m.produced > 0 and m.produced // max(c.row_words, 1) % 8 == 0
            m.read_last = -2 if stale else word
            m.open_read, m.read_count, m.outstanding = (
                m.open_read + reads,
                m.read_count + reads,
                m.outstanding + reads,
            )
        else:
            # A skipped word ends the burst, even if the next word written follows on.
            _close_write(m)
        m.produced += 1
        if m.produced % 65536 == 0:
            check_signals()
        m.clock += 5 if gathers else 1
        advance(c.sides[isa.SOURCE], source)
        advance(c.sides[isa.DESTINATION], destination)
    _close_read(m)
    _close_write(m)


@compiled
def _start_read(s: Record, t: Record, m: Record) -> None:
    words = m.reads[m.reads_head % RING].words
    m.reads_head, m.holding = m.reads_head + 1, 0
    m.read_due = t.now + 16 + s.dram_latency + words + model.wait_to_read(s, t, words)
    for word in range(words):
        m.fetched += 1
        m.arrivals[m.fetched % RING] = m.read_due - words + word + 1


@compiled
def _write_ready(m: Record) -> int:
    burst = m.writes[m.writes_head % RING]
    if m.writes_head == m.writes_tail or burst.needs > m.fetched:
        return NEVER
    return max(burst.closed, m.write_due, m.arrivals[burst.needs % RING] if burst.needs else 0)


@compiled
def advance_mover(s: Record, t: Record) -> None:
    m, c, index = t.mover[0], s.commands[s.commands_head % len(s.commands)], s.n_units - 1
    t.wake[index] = NEVER
    if not m.running:
        return
    if m.write_due <= t.now:
        m.outstanding, m.writing = m.outstanding - m.writing, 0
    _produce(m, c, t.now)
    if m.holding and m.read_due <= t.now:
        _start_read(s, t, m)
    if not m.holding and _write_ready(m) <= t.now:
        burst = m.writes[m.writes_head % RING]
        m.writes_head, m.writing = m.writes_head + 1, burst.words if burst.needs else 0
        m.write_due = (
            t.now + (92 if c.mode == isa.RANDOM else 6 + burst.words) + model.wait_to_write(s, t, burst.words)
        )
    due = NEVER
    if not m.holding and m.reads_head < m.reads_tail:
        due = m.reads[m.reads_head % RING].closed
        if due <= t.now:
            m.holding = 1
    due = max(m.read_due, t.now) if m.holding else min(due, _write_ready(m))
    if m.write_due > t.now:
        due = min(due, m.write_due)
    if due == NEVER:
        due = m.write_due + 30 + s.dram_latency
        if due <= t.now:
            m.running, due = 0, NEVER
            s.commands_head += 1
            t.last_event = max(t.last_event, t.now)
            model.occupy(t, index, m.started, t.now, model.MOVE, t.now - m.started)
            model.wake(t, s.n_units + t.n_ports, t.now)
    t.wake[index] = due
