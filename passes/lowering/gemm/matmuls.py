"""The tiles in which a matmul can go on a stream, and the elements that each one holds."""

import functools
import itertools
from collections.abc import Iterator
from typing import cast

import numpy as np

from kohaku_ir.formula import LANES
from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.layouts.views import merged_pitches
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping
from kohaku_ir.passes.lowering.gemm.problems import Matmul
from kohaku_ir.passes.lowering.gemm.shares import Share
from kohaku_ir.passes.lowering.gemm.tiling import GROUP_ROWS, Tiling
from kohaku_ir.passes.lowering.interface import Cut, TileCuts
from kohaku_ir.passes.lowering.progressions import dot


def keeps_units(mapping: GemmMapping, units: Shape, gm: int, gn: int) -> bool:
    """Whether along each axis a tile has a multiple of the unit, or all."""
    problem = mapping.problem
    assert isinstance(problem, Matmul)
    shape = *(mapping.outer or problem.a[:-2]), problem.a[-2], problem.b[-1]
    sizes = [*[1] * (len(shape) - 2), GROUP_ROWS * gm, GROUP_ROWS * gn]
    if mapping.name == "merged":
        sizes[:-2] = (max(1, GROUP_ROWS * gm // pitch) for pitch in merged_pitches(shape[:-1])[1:-1])
    return all(
        size >= whole or size % unit == 0 for size, whole, unit in zip(sizes, shape, units, strict=True)
    )


def each_matrix_tile(tiling: Tiling, shape: Shape, share: Share) -> Iterator[TileCuts]:
    """In the order in which the cluster finishes them."""
    result, span = tiling.places.result, tiling.gm * tiling.gn
    by_number = _tiles(result.layout, shape, LANES * span)
    by_columns = tiling.resident == "b"
    tiles = (share.columns, share.rows) if by_columns else (share.rows, share.columns)
    for *outer, slower, faster in itertools.product(*share.batch, *tiles):
        row, column = (faster, slower) if by_columns else (slower, faster)
        word = dot([*outer, row, column], [*result.outer, result.row_tile, result.column_tile])
        yield by_number[cast(int, word) // span]


@functools.lru_cache(maxsize=16)
def _tiles(layout: Layout, shape: Shape, elements: int) -> dict[int, TileCuts]:
    """By their place in the layout. Each axis adds a number of whole tiles, and a place within one."""
    by_axis = []
    for table in layout.offsets(shape):
        numbers, offsets = np.divmod(table, elements)
        groups = ((number, np.flatnonzero(numbers == number)) for number in np.unique(numbers).tolist())
        by_axis.append([(number, Cut(indices, offsets[indices])) for number, indices in groups])
    return {
        sum(number for number, _ in parts): tuple(cut for _, cut in parts)
        for parts in itertools.product(*by_axis)
    }
