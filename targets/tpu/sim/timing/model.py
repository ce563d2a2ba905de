"""The state of the cycle model, and what all its actors do with it."""

import numpy as np

from kohaku_ir.machine import Machine
from kohaku_ir.machine.ports import WRITE_SLOTS
from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.jit import compiled, viewer
from kohaku_ir.targets.tpu.sim.rounds import port_indices, unit_names
from kohaku_ir.targets.tpu.sim.state import MAX_UNITS, Record, record

NEVER = 1 << 62
HOP = 5
"""Cycles through one router."""
RANKS = 5
RING = 1024
ACKNOWLEDGEMENTS, SPANS = 1 << 16, 1 << 21

COMPLETION, FILL_REQUEST, CORE_REQUEST, HEAD, DATA, DIRECT, ADDEND = range(7)
"""Kinds of flit. `value` is, in turn: 1 to return a credit, nothing, the words to read, those to write,
1 on its last word, and for data that goes straight to a unit, 1 + the unit that then acknowledges. ADDEND
is such data for an accumulator."""

SPAN_KINDS = ("FILL", "GEMM", "DRAIN", "RUN", "read", "write", "move", "stage", "kick")
FILL, GEMM, DRAIN, RUN, READ, WRITE, MOVE, STAGE, KICK = range(len(SPAN_KINDS))

FLIT = record("kind unit value ready")
QUEUE = record("head tail", flits=(FLIT, RING))
UNIT = record(
    """
    port far phase due started arrived taken stalled seen acks_head acks_tail absorbed
    fill_end fill_waiting offered sweep_end sweep_gap
    unsent burst_due burst_end burst_target burst_acks burst_drops burst_adds emitting
    """,
    arrivals=(np.int64, st.QUEUED_FLITS),
    acks=(np.int64, ACKNOWLEDGEMENTS),
)
ROUTER = record("n_inputs n_turns", firsts=(np.int64, RANKS * MAX_UNITS), inputs=(np.int64, MAX_UNITS + 2))
"""`firsts` is the input that has priority in each of `n_turns` cycles. The rotation can starve an input."""
IN_FLIGHT = st.LIMITS["reads_in_flight"]
FLYING_READ = record("due unit words")
"""`words` are those of a core's burst. An entry has 0, and its `unit` is -1 unless it ends the FILL."""
PORT = record(
    """
    distance holding routed_at filling entries_left reading_head reading_tail core_reads
    slots_used written ready_head ready_tail
    """,
    routers=(ROUTER, 2),
    held=(FLIT, 1),
    reads=(QUEUE, 1),
    writes=(QUEUE, 1),
    reading=(FLYING_READ, IN_FLIGHT),
    slot_due=(np.int64, WRITE_SLOTS),
    slot_words=(np.int64, WRITE_SLOTS),
    open_words=(np.int64, MAX_UNITS),
)
"""Of the ring of slots, those from `written` are in flight, and those from `ready_head` wait."""
BURST = record("words closed needs")
MOVER = record(
    """
    running started clock produced outstanding fetched read_count read_last write_last write_kind
    open_read open_write reads_head reads_tail writes_head writes_tail holding read_due write_due writing
    """,
    walkers=(st.WALKER, 2),
    reads=(BURST, RING),
    writes=(BURST, RING),
    arrivals=(np.int64, RING),
)
SPAN = record("resource start end kind")
TIMING = record(
    """
    now earliest n_ports tracing n_spans step host_due rounds_begun round_start round_cycles last_event
    previous_start previous_cycles
    kick_unit kick_left kick_due kick_started credits bursts bursts_polled read_channel write_channel
    entry_cycles core_read_cycles burst_cycles host_wait_cycles
    """,
    wake=(np.int64, 2 * MAX_UNITS),
    busy=(np.int64, 3 * MAX_UNITS),
    last_span=(np.int64, 3 * MAX_UNITS),
    units=(UNIT, MAX_UNITS),
    ports=(PORT, MAX_UNITS),
    queues=(QUEUE, 2 * MAX_UNITS),
    mover=(MOVER, 1),
    spans=(SPAN, SPANS),
)
"""With U units, the mover last, and P ports, things are numbered like this:

| index     | `wake`   | `queues`                           | `busy` and spans     |
|-----------|----------|------------------------------------|----------------------|
| u < U     | the unit | its outgoing queue                 | the unit             |
| U + p     | the port | its east queue                     | the port's reader    |
| U + P     | the host | completions on their way to port 0 | the host             |
| U+P+1 + p |          |                                    | the port's writer    |
| U+2P+1    |          |                                    | DRAM's read channel  |
| U+2P+2    |          |                                    | DRAM's write channel |

`busy` counts in the fractions of a cycle that `busy_units` gives.
"""
timing_at = viewer(TIMING)


