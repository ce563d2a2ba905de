"""A weight gradient's tile: where its operands and result lie, and whether a cluster has room for it."""

from typing import Literal

import attrs

from kohaku_ir.ir.layout import Layout
from kohaku_ir.layouts.slots import Slots, TapTiles
from kohaku_ir.layouts.views import Quantised
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.placement import Placement, Result, Side
from kohaku_ir.passes.lowering.gemm.tiling import GROUP_ROWS, Tiling
from kohaku_ir.passes.lowering.gemm.weights.mappings import SlotMapping
from kohaku_ir.support.integers import round_up


def may_have_groups(mapping: SlotMapping, side: int, groups: int) -> bool:
    """Whether tiles of so many groups of channels keep within an operand whose layout they do not decide."""
    slots = mapping.slots[side]
    room = slots.groups if mapping.conv.groups == 1 else slots.bundle_groups
    return mapping.quantised[side] or round_up(slots.bundle_groups, groups) <= room


class SlotTiling(Tiling):
    """`fetched` counts positions along a row. A GEMM takes one."""

    __slots__ = ()

    mapping: SlotMapping

    @property
    def runs(self) -> int:
        return min(self.fetched, self.mapping.positions[2])

    @property
    def channel_groups(self) -> tuple[int, int]:
        """Of the gradient and of the input."""
        return self.gm, self.gn // self.mapping.taps

    def slots(self, side: int) -> Slots:
        slots, groups = self.mapping.slots[side], self.channel_groups[side]
        if not self.mapping.quantised[side]:
            return slots
        return attrs.evolve(slots, groups=groups, bundle_groups=round_up(slots.bundle_groups, groups))

    def page_entries(self, side: int, runs: int) -> int:
        mapping = self.mapping
        columns = ((runs - 1) * mapping.advance + mapping.across) * mapping.down if side else runs
        return columns * self.channel_groups[side]

    @property
    def places(self) -> Placement:
        mapping, conv = self.mapping, self.mapping.conv
        (d, d_group, d_tile), (x, x_group, x_tile) = self._operand(0, "a"), self._operand(1, "b")
        row, column = self.slots(1).strides(conv.images)[2:]
        (_, down), (_, across) = mapping.steps
        result = TapTiles(*self.channel_groups, mapping.down, mapping.across, conv.groups)
        _, *outer, row_tile, column_tile = result.strides(
            (conv.channels, conv.depth // conv.groups, *conv.kernel)
        )
        return Placement(
            Side(d, (d_group, 0, 0), row_tile=d_tile),
            Side(x, (x_group, down * row, across * column), column_tile=x_tile),
            Result(result, tuple(outer), row_tile, column_tile),
        )

    def _operand(self, side: int, name: Literal["a", "b"]) -> tuple[Layout, int, int]:
        """Its layout, and the entries between two groups of the convolution, and between two tiles."""
        slots, groups = self.slots(side), self.channel_groups[side]
        if not self.mapping.quantised[side]:
            return slots, slots.bundle_groups, groups
        tile = slots.strides(self.mapping.conv.images)[0]
        return Quantised(slots, name), slots.bundle_groups // groups * tile, tile

    def shape_fault(self) -> str | None:
        mapping, (m, n, _) = self.mapping, self._sizes
        if self.halo or self.resident != "none" or self.slides:
            return "a weight gradient takes halo=0, resident='none' and slides=False"
        if self.gn % mapping.taps:
            return (
                f"{n} must be a multiple of {GROUP_ROWS * mapping.taps}, to hold the taps of {mapping.name!r}"
            )
        for side, size in enumerate((m, n)):
            if not may_have_groups(mapping, side, self.channel_groups[side]):
                return f"{size} must divide the channels of an operand that the machine computes"
        return None

    def _l1_fault(self, side: Literal["a", "b"], fields: str, machine: Machine) -> str | None:
        entries, k = self.page_entries("ab".index(side), self.runs), self._sizes[2]
        if entries > machine.bank_entries:
            return f"{k} with {fields} needs {entries} entries, and a bank's limit is {machine.bank_entries}"
        return None
