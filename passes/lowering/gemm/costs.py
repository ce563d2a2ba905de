"""Estimates the cycles of every schedule of a mapping at once, and lists the most promising."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, get_args

import numpy as np

from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, tap_pages
from kohaku_ir.passes.lowering.gemm.partitions import partitions_of
from kohaku_ir.passes.lowering.gemm.schedule import Resident, Schedule
from kohaku_ir.support.integers import ceil_div, round_up

SWEEP_GAP = 22
FILL_LATENCY = 36
"""What a FILL costs beyond its entries when no other cluster keeps the port busy."""
FLIT_CYCLES = 6
AWAIT_CYCLES = 120
BURST_WORDS = 8
PORT_QUEUE_WORDS = 168
CLUSTER_QUEUE_WORDS = 700
MOST_GROUPS = 255
_HANDOVER = 1500
_LANE_CYCLES = 25
"""What a core's lanes take for each word of a tile."""


class Epilogue(NamedTuple):
    """The vector job that could take tiles straight from the clusters."""

    row_tiles: tuple[int, ...]
    """The sizes of tile, in groups, that it can take."""
    column_tiles: tuple[int, ...]
    reads: int
    """Its other operands that are as large as the contraction."""
    room: int
    """The words of a core's L1 that a tile may take."""
    shrink: float
    """Words of its result for each word of a tile."""


def _ceil(ratios: np.ndarray) -> np.ndarray:
    return np.ceil(ratios).astype(int)


def _tile_sizes(groups: int, most_parts: int, step: int = 1) -> np.ndarray:
    """The least size for each number of tiles, thinned out where they are many."""
    counts = set(range(1, 25)) | {
        parts * 2**k * m for parts in range(1, most_parts + 1) for k in range(18) for m in (1, 3, 5)
    }
    sizes = {min(round_up(ceil_div(groups, count), step), groups) for count in counts if count <= groups}
    return np.array(sorted(size for size in sizes if size <= MOST_GROUPS))


def ranked(
    mapping: GemmMapping, machine: Machine, keep: int, epilogue: Epilogue | None = None, column_step: int = 1
) -> list[tuple[float, Schedule]]:
    """The best few schedules of each kind, by estimated cycles. With an epilogue, the direct ones."""
    grid = _Candidates(mapping, machine, epilogue, column_step)
    found = []
    for nk, reach, resident in itertools.product(
        mapping.chunk_sizes, _reaches(mapping, machine), get_args(Resident)
    ):
        cycles = grid.cycles(nk, reach, resident)
        for at in grid.best(cycles, keep):
            workers = grid.partitions[grid.partition[at]].workers
            schedule = Schedule(
                mapping.name, int(grid.gm[at]), int(grid.gn[at]), nk, reach, resident, workers, bool(epilogue)
            )
            found.append((float(cycles[at]), schedule))
    return sorted(found, key=lambda entry: entry[0])


