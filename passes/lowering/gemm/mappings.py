"""The ways to see a problem as tiled sums of GEMMs."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from kohaku_ir.dialects.tensor import broadcast_shapes
from kohaku_ir.ir.layout import Shape
from kohaku_ir.layouts import ConvEntry
from kohaku_ir.layouts.convolution import (
    Bands,
    PixelOrder,
    Planes,
    Strips,
)
from kohaku_ir.layouts.views import merged_pitches
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.problems import Axis, AxisTap, Convolution, Matmul
from kohaku_ir.support.integers import ceil_div, round_up

ENTRY_ELEMENTS = 128
_FEW_COLUMNS = 2


class Tap(NamedTuple):
    """One GEMM of each K chunk. Its rows start at lane `lane` of group `group` of a sub-plane of A."""

    plane: int
    lane: int
    group: int
    slot: int
    """Which of a chunk's pages of B it multiplies by."""


@attrs.frozen(cache_hash=True)
class GemmMapping:
    """For each index of `outer` and each phase, `rows` by `columns` sub-tiles, summed over K and taps."""

    name: str
    problem: Matmul | Convolution
    quantised: tuple[bool, bool]
    outer: Shape
    rows: int
    columns: int
    blocks: int
    phases: tuple[tuple[Tap, ...], ...] = ((Tap(0, 0, 0, 0),),)
    geometry: Planes | Bands | PixelOrder | None = None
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

    def gemm_blocks(self, fetched: int) -> int:
        """The K blocks of one GEMM, when so many are fetched at a time."""
        return max(size for size in self.chunk_sizes if fetched % size == 0)

    @property
    def pitch(self) -> int:
        """The rows of the GEMM for one row of an image."""
        assert self.geometry is not None
        return (self.geometry if isinstance(self.geometry, PixelOrder) else self.geometry.sweep).pitch

    @property
    def row_tiles(self) -> list[int] | None:
        """The only sizes that a tile may have along the rows, if not all will do."""
        if self.name != "merged" or not isinstance(self.problem, Matmul):
            return None
        pitches = [pitch // 4 for pitch in dict.fromkeys(merged_pitches(self.problem.a[:-1])) if pitch > 1]
        if len(pitches) == 1:
            pitches.append(1)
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


@functools.lru_cache(maxsize=1024)
def mappings_of(
    problem: Matmul | Convolution, host_packed: tuple[bool, bool], planes: Planes | None
) -> list[GemmMapping]:
    """The host packs a `host_packed` operand, so it can be pre-quantised and in any order."""
    if isinstance(problem, Matmul):
        batch = broadcast_shapes(problem.a[:-2], problem.b[:-2])
        sizes = (ceil_div(problem.a[-2], 4), ceil_div(problem.b[-1], 4), ceil_div(problem.a[-1], 32))
        mappings = [GemmMapping("entries", problem, host_packed, batch, *sizes)]
        if math.prod(batch) > 1 and len(problem.b) == 2:
            rows = merged_pitches(problem.a[:-1])[0] // 4
            mappings.append(GemmMapping("merged", problem, host_packed, (), rows, *sizes[1:]))
        return mappings
    conv, (y, x) = problem, (problem.y, problem.x)
    planes = planes or planes_for([conv])
    aligned = all((shift + planes.lead[1]) % 4 == 0 for shift in x.shifts)
    mappings = [_plane_mapping("planes", conv, (host_packed[0] and aligned, host_packed[1]), planes)]
    if not host_packed[0]:
        return mappings + _fused_mappings(mappings)
    band = ceil_div(y.count, 4)
    sweep = PixelOrder(band + y.lead + max(0, *y.shifts), x.length(x.lead), band)
    bands = Bands(sweep, (y.step, x.step), (y.lead, x.lead), 1, 0)
    if bands.nbytes((conv.images, conv.depth, y.extent, x.extent)) // 2 <= _most_bytes(conv):
        mappings.append(_plane_mapping("bands", conv, host_packed, bands))
    mappings += _fused_mappings(mappings)
    if conv.unfolding and conv.groups == 1 and host_packed[1]:
        blocks = ceil_div(conv.depth * math.prod(conv.kernel), 32)
        for name, sweep in (
            ("patches", PixelOrder(y.count, round_up(x.count, 4))),
            ("banded-patches", PixelOrder(band, x.count, band)),
        ):
            rows = sweep.groups(conv.images, y.count, x.count)
            if rows * blocks * ENTRY_ELEMENTS <= _most_bytes(conv):
                mappings.append(
                    GemmMapping(
                        name, conv, host_packed, (), rows, ceil_div(conv.channels, 4), blocks, geometry=sweep
                    )
                )
    return mappings


def _fused_mappings(mappings: list[GemmMapping]) -> list[GemmMapping]:
    fused = []
    for mapping in mappings:
        conv, columns = mapping.problem, mapping.columns * len(mapping.phases)
        assert isinstance(conv, Convolution) and isinstance(mapping.geometry, Planes | Bands)
        if conv.groups == 1 and len(mapping.phases) > 1 and mapping.columns <= _FEW_COLUMNS and columns < 128:
            y, x = (attrs.evolve(axis, phases=((0, _every_shift(axis)),)) for axis in (conv.y, conv.x))
            merged = attrs.evolve(conv, y=y, x=x, kernel=(len(y.shifts), len(x.shifts)))
            phases = _plane_mapping("", merged, mapping.quantised, mapping.geometry).phases
            fused.append(
                attrs.evolve(
                    mapping, name=f"fused-{mapping.name}", columns=columns, phases=phases, fused=True
                )
            )
    return fused


def _every_shift(axis: Axis) -> tuple[AxisTap, ...]:
    return tuple(AxisTap(number, 0, shift) for number, shift in enumerate(sorted(set(axis.shifts))))


def shifts_and_phases(axis: Axis, kernel: int) -> tuple[tuple[int, int], ...]:
    shifts = sorted(set(axis.shifts))
    used = {
        tap.kernel: (shifts.index(tap.shift), k) for k, (_, taps) in enumerate(axis.phases) for tap in taps
    }
    return tuple(used.get(index, (-1, -1)) for index in range(kernel))


def _most_bytes(conv: Convolution) -> int:
    """The host may unfold an input to twice the size of its plain order, and no further."""
    return 2 * conv.images * ConvEntry().nbytes((conv.y.extent, conv.x.extent, conv.depth))


def image_by_image(mapping: GemmMapping, strips: Strips | None = None) -> GemmMapping | None:
    """The mapping whose tiles can be whole rows of one image, if there is one.

    With `strips` some rows are computed twice, which only a host that unfolds the input can arrange.
    """
    conv, geometry = mapping.problem, mapping.geometry
    sweep = geometry.sweep if isinstance(geometry, Planes) else geometry
    if not isinstance(conv, Convolution) or not isinstance(sweep, PixelOrder):
        return None
    if sweep.band or (conv.groups, conv.y.stride, conv.x.stride) != (1, 1, 1):
        return None
    height = conv.y.count
    if strips is not None:
        height = strips.count * strips.height
        unfolded = conv.images * height * sweep.pitch // 4 * mapping.blocks * ENTRY_ELEMENTS
        if geometry is not sweep or unfolded > _most_bytes(conv):
            return None
        geometry = sweep = PixelOrder(height, sweep.pitch, sideways=strips.sideways)
    rows = sweep.groups(1, height, conv.x.count)
    return attrs.evolve(
        mapping, outer=(conv.images,), rows=rows, geometry=geometry, strips=strips, by_image=True
    )


def planes_for(readers: Iterable[Convolution]) -> Planes:
    """One order of an activation that serves all these convolutions. They have the same steps."""
    convs = list(readers)
    lead = max(conv.y.lead for conv in convs), max(conv.x.lead for conv in convs)
    rows, pitch = max(conv.y.length(lead[0]) for conv in convs), max(conv.x.length(lead[1]) for conv in convs)
    first = convs[0]
    planes = Planes(PixelOrder(rows, round_up(pitch, 4)), (first.y.step, first.x.step), lead, 0)
    block = math.prod(planes.step) * planes.sub_plane(first.images) // 4
    slack = _slack(first.images * rows * planes.sweep.pitch // 4)
    return attrs.evolve(planes, tail=slack + 1 + block * max(map(missing_blocks, convs)))


def planes_serve(planes: Planes, conv: Convolution) -> bool:
    """Whether every tap that leaves the image meets a zero of the border."""
    (y_lead, x_lead), order = planes.lead, planes.sweep
    return (
        planes.step == (conv.y.step, conv.x.step)
        and y_lead >= conv.y.lead
        and x_lead >= conv.x.lead
        and order
        == PixelOrder(
            max(order.rows, conv.y.length(y_lead)), round_up(max(order.pitch, conv.x.length(x_lead)), 4)
        )
    )


def _slack(rows: int) -> int:
    return max(8, rows // 16)


def bundles_of(conv: Convolution) -> tuple[int, int, int]:
    """How many bundles there are, and the K blocks and the channels of one."""
    blocks = ceil_div(conv.bundled * conv.depth // conv.groups, 32)
    return ceil_div(conv.groups, conv.bundled), blocks, conv.bundled * conv.channels // conv.groups


def missing_blocks(conv: Convolution) -> int:
    """The blocks that a last, partial bundle reads past the activation's channels."""
    bundles, blocks, _ = bundles_of(conv)
    return bundles * blocks - ceil_div(conv.depth, 32)


def _plane_mapping(
    name: str, conv: Convolution, quantised: tuple[bool, bool], planes: Planes | Bands
) -> GemmMapping:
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
    bundles, blocks, channels = bundles_of(conv)
    rows = sweep.groups(conv.images, conv.y.count, conv.x.count)
    return GemmMapping(
        name, conv, quantised, (bundles,), rows, ceil_div(channels, 4), blocks, tuple(phases), planes
    )


class TapPage(NamedTuple):
    """The taps that read one page of A, which starts where `start` does and has `halo` more groups."""

    start: Tap
    halo: int
    taps: tuple[Tap, ...]


def tap_pages(taps: Iterable[Tap], halo: int) -> list[TapPage]:
    pages: list[list[Tap]] = []
    for tap in sorted(taps):
        if pages and pages[-1][0][:2] == tap[:2] and tap.group - pages[-1][0].group <= halo:
            pages[-1].append(tap)
        else:
            pages.append([tap])
    own_pages = [
        TapPage(page[0], page[-1].group - page[0].group, tuple(sorted(page, key=lambda tap: tap.slot)))
        for page in pages
    ]
    return sorted(own_pages, key=lambda tap_page: tap_page.taps[0].slot)


@functools.lru_cache(maxsize=1024)
def halos_worth_trying(mapping: GemmMapping, machine: Machine) -> list[int]:
    """For some numbers of pages of A, the least halo that gives so few."""
    taps = list(itertools.chain(*mapping.phases))
    by_count: dict[int, int] = {}
    for halo in sorted({tap.group - min(t.group for t in taps) for tap in taps}):
        if halo < machine.bank_entries:
            by_count.setdefault(len(tap_pages(taps, halo)), halo)
    halos = list(by_count.values())
    return halos if len(halos) <= 4 else [halos[0], halos[len(halos) // 3], *halos[-2:]]
