"""Estimates the cycles of many tilings of one mapping at once, resource by resource.

Arrays have an element for each tiling. Those with two axes are by port first.
"""

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kohaku_ir.machine import Machine
from kohaku_ir.machine.hardware import ENTRY_WORDS
from kohaku_ir.machine.registers import CHUNKS, register_cuts, registers_for
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, tap_pages
from kohaku_ir.passes.lowering.gemm.partitions import Traffic
from kohaku_ir.passes.lowering.gemm.room import Count, Room, room_on
from kohaku_ir.passes.lowering.gemm.signs import STEP_NUMBERS
from kohaku_ir.passes.lowering.gemm.sliding import planes_of, sliding_sizes, window_of
from kohaku_ir.passes.lowering.gemm.tiling import Resident
from kohaku_ir.passes.lowering.interface import Intake

# These are fitted to the cycle model. It times the best few tilings anyway, so they need only rank them.
_EXPOSED_WRITES = 0.7
"""The share of a port's backlog of writes that delays the next tile's reads."""
_HIDDEN_LATENCY = 3
"""A FILL's latency counts this many times less when another cluster keeps the port busy meanwhile."""
_CORE_READ_DELAY = 1 / 3
"""A core's reads wait behind each whole FILL on their port, for this share of the lesser of the two."""
_FILL_DELAY = 1 / 6
"""FILLs in turn wait behind the cores' words, for this share of their time."""
_MATMUL_DELAY, _MATMUL_HANDOVER = 0.3, 0.1
"""For a matmul's tiles: the share of the lesser of FILLs and cores that is not hidden, and of a handover."""
_PROGRAM_DELAY = 0.2
"""What each further program for a tile adds, as they crowd each other out of a core."""
_WORD_GROUPS, _ENTRY_GROUPS = 4, 8
_KEPT_WORDS = 16


def ceiling(ratios: np.ndarray) -> np.ndarray:
    return np.ceil(ratios).astype(int)


@functools.cache
def _lane_waste(rows: int, columns: int) -> float:
    """How much longer a core takes for a tile of so many groups of words than with full registers."""
    cuts = register_cuts((rows, columns))
    further_programs = math.prod(map(len, cuts)) - 1
    return CHUNKS * registers_for(cuts) / (rows * columns) * (1 + _PROGRAM_DELAY * further_programs)


class Grid:
    """Tiles and partitions of one mapping. With an intake, the tiles go on a stream."""

    def __init__(
        self,
        mapping: GemmMapping,
        machine: Machine,
        intake: Intake | None,
        traffic: Sequence[Traffic],
        picks: np.ndarray,
        gm: np.ndarray,
        gn: np.ndarray,
    ) -> None:
        """`picks` gives each element's place in `traffic`."""
        self.mapping, self.machine, self.intake, self.gm, self.gn = mapping, machine, intake, gm, gn
        parts = np.array([each.partition.parts for each in traffic])[picks].T
        longest = max(mapping.outer, default=1)
        self.batch = math.prod(mapping.outer) // longest * ceiling(longest / parts[0])
        self.row_tiles = ceiling(ceiling(mapping.rows / gm) / parts[1])
        self.column_tiles = ceiling(ceiling(mapping.columns / gn) / parts[2])
        _, *columns, _ = zip(*traffic, strict=True)
        (
            self.a_fetches,
            self.b_fetches,
            self.writers,
            self.fetchers,
            self.alternates,
            self.a_flits,
            self.b_flits,
        ) = (np.array(column)[picks].T for column in columns)
        self.reading_ports, self.writing_ports = (
            loads.sum(0) / loads.max(0) for loads in (self.a_fetches + self.b_fetches, self.writers)
        )
        """The load of all ports over that of the busiest."""

    def only(self, kept: np.ndarray) -> "Grid":
        some = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(some, name, value[..., kept])
        return some


class _Reads(NamedTuple):
    """The time that one tile's operands take to arrive."""

    first: np.ndarray
    """For the first tile of a pass, which also fetches the resident operand."""
    later: np.ndarray
    by_port: np.ndarray
    """What a later tile takes of each port."""


