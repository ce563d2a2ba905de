"""The ways to see a problem as tiled sums of GEMMs."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import attrs

from kohaku_ir.dialects.tensor import broadcast_shapes
from kohaku_ir.ir.layout import Shape
from kohaku_ir.layouts import ConvEntry
from kohaku_ir.layouts.bands import Bands
from kohaku_ir.layouts.convolution import PixelOrder, Planes, Strips
from kohaku_ir.layouts.stacks import Stacks, patch_depth
from kohaku_ir.layouts.views import merged_pitches
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.geometry import bands_for, cuts_for, packed_bands, planes_for, slack_of
from kohaku_ir.passes.lowering.gemm.problems import Axis, AxisTap, Convolution, Matmul
from kohaku_ir.passes.lowering.gemm.signs import step_shifts
from kohaku_ir.passes.lowering.interface import Output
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
    quantised: tuple[bool, ...]
    """For each argument."""
    outer: Shape
    rows: int
    columns: int
    blocks: int
    phases: tuple[tuple[Tap, ...], ...] = ((Tap(0, 0, 0, 0),),)
    geometry: Planes | Bands | PixelOrder | None = None
    strips: Strips | None = None
    stacks: Stacks | None = None
    by_image: bool = False
    """`outer` counts images after the bundles of groups, so that no tile has rows of two."""
    fused: bool = False
    """All phases are columns of one tile, so that a gradient with few channels reads each page of A once."""
    output: Output = "plain"

    @property
    def stacked(self) -> int:
        """The rows of an image that are columns of one tile."""
        return self.stacks.rows.height if self.stacks else 1

    @property
    def history(self) -> int:
        """The earlier tiles that a core keeps."""
        return self.stacks.history if self.stacks else 0

    @property
    def shares_layout(self) -> bool:
        """Whether A's layout is meant for other readers too, and so cannot follow the schedule."""
        return isinstance(self.geometry, Planes) or (
            isinstance(self.geometry, Bands) and not self._owns_bands
        )

    @property
    def _owns_bands(self) -> bool:
        return self.quantised[0] and isinstance(self.problem, Convolution) and not self.problem.addends

    @property
    def crosses_pages(self) -> bool:
        """Whether taps start within an entry, so that some bursts cross a boundary of 4 KB."""
        return any(tap.lane for taps in self.phases for tap in taps)

    @property
    def addends(self) -> Sequence[Matmul | Convolution]:
        return self.problem.addends

    @property
    def has_bias(self) -> bool:
        return self.problem.has_bias

    @property
    def needs_ones(self) -> bool:
        return self.has_bias or self.output == "signed"

    @property
    def constant_gemms(self) -> int:
        """Those of one tile that multiply the ones."""
        is_scaled_up = isinstance(self.problem, Convolution) and self.problem.shift is not None
        steps = sum(map(len, step_shifts(is_scaled_up))) if self.output == "signed" else 0
        return len(self.phases) * (self.has_bias + steps)

    @property
    def sweep(self) -> PixelOrder:
        assert self.geometry is not None
        return self.geometry if isinstance(self.geometry, PixelOrder) else self.geometry.sweep

    @property
    def row_groups(self) -> int:
        """The groups for one row of an image."""
        return self.sweep.pitch if self.sweep.band else self.sweep.pitch // 4

    @property
    def chunk_sizes(self) -> list[int]:
        """The K blocks that one GEMM may take."""
        sizes = [size for size in range(1, 17) if self.blocks % size == 0]
        return [1] if self.shares_layout else sizes

    def gemm_blocks(self, fetched: int) -> int:
        """The K blocks of one GEMM, when so many are fetched at a time."""
        return max(size for size in self.chunk_sizes if fetched % size == 0)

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
        return slack_of(self.rows) if self.shares_layout else self.rows


@functools.lru_cache(maxsize=1024)
def mappings_of(
    problem: Matmul | Convolution,
    host_packed: tuple[bool, ...],
    neighbours: tuple[Convolution, ...] = (),
    given: Planes | Bands | PixelOrder | None = None,
) -> tuple[GemmMapping, ...]:
    """A `host_packed` argument can be pre-quantised, and in any layout. `given` is A's, if it has one."""
    if isinstance(problem, Matmul):
        return _matmul_mappings(problem, host_packed)
    conv, mappings = problem, []
    if not conv.addends:
        planes = given if isinstance(given, Planes) else planes_for(conv, neighbours)
        aligned = all((shift + planes.lead[1]) % 4 == 0 for shift in conv.x.shifts)
        mappings.append(
            _plane_mapping("planes", conv, (host_packed[0] and aligned, *host_packed[1:]), planes)
        )
    bands = given if isinstance(given, Bands) else _bands(conv, host_packed[0], neighbours)
    if bands is not None:
        mappings.append(_plane_mapping("bands", conv, host_packed, bands))
    if not (conv.addends or conv.has_bias):
        mappings += _fused_mappings(mappings)
    has_filters = host_packed[1] or conv.kernel == regular_kernel(conv.kernel)
    if conv.unfolding and conv.groups == 1 and host_packed[0] and has_filters and not conv.addends:
        mappings += _patch_mappings(conv, host_packed, given.cuts if isinstance(given, PixelOrder) else None)
    return tuple(mappings)


def regular_kernel(kernel: Shape) -> Shape:
    """The least that the cores can write as rows of `[C][kh][kw]`, since its sizes divide blocks of K."""
    return tuple(1 << (size - 1).bit_length() for size in kernel)


