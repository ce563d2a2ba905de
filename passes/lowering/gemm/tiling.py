"""A mapping with its sizes in the machine's own units, and whether a cluster has room for it."""

import itertools
from typing import Literal, NamedTuple

from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, tap_pages
from kohaku_ir.passes.lowering.gemm.partitions import ClusterPartition
from kohaku_ir.passes.lowering.gemm.placement import Placement, place
from kohaku_ir.passes.lowering.gemm.room import Room, room_on
from kohaku_ir.passes.lowering.gemm.sliding import planes_of, sliding_sizes, window_of
from kohaku_ir.support.integers import ceil_div

Resident = Literal["none", "a", "b"]

GROUP_ROWS = 4
BLOCK_DEPTH = 32
MOST_GROUPS = 255
"""A GEMM counts its groups of rows, and of columns, with 8 bits."""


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
    slides: bool = False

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
        if self.slides and (self.gm not in sliding_sizes(mapping) or self.resident != "b" or self.runs > 1):
            allowed = [GROUP_ROWS * size for size in sliding_sizes(mapping)]
            return f"slides=True needs resident='b', the least tile_k, and a tile_m in {allowed}, not {m}"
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
        rows = f"{m} and halo={GROUP_ROWS * self.halo}" if any(self._halos) else m
        return self._l1_fault("a", rows, machine) or self._l1_fault("b", n, machine)

    def keeps(self, side: Literal["a", "b"]) -> bool:
        """Whether all that a tile reads of that factor is in L1 at once."""
        return side == self.resident or (side == "a" and self.slides)

    def room(self, side: Literal["a", "b"], machine: Machine) -> Room:
        entries, pages = self._pages(side)
        groups = self.gm if side == "a" else self.gn
        return room_on(side, self.mapping, groups, entries, pages if self.keeps(side) else None, machine)

    @property
    def _halos(self) -> list[int]:
        """Of the pages of A in one chunk of K."""
        sharing = (
            [list(itertools.chain(*self.mapping.phases))] if self.resident == "a" else self.mapping.phases
        )
        return [page.halo for some in sharing for page in tap_pages(some, self.halo)]

    def _pages(self, side: Literal["a", "b"]) -> tuple[int, int]:
        """The entries of a factor's page, and how many pages one tile reads."""
        if side == "a" and self.slides:
            history, overlap = map(int, window_of(self.mapping, self.gm))
            pages = (history + 1) * len(planes_of(self.mapping))
            return (self.gm + overlap) * self.nk, pages * self.mapping.blocks // self.nk
        groups = self.gm + max(self._halos) if side == "a" else self.gn
        pages = len(self._halos) if side == "a" else sum(map(len, self.mapping.phases))
        return groups * self.nk * (
            1 if side == self.resident else self.runs
        ), pages * self.mapping.blocks // self.nk

    def _l1_fault(self, side: Literal["a", "b"], fields: str, machine: Machine) -> str | None:
        (entries, needed), k = self._pages(side), self._sizes[2]
        if entries > machine.bank_entries:
            return f"{k} with {fields} needs {entries} entries, and a bank's limit is {machine.bank_entries}"
        room = int(self.room(side, machine).pages)
        if self.keeps(side) and needed > room:
            cause = f"resident={side!r}" if side == self.resident else "slides=True"
            return f"{cause} with {fields} and {k} needs {needed} pages, and L1's limit is {room}"
        return None

    @property
    def _sizes(self) -> tuple[str, str, str]:
        """The tile as a schedule gives it."""
        rows, columns, depth = GROUP_ROWS * self.gm, GROUP_ROWS * self.gn, BLOCK_DEPTH * self.fetched
        return f"tile_m={rows}", f"tile_n={columns}", f"tile_k={depth}"