class Estimate:
    """A grid with its other choices made. Unless a name says otherwise, it is for one tile of all phases."""

    def __init__(self, grid: Grid, nk: int, halo: int, resident: Resident, slides: bool) -> None:
        self.grid, self.machine, self.costs = grid, grid.machine, grid.machine.costs
        self.nk, self.resident, self.slides = nk, resident, slides
        mapping = grid.mapping
        taps, chunks = list(itertools.chain(*mapping.phases)), mapping.blocks // nk
        sharing = [taps] if resident == "a" else mapping.phases
        halos: list[Count] = [page.halo for some in sharing for page in tap_pages(some, halo)]
        self.history: Count = 0
        if slides:
            self.history, overlap = window_of(mapping, grid.gm)
            halos = [overlap] * len(planes_of(mapping))
        self.widest_halo, self.all_halos = functools.reduce(np.maximum, halos), sum(halos)
        self.a_pages, self.b_pages = chunks * len(halos), chunks * len(taps)

    def _entry(self, is_quantised: bool) -> np.ndarray:
        """The ports that read together share DRAM's one channel."""
        return np.asarray(
            np.maximum(
                self.machine.entry_read_cycles(is_quantised),
                ENTRY_WORDS[is_quantised] * self.grid.reading_ports,
            )
        )

    @functools.cached_property
    def a_entry(self) -> np.ndarray:
        return self._entry(self.grid.mapping.quantised[0])

    @functools.cached_property
    def b_entry(self) -> np.ndarray:
        return self._entry(self.grid.mapping.quantised[1])

    def fits(self) -> np.ndarray:
        """Whether L1 holds the resident operand, and two pages of any other."""
        a, b = self._kept_a_pages, self.b_pages if self.resident == "b" else 2
        fits = (self._a_room.pages >= (2 if a is None else a)) & (self._b_room.pages >= b)
        return np.asarray(
            fits & np.isin(self.grid.gm, sliding_sizes(self.grid.mapping)) if self.slides else fits
        )

    @property
    def _kept_a_pages(self) -> Count | None:
        return self.a_pages * (self.history + 1) if self.slides or self.resident == "a" else None

    @functools.cached_property
    def _a_room(self) -> Room:
        grid, page = self.grid, (self.grid.gm + self.widest_halo) * self.nk
        return room_on("a", grid.mapping, grid.gm, page, self._kept_a_pages, self.machine)

    @functools.cached_property
    def _b_room(self) -> Room:
        grid, kept = self.grid, self.b_pages if self.resident == "b" else None
        return room_on("b", grid.mapping, grid.gn, grid.gn * self.nk, kept, self.machine)

    def cycles(self) -> np.ndarray:
        """Of the whole contraction. A pass is the tiles that share one fetch of the resident operand."""
        grid, reads = self.grid, self._reads()
        passes, each = (
            (grid.column_tiles, grid.row_tiles)
            if self.resident == "b"
            else (grid.row_tiles, grid.column_tiles)
        )
        passes = passes * grid.batch
        opening = np.maximum(reads.first + self._one_sweep, self._first_pages() + self._sweeps)
        if grid.intake is None:
            first, later = self._written_tile(reads.first), self._written_tile(reads.later)
            tail = self._drain() - grid.gm * grid.gn
            # All drains but the last are already done within the first tile.
            opening = opening + (first - np.maximum(reads.first, self._sweeps)) * (1 - 1 / self._drains)
        else:
            shared, tail = self._cores(grid.intake, reads.by_port)
            work = np.maximum(self._sweeps, tail)
            first, later = (
                np.maximum(read, np.maximum(shared, work)) + self._delay(grid.intake, read, work)
                for read in reads[:2]
            )
        tiles = (passes - 1) * first + passes * (each - 1) * later
        return np.asarray(opening + tiles + passes * each * self._dispatch(each) + tail)

    def _delay(self, intake: Intake, read: np.ndarray, work: np.ndarray) -> np.ndarray:
        """What a tile on a stream takes beyond the busiest resource."""
        handover = self._drains * self.costs.tile_handover
        if intake.images:
            return np.asarray(read * _FILL_DELAY + handover)
        return np.asarray(np.minimum(read, work) * _MATMUL_DELAY + handover * _MATMUL_HANDOVER)

    @functools.cached_property
    def _one_sweep(self) -> np.ndarray:
        return np.asarray(self.grid.gm * self.grid.gn * self.nk + self.costs.sweep_gap)

    @functools.cached_property
    def _sweeps(self) -> np.ndarray:
        grid = self.grid
        further = self._shortcut_blocks + self._residual_blocks + grid.mapping.constant_gemms
        return np.asarray(
            self.b_pages * self._one_sweep + further * (grid.gm * grid.gn + self.costs.sweep_gap)
        )

    @property
    def _shortcut_blocks(self) -> int:
        return sum(addend.blocks for addend in self.grid.mapping.addends if not addend.is_identity)

    @property
    def _residual_blocks(self) -> np.ndarray:
        return sum(addend.is_identity for addend in self.grid.mapping.addends) * ceiling(self.grid.gn / 8)

    def _further_reads(self, latency: np.ndarray) -> np.ndarray:
        """By port, for the addends, the bias and the signs. Clusters share no residual."""
        grid, mapping = self.grid, self.grid.mapping
        exact, rounded = map(self._entry, (True, False))
        phases = len(mapping.phases)
        ones = np.where(self._a_room.holds_tables, 0, phases if mapping.needs_ones else 0)
        steps = phases * len(STEP_NUMBERS) if mapping.output == "signed" else 0
        tables = np.where(self._b_room.holds_tables, 0, steps + self._residual_blocks)
        a = grid.a_fetches * (
            ones * (grid.gm * exact + latency) + self._shortcut_blocks * (grid.gm * rounded + latency)
        )
        residual = grid.writers * self._residual_blocks * (grid.gm * rounded + latency)
        b = (
            grid.b_fetches
            * (self._shortcut_blocks + tables + (phases if mapping.has_bias else 0))
            * (grid.gn * exact + latency)
        )
        return np.asarray(a + residual + b)

    def _first_pages(self) -> np.ndarray:
        grid = self.grid
        by_port = grid.a_fetches * grid.gm * self.a_entry + grid.b_fetches * grid.gn * self.b_entry
        return np.asarray(by_port.max(0) * self.nk)

    def _reads(self) -> _Reads:
        alone = self.costs.fill_latency
        latency = np.where(self.grid.fetchers > 1, alone // _HIDDEN_LATENCY, alone)
        (first, later, by_port), further = self._factor_reads(latency), self._further_reads(latency)
        # In a ring of two, the small pages of further blocks keep the next large one from coming early.
        is_held_up = (self._b_room.pages <= 2) & further.any(0) & (self.resident != "b")
        added = further.max(0) + np.where(is_held_up, self._one_sweep, 0)
        return _Reads(first + added, later + added, by_port + further)

    def _factor_reads(self, latency: np.ndarray) -> _Reads:
        grid, sweeps = self.grid, self._sweeps
        a_entries = self.nk * self.a_pages * grid.gm + grid.mapping.blocks * self.all_halos
        a = grid.a_fetches * (a_entries * self.a_entry + self.a_pages * latency)
        b = grid.b_fetches * self.b_pages * (grid.gn * self.nk * self.b_entry + latency)
        # A cluster with two fetchers takes A and B in turn, and the host awaits it in between.
        wait = np.where(grid.alternates, self.costs.host_await + self.machine.host_wait_cycles, 0)
        both = np.where(grid.alternates, a.max(0) + b.max(0), (a + b).max(0))
        if self.resident == "none":
            read = both + 2 * wait * self.a_pages
            # The host cannot kick the next fetch until every cluster has started its last sweep.
            read = np.where(grid.alternates, np.maximum(read, sweeps + wait * self.a_pages), read)
            return _Reads(read, read, a + b)
        by_port = b if self.resident == "a" else a
        later = by_port.max(0)
        first = np.where(grid.alternates, both - later + np.maximum(later, sweeps) + 2 * wait, both)
        return _Reads(first + self.history * later, later, by_port)

    def _dispatch(self, tiles_in_a_pass: np.ndarray) -> np.ndarray:
        grid, machine = self.grid, self.machine
        a = grid.a_flits * self.a_pages / (tiles_in_a_pass if self.resident == "a" else 1)
        b = grid.b_flits * self.b_pages / (tiles_in_a_pass if self.resident == "b" else 1)
        each = self.costs.flit + len(machine.clusters) * machine.host_wait_cycles / machine.staging_slots
        return np.asarray((a + 2 * self.b_pages + b) * each)

    @property
    def _drains(self) -> int:
        return len(self.grid.mapping.phases) * (2 if self.grid.mapping.output == "signed" else 1)

    @functools.cached_property
    def _word_write(self) -> np.ndarray:
        words = self.costs.burst_words
        channel = (words + 1) * self.grid.writing_ports
        return np.asarray(np.maximum(self.machine.burst_write_cycles(words), channel) / words)

    def _drain(self) -> np.ndarray:
        """The time that the busiest port takes for one phase's results."""
        return np.asarray(self.grid.writers.max(0) * self.grid.gm * self.grid.gn * self._word_write)

    def _written_tile(self, read: np.ndarray) -> np.ndarray:
        """A tile that goes to memory. Its writes hold up reads and sweeps once the queues are full."""
        grid, costs, word, drain = self.grid, self.costs, self._word_write, self._drain()
        drains, words = self._drains, grid.gm * grid.gn
        backlog = np.maximum(0, drain - costs.port_queue_words * word - self._one_sweep)
        stall = np.maximum(0, grid.writers.max(0) * (words - costs.cluster_queue_words) * word - words)
        steady = np.maximum(self._sweeps + drains * stall, drains * drain)
        return np.asarray(np.maximum(read + drains * backlog * _EXPOSED_WRITES, steady))

    def _margin_words(self, intake: Intake) -> np.ndarray:
        """Of a tile. A few that the tile before it had too are still in the core."""
        rows, columns = self.grid.gm * intake.margins[0], self.grid.gn * intake.margins[1]
        kept, changing = (columns, rows) if self.resident == "b" else (rows, columns)
        return np.asarray(changing + np.where(kept <= _KEPT_WORDS, 0, kept))

    def _cores(self, intake: Intake, fills: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a tile on a stream: the time of the busiest reading port, and that of the cores."""
        grid, machine = self.grid, self.machine
        cores_at = np.array(
            [[sum(machine.port_of(core) == port for core in machine.cores)] for port in machine.ports]
        )
        tiles = np.ceil(cores_at * grid.writers.sum(0) / len(machine.cores))
        mapping, words = grid.mapping, tiles * grid.gm * grid.gn
        if intake.images:
            swept = 4 * mapping.rows * mapping.stacked * (mapping.stacks.passes if mapping.stacks else 1)
            words = words * mapping.sweep.abreast * intake.images.pixels / swept
        # An image's entries hold 32 channels, so a narrower tile has no two words that follow each other.
        is_scattered = (grid.gn < _ENTRY_GROUPS) & bool(intake.images)
        read, write = (
            np.where(is_scattered, *cycles)
            for cycles in zip(machine.core_word_cycles(1), machine.core_word_cycles(), strict=True)
        )
        reading, writing = words * intake.reads * read, words * intake.writes * write
        reading = reading + tiles * self._margin_words(intake) * read
        lanes = self._drains * grid.gm * grid.gn * intake.lane_cycles
        if not intake.images:
            lanes = lanes * list(map(_lane_waste, grid.gm.tolist(), ceiling(grid.gn / _WORD_GROUPS).tolist()))
        work = np.maximum((reading + writing).max(0), lanes)
        return (reading + fills).max(0), work + np.minimum(reading, fills).max(0) * _CORE_READ_DELAY
