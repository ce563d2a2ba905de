"""Estimates the cycles of every schedule of a form at once, and lists the most promising."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, get_args

import numpy as np

from kohaku_ir.layouts.base import up
from kohaku_ir.machine import Machine
from kohaku_ir.passes.products.forms import Form, streams_of
from kohaku_ir.passes.products.schedule import Resident, Schedule
from kohaku_ir.passes.products.teams import teams_of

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
    """Its other operands that are as large as the product."""
    room: int
    """The words of a core's L1 that a tile may take."""
    shrink: float
    """Words of its result for each word of a tile."""


def _tile_sizes(groups: int, most_parts: int, step: int = 1) -> np.ndarray:
    """The least size for each number of tiles, thinned out where they are many."""
    counts = set(range(1, 25)) | {
        parts * 2**k * m for parts in range(1, most_parts + 1) for k in range(18) for m in (1, 3, 5)
    }
    sizes = {min(up(-(-groups // count), step), groups) for count in counts if count <= groups}
    return np.array(sorted(size for size in sizes if size <= MOST_GROUPS))


def ranked(
    form: Form, machine: Machine, keep: int, epilogue: Epilogue | None = None, column_step: int = 1
) -> list[tuple[float, Schedule]]:
    """The best few schedules of each kind, by estimated cycles. With an epilogue, the direct ones."""
    grid = _Candidates(form, machine, epilogue, column_step)
    found = []
    for nk, reach, resident in itertools.product(
        form.chunk_sizes, _reaches(form, machine), get_args(Resident)
    ):
        cycles = grid.cycles(nk, reach, resident)
        for at in grid.best(cycles, keep):
            workers = grid.teams[grid.team[at]].workers
            schedule = Schedule(
                form.name, int(grid.gm[at]), int(grid.gn[at]), nk, reach, resident, workers, bool(epilogue)
            )
            found.append((float(cycles[at]), schedule))
    return sorted(found, key=lambda entry: entry[0])


def _reaches(form: Form, machine: Machine) -> list[int]:
    """For each number of pages of A that is worth trying, the least reach that gives it."""
    taps = list(itertools.chain(*form.phases))
    distances = sorted({tap.group - min(t.group for t in taps) for tap in taps})
    by_count: dict[int, int] = {}
    for reach in distances:
        if reach < machine.bank_entries:
            by_count.setdefault(len(streams_of(taps, reach)), reach)
    reaches = list(by_count.values())
    return reaches if len(reaches) <= 4 else [reaches[0], reaches[len(reaches) // 3], *reaches[-2:]]


class _Candidates:
    """Arrays with one element for each team and tile that divide the form evenly."""

    def __init__(self, form: Form, machine: Machine, epilogue: Epilogue | None, column_step: int) -> None:
        self.form, self.machine, self.epilogue = form, machine, epilogue
        most = len(machine.cores) if epilogue else len(machine.clusters)
        self.teams = [team for team in teams_of(machine) if len(team.workers) <= most]
        gms = np.array(epilogue.row_tiles, int) if epilogue else _tile_sizes(form.rows, most)
        if form.row_tiles is not None:
            gms = np.array(sorted({size for size in form.row_tiles if size <= MOST_GROUPS}), int)
        gns = (
            np.array(epilogue.column_tiles, int)
            if epilogue
            else _tile_sizes(form.columns, most, form.columns if form.fused else column_step)
        )
        parts = np.array([team.parts for team in self.teams]).T
        rows, columns, batch = -(-form.rows // gms), -(-form.columns // gns), max(form.outer, default=1)
        even_rows = (
            (rows % parts[1][:, None] == 0)
            & (rows * gms - form.rows <= form.slack)
            & (parts[0] <= batch)[:, None]
        )
        fits = np.multiply.outer(gms, gns) <= (epilogue.room if epilogue else machine.acc_subtiles)
        even_columns = columns % parts[2][:, None] == 0
        self.team, m, n = np.nonzero(even_rows[:, :, None] & even_columns[:, None] & fits)
        self.gm, self.gn = gms[m], gns[n]
        self.row_tiles, self.column_tiles = rows[m] // parts[1][self.team], columns[n] // parts[2][self.team]
        self.batch = math.prod(form.outer) // batch * -(-batch // parts[0][self.team])
        for field in ("a_fetches", "b_fetches", "writers", "fetchers", "alternates", "a_flits", "b_flits"):
            setattr(self, field, np.array([getattr(team, field) for team in self.teams])[self.team].T)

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
        form, machine, gm, gn = self.form, self.machine, self.gm, self.gn
        taps, chunks, phases = list(itertools.chain(*form.phases)), form.blocks // nk, len(form.phases)
        streams = [
            s for some in ([taps] if resident == "a" else form.phases) for s in streams_of(some, reach)
        ]
        a_page, b_page = (gm + max(stream.halo for stream in streams)) * nk, gn * nk
        a_pages, b_pages = chunks * len(streams), chunks * len(taps)
        a_room, b_room = (machine.l1_banks * (machine.bank_entries // page) for page in (a_page, b_page))
        fits = (a_room >= (a_pages if resident == "a" else 2)) & (
            b_room >= (b_pages if resident == "b" else 2)
        )
        if not fits.any():
            return np.full(len(gm), np.inf)

        # Everything below is for one tile of all phases; arrays with a leading axis are by port.
        a_entry, b_entry = map(machine.entry_read_cycles, form.quantised)
        latency = np.where(self.fetchers > 1, FILL_LATENCY // 3, FILL_LATENCY)
        a_entries = form.blocks * (len(streams) * gm + sum(stream.halo for stream in streams))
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
