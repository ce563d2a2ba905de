"""The ways to see a problem as tiled sums of GEMMs, and where each way puts its operands."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from kohaku_ir.dialects.tensor import broadcast_shapes
from kohaku_ir.errors import KohakuError
from kohaku_ir.layouts import ConvEntry, Entry, Tile
from kohaku_ir.layouts.base import Layout, Shape, up
from kohaku_ir.layouts.convolution import Bands, Filters, Patches, PhaseFilters, Planes, Strips, Sweep, Swept
from kohaku_ir.layouts.views import Merged, Quantised, Stacked, merged_pitches, permuted, reshaped
from kohaku_ir.passes.products.problems import Axis, AxisTap, Convolution, Matmul
from kohaku_ir.passes.products.schedule import Schedule

ENTRY_ELEMENTS = 128
_FEW_COLUMNS = 2


class Tap(NamedTuple):
    """One GEMM of each K chunk. Its rows start at lane `lane` of group `group` of a sub-plane of A."""

    plane: int
    lane: int
    group: int
    slot: int
    """Which of a chunk's pages of B it multiplies by."""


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


@attrs.frozen
class Form:
    """For each index of `outer` and each phase, `rows` by `columns` sub-tiles, summed over K and taps."""

    name: str
    problem: Matmul | Convolution
    quantised: tuple[bool, bool]
    outer: Shape
    rows: int
    columns: int
    blocks: int
    phases: tuple[tuple[Tap, ...], ...] = ((Tap(0, 0, 0, 0),),)
    geometry: Planes | Bands | Sweep | None = None
    strips: Strips | None = None
    by_image: bool = False
    """`outer` counts images, and not bundles of groups."""
    fused: bool = False
    """All phases are columns of one tile, so that a gradient with few channels reads each page of A once."""

    @property
    def chunk_sizes(self) -> list[int]:
        """The K blocks that one GEMM may take."""
        sizes = [size for size in range(1, 17) if self.blocks % size == 0]
        return [1] if isinstance(self.geometry, Planes) else sizes

    @property
    def row_tiles(self) -> list[int] | None:
        """The only sizes that a tile may have along the rows, if not all will do."""
        if self.name != "merged" or not isinstance(self.problem, Matmul):
            return None
        pitches = [pitch // 4 for pitch in dict.fromkeys(merged_pitches(self.problem.a[:-1])) if pitch > 1]
        pitches += [1] * (len(pitches) == 1)
        return [
            size
            for outer, inner in itertools.pairwise(pitches)
            for size in range(inner, outer + 1, inner)
            if outer == self.rows or outer % size == 0
        ]

    @property
    def slack(self) -> int:
        """The most groups of rows that tiles may add."""
        return _slack(self.rows) if isinstance(self.geometry, Planes) else self.rows

    def place(self, gm: int, gn: int, nk: int) -> tuple[Side, Side, Result]:
        place = _place_matmul if isinstance(self.problem, Matmul) else _place_convolution
        a, b, result = place(self, gm, gn, nk)
        if self.quantised[0]:
            a = a._replace(layout=Quantised(a.layout, "a"))
        return a, b._replace(layout=Quantised(b.layout, "b")) if self.quantised[1] else b, result


def forms_of(problem: Matmul | Convolution, hosted: tuple[bool, bool], planes: Planes | None) -> list[Form]:
    """The host packs a `hosted` operand, so it can be pre-quantised and in any order."""
    if isinstance(problem, Matmul):
        batch = broadcast_shapes(problem.a[:-2], problem.b[:-2])
        sizes = (-(-problem.a[-2] // 4), -(-problem.b[-1] // 4), -(-problem.a[-1] // 32))
        forms = [Form("entries", problem, hosted, batch, *sizes)]
        if math.prod(batch) > 1 and len(problem.b) == 2:
            rows = merged_pitches(problem.a[:-1])[0] // 4
            forms.append(Form("merged", problem, hosted, (), rows, *sizes[1:]))
        return forms
    conv, (y, x) = problem, (problem.y, problem.x)
    planes = planes or planes_for([conv])
    aligned = all((shift + planes.lead[1]) % 4 == 0 for shift in x.shifts)
    forms = [_plane_form("planes", conv, (hosted[0] and aligned, hosted[1]), planes)]
    if not hosted[0]:
        return forms + _fused_forms(forms)
    band = -(-y.count // 4)
    sweep = Sweep(band + y.lead + max(0, *y.shifts), x.length(x.lead), band)
    bands = Bands(sweep, (y.step, x.step), (y.lead, x.lead), 1, 0)
    if bands.nbytes((conv.images, conv.depth, y.extent, x.extent)) // 2 <= _most_bytes(conv):
        forms.append(_plane_form("bands", conv, hosted, bands))
    forms += _fused_forms(forms)
    if conv.unfolding and conv.groups == 1 and hosted[1]:
        blocks = -(-conv.depth * math.prod(conv.kernel) // 32)
        for name, sweep in (
            ("patches", Sweep(y.count, up(x.count, 4))),
            ("banded-patches", Sweep(band, x.count, band)),
        ):
            rows = sweep.groups(conv.images, y.count, x.count)
            if rows * blocks * ENTRY_ELEMENTS <= _most_bytes(conv):
                forms.append(
                    Form(name, conv, hosted, (), rows, -(-conv.channels // 4), blocks, geometry=sweep)
                )
    return forms


def _fused_forms(forms: list[Form]) -> list[Form]:
    fused = []
    for form in forms:
        conv, columns = form.problem, form.columns * len(form.phases)
        assert isinstance(conv, Convolution) and isinstance(form.geometry, Planes | Bands)
        if conv.groups == 1 and len(form.phases) > 1 and form.columns <= _FEW_COLUMNS and columns < 128:
            y, x = (attrs.evolve(axis, phases=((0, _every_shift(axis)),)) for axis in (conv.y, conv.x))
            merged = attrs.evolve(conv, y=y, x=x, kernel=(len(y.shifts), len(x.shifts)))
            phases = _plane_form("", merged, form.quantised, form.geometry).phases
            fused.append(
                attrs.evolve(form, name=f"fused-{form.name}", columns=columns, phases=phases, fused=True)
            )
    return fused


def _every_shift(axis: Axis) -> tuple[AxisTap, ...]:
    return tuple(AxisTap(number, 0, shift) for number, shift in enumerate(sorted(set(axis.shifts))))


def _shifts_and_phases(axis: Axis, kernel: int) -> tuple[tuple[int, int], ...]:
    shifts = sorted(set(axis.shifts))
    used = {
        tap.kernel: (shifts.index(tap.shift), k) for k, (_, taps) in enumerate(axis.phases) for tap in taps
    }
    return tuple(used.get(index, (-1, -1)) for index in range(kernel))


def _most_bytes(conv: Convolution) -> int:
    """The host may unfold an input to twice the size of its plain order, and no further."""
    return 2 * conv.images * ConvEntry().nbytes((conv.y.extent, conv.x.extent, conv.depth))


def image_by_image(form: Form, strips: Strips | None = None) -> Form | None:
    """The form whose tiles can be whole rows of one image, if there is one.

    With `strips` some rows are computed twice, which only a host that unfolds the input can arrange.
    """
    conv, geometry = form.problem, form.geometry
    sweep = geometry.sweep if isinstance(geometry, Planes) else geometry
    if not isinstance(conv, Convolution) or not isinstance(sweep, Sweep):
        return None
    if sweep.band or (conv.groups, conv.y.stride, conv.x.stride) != (1, 1, 1):
        return None
    height = conv.y.count
    if strips is not None:
        height = strips.count * strips.height
        unfolded = conv.images * height * sweep.pitch // 4 * form.blocks * ENTRY_ELEMENTS
        if geometry is not sweep or unfolded > _most_bytes(conv):
            return None
        geometry = sweep = Sweep(height, sweep.pitch, sideways=strips.sideways)
    rows = sweep.groups(1, height, conv.x.count)
    return attrs.evolve(
        form, outer=(conv.images,), rows=rows, geometry=geometry, strips=strips, by_image=True
    )


def form_for(schedule: Schedule, problem: Matmul | Convolution, a: Layout, b: Layout) -> Form:
    """The form in which the schedule gave these orders of its operands."""
    quantised, plain = (a.dtype == "mxfp7", b.dtype == "mxfp7"), a.inner if isinstance(a, Quantised) else a
    strips = plain.strips if isinstance(plain, Patches) else None
    for form in forms_of(problem, quantised, plain if isinstance(plain, Planes) else None):
        found = image_by_image(form, strips) if schedule.direct else form
        if found is not None and found.name == schedule.form:
            return found
    raise KohakuError(f"this product has no form {schedule.form!r}")


def planes_for(readers: Iterable[Convolution]) -> Planes:
    """One order of an activation that serves all these convolutions. They have the same steps."""
    convs = list(readers)
    lead = max(conv.y.lead for conv in convs), max(conv.x.lead for conv in convs)
    rows, pitch = max(conv.y.length(lead[0]) for conv in convs), max(conv.x.length(lead[1]) for conv in convs)
    first = convs[0]
    planes = Planes(Sweep(rows, up(pitch, 4)), (first.y.step, first.x.step), lead, 0)
    block = math.prod(planes.step) * planes.sub_plane(first.images) // 4
    slack = _slack(first.images * rows * planes.sweep.pitch // 4)
    return attrs.evolve(planes, tail=slack + 1 + block * max(map(_missing_blocks, convs)))


def _slack(rows: int) -> int:
    return max(8, rows // 16)


def _bundles(conv: Convolution) -> tuple[int, int, int]:
    """How many bundles there are, and the K blocks and the channels of one."""
    blocks = -(-conv.bundled * conv.depth // conv.groups // 32)
    return -(-conv.groups // conv.bundled), blocks, conv.bundled * conv.channels // conv.groups


def _missing_blocks(conv: Convolution) -> int:
    """The blocks that a last, partial bundle reads past the activation's channels."""
    bundles, blocks, _ = _bundles(conv)
    return bundles * blocks + conv.depth // -32


def _plane_form(name: str, conv: Convolution, quantised: tuple[bool, bool], planes: Planes | Bands) -> Form:
    sweep = planes.sweep
    phases = []
    for (_, ys), (_, xs) in itertools.product(conv.y.phases, conv.x.phases):
        taps = []
        for x, y in itertools.product(sorted(xs), sorted(ys)):
            position = (y.shift + planes.lead[0]) * sweep.pitch + x.shift + planes.lead[1]
            group, lane = (position, 0) if sweep.band else divmod(position, 4)
            taps.append(
                Tap(y.residue * conv.x.step + x.residue, lane, group, x.kernel * conv.kernel[0] + y.kernel)
            )
        phases.append(tuple(taps))
    bundles, blocks, channels = _bundles(conv)
    rows = sweep.groups(conv.images, conv.y.count, conv.x.count)
    return Form(name, conv, quantised, (bundles,), rows, -(-channels // 4), blocks, tuple(phases), planes)


def _place_matmul(form: Form, gm: int, gn: int, nk: int) -> tuple[Side, Side, Result]:
    assert isinstance(form.problem, Matmul)

    def batched(layout: Layout, shape: Shape, unit: int) -> tuple[Layout, Shape]:
        if form.name == "merged":
            return Merged(layout) if len(shape) > 2 else layout, ()
        batch = (1,) * (len(form.outer) + 2 - len(shape)) + shape[:-2]
        each = layout.elements(shape[-2:]) // unit
        strides = tuple(each * math.prod(batch[axis + 1 :]) * (size > 1) for axis, size in enumerate(batch))
        return Stacked(layout) if len(shape) > 2 else layout, strides

    a, b = form.problem.a, form.problem.b
    swap = (*range(len(b) - 2), len(b) - 1, len(b) - 2)
    b_layout, b_strides = batched(Entry(gn, nk), tuple(b[axis] for axis in swap), ENTRY_ELEMENTS)
    tile = Tile((-(-form.rows // gm), -(-form.columns // gn)), gm, gn)
    return (
        Side(*batched(Entry(gm, nk), a, ENTRY_ELEMENTS), gm * form.blocks, gm * nk),
        Side(permuted(b_layout, swap), b_strides, gn * form.blocks, gn * nk),
        Result(
            *batched(tile, (*(form.outer or a[:-2]), a[-2], b[-1]), 16), tile.grid[1] * tile.span, tile.span
        ),
    )


def _place_convolution(form: Form, gm: int, gn: int, nk: int) -> tuple[Side, Side, Result]:
    conv, geometry = form.problem, form.geometry
    assert isinstance(conv, Convolution) and geometry is not None
    rows, tiles = up(form.rows, gm), -(-form.columns // gn)
    if isinstance(geometry, Sweep):
        assert conv.unfolding is not None
        weights = (conv.channels, conv.depth, *conv.kernel)
        flat = (conv.channels, math.prod(weights[1:]))
        patches = Patches(Entry(gm, nk), geometry, *conv.unfolding, form.strips)
        each = (rows * form.blocks,) * form.by_image, (0,) * form.by_image
        return (
            Side(patches, each[0], gm * form.blocks, gm * nk),
            Side(reshaped(Entry(gn, nk), flat, weights), each[1], gn * form.blocks, gn * nk),
            Result(Swept(geometry, rows, gn, conv.channels), (), gm * gn, rows * gn),
        )
    plane = (
        geometry.sub_plane(conv.images) * nk
        if isinstance(geometry, Bands)
        else geometry.sub_plane(conv.images) // 4
    )
    chunk = plane * math.prod(geometry.step)
    if isinstance(geometry, Bands):
        tail = nk * (gm + geometry.sweep.pitch) + chunk * -(-_missing_blocks(conv) // nk)
        geometry = attrs.evolve(geometry, blocks=nk, tail=tail)
    weights_chunk = gn * nk * (len(form.phases[0]) if form.fused else math.prod(conv.kernel))
    weights_tile = weights_chunk * form.blocks // nk
    filters: Layout = Filters(gn, nk, conv.transposed, conv.groups, conv.bundled)
    ys, xs = (tuple(first for first, _ in axis.phases) for axis in (conv.y, conv.x))
    swept = Swept(geometry.sweep, rows, gn, _bundles(conv)[2], (conv.y.stride, conv.x.stride), (ys, xs))
    if form.fused:
        filters = PhaseFilters(nk, *map(_shifts_and_phases, (conv.y, conv.x), conv.kernel))
        swept = attrs.evolve(swept, gn=-(-conv.channels // 4), fused=True)
    column_tile = len(form.phases) * rows * gn
    a_outer = geometry.sweep.rows * geometry.sweep.pitch // 4 if form.by_image else chunk * form.blocks // nk
    return (
        Side(geometry, (a_outer,), gm * nk, chunk, plane),
        Side(filters, (0 if form.by_image else tiles * weights_tile,), weights_tile, weights_chunk),
        Result(swept, (tiles * column_tile,), gm * gn, column_tile, rows * gn),
    )


class Stream(NamedTuple):
    """The taps that read one page of A, which starts where `start` does and has `halo` more groups."""

    start: Tap
    halo: int
    taps: tuple[Tap, ...]


def streams_of(taps: Iterable[Tap], reach: int) -> list[Stream]:
    pages: list[list[Tap]] = []
    for tap in sorted(taps):
        if pages and pages[-1][0][:2] == tap[:2] and tap.group - pages[-1][0].group <= reach:
            pages[-1].append(tap)
        else:
            pages.append([tap])
    streams = [
        Stream(page[0], page[-1].group - page[0].group, tuple(sorted(page, key=lambda tap: tap.slot)))
        for page in pages
    ]
    return sorted(streams, key=lambda stream: stream.taps[0].slot)
