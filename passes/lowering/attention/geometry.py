"""An attention's sizes and layouts. In its scores the blocks of keys come first, so a prefix is a run."""

from typing import NamedTuple

from kohaku_ir.dialects.prefix_attention import KEY_BLOCK, PrefixAttention
from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.layouts.matrices import Entry, Lanes, Tile
from kohaku_ir.layouts.views import Permuted, Reshaped, Stacked
from kohaku_ir.machine import mxfp7
from kohaku_ir.support.integers import ceil_div

KEY_GROUPS = KEY_BLOCK // mxfp7.LANES
SCORES = Lanes(3, 4)
"""Of [blocks, batch, heads, rows, keys of a block], as the clusters write it."""
WEIGHTS = Stacked(Entry(1, 1))
"""Of the same shape, as they read it."""

_TILE_ENTRIES = 128
_TILE_GROUPS = 32


class Geometry(NamedTuple):
    batch: int
    heads: int
    rows: int
    blocks: int
    """Of keys, in the whole cache."""
    depth: int
    """The entries that four queries or keys take."""
    columns: int
    """The entries that a block of values takes."""

    @staticmethod
    def of(op: PrefixAttention) -> "Geometry":
        batch, heads, rows, depth = op.queries.shape
        positions, width = op.values.shape[2:]
        return Geometry(
            batch, heads, rows, positions // KEY_BLOCK, ceil_div(depth, mxfp7.BLOCK), width // mxfp7.LANES
        )

    @property
    def matrices(self) -> int:
        return self.batch * self.heads

    @property
    def groups(self) -> int:
        """Of four rows, in a tile."""
        total, most = ceil_div(self.rows, mxfp7.LANES), min(_TILE_GROUPS, max(1, _TILE_ENTRIES // self.depth))
        return next(count for count in range(most, 0, -1) if total % count == 0)

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, mxfp7.LANES * self.groups)

    def scores_shape(self, blocks: int) -> Shape:
        return blocks, self.batch, self.heads, self.rows, KEY_BLOCK

    @property
    def result_layout(self) -> Layout:
        return Stacked(Tile((self.tiles, 1), self.groups, self.columns + 1))

    @property
    def operand_layouts(self) -> tuple[Layout | None, ...]:
        by_blocks = self.batch, 1, self.rows, self.blocks, KEY_BLOCK
        return (
            Stacked(Entry(1, self.depth)),
            Stacked(Entry(KEY_GROUPS, self.depth)),
            Permuted(Stacked(Entry(self.columns, 1)), (0, 1, 3, 2)),
            Reshaped(Permuted(SCORES, (3, 0, 1, 2, 4)), by_blocks),
            None,
        )
