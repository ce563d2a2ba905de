"""What passes, the code generator and the simulator know about the hardware."""

import attrs

from kohaku_ir.machine.costs import Costs
from kohaku_ir.support.errors import KohakuError

Coord = tuple[int, int]

WORD_BYTES = 32
_MEASURED_LATENCIES = (2, 32)
_COSTS = Costs()


@attrs.frozen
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
    """The same for a vector core."""
    mover: bool = True
    """Whether programs may use the memory mover, which the hardware's own driver cannot drive."""
    host_wait_cycles: int = 0
    """What each wait of the host costs beyond an ideal host's. The schedule search weighs it."""

    @property
    def costs(self) -> Costs:
        return _COSTS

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
        return min(self.ports, key=lambda port: abs(port[1] - unit[1]))

    @property
    def core_ports(self) -> int:
        """How many ports serve vector cores."""
        return len({self.port_of(core) for core in self.cores})

    @property
    def cores_by_turns(self) -> list[int]:
        """The numbers of the cores, such that neighbours use different ports."""
        ports = [self.port_of(core) for core in self.cores]
        return sorted(range(len(ports)), key=lambda core: ports[:core].count(ports[core]))

    def entry_read_cycles(self, prequantised: bool) -> int:
        return (21 if prequantised else 25) + self.dram_latency

    def burst_write_cycles(self, words: int) -> int:
        return 22 + self.dram_latency + words

    @property
    def core_read_cycles(self) -> int:
        return 19 + self.dram_latency


def mesh(name: str, rows: int, clusters: int, cores: int) -> Machine:
    """A port for each row, the clusters dealt to the rows, and the cores above and below them."""
    widths = [len(range(row, clusters, rows)) for row in range(rows)]
    inside = tuple((x + 1, y + 1) for y, width in enumerate(widths) for x in range(width))
    edges = ((0, cores - cores // 2), (rows + 1, cores // 2))
    outside = tuple((x + 1, y) for y, width in edges for x in range(width))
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