def _reaches(mapping: GemmMapping, machine: Machine) -> list[int]:
    """For each number of pages of A that is worth trying, the least reach that gives it."""
    taps = list(itertools.chain(*mapping.phases))
    distances = sorted({tap.group - min(t.group for t in taps) for tap in taps})
    by_count: dict[int, int] = {}
    for reach in distances:
        if reach < machine.bank_entries:
            by_count.setdefault(len(tap_pages(taps, reach)), reach)
    reaches = list(by_count.values())
    return reaches if len(reaches) <= 4 else [reaches[0], reaches[len(reaches) // 3], *reaches[-2:]]


class _Candidates:
    """Arrays with one element for each partition and tile that divide the mapping evenly."""

    def __init__(
        self, mapping: GemmMapping, machine: Machine, epilogue: Epilogue | None, column_step: int
    ) -> None:
        self.mapping, self.machine, self.epilogue = mapping, machine, epilogue
        most = len(machine.cores) if epilogue else len(machine.clusters)
        self.partitions = [
            partition for partition in partitions_of(machine) if len(partition.workers) <= most
        ]
        gms = np.array(epilogue.row_tiles, int) if epilogue else _tile_sizes(mapping.rows, most)
        if mapping.row_tiles is not None:
            gms = np.array(sorted({size for size in mapping.row_tiles if size <= MOST_GROUPS}), int)
        gns = (
            np.array(epilogue.column_tiles, int)
            if epilogue
            else _tile_sizes(mapping.columns, most, mapping.columns if mapping.fused else column_step)
        )
        parts = np.array([partition.parts for partition in self.partitions]).T
        rows, columns, batch = (
            _ceil(mapping.rows / gms),
            _ceil(mapping.columns / gns),
            max(mapping.outer, default=1),
        )
        even_rows = (
            (rows % parts[1][:, None] == 0)
            & (rows * gms - mapping.rows <= mapping.slack)
            & (parts[0] <= batch)[:, None]
        )
        fits = np.multiply.outer(gms, gns) <= (epilogue.room if epilogue else machine.acc_subtiles)
        even_columns = columns % parts[2][:, None] == 0
        self.partition, m, n = np.nonzero(even_rows[:, :, None] & even_columns[:, None] & fits)
        self.gm, self.gn = gms[m], gns[n]
        self.row_tiles, self.column_tiles = (
            rows[m] // parts[1][self.partition],
            columns[n] // parts[2][self.partition],
        )
        self.batch = math.prod(mapping.outer) // batch * _ceil(batch / parts[0][self.partition])
        for field in ("a_fetches", "b_fetches", "writers", "fetchers", "alternates", "a_flits", "b_flits"):
            setattr(
                self,
                field,
                np.array([getattr(partition, field) for partition in self.partitions])[self.partition].T,
            )

    a_fetches: np.ndarray
    b_fetches: np.ndarray
    writers: np.ndarray
    fetchers: np.ndarray
    alternates: np.ndarray
    a_flits: np.ndarray
    b_flits: np.ndarray

    def best(self, cycles: np.ndarray, keep: int) -> Iterator[int]:
        """The cheapest few, leaving out mirror images, which cost the same."""
        _, firsts = np.unique(cycles, return_index=True)
        return (int(at) for at in firsts[:keep] if np.isfinite(cycles[at]))

    def cycles(self, nk: int, reach: int, resident: str) -> np.ndarray:
        mapping, machine, gm, gn = self.mapping, self.machine, self.gm, self.gn
        taps, chunks, phases = (
            list(itertools.chain(*mapping.phases)),
            mapping.blocks // nk,
            len(mapping.phases),
        )
        own_pages = [
            s for some in ([taps] if resident == "a" else mapping.phases) for s in tap_pages(some, reach)
        ]
        a_page, b_page = (gm + max(tap_page.halo for tap_page in own_pages)) * nk, gn * nk
        a_pages, b_pages = chunks * len(own_pages), chunks * len(taps)
        a_room, b_room = (machine.l1_banks * (machine.bank_entries // page) for page in (a_page, b_page))
        fits = (a_room >= (a_pages if resident == "a" else 2)) & (
            b_room >= (b_pages if resident == "b" else 2)
        )
        if not fits.any():
            return np.full(len(gm), np.inf)

        # Everything below is for one tile of all phases; arrays with a leading axis are by port.
        a_entry, b_entry = map(machine.entry_read_cycles, mapping.quantised)
        latency = np.where(self.fetchers > 1, FILL_LATENCY // 3, FILL_LATENCY)
        a_entries = mapping.blocks * (len(own_pages) * gm + sum(tap_page.halo for tap_page in own_pages))
        a_read = self.a_fetches * (a_entries * a_entry + a_pages * latency)
        b_read = self.b_fetches * b_pages * (b_page * b_entry + latency)
        one_sweep = gm * gn * nk + SWEEP_GAP
        sweeps = b_pages * one_sweep
        waits = (AWAIT_CYCLES + machine.host_wait_cycles) * self.alternates
        both = np.where(self.alternates, a_read.max(0) + b_read.max(0), (a_read + b_read).max(0))
        streamed = {"a": b_read, "b": a_read, "none": a_read + b_read}[resident]
        if resident == "none":
            first = later = both + 2 * waits * a_pages
            # The host cannot kick the next fetch until every cluster has started its last sweep.
            first = later = np.where(self.alternates, np.maximum(first, sweeps + waits * a_pages), first)
        else:
            later = streamed.max(0)
            first = np.where(self.alternates, both - later + np.maximum(later, sweeps) + 2 * waits, both)
        start = (self.a_fetches * gm * nk * a_entry + self.b_fetches * b_page * b_entry).max(0)
        passes, each = (
            (self.column_tiles, self.row_tiles) if resident == "b" else (self.row_tiles, self.column_tiles)
        )
        passes = passes * self.batch
        flits = self.a_flits * a_pages * (1 / each if resident == "a" else 1) + 2 * b_pages
        flits = flits + self.b_flits * b_pages * (1 / each if resident == "b" else 1)
        dispatch = flits * (
            FLIT_CYCLES + len(machine.clusters) * machine.host_wait_cycles / machine.staging_slots
        )

        if self.epilogue is None:
            word = machine.burst_write_cycles(BURST_WORDS) / BURST_WORDS
            writers, span = self.writers.max(0), gm * gn
            write = writers * span * word
            blocked_reads = phases * np.maximum(0, write - PORT_QUEUE_WORDS * word - one_sweep) * 0.7
            blocked_sweeps = phases * np.maximum(0, writers * (span - CLUSTER_QUEUE_WORDS) * word - span)
            steady = np.maximum(sweeps + blocked_sweeps, phases * write)
            tile, tail = [np.maximum(read + blocked_reads, steady) for read in (first, later)], write - span
            opening = np.maximum(first + one_sweep, start + sweeps) + (
                tile[0] - np.maximum(first, sweeps)
            ) * (1 - 1 / phases)
        else:
            core_ports = np.array(
                [[sum(machine.port_of(core) == port for core in machine.cores)] for port in machine.ports]
            )
            share = np.ceil(core_ports * self.writers.sum(0) / len(machine.cores))
            share = share * gm * gn * self.epilogue.shrink
            reading, writing = (
                share * self.epilogue.reads * machine.core_read_cycles,
                share * machine.burst_write_cycles(1),
            )
            tail = np.maximum((reading + writing).max(0), gm * gn * _LANE_CYCLES)
            shared = (reading + streamed).max(0)
            # A core's reads wait behind each whole FILL on their port.
            tail = tail + np.minimum(reading, streamed).max(0) / 3
            tile = [
                np.maximum(np.maximum(read, shared), np.maximum(sweeps, tail)) + read / 6 + _HANDOVER
                for read in (first, later)
            ]
            opening = np.maximum(first + one_sweep, start + sweeps)
        total = (
            opening + (passes - 1) * tile[0] + passes * (each - 1) * tile[1] + passes * each * dispatch + tail
        )
        return np.where(fits, total, np.inf)