def _matmul_mappings(problem: Matmul, host_packed: tuple[bool, ...]) -> tuple[GemmMapping, ...]:
    batch = broadcast_shapes(problem.a[:-2], problem.b[:-2])
    sizes = (ceil_div(problem.a[-2], 4), ceil_div(problem.b[-1], 4), ceil_div(problem.a[-1], 32))
    entries = GemmMapping("entries", problem, host_packed, batch, *sizes)
    is_shared = all(
        len(each.b) == 2 and each.a[:-1] == problem.a[:-1] for each in (problem, *problem.addends)
    )
    if math.prod(batch) == 1 or not is_shared or math.prod((problem.bias or (1,))[:-1]) > 1:
        return (entries,)
    rows = merged_pitches(problem.a[:-1])[0] // 4
    return entries, GemmMapping("merged", problem, host_packed, (), rows, *sizes[1:])


def _bands(conv: Convolution, is_host_packed: bool, neighbours: Sequence[Convolution]) -> Bands | None:
    if conv.addends or not is_host_packed:
        return bands_for(conv, neighbours)
    return packed_bands(conv) if host_may_pack_bands(conv) else None


def host_may_pack_bands(conv: Convolution) -> bool:
    shape = conv.images, conv.depth, conv.y.extent, conv.x.extent
    return packed_bands(conv).nbytes(shape) // 2 <= _most_bytes(conv)


def _patch_mappings(
    conv: Convolution, host_packed: tuple[bool, ...], cuts: Literal[1, 2, 4] | None
) -> list[GemmMapping]:
    y, x, cuts = conv.y, conv.x, cuts or cuts_for(conv.images)
    band = ceil_div(y.count, cuts)
    sweeps = {
        "patches": PixelOrder(y.count, round_up(x.count, 4)),
        "banded-patches": PixelOrder(band, x.count, band, cuts=cuts),
    }
    mappings = [_patch_mapping(name, conv, host_packed, sweep) for name, sweep in sweeps.items()]
    return [
        mapping for mapping in mappings if mapping.rows * mapping.blocks * ENTRY_ELEMENTS <= _most_bytes(conv)
    ]


def _patch_mapping(
    name: str, conv: Convolution, host_packed: tuple[bool, ...], sweep: PixelOrder
) -> GemmMapping:
    rows, blocks = (
        sweep.groups(conv.images, conv.y.count, conv.x.count),
        ceil_div(conv.depth * math.prod(conv.kernel), 32),
    )
    return GemmMapping(name, conv, host_packed, (), rows, ceil_div(conv.channels, 4), blocks, geometry=sweep)


def without_crossings(mappings: tuple[GemmMapping, ...]) -> tuple[GemmMapping, ...]:
    """Those whose bursts all keep within 4 KB, as AXI demands, if there are any."""
    return tuple(mapping for mapping in mappings if not mapping.crosses_pages) or mappings


def with_output(mapping: GemmMapping, output: Output) -> GemmMapping | None:
    """The mapping that writes its result in that form, if it can."""
    conv = mapping.problem
    if output == "plain":
        return mapping
    if not isinstance(conv, Convolution) or not conv.can_shuffle or mapping.fused or mapping.by_image:
        return None
    if output == "signed" and not conv.has_every_phase:
        return None
    return attrs.evolve(mapping, output=output, columns=round_up(mapping.columns, 8))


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
    """The mapping whose tiles can be whole rows of an image, or parts of one row, if there is one.

    With `strips` some rows are computed twice, which only a host that unfolds the input can arrange.
    """
    conv, geometry = mapping.problem, mapping.geometry
    if (
        not isinstance(conv, Convolution)
        or mapping.fused
        or mapping.output != "plain"
        or not conv.has_every_phase
    ):
        return None
    sweep = mapping.sweep
    height = sweep.band or conv.y.count
    if strips is not None:
        height = strips.count * strips.height
        unfolded = conv.images * height * sweep.pitch // 4 * mapping.blocks * ENTRY_ELEMENTS
        if geometry is not sweep or sweep.band or unfolded > _most_bytes(conv):
            return None
        geometry = PixelOrder(height, sweep.pitch, sideways=strips.sideways)
    outer = conv.bundles[0], ceil_div(conv.images, sweep.abreast)
    rows = height * mapping.row_groups
    return attrs.evolve(mapping, outer=outer, rows=rows, geometry=geometry, strips=strips, by_image=True)


def stack_by_stack(mapping: GemmMapping, stacks: Stacks) -> GemmMapping | None:
    """The mapping whose tiles are those stacks, if the host unfolds the input."""
    conv, rows, columns = mapping.problem, stacks.rows, stacks.columns
    if mapping.name != "patches" or not mapping.quantised[1] or mapping.has_bias or mapping.output != "plain":
        return None
    assert isinstance(conv, Convolution) and conv.unfolding is not None
    passes, groups = conv.images * stacks.passes, rows.count * columns.height
    blocks = ceil_div(patch_depth(conv.depth, conv.unfolding[0], rows.height, conv.kernel[1]), 32)
    if passes * groups * blocks * ENTRY_ELEMENTS > _most_bytes(conv):
        return None
    return attrs.evolve(
        mapping,
        outer=(1, passes),
        rows=groups,
        columns=rows.height * mapping.columns,
        blocks=blocks,
        geometry=PixelOrder(rows.count, 4 * columns.height),
        stacks=stacks,
        by_image=True,
    )


def _plane_mapping(
    name: str, conv: Convolution, quantised: tuple[bool, ...], planes: Planes | Bands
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
    bundles, blocks, channels = conv.bundles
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
