"""What the hardware's steps cost, as the compiler's estimates count them. Times are in cycles.

The figures were read off recordings of the RTL; docs/machine.md describes them.
"""

import attrs


@attrs.frozen
class Costs:
    entry_read: int = 17
    """What a port takes for a cluster's entry, beyond its words and the memory's latency."""
    core_read: int = 18
    """The same for a burst that a core reads."""
    burst_write: int = 22
    """The same for a burst that any unit writes."""
    core_word: int = 3
    """What a core itself takes for each word that it moves."""
    sweep_gap: int = 22
    """Between two GEMMs of a cluster."""
    fill_latency: int = 36
    """What a FILL costs beyond its entries when no other cluster keeps the port busy."""
    flit: int = 6
    """Dispatching one instruction."""
    new_flit: int = 16
    """Staging an instruction and dispatching it, with its share of a short kick."""
    host_await: int = 120
    """From a unit's last completion to the first instruction of the next kick."""
    fence: int = 1000
    """From a section's last completion until another can read what it wrote."""
    fence_writes: int = 768
    """The part of that in which a port writes, with one burst in flight."""
    burst_words: int = 8
    """In one write of a cluster."""
    port_queue_words: int = 168
    """Writes that a port holds before reads wait behind them."""
    cluster_queue_words: int = 700
    """Results that a cluster holds before its sweep waits for them to leave."""
    tile_handover: int = 1500
    """From a cluster's last sweep of a tile until a core works on it."""
    core_run: int = 250
    """Starting and ending one RUN of a vector core."""
    core_walk: int = 100
    """Starting one FILL or DRAIN of a vector core."""
    program_word: int = 26
    """Loading one word of a core's program."""
    lane_drain: int = 74
    """Emptying a core's lanes before a result can be used."""
    mover_word: float = 1.2
    """One word of a contiguous copy by the mover, which is the least that it takes."""
    mover_read_burst: int = 16
    """What one of its read bursts takes beyond its words and the memory's latency."""
    mover_write_burst: int = 6
    mover_command: int = 150
    """Writing its registers, and waiting until it is done."""
