"""What passes, the code generator and the simulator know about the hardware."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from kohaku_ir.machine.costs import Costs
from kohaku_ir.machine.ports import WRITE_SLOTS, held_words
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.integers import ceil_div

Coord = tuple[int, int]

WORD_BYTES = 32
ENTRY_WORDS = {True: 4, False: 8}
"""By whether the entry is pre-quantised."""
_MEASURED_LATENCIES = (2, 32)
FITTED_CORES = 4
_COSTS = Costs()
_LATER_FIELDS = ("core_burst_words", "reads_in_flight", "writes_in_flight")


@attrs.frozen(cache_hash=True)
class Machine:
    """One mesh: where its units are, what they hold and what memory costs. Coordinates are (x, y)."""

    name: str
    clusters: tuple[Coord, ...]
    cores: tuple[Coord, ...]
    ports: tuple[Coord, ...]
    """Memory ports. The agent, which dispatches instructions, shares the first."""
    far: tuple[Coord, ...] = ()
    """Units that are one router farther from their port than the others."""
    dram_latency: int = 2
    dram_bytes: int = 1 << 32

    l1_banks: int = 2
    """Banks on each of a cluster's two operand sides."""
    bank_entries: int = 256
    fill_entries: int = 255
    """The most entries that one FILL moves."""
    acc_subtiles: int = 4096
    core_l1_words: int = 512
    core_program_words: int = 512
    core_registers: int = 16
    core_descriptors: int = 8
    walk_words: int = 256
    """The most words that one FILL or DRAIN of a vector core moves."""
    staging_slots: int = 128
    cluster_fence_words: int = 192
    """A cluster's write is in memory once this many later words have left it."""
    core_fence_words: int = 46
    """The same for a vector core whose bursts are single words."""
    mover: bool = True
    """Whether programs may use the memory mover, which the hardware's own driver cannot drive."""
    host_wait_cycles: int = 0
    """What each wait of the host costs beyond an ideal host's. The schedule search weighs it."""
    core_burst_words: int = 1
    """The most consecutive words in one read or write of a vector core."""
    reads_in_flight: int = 1
    """Entries of clusters, or bursts of cores, that a port reads at once."""
    writes_in_flight: int = 1
    """Bursts that a port writes at once."""

    @functools.cached_property
    def costs(self) -> Costs:
        saved = _COSTS.fence_writes - ceil_div(_COSTS.fence_writes, self.writes_in_flight)
        return attrs.evolve(_COSTS, fence=_COSTS.fence - saved)

    @property
    def agent(self) -> Coord:
        return self.ports[0]

    @property
    def peak_macs(self) -> int:
        """Multiply-accumulates a cycle with every cluster sweeping."""
        return 512 * len(self.clusters)

    @property
    def extrapolated(self) -> bool:
        """Whether it differs from the meshes, latencies and host at which the RTL was timed."""
        same = (attrs.evolve(self, name=each.name, dram_latency=2, mover=True) == each for each in MEASURED)
        return self.dram_latency not in _MEASURED_LATENCIES or not any(same)

    def port_of(self, unit: Coord) -> Coord:
        """The port through which a unit reaches memory: that of the nearest row."""
        return _nearest(self.ports, unit[1])

    @functools.cached_property
    def core_ports(self) -> int:
        """How many ports serve vector cores."""
        return len({self.port_of(core) for core in self.cores})

    @property
    def cores_by_turns(self) -> list[int]:
        """The numbers of the cores, such that neighbours use different ports."""
        return self._by_turns(self.cores)

    @property
    def clusters_by_turns(self) -> list[int]:
        return self._by_turns(self.clusters)

    def _by_turns(self, units: Sequence[Coord]) -> list[int]:
        ports = [self.port_of(unit) for unit in units]
        return sorted(range(len(ports)), key=lambda number: ports[:number].count(ports[number]))

    def entry_read_cycles(self, prequantised: bool) -> int:
        """What one of many entries takes of a port's time. The figures below are of that kind too."""
        words = ENTRY_WORDS[prequantised]
        return max(words, ceil_div(self.costs.entry_read + self.dram_latency + words, self.reads_in_flight))

    def burst_write_cycles(self, words: int) -> int:
        alone = self.costs.burst_write + self.dram_latency + words
        return max(words + 1, ceil_div(alone, self.writes_in_flight))

    @property
    def core_read_cycles(self) -> int:
        """For a burst of one word."""
        return _burst_read_cycles(self, 1)

    def core_word_cycles(self, run: int | None = None) -> tuple[float, float]:
        """To read and to write one word, in runs of so many consecutive ones. By default they are long."""
        return _core_word_cycles(self, run or self.core_burst_words)


def _burst_read_cycles(machine: Machine, words: int) -> int:
    alone = machine.costs.core_read + machine.dram_latency + words
    return max(words, ceil_div(alone, machine.reads_in_flight))


@functools.lru_cache(maxsize=1024)
def _core_word_cycles(machine: Machine, run: int) -> tuple[float, float]:
    bursts = ceil_div(run, machine.core_burst_words)
    words = ceil_div(run, bursts)
    least = machine.costs.core_word * machine.core_ports / max(1, len(machine.cores))
    read, write = _burst_read_cycles(machine, words), machine.burst_write_cycles(words)
    return max(least, read * bursts / run), max(least, write * bursts / run)


