"""Where a mapping puts its operands and its result, for a size of tile."""

import functools
import math
from typing import NamedTuple

import attrs

from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.layouts import Entry, Tile
from kohaku_ir.layouts.convolution import Bands, Filters, Patches, PhaseFilters, PixelOrder, Swept
from kohaku_ir.layouts.views import Merged, Quantised, Stacked, permuted, reshaped
from kohaku_ir.passes.lowering.gemm.mappings import (
    ENTRY_ELEMENTS,
    GemmMapping,
    bundles_of,
    missing_blocks,
    shifts_and_phases,
)
from kohaku_ir.passes.lowering.gemm.problems import Convolution, Matmul
from kohaku_ir.support.integers import ceil_div, round_up


class Side(NamedTuple):
    """An operand's layout, and its strides in entries."""

    layout: Layout
    outer: Shape
    tile: int
    chunk: int
    plane: int = 0


class Result(NamedTuple):
    """The result's layout, and its strides in words."""

    layout: Layout
    outer: Shape
    row_tile: int
    column_tile: int
    phase: int = 0


@functools.lru_cache(maxsize=1024)
def place(mapping: GemmMapping, gm: int, gn: int, nk: int) -> tuple[Side, Side, Result]:
    placer = _place_matmul if isinstance(mapping.problem, Matmul) else _place_convolution
    a, b, result = placer(mapping, gm, gn, nk)
    if mapping.quantised[0]:
        a = a._replace(layout=Quantised(a.layout, "a"))
    if mapping.quantised[1]:
        b = b._replace(layout=Quantised(b.layout, "b"))
    return a, b, result


def _place_matmul(mapping: GemmMapping, gm: int, gn: int, nk: int) -> tuple[Side, Side, Result]:
    assert isinstance(mapping.problem, Matmul)

    def batched(layout: Layout, shape: Shape, unit: int) -> tuple[Layout, Shape]:
        if mapping.name == "merged":
            return Merged(layout) if len(shape) > 2 else layout, ()
        batch = (1,) * (len(mapping.outer) + 2 - len(shape)) + shape[:-2]
        each = layout.elements(shape[-2:]) // unit
        strides = tuple(
            each * math.prod(batch[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(batch)
        )
        return Stacked(layout) if len(shape) > 2 else layout, strides

    a, b = mapping.problem.a, mapping.problem.b
    swap = (*range(len(b) - 2), len(b) - 1, len(b) - 2)
    b_layout, b_strides = batched(Entry(gn, nk), tuple(b[axis] for axis in swap), ENTRY_ELEMENTS)
    tile = Tile((ceil_div(mapping.rows, gm), ceil_div(mapping.columns, gn)), gm, gn)
    return (
        Side(*batched(Entry(gm, nk), a, ENTRY_ELEMENTS), gm * mapping.blocks, gm * nk),
        Side(permuted(b_layout, swap), b_strides, gn * mapping.blocks, gn * nk),
        Result(
            *batched(tile, (*(mapping.outer or a[:-2]), a[-2], b[-1]), 16),
            tile.grid[1] * tile.span,
            tile.span,
        ),
    )


def _place_convolution(mapping: GemmMapping, gm: int, gn: int, nk: int) -> tuple[Side, Side, Result]:
    conv, geometry = mapping.problem, mapping.geometry
    assert isinstance(conv, Convolution) and geometry is not None
    rows, tiles = round_up(mapping.rows, gm), ceil_div(mapping.columns, gn)
    if isinstance(geometry, PixelOrder):
        assert conv.unfolding is not None
        weights = (conv.channels, conv.depth, *conv.kernel)
        flat = (conv.channels, math.prod(weights[1:]))
        patches = Patches(Entry(gm, nk), geometry, *conv.unfolding, mapping.strips)
        each = ((rows * mapping.blocks,), (0,)) if mapping.by_image else ((), ())
        return (
            Side(patches, each[0], gm * mapping.blocks, gm * nk),
            Side(reshaped(Entry(gn, nk), flat, weights), each[1], gn * mapping.blocks, gn * nk),
            Result(Swept(geometry, rows, gn, conv.channels), (), gm * gn, rows * gn),
        )
    plane = (
        geometry.sub_plane(conv.images) * nk
        if isinstance(geometry, Bands)
        else geometry.sub_plane(conv.images) // 4
    )
    chunk = plane * math.prod(geometry.step)
    if isinstance(geometry, Bands):
        tail = nk * (gm + geometry.sweep.pitch) + chunk * ceil_div(missing_blocks(conv), nk)
        geometry = attrs.evolve(geometry, blocks=nk, tail=tail)
    else:
        past_the_end = rows - mapping.rows + 1 + chunk * missing_blocks(conv)
        geometry = attrs.evolve(geometry, tail=max(geometry.tail, past_the_end))
    weights_chunk = gn * nk * (len(mapping.phases[0]) if mapping.fused else math.prod(conv.kernel))
    weights_tile = weights_chunk * mapping.blocks // nk
    filters: Layout = Filters(gn, nk, conv.transposed, conv.groups, conv.bundled)
    ys, xs = (tuple(first for first, _ in axis.phases) for axis in (conv.y, conv.x))
    swept = Swept(geometry.sweep, rows, gn, bundles_of(conv)[2], (conv.y.stride, conv.x.stride), (ys, xs))
    if mapping.fused:
        filters = PhaseFilters(nk, *map(shifts_and_phases, (conv.y, conv.x), conv.kernel))
        swept = attrs.evolve(swept, gn=ceil_div(conv.channels, 4), fused=True)
    column_tile = len(mapping.phases) * rows * gn
    a_outer = (
        geometry.sweep.rows * geometry.sweep.pitch // 4 if mapping.by_image else chunk * mapping.blocks // nk
    )
    return (
        Side(geometry, (a_outer,), gm * nk, chunk, plane),
        Side(filters, (0 if mapping.by_image else tiles * weights_tile,), weights_tile, weights_chunk),
        Result(swept, (tiles * column_tile,), gm * gn, column_tile, rows * gn),
    )
