"""What passes, the code generator and the simulator know about the hardware."""

import attrs

from kohaku_ir.errors import KohakuError, unknown
from kohaku_ir.plugins import load_plugins

Coord = tuple[int, int]

WORD_BYTES = 32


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
    def agent(self) -> Coord:
        return self.ports[0]

    @property
    def peak_macs(self) -> int:
        """Multiply-accumulates a cycle with every cluster sweeping."""
        return 512 * len(self.clusters)

    def port_of(self, unit: Coord) -> Coord:
        """The port through which a unit reaches memory: that of the nearest row."""
        return min(self.ports, key=lambda port: abs(port[1] - unit[1]))

    def entry_read_cycles(self, prequantised: bool) -> int:
        return (21 if prequantised else 25) + self.dram_latency

    def burst_write_cycles(self, words: int) -> int:
        return 22 + self.dram_latency + words

    @property
    def core_read_cycles(self) -> int:
        return 19 + self.dram_latency


_BY_NAME = {
    "6+4": Machine(
        "6+4",
        clusters=((1, 1), (2, 1), (1, 2), (2, 2), (1, 3), (2, 3)),
        cores=((1, 0), (2, 0), (1, 4), (2, 4)),
        ports=((0, 1), (0, 2), (0, 3)),
        far=((2, 0), (2, 1), (2, 2), (2, 3), (2, 4)),
    ),
    "2+2": Machine("2+2", clusters=((1, 1), (2, 1)), cores=((1, 0), (1, 2)), ports=((0, 1),)),
}


def register_machine(machine: Machine) -> Machine:
    """Let `machine=` and `--machine` find a machine by its name."""
    if _BY_NAME.setdefault(machine.name, machine) != machine:
        raise KohakuError(f"another machine is already named {machine.name!r}")
    return machine


def resolve_machine(machine: Machine | str, dram_latency: int | None = None) -> Machine:
    """The machine of that name, or the one given, with `dram_latency` if that is not None."""
    if not isinstance(machine, Machine):
        if isinstance(machine, str) and machine not in _BY_NAME:
            load_plugins()
        if not isinstance(machine, str) or machine not in _BY_NAME:
            raise unknown("machine", machine, _BY_NAME)
        machine = _BY_NAME[machine]
    if dram_latency is None:
        return machine
    if not isinstance(dram_latency, int) or not 1 <= dram_latency <= 10_000:
        raise KohakuError(f"dram_latency must be a whole number of cycles, 1 to 10000, not {dram_latency!r}")
    return attrs.evolve(machine, dram_latency=dram_latency)