@functools.lru_cache(maxsize=1024)
def _nearest(ports: tuple[Coord, ...], row: int) -> Coord:
    return min(ports, key=lambda port: abs(port[1] - row))


def core_fence(machine: Machine) -> int:
    """A core's write is in memory once this many later words have left it. Longer bursts need more."""
    return machine.core_fence_words + held_words(machine.core_burst_words) - held_words(1)


def with_cores(machine: Machine, count: int) -> Machine:
    """With no more than so many, which are the first of `cores_by_turns`."""
    kept = sorted(machine.cores_by_turns[:count])
    return attrs.evolve(machine, cores=tuple(machine.cores[core] for core in kept))


@functools.lru_cache(maxsize=64)
def plainer(machine: Machine) -> Machine:
    """Without the cores, bursts and depth that it has beyond those to which the estimates were fitted."""
    return attrs.evolve(
        with_cores(machine, FITTED_CORES), core_burst_words=1, reads_in_flight=1, writes_in_flight=1
    )


def later_fields(machine: Machine) -> dict[str, int]:
    """Those that the first versions of stored formats lack, unless they have their defaults."""
    return {name: getattr(machine, name) for name in _LATER_FIELDS if getattr(machine, name) != 1}


def stored_fields(machine: Machine) -> dict[str, Any]:
    """A file needs a later version only if its machine does."""
    usual = attrs.asdict(machine, filter=lambda field, _: field.name not in _LATER_FIELDS)
    return usual | later_fields(machine)


def mesh(name: str, rows: int, clusters: int, cores: int, core_rows: Sequence[int] = ()) -> Machine:
    """A port for each row, the clusters dealt to the rows, and each core at the port of its row.

    The cores of the first row are above it, those of the last below it, and any other's behind its clusters.
    By default the first and the last row have half each.
    """
    widths = [len(range(row, clusters, rows)) for row in range(rows)]
    inside = tuple((x + 1, y + 1) for y, width in enumerate(widths) for x in range(width))
    below = core_rows.count(rows) if core_rows and rows > 1 else cores // 2
    beside = [(widths[y - 1] + x + 1, y) for y in range(2, rows) for x in range(core_rows.count(y))]
    above = cores - len(beside) - below
    outside = (*((x + 1, 0) for x in range(above)), *beside, *((x + 1, rows + 1) for x in range(below)))
    one_router = rows == 1 and clusters <= 2 and cores <= 2
    far = tuple(sorted(unit for unit in inside + outside if unit[0] > 1 and not one_router))
    return Machine(name, inside, outside, tuple((0, y + 1) for y in range(rows)), far)


MEASURED = (mesh("6+4", rows=3, clusters=6, cores=4), mesh("2+2", rows=1, clusters=2, cores=2))
RANGES = {
    "dram_latency": (1, 10_000, "the simulator's queues are sized for no more"),
    "dram_bytes": (1 << 20, 1 << 36, "the simulator maps at most 64 GB"),
    "l1_banks": (1, 2, "an instruction names its bank with one bit"),
    "bank_entries": (1, 256, "an instruction gives its offset in a bank with 8 bits"),
    "acc_subtiles": (1, 65_535, "a DRAIN counts sub-tiles with 16 bits"),
    "core_l1_words": (1, 512, "an instruction gives its place in a core's L1 with 9 bits"),
    "core_program_words": (1, 512, "an instruction gives its place in a core's program with 9 bits"),
    "staging_slots": (1, 4096, "the simulator's agent stages no more"),
    "host_wait_cycles": (0, 1 << 32, "the simulator's clock must not overflow"),
    "core_burst_words": (1, 128, "a burst must not cross a 4 KB boundary"),
    "reads_in_flight": (1, 64, "the simulator's ports follow no more"),
    "writes_in_flight": (1, WRITE_SLOTS, f"each takes one of a port's {WRITE_SLOTS} slots"),
}
"""The least and the greatest value of each capacity and cost, and the reason for the greatest."""


def range_fault(name: str, value: object, least: int, most: int, reason: str) -> str | None:
    if not isinstance(value, int) or isinstance(value, bool):
        return f"{name} must be a whole number, not {value!r:.40}"
    if least <= value <= most:
        return None
    return f"{name} must be {least} to {most}, not {value}" + (f": {reason}" if value > most else "")


def require_programmable(machine: Machine) -> None:
    """Refuse a machine that instructions cannot address or the simulator cannot hold."""
    for name, bounds in RANGES.items():
        if fault := range_fault(name, getattr(machine, name), *bounds):
            raise KohakuError(f"machine {machine.name!r}: {fault}")
    places = machine.clusters + machine.cores + machine.ports
    if not machine.ports or len(set(places)) < len(places):
        raise KohakuError(f"machine {machine.name!r} needs a port, and a place of its own for every unit")
    for place in places:
        if not all(0 <= each < 16 for each in place):
            raise KohakuError(f"machine {machine.name!r}: {place} does not fit the 4 bits of a coordinate")
