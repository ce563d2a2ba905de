"""Lists the tilings of a mapping that the cost model thinks most promising."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

import numpy as np

from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.costs import Estimate, Grid, ceiling
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, halos_worth_trying
from kohaku_ir.passes.lowering.gemm.partitions import partitions_of, traffic_of
from kohaku_ir.passes.lowering.gemm.tiling import MOST_GROUPS, Resident, Tiling
from kohaku_ir.passes.lowering.interface import Intake
from kohaku_ir.support.integers import ceil_div, round_up

_KEPT = 3
"""For each choice of K blocks, halo and resident operand."""


class Ranked(NamedTuple):
    cycles: float
    tiling: Tiling


def tile_sizes(groups: int, most_parts: int, step: int = 1) -> list[int]:
    """The least size for each number of tiles, thinned out where they are many."""
    counts = set(range(1, 25)) | {
        parts * 2**k * m for parts in range(1, most_parts + 1) for k in range(18) for m in (1, 3, 5)
    }
    sizes = {min(round_up(ceil_div(groups, count), step), groups) for count in counts if count <= groups}
    return sorted(size for size in sizes if size <= MOST_GROUPS)


def ranked(
    mapping: GemmMapping,
    machine: Machine,
    gms: Sequence[int],
    gns: Sequence[int],
    intake: Intake | None = None,
) -> Iterator[Ranked]:
    """The best few of each family, among tiles of these sizes and the partitions that divide them evenly."""
    most = len(machine.cores if intake else machine.clusters)
    traffic = [each for each in partitions_of(machine) if len(each.partition.clusters) <= most]
    heights, widths = np.array(gms, int), np.array(gns, int)
    parts = np.array([each.partition.parts for each in traffic]).T
    rows, columns = ceiling(mapping.rows / heights), ceiling(mapping.columns / widths)
    even_rows = (
        (rows % parts[1][:, None] == 0)
        & (rows * heights - mapping.rows <= mapping.slack)
        & (parts[0] <= max(mapping.outer, default=1))[:, None]
    )
    even_columns = columns % parts[2][:, None] == 0
    fits = np.multiply.outer(heights, widths) <= (intake.room if intake else machine.acc_subtiles)
    picks, m, n = np.nonzero(even_rows[:, :, None] & even_columns[:, None] & fits)
    grid = Grid(mapping, machine, intake, traffic, picks, heights[m], widths[n])
    families = itertools.product(
        mapping.chunk_sizes, halos_worth_trying(mapping, machine), get_args(Resident)
    )
    for nk, halo, resident in families:
        kept = np.flatnonzero(Estimate(grid, nk, halo, resident).fits())
        if len(kept):
            cycles = Estimate(grid.only(kept), nk, halo, resident).cycles()
            # Mirror images cost the same, and one of each will do.
            for at in np.unique(cycles, return_index=True)[1][:_KEPT]:
                gm, gn, partition = (
                    int(grid.gm[kept[at]]),
                    int(grid.gn[kept[at]]),
                    traffic[picks[kept[at]]].partition,
                )
                yield Ranked(float(cycles[at]), Tiling(mapping, gm, gn, nk, halo, resident, partition))


def estimated(tiling: Tiling, machine: Machine, intake: Intake | None = None) -> Ranked:
    sizes = (np.array([size]) for size in (0, tiling.gm, tiling.gn))
    grid = Grid(tiling.mapping, machine, intake, [traffic_of(tiling.partition, machine)], *sizes)
    return Ranked(float(Estimate(grid, tiling.nk, tiling.halo, tiling.resident).cycles()[0]), tiling)
