"""Lists the tilings of a mapping that the cost model thinks most promising."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

import numpy as np

from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.costs import Estimate, Grid, ceiling
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, halos_worth_trying
from kohaku_ir.passes.lowering.gemm.partitions import partitions_of, traffic_of
from kohaku_ir.passes.lowering.gemm.sliding import sliding_sizes
from kohaku_ir.passes.lowering.gemm.tiling import MOST_GROUPS, Resident, Tiling
from kohaku_ir.passes.lowering.interface import Intake
from kohaku_ir.support.integers import ceil_div, round_up

_KEPT = 3
"""For each choice of K blocks, halo and resident operand."""
_LEAST_FILLED = 0.8
"""The least share of the clusters' time that an uneven division of the tiles may use."""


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
    mapping: GemmMapping, machine: Machine, tiles: Sequence[tuple[int, int]], intake: Intake | None = None
) -> Iterator[Ranked]:
    """The best few of each family, among tiles of these sizes and the partitions that divide them well."""
    most = len(machine.cores if intake else machine.clusters)
    traffic = [each for each in partitions_of(machine) if len(each.partition.clusters) <= most]
    residents: Sequence[Resident] = get_args(Resident)
    if mapping.stacks:
        # A core needs each tile right after the one above it.
        traffic, residents = [each for each in traffic if each.partition.parts[1] == 1], ["b"]
    heights, widths = np.array(tiles, int).reshape(-1, 2).T
    parts = np.array([each.partition.parts for each in traffic]).T[..., None]
    drifts = np.array([each.drifts for each in traffic]).T[..., None]
    rows, columns = ceiling(mapping.rows / heights), ceiling(mapping.columns / widths)
    fits = heights * widths <= machine.acc_subtiles
    picks, tile = np.nonzero(
        _divides(rows, parts[1], drifts[0])
        & _divides(columns, parts[2], drifts[1])
        & (parts[0] <= max(mapping.outer, default=1))
        & (fits & (rows * heights - mapping.rows <= mapping.slack))
    )
    grid = Grid(mapping, machine, intake, traffic, picks, heights[tile], widths[tile])
    families = [
        (*family, False)
        for family in itertools.product(mapping.chunk_sizes, halos_worth_trying(mapping, machine), residents)
    ]
    families += [(nk, 0, "b", True) for nk in mapping.chunk_sizes if sliding_sizes(mapping)]
    for nk, halo, resident, slides in families:
        kept = np.flatnonzero(Estimate(grid, nk, halo, resident, slides).fits())
        if len(kept):
            cycles = Estimate(grid.only(kept), nk, halo, resident, slides).cycles()
            # Mirror images cost the same, and one of each will do.
            for at in np.unique(cycles, return_index=True)[1][:_KEPT]:
                gm, gn, partition = (
                    int(grid.gm[kept[at]]),
                    int(grid.gn[kept[at]]),
                    traffic[picks[kept[at]]].partition,
                )
                yield Ranked(
                    float(cycles[at]), Tiling(mapping, gm, gn, nk, halo, resident, partition, slides)
                )


def _divides(tiles: np.ndarray, parts: np.ndarray, may_drift: np.ndarray) -> np.ndarray:
    filled = tiles / (ceiling(tiles / parts) * parts)
    return np.asarray((filled == 1) | (may_drift & (filled >= _LEAST_FILLED)))


def estimated(tiling: Tiling, machine: Machine, intake: Intake | None = None) -> Ranked:
    sizes = (np.array([size]) for size in (0, tiling.gm, tiling.gn))
    grid = Grid(tiling.mapping, machine, intake, [traffic_of(tiling.partition, machine)], *sizes)
    return Ranked(
        float(Estimate(grid, tiling.nk, tiling.halo, tiling.resident, tiling.slides).cycles()[0]), tiling
    )
