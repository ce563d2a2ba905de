"""Where a mapping puts its operands and its result, for a size of tile."""

import functools
import math
from typing import Literal, NamedTuple

import attrs
import numpy as np

from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.layouts import Entry, Tile
from kohaku_ir.layouts.bands import Bands
from kohaku_ir.layouts.convolution import (
    Filters,
    Patches,
    PhaseFilters,
    PixelOrder,
    Planes,
    Swept,
    columns_of,
)
from kohaku_ir.layouts.digits import ONES, Digits, Exact
from kohaku_ir.layouts.stacks import StackedFilters, StackedPatches
from kohaku_ir.layouts.views import Merged, Quantised, Signed, Stacked, permuted, reshaped
from kohaku_ir.machine.mxfp7 import ENTRY_BYTES
from kohaku_ir.passes.lowering.gemm.mappings import ENTRY_ELEMENTS, GemmMapping, shifts_and_phases
from kohaku_ir.passes.lowering.gemm.problems import Convolution, Matmul
from kohaku_ir.passes.lowering.gemm.room import identity_entries
from kohaku_ir.passes.lowering.gemm.signs import STEP_NUMBERS
from kohaku_ir.support.integers import ceil_div, round_up


@attrs.frozen(eq=False)
class Side:
    """An operand's layout, and its strides in entries."""

    layout: Layout
    outer: Shape = ()
    row_tile: int = 0
    column_tile: int = 0
    chunk: int = 0
    plane: int = 0
    first: int = 0
    table: np.ndarray | None = None
    """Its contents, if it is no argument of the fusion."""

    @property
    def table_entries(self) -> int:
        assert self.table is not None
        return self.layout.nbytes(self.table.shape) // ENTRY_BYTES


class Addend(NamedTuple):
    """K blocks that one phase adds after its own, a GEMM for each."""

    a: Side
    b: Side
    blocks: int
    phase: int


class Result(NamedTuple):
    """The result's layout, and its strides in words."""

    layout: Layout
    outer: Shape
    row_tile: int
    column_tile: int
    phase: int = 0


class Placement(NamedTuple):
    a: Side
    b: Side
    result: Result
    addends: tuple[Addend, ...] = ()
    bias: Side | None = None
    ones: Side | None = None
    """What the bias and the steps are multiplied by."""
    steps: Side | None = None
    """The numbers that turn a sum into the mask of its signs."""

    @property
    def sides(self) -> list[Side]:
        """All that is read, with the fusion's arguments in their order."""
        addends = (side for addend in self.addends for side in (addend.a, addend.b))
        return [side for side in (self.a, self.b, *addends, self.bias, self.ones, self.steps) if side]

    @property
    def argument_layouts(self) -> tuple[Layout, ...]:
        return tuple(side.layout for side in self.sides if side.table is None)


@functools.lru_cache(maxsize=4096)
def place(mapping: GemmMapping, gm: int, gn: int, nk: int) -> Placement:
    if isinstance(mapping.problem, Matmul):
        placed = _place_matmul(mapping, mapping.problem, gm, gn, nk)
    else:
        placer = _place_patches if isinstance(mapping.geometry, PixelOrder) else _place_planes
        placed = _with_further_blocks(Placement(*placer(mapping, gm, gn, nk)), mapping, gm, gn)
    placed = placed._replace(a=_packed(placed.a, mapping, 0, "a"), b=_packed(placed.b, mapping, 1, "b"))
    if mapping.needs_ones:
        ones = np.broadcast_to(ONES, (gm, 4, len(ONES)))
        placed = placed._replace(ones=Side(Exact("a"), (0,) * len(placed.a.outer), table=ones))
    return placed


def _packed(side: Side, mapping: GemmMapping, argument: int, name: Literal["a", "b"]) -> Side:
    return attrs.evolve(side, layout=Quantised(side.layout, name)) if mapping.quantised[argument] else side


def _place_matmul(mapping: GemmMapping, problem: Matmul, gm: int, gn: int, nk: int) -> Placement:
    tile = Tile((ceil_div(mapping.rows, gm), ceil_div(mapping.columns, gn)), gm, gn)
    shape = *(mapping.outer or problem.a[:-2]), problem.a[-2], problem.b[-1]
    result = Result(*_batched(mapping, tile, shape, 16), tile.grid[1] * tile.span, tile.span)
    addends, argument = [], 2
    for addend in problem.addends:
        a = _packed(_rows(mapping, addend, gm, 1), mapping, argument, "a")
        if addend.is_identity:
            addends.append(_residual(a, gn, shuffled=False, phase=0))
        else:
            b = _packed(_columns(mapping, addend, gn, 1), mapping, argument + 1, "b")
            addends.append(Addend(a, b, addend.blocks, 0))
        argument += 1 if addend.is_identity else 2
    bias = None
    if problem.bias is not None:
        strides = _batch_strides(mapping, problem.bias, round_up(mapping.columns, gn))
        bias = Side(Digits(gn, problem.b[-1]), strides, column_tile=gn)
    a, b = _rows(mapping, problem, gm, nk), _columns(mapping, problem, gn, nk)
    return Placement(a, b, result, tuple(addends), bias)


