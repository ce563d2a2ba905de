"""The tiles in which a contraction can go on a stream, and the elements that each one holds."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from kohaku_ir.formula import LANES
from kohaku_ir.ir.layout import Shape, digits
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, image_by_image, stack_by_stack
from kohaku_ir.passes.lowering.gemm.matmuls import each_matrix_tile, keeps_units
from kohaku_ir.passes.lowering.gemm.problems import Convolution
from kohaku_ir.passes.lowering.gemm.shares import Share
from kohaku_ir.passes.lowering.gemm.tiling import GROUP_ROWS, MOST_GROUPS, Tiling
from kohaku_ir.passes.lowering.interface import (
    CHANNELS,
    COLUMNS,
    IMAGES,
    ROWS,
    Cut,
    ImageTiles,
    Intake,
    TileCuts,
)

_FEWEST_GROUPS = 8
"""In a part of a row."""


def streamed_mappings(mapping: GemmMapping, intake: Intake) -> dict[GemmMapping, list[int]]:
    """The forms of a mapping whose tiles the intake can take, each with the groups of rows of those tiles."""
    by_image, conv, tiles = image_by_image(mapping), mapping.problem, intake.images
    if tiles is None:
        return {mapping: mapping.row_tiles or list(range(1, MOST_GROUPS + 1))}
    if by_image is None or not tiles.channels:
        return {}
    assert isinstance(conv, Convolution)
    row, band = mapping.row_groups, mapping.sweep.band
    found: dict[GemmMapping, list[int]] = {}
    if band or len(mapping.phases) > 1:
        if tiles.scatters:
            parts = [size for size in _divisors(row) if band and _FEWEST_GROUPS <= size < row]
            found[by_image] = parts + [height * row for height in _divisors(band or conv.y.count)]
        elif tiles.window and len(mapping.phases) == 1:
            found[by_image] = [height * row for height in _divisors(band) if height % tiles.window == 0]
        elif tiles.takes_images and len(mapping.phases) == 1:
            found[by_image] = [band * row]
    else:
        for height, strips in tiles.heights:
            if streamed := image_by_image(mapping, strips):
                found.setdefault(streamed, []).append(height * row)
        for stacks in tiles.stacks:
            if streamed := stack_by_stack(mapping, stacks):
                found[streamed] = [stacks.columns.height]
    most = min(MOST_GROUPS, intake.room * GROUP_ROWS // tiles.channels[0])
    return {
        each: kept
        for each, sizes in found.items()
        if (kept := [gm for gm in sizes if gm <= most and _holds_folds(each, gm, tiles)])
    }


def _holds_folds(mapping: GemmMapping, gm: int, tiles: ImageTiles) -> bool:
    if not tiles.folds:
        return True
    (images, _, rows, columns), sweep = tiles.folds, mapping.sweep
    is_banded_alike = (sweep.abreast, sweep.cuts, sweep.band) == (images.count, rows.count, rows.spacing)
    return (
        is_banded_alike and len(mapping.phases) == 1 and (gm >= mapping.row_groups or gm % columns.count == 0)
    )


def takes_tile(intake: Intake, mapping: GemmMapping, gm: int, gn: int) -> bool:
    """Whether the cores can finish it apart from the others, and have room for it."""
    if (mapping.history + 1) * gm * gn > intake.room:
        return False
    if intake.images:
        channels, rest = divmod(GROUP_ROWS * gn, mapping.stacked)
        return not rest and channels in intake.images.channels
    return keeps_units(mapping, intake.units, gm, gn)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def stream_fault(tiling: Tiling) -> str | None:
    if not isinstance(tiling.mapping.problem, Convolution):
        return None
    row, mapping = tiling.mapping.row_groups, tiling.mapping
    if mapping.stacks and (tiling.gm, tiling.resident, tiling.partition.parts[1]) != (row, "b", 1):
        return (
            f"a pool takes these tiles down whole images, which needs tile_m={GROUP_ROWS * row}, "
            "resident='b' and a partition that leaves the rows whole"
        )
    divides_a_row = mapping.sweep.band and row % tiling.gm == 0
    if not divides_a_row and (tiling.gm % row or mapping.rows % tiling.gm):
        tile_m, pixels = GROUP_ROWS * tiling.gm, GROUP_ROWS * row
        return f"tile_m={tile_m} must divide an image into rows of {pixels}, to feed a stream"
    return None


def streamed_tile(tiling: Tiling, shape: Shape) -> Shape:
    """The size of the first tile along each axis."""
    if stacks := tiling.mapping.stacks:
        channels = min(shape[CHANNELS], GROUP_ROWS * tiling.gn // stacks.rows.height)
        return 1, channels, stacks.rows.height, GROUP_ROWS * stacks.columns.height
    first = Share(0, [range(1)] * len(tiling.mapping.outer), range(1), range(1), (0, 0))
    return tuple(len(cut.indices) for cut in next(each_tile(tiling, shape, first)))


def each_tile(tiling: Tiling, shape: Shape, share: Share) -> Iterator[TileCuts]:
    """In the order in which the cluster finishes them."""
    if not isinstance(tiling.mapping.problem, Convolution):
        return each_matrix_tile(tiling, shape, share)
    return (_each_stack if tiling.mapping.stacks else _each_part)(tiling, shape, share)


def _each_stack(tiling: Tiling, shape: Shape, share: Share) -> Iterator[TileCuts]:
    stacks, group = tiling.mapping.stacks, LANES * tiling.gn
    assert stacks is not None
    rows, columns, width = stacks.rows, stacks.columns, GROUP_ROWS * tiling.gn // stacks.rows.height

    @functools.cache
    def image(number: int) -> Cut:
        return Cut(np.array([number]), np.zeros(1, np.int64))

    @functools.cache
    def channels(tile: int) -> Cut:
        indices = np.arange(tile * width, min(shape[CHANNELS], (tile + 1) * width))
        return Cut(indices, digits(len(indices), (GROUP_ROWS, 1), top=LANES))

    @functools.cache
    def down(tile: int) -> Cut:
        count = rows.height * (stacks.history + 1) if tile >= stacks.history else 0
        offsets = digits(count, (rows.height, group // rows.height), top=tiling.gm * group)
        return Cut(rows.starts[tile - stacks.history] + np.arange(count), offsets)

    @functools.cache
    def across(number: int) -> Cut:
        starts = columns.starts[GROUP_ROWS * number :][:GROUP_ROWS]
        indices = np.add.outer(starts, np.arange(columns.height)).reshape(-1)
        return Cut(indices, digits(len(indices), (columns.height, group), top=GROUP_ROWS), repeats_edges=True)

    for _, number, column, row in itertools.product(*share.batch, share.columns, share.rows):
        yield image(number // stacks.passes), channels(column), down(row), across(number % stacks.passes)


def _each_part(tiling: Tiling, shape: Shape, share: Share) -> Iterator[TileCuts]:
    mapping, conv = tiling.mapping, tiling.mapping.problem
    assert isinstance(conv, Convolution)
    sweep, strips, layout = mapping.sweep, mapping.strips, tiling.places.result.layout
    # With the rows of a pool's padding, a strip can be higher than the whole image.
    offsets = layout.offsets((*shape[:ROWS], strips.height if strips else shape[ROWS], shape[COLUMNS]))
    parts, height = max(1, mapping.row_groups // tiling.gm), max(1, tiling.gm // mapping.row_groups)

    def cut(axis: int, indices: np.ndarray) -> Cut:
        indices = indices[indices < shape[axis]]
        return Cut(indices, offsets[axis][indices] - offsets[axis][indices[:1]].sum())

    @functools.cache
    def images(number: int) -> Cut:
        return cut(IMAGES, number * sweep.abreast + np.arange(sweep.abreast))

    @functools.cache
    def channels(bundle: int, tile: int) -> Cut:
        width, size = GROUP_ROWS * tiling.gn, conv.bundles[2]
        return cut(CHANNELS, bundle * size + np.arange(tile * width, min(size, (tile + 1) * width)))

    @functools.cache
    def rows(number: int, first: int) -> Cut:
        if strips:
            return Cut(strips.starts[number] + np.arange(height), offsets[ROWS], repeats_edges=True)
        starts = sweep.band * np.arange(sweep.cuts if sweep.band else 1) + number * height
        return cut(ROWS, first + conv.y.stride * np.add.outer(starts, np.arange(height)).reshape(-1))

    @functools.cache
    def columns(part: int, first: int) -> Cut:
        width = sweep.pitch // parts
        return cut(COLUMNS, first + conv.x.stride * (part * width + np.arange(width)))

    by_columns = tiling.resident == "b"
    tiles = (share.columns, share.rows) if by_columns else (share.rows, share.columns)
    places = itertools.product(*share.batch, *tiles)
    for (bundle, image, slower, faster), (y, x) in itertools.product(places, conv.phases):
        row, column = (faster, slower) if by_columns else (slower, faster)
        yield images(image), channels(bundle, column), rows(row // parts, y), columns(row % parts, x)