def busy_units(machine: Machine) -> list[int]:
    """By resource, what one cycle of all of it counts. A port is wholly busy only with all in flight."""
    reads, writes, ports = machine.reads_in_flight, machine.writes_in_flight, len(machine.ports)
    return [*[1] * len(unit_names(machine)), *[reads] * ports, 1, *[reads * writes] * ports, 1, 1]


def _connect(router: Record, ranked: list[tuple[int, int]]) -> None:
    """Where a machine has more inputs of one rank than the hardware's routers, they take turns."""
    ranks = [rank for rank, _ in ranked]
    firsts = []
    for repeat in range(max(map(ranks.count, ranks), default=1)):
        for favoured in range(RANKS):
            rank = next((rank for rank in ranks if rank >= favoured), min(ranks, default=None))
            firsts.append(0 if rank is None else ranks.index(rank) + repeat % ranks.count(rank))
    router["n_inputs"], router["inputs"][: len(ranked)] = len(ranked), [queue for _, queue in ranked]
    router["n_turns"], router["firsts"][: len(firsts)] = len(firsts), firsts


def new_timing(machine: Machine, s: Record, trace: bool) -> np.ndarray:
    """The model of an idle machine, as an array of one `TIMING`."""
    array = st.lazy_zeros(TIMING, 1)
    t, n_units, n_ports = array[0], int(s["n_units"]), len(machine.ports)
    t["n_ports"], t["tracing"], t["bursts"] = n_ports, trace, s["bursts"]
    costs, latency = machine.costs, machine.dram_latency
    t["entry_cycles"], t["core_read_cycles"] = costs.entry_read + latency, costs.core_read + latency
    t["burst_cycles"] = costs.burst_write + latency
    t["host_wait_cycles"] = machine.host_wait_cycles
    # By port, near then far: each input's place in the order of priority, and its queue.
    inputs: list[tuple[list[tuple[int, int]], ...]] = [([(1, n_units + p)], []) for p in range(n_ports)]
    inputs[0][0].append((2, n_units + n_ports))
    nodes = machine.clusters + machine.cores
    ports, far = port_indices(machine), [node in machine.far for node in nodes]
    for index, node in enumerate(nodes):
        rank = 4 if index < len(machine.clusters) else 0 if node[1] < machine.ports[ports[index]][1] else 2
        inputs[ports[index]][far[index]].append((rank, index))
    units = t["units"][: len(nodes)]
    units["port"], units["far"], units["sweep_end"] = ports, far, -NEVER
    for port, node, both in zip(t["ports"], machine.ports, inputs, strict=False):
        port["distance"], port["routed_at"] = abs(node[1] - machine.agent[1]), -1
        for router, ranked in zip(port["routers"], both, strict=True):
            _connect(router, sorted(ranked))
    return array


@compiled
def wake(t: Record, actor: int, when: int) -> None:
    t.wake[actor] = min(t.wake[actor], when)
    t.earliest = min(t.earliest, when)


@compiled
def push(queue: Record, kind: int, unit: int, value: int, ready: int) -> None:
    flit = queue.flits[queue.tail & (RING - 1)]
    flit.kind, flit.unit, flit.value, flit.ready = kind, unit, value, ready
    queue.tail += 1


@compiled
def occupy(t: Record, resource: int, start: int, end: int, kind: int, busy: int) -> None:
    """Count `busy` cycles of work. In a trace, spans of one kind that follow on or overlap are joined."""
    t.busy[resource] += busy
    if not t.tracing:
        return
    last = t.spans[t.last_span[resource]]
    joins = t.last_span[resource] < t.n_spans and last.resource == resource and last.kind == kind
    if joins and last.end >= start and kind >= READ:
        last.end = max(last.end, end)
    elif t.n_spans < SPANS:
        span = t.spans[t.n_spans]
        span.resource, span.start, span.end, span.kind = resource, start, end, kind
        t.last_span[resource] = t.n_spans
        t.n_spans += 1


@compiled
def wait_to_read(s: Record, t: Record, words: int) -> int:
    """Take a turn on DRAM's one read channel, and give the wait for it."""
    wait = max(t.read_channel - t.now, 0)
    t.read_channel = t.now + wait + words
    t.busy[s.n_units + 2 * t.n_ports + 1] += words
    return wait


@compiled
def wait_to_write(s: Record, t: Record, words: int) -> int:
    wait = max(t.write_channel - t.now, 0)
    t.write_channel = t.now + wait + words + 1
    t.busy[s.n_units + 2 * t.n_ports + 2] += words + 1
    return wait