def _rows(mapping: GemmMapping, problem: Matmul, gm: int, nk: int) -> Side:
    layout, strides = _batched(mapping, Entry(gm, nk), problem.a, ENTRY_ELEMENTS)
    return Side(layout, strides, row_tile=gm * problem.blocks, chunk=gm * nk)


def _columns(mapping: GemmMapping, problem: Matmul, gn: int, nk: int) -> Side:
    b = problem.b
    swap = (*range(len(b) - 2), len(b) - 1, len(b) - 2)
    layout, strides = _batched(mapping, Entry(gn, nk), tuple(b[axis] for axis in swap), ENTRY_ELEMENTS)
    return Side(permuted(layout, swap), strides, column_tile=gn * problem.blocks, chunk=gn * nk)


def _batched(mapping: GemmMapping, layout: Layout, shape: Shape, unit: int) -> tuple[Layout, Shape]:
    """A matrix's layout for a whole batch, and the strides of the batch in `unit` elements."""
    if mapping.name == "merged":
        return Merged(layout) if len(shape) > 2 else layout, ()
    strides = _batch_strides(mapping, shape, layout.elements(shape[-2:]) // unit)
    return Stacked(layout) if len(shape) > 2 else layout, strides


def _batch_strides(mapping: GemmMapping, shape: Shape, each: int) -> Shape:
    batch = ((1,) * len(mapping.outer) + shape[:-2])[len(shape[:-2]) :]
    return tuple(each * math.prod(batch[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(batch))


def _strides(mapping: GemmMapping, bundle: int, image: int) -> Shape:
    return (bundle, image)[: len(mapping.outer)]


def _place_patches(mapping: GemmMapping, gm: int, gn: int, nk: int) -> tuple[Side, Side, Result]:
    conv, blocks = mapping.problem, mapping.blocks
    assert isinstance(conv, Convolution) and conv.unfolding is not None
    weights, depth = (conv.channels, conv.depth, *conv.kernel), conv.depth * math.prod(conv.kernel)
    if mapping.stacks:
        channels = 4 * gn // mapping.stacked
        filters: Layout = StackedFilters(Entry(gn, nk), conv.unfolding[0], mapping.stacked, channels)
    elif mapping.output == "plain":
        filters = reshaped(Entry(gn, nk), (conv.channels, depth), weights)
    else:
        filters = reshaped(Filters(gn, nk, shuffled=True), (conv.channels, depth, 1, 1), weights)
    patches = (
        StackedPatches(Entry(gm, nk), mapping.stacks, *conv.unfolding)
        if mapping.stacks
        else Patches(Entry(gm, nk), mapping.sweep, *conv.unfolding, mapping.strips)
    )
    image = round_up(mapping.rows, gm) * blocks
    return (
        Side(patches, _strides(mapping, 0, image), row_tile=gm * blocks, chunk=gm * nk),
        Side(filters, _strides(mapping, 0, 0), column_tile=gn * blocks, chunk=gn * nk),
        _swept(mapping, gm, gn),
    )


def _place_planes(mapping: GemmMapping, gm: int, gn: int, nk: int) -> tuple[Side, Side, Result]:
    conv = mapping.problem
    assert isinstance(conv, Convolution)
    filters: Layout = Filters(gn, nk, conv.transposed, conv.groups, conv.bundled, mapping.output != "plain")
    if mapping.fused:
        filters = PhaseFilters(nk, *map(shifts_and_phases, (conv.y, conv.x), conv.kernel))
    chunk = gn * nk * (len(mapping.phases[0]) if mapping.fused else math.prod(conv.kernel))
    tile = chunk * mapping.blocks // nk
    bundle = ceil_div(mapping.columns, gn) * tile
    weights = Side(filters, _strides(mapping, bundle, 0), column_tile=tile, chunk=chunk)
    return _image(mapping, conv, gm, nk), weights, _swept(mapping, gm, gn)


def _image(mapping: GemmMapping, conv: Convolution, gm: int, nk: int) -> Side:
    """The activation that the convolution or one of its addends reads."""
    geometry, sweep = mapping.geometry, mapping.sweep
    assert isinstance(geometry, Planes | Bands)
    geometry = attrs.evolve(geometry, step=(conv.y.step, conv.x.step))
    plane = geometry.sub_plane(conv.images) * nk if sweep.band else geometry.sub_plane(conv.images) // 4
    chunk = plane * math.prod(geometry.step)
    missing = chunk * ceil_div(conv.missing_blocks, nk)
    if mapping.shares_layout:
        past_the_end = -mapping.rows % gm + (sweep.pitch if sweep.band else 1)
        geometry = attrs.evolve(geometry, tail=max(geometry.tail, past_the_end + missing))
    else:
        assert isinstance(geometry, Bands)
        geometry = attrs.evolve(geometry, blocks=nk, tail=nk * (gm + sweep.pitch) + missing)
    outer = _strides(mapping, chunk * mapping.blocks // nk, sweep.rows * mapping.row_groups * nk)
    return Side(geometry, outer, row_tile=gm * nk, chunk=chunk, plane=plane)


def _swept(mapping: GemmMapping, gm: int, gn: int) -> Result:
    conv, rows = mapping.problem, round_up(mapping.rows, gm)
    assert isinstance(conv, Convolution)
    ys, xs = (tuple(first for first, _ in axis.phases) for axis in (conv.y, conv.x))
    stride, shuffled = (conv.y.stride, conv.x.stride), mapping.output != "plain"
    swept = Swept(mapping.sweep, rows, gn, conv.bundles[2], stride, (ys, xs), shuffled=shuffled)
    if mapping.fused:
        swept = attrs.evolve(swept, gn=ceil_div(conv.channels, 4), fused=True)
    column_tile = len(mapping.phases) * rows * gn
    outer = _strides(mapping, ceil_div(mapping.columns, gn) * column_tile, 0)
    return Result(
        Signed(swept) if mapping.output == "signed" else swept, outer, gm * gn, column_tile, rows * gn
    )


def _with_further_blocks(placed: Placement, mapping: GemmMapping, gm: int, gn: int) -> Placement:
    conv = mapping.problem
    assert isinstance(conv, Convolution)
    addends = (_addend(mapping, conv, number, gm, gn) for number in conv.images_read if number)
    placed, unmoved = placed._replace(addends=tuple(addends)), _strides(mapping, 0, 0)
    if conv.has_bias:
        digits = Digits(gn, conv.bundles[2], mapping.output != "plain")
        outer = _strides(mapping, round_up(mapping.columns, gn), 0)
        placed = placed._replace(bias=Side(digits, outer, column_tile=gn))
    if mapping.output == "signed":
        steps = Side(Digits(gn, 4 * gn), unmoved, chunk=gn, table=np.repeat(STEP_NUMBERS, 4 * gn))
        placed = placed._replace(steps=steps)
    return placed


def _addend(mapping: GemmMapping, main: Convolution, argument: int, gm: int, gn: int) -> Addend:
    conv, geometry, shuffled = main.images_read[argument], mapping.geometry, mapping.output != "plain"
    assert isinstance(geometry, Bands)
    a = _packed(_image(mapping, conv, gm, 1), mapping, argument, "a")
    residue = conv.y.phases[0][1][0].residue * conv.x.step + conv.x.phases[0][1][0].residue
    a = attrs.evolve(a, first=residue * a.plane + geometry.lead[0] * geometry.sweep.pitch + geometry.lead[1])
    phase, unmoved = main.phases.index(conv.phases[0]), _strides(mapping, 0, 0)
    if conv.is_identity:
        return _residual(a, gn, shuffled, phase)
    blocks = conv.bundles[1]
    b = Side(Filters(gn, 1, conv.transposed, shuffled=shuffled), unmoved, column_tile=blocks * gn, chunk=gn)
    return Addend(a, _packed(b, mapping, argument + 1, "b"), blocks, phase)


def _residual(a: Side, gn: int, shuffled: bool, phase: int) -> Addend:
    """A value times an identity. A tile reads only the blocks of its own columns."""
    blocks, unmoved = ceil_div(gn, 8), (0,) * len(a.outer)
    b = Side(Exact("b"), unmoved, chunk=-8, first=8 * (blocks - 1), table=_identity(shuffled, gn))
    return Addend(attrs.evolve(a, column_tile=blocks * a.chunk), b, blocks, phase)


@functools.cache
def _identity(shuffled: bool, gn: int) -> np.ndarray:
    """Eight entries that put 32 channels in their columns, and zeros for the other blocks' columns."""
    before = 32 * (ceil_div(gn, 8) - 1)
    weights = np.zeros((before + round_up(4 * gn, 32), 32), np.float32)
    weights[before + columns_of(32, shuffled), np.arange(32)] = 1
    return weights.reshape(-1, 4, 32)[: identity_entries(gn)]
