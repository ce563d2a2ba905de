"""A mapping with its sizes in the machine's own units, and whether a cluster has room for it."""

import itertools
from typing import Literal, NamedTuple

from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, tap_pages
from kohaku_ir.passes.lowering.gemm.partitions import ClusterPartition
from kohaku_ir.passes.lowering.gemm.placement import Result, Side, place
from kohaku_ir.support.integers import ceil_div

Resident = Literal["none", "a", "b"]

GROUP_ROWS = 4
BLOCK_DEPTH = 32
MOST_GROUPS = 255
"""A GEMM counts its groups of rows, and of columns, with 8 bits."""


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
    def places(self) -> tuple[Side, Side, Result]:
        return place(self.mapping, self.gm, self.gn, self.nk)

    def shape_fault(self) -> str | None:
        """Why the mapping cannot have this tile, on any machine."""
        mapping, sizes = self.mapping, self.mapping.row_tiles
        if sizes is not None and self.gm not in sizes:
            allowed = sorted({GROUP_ROWS * size for size in sizes if size <= MOST_GROUPS})
            return f"tile_m={GROUP_ROWS * self.gm} must be one of {allowed}, to hold whole matrices of the mapping 'merged'"
        if mapping.fused and self.gn != mapping.columns:
            return f"tile_n={GROUP_ROWS * self.gn} must be {GROUP_ROWS * mapping.columns}, to hold all phases of the mapping {mapping.name!r}"
        return None

    def capacity_fault(self, machine: Machine) -> str | None:
        """What a cluster of that machine has no room for."""
        mapping = self.mapping
        m, n, k = (
            f"tile_m={GROUP_ROWS * self.gm}",
            f"tile_n={GROUP_ROWS * self.gn}",
            f"tile_k={BLOCK_DEPTH * self.fetched}",
        )
        if max(self.partition.clusters) >= len(machine.clusters):
            return f"partition names cluster {max(self.partition.clusters)}, and the machine has {len(machine.clusters)}"
        if self.gm * self.gn > machine.acc_subtiles:
            return f"{m} by {n} is {16 * self.gm * self.gn} elements, and the accumulator's limit is {16 * machine.acc_subtiles}"
        taps = list(itertools.chain(*mapping.phases))
        pages = [
            page
            for some in ([taps] if self.resident == "a" else mapping.phases)
            for page in tap_pages(some, self.halo)
        ]
        halo = max(page.halo for page in pages)
        a_fields = f"{m} and halo={GROUP_ROWS * self.halo}" if halo else m
        for side, groups, count, fields in (
            ("a", self.gm + halo, len(pages), a_fields),
            ("b", self.gn, len(taps), n),
        ):
            page = groups * self.nk * (1 if side == self.resident else self.runs)
            if page > machine.bank_entries:
                return f"{k} with {fields} needs {page} entries of L1, and a bank's limit is {machine.bank_entries}"
            needed, room = (
                count * mapping.blocks // self.nk,
                machine.l1_banks * (machine.bank_entries // page),
            )
            if side == self.resident and needed > room:
                return f"resident={side!r} with {fields} and {k} needs {needed} pages of L1, and the limit is {room}"
        return None
