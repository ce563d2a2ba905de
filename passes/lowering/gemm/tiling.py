"""A mapping with its sizes in the machine's own units, and whether a cluster has room for it."""

import itertools
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, tap_pages
from kohaku_ir.passes.lowering.gemm.partitions import ClusterPartition
from kohaku_ir.passes.lowering.gemm.placement import Placement, place
from kohaku_ir.support.integers import ceil_div

Resident = Literal["none", "a", "b"]

GROUP_ROWS = 4
BLOCK_DEPTH = 32
MOST_GROUPS = 255
"""A GEMM counts its groups of rows, and of columns, with 8 bits."""


Count = TypeVar("Count", int, np.ndarray)


def further_pages(mapping: GemmMapping, side: Resident) -> int:
    """The pages that a side needs for addends, the bias and the signs, if its own operand is resident."""
    if not (mapping.addends or mapping.needs_ones):
        return 0
    return 1 if side == "a" and not mapping.addends else 2


def further_entries(mapping: GemmMapping, side: Resident, gm: Count, gn: Count) -> Count:
    return further_pages(mapping, side) * (gm if side == "a" else gn)


def pages_of_room(page: Count, taken: Count, machine: Machine) -> Count:
    """How many pages fit a side of L1, where no page may lie in two banks and some of the last is taken."""
    bank = machine.bank_entries
    return (machine.l1_banks - 1) * (bank // page) + (bank - taken) // page


def fits_residuals(mapping: GemmMapping, gn: int) -> bool:
    """Whether each tile has whole blocks of a residual's channels, and none that it lacks."""
    blocks = ceil_div(mapping.columns, 8)
    is_whole = (gn % 8 == 0 and blocks % (gn // 8) == 0) or mapping.columns <= gn <= 8 * blocks
    return is_whole or not any(addend.is_identity for addend in mapping.addends)


class Tiling(NamedTuple):
    mapping: GemmMapping
    gm: int
    gn: int
    fetched: int
    """The K blocks that are fetched at a time."""
    halo: int
    """In groups."""
    resident: Resident
    partition: ClusterPartition

    @property
    def nk(self) -> int:
        return self.mapping.gemm_blocks(self.fetched)

    @property
    def runs(self) -> int:
        """The GEMMs along K that one fetch serves."""
        return min(self.fetched, self.mapping.blocks) // self.nk

    @property
    def tiles(self) -> tuple[int, int]:
        return ceil_div(self.mapping.rows, self.gm), ceil_div(self.mapping.columns, self.gn)

    @property
    def places(self) -> Placement:
        return place(self.mapping, self.gm, self.gn, self.nk)

    def shape_fault(self) -> str | None:
        """Why the mapping cannot have this tile, on any machine."""
        mapping, sizes, (m, n, _) = self.mapping, self.mapping.row_tiles, self._sizes
        if sizes is not None and self.gm not in sizes:
            allowed = sorted({GROUP_ROWS * size for size in sizes if size <= MOST_GROUPS})
            return f"{m} must be one of {allowed}, to hold whole matrices of the mapping 'merged'"
        if mapping.fused and self.gn != mapping.columns:
            width = GROUP_ROWS * mapping.columns
            return f"{n} must be {width}, to hold all phases of the mapping {mapping.name!r}"
        if mapping.output != "plain" and self.gn % 8:
            return f"{n} must be a multiple of 32, for a result that clusters read again"
        if not fits_residuals(mapping, self.gn):
            return f"{n} must be a multiple of 32 that divides the channels, to add a residual"
        return None

    def capacity_fault(self, machine: Machine) -> str | None:
        """What a cluster of that machine has no room for."""
        (m, n, _), last = self._sizes, max(self.partition.clusters)
        if last >= len(machine.clusters):
            return f"partition names cluster {last}, and the machine has {len(machine.clusters)}"
        if self.gm * self.gn > machine.acc_subtiles:
            elements, limit = (GROUP_ROWS**2 * count for count in (self.gm * self.gn, machine.acc_subtiles))
            return f"{m} by {n} is {elements} elements, and the accumulator's limit is {limit}"
        taps = list(itertools.chain(*self.mapping.phases))
        sharing = [taps] if self.resident == "a" else self.mapping.phases
        halos = [page.halo for some in sharing for page in tap_pages(some, self.halo)]
        rows = f"{m} and halo={GROUP_ROWS * self.halo}" if any(halos) else m
        a_fault = self._l1_fault("a", self.gm + max(halos), len(halos), rows, machine)
        return a_fault or self._l1_fault("b", self.gn, len(taps), n, machine)

    def _l1_fault(self, side: Resident, groups: int, pages: int, fields: str, machine: Machine) -> str | None:
        """For an operand that has so many pages of so many groups in each chunk of K."""
        entries, k = groups * self.nk * (1 if side == self.resident else self.runs), self._sizes[2]
        if entries > machine.bank_entries:
            return f"{k} with {fields} needs {entries} entries, and a bank's limit is {machine.bank_entries}"
        needed = pages * self.mapping.blocks // self.nk
        taken = further_entries(self.mapping, side, self.gm, self.gn)
        room = pages_of_room(entries, taken, machine) if taken <= machine.bank_entries else 0
        if side == self.resident and needed > room:
            return f"resident={side!r} with {fields} and {k} needs {needed} pages, and L1's limit is {room}"
        return None

    @property
    def _sizes(self) -> tuple[str, str, str]:
        """The tile as a schedule gives it."""
        rows, columns, depth = GROUP_ROWS * self.gm, GROUP_ROWS * self.gn, BLOCK_DEPTH * self.fetched
        return f"tile_m={rows}", f"tile_n={columns}", f"tile_k={depth}"
