"""A contraction's schedule as users see it, and its check against a fusion."""

import functools
import itertools
import math
from typing import Any, ClassVar, get_args

import attrs

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.plan.editing import outside
from kohaku_ir.dialects.plan.fusions import Kind
from kohaku_ir.ir import records
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.records import record
from kohaku_ir.layouts.bands import Bands
from kohaku_ir.layouts.convolution import Patches, PixelOrder, Planes, Swept
from kohaku_ir.layouts.stacks import StackedPatches
from kohaku_ir.layouts.views import Quantised
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.host_values import is_host_packed
from kohaku_ir.passes.lowering.gemm.geometry import neighbours, serves
from kohaku_ir.passes.lowering.gemm.mappings import (
    GemmMapping,
    halos_worth_trying,
    image_by_image,
    mappings_of,
    stack_by_stack,
    with_output,
    without_crossings,
)
from kohaku_ir.passes.lowering.gemm.partitions import MOST_SHARERS, ClusterPartition, most_sharers
from kohaku_ir.passes.lowering.gemm.problems import Convolution, Matmul, problem_of
from kohaku_ir.passes.lowering.gemm.streaming import stream_fault, streamed_tile
from kohaku_ir.passes.lowering.gemm.tiling import BLOCK_DEPTH, GROUP_ROWS, MOST_GROUPS, Resident, Tiling
from kohaku_ir.passes.lowering.gemm.weights.mappings import (
    SlotMapping,
    is_turned,
    slot_mappings,
    slot_mappings_for,
)
from kohaku_ir.passes.lowering.gemm.weights.tiling import SlotTiling
from kohaku_ir.passes.lowering.interface import Output, chosen
from kohaku_ir.support.errors import KohakuError, unknown

_TILE_UNITS = {"tile_m": GROUP_ROWS, "tile_n": GROUP_ROWS, "tile_k": BLOCK_DEPTH}


@record
class GemmSchedule(plan.Schedule):
    """How clusters compute a contraction. Sizes are in elements."""

    kind: ClassVar[Kind] = "gemm"

    mapping: str
    """How the op becomes matrices."""
    tile_m: int
    tile_n: int
    tile_k: int
    """How much of the sum is fetched at a time."""
    halo: int
    """Taps within this many rows of each other share one fetch of A, as offsets in L1."""
    resident: Resident
    """The operand that stays in L1, all of K, while the other streams past."""
    partition: ClusterPartition
    slides: bool = False
    """Tiles go down an image in parts of a row, and the rows of A that they share stay in L1."""
    adapt: bool = attrs.field(default=False, eq=False)
    """Whether `mapping`, `halo`, `resident` and `slides` may give way if they do not fit the tile."""

    def replace(self, /, **fields: Any) -> "GemmSchedule":
        """A copy with those fields changed. If only the tile changes, the rest may `adapt` to it."""
        changed: GemmSchedule = records.replace(
            self, **{"adapt": fields.keys() <= _TILE_UNITS.keys(), **fields}
        )
        return changed

    @staticmethod
    def of(tiling: Tiling) -> "GemmSchedule":
        mapping, gm, gn, fetched, halo, resident, partition, slides = tiling
        sizes = GROUP_ROWS * gm, GROUP_ROWS * gn, BLOCK_DEPTH * fetched, GROUP_ROWS * halo
        return GemmSchedule(mapping.name, *sizes, resident, partition, slides)

    def tiling(self, mapping: GemmMapping) -> Tiling:
        sizes = self.tile_m // GROUP_ROWS, self.tile_n // GROUP_ROWS, self.tile_k // BLOCK_DEPTH
        kind = SlotTiling if isinstance(mapping, SlotMapping) else Tiling
        return kind(mapping, *sizes, self.halo // GROUP_ROWS, self.resident, self.partition, self.slides)

    def check(self, fusion: plan.Fusion) -> None:
        for name, unit in _TILE_UNITS.items():
            size = getattr(self, name)
            if size % unit or not unit <= size <= unit * MOST_GROUPS:
                raise KohakuError(
                    f"{name}={size} must be a multiple of {unit}, "
                    f"from {unit} to the limit of {unit * MOST_GROUPS}"
                )
        if self.halo < 0 or self.halo % GROUP_ROWS:
            raise KohakuError(f"halo={self.halo} must be a multiple of {GROUP_ROWS}, and not negative")
        _check_partition(self.partition)
        if fusion.is_planned:
            _check_layouts(fusion)
        else:
            tiling = self.tiling(_named(self.mapping, free_mappings(fusion)))
            if not self.adapt and (fault := tiling.shape_fault()):
                raise KohakuError(fault)

    def check_limits(self, fusion: plan.Fusion, machine: Machine) -> None:
        if not fusion.is_planned:
            fitted(self, free_mappings(fusion), machine)
        elif fault := tiling_of(fusion, chosen(fusion), fusion.stream is not None).capacity_fault(machine):
            raise KohakuError(fault)


def free_mappings(fusion: plan.Fusion) -> tuple[GemmMapping, ...]:
    """The mappings that are open to a fusion whose layouts are yet to be chosen."""
    host_packed = tuple(is_host_packed(outside(value)) for value in fusion.inputs)
    problem = problem_of(fusion)
    if isinstance(problem, Convolution) and problem.gives_weights:
        return slot_mappings(
            problem, host_packed, tuple(is_turned(outside(value)) for value in fusion.inputs)
        )
    return mappings_of(problem, host_packed, tuple(neighbours(fusion)))


def fitted(schedule: GemmSchedule, mappings: tuple[GemmMapping, ...], machine: Machine) -> list[Tiling]:
    """The schedule as it is, or else what it may adapt to. Raises `KohakuError` if nothing fits."""

    def fault(tiling: Tiling) -> str | None:
        return tiling.shape_fault() or tiling.capacity_fault(machine)

    exact = schedule.tiling(_named(schedule.mapping, mappings))
    if not fault(exact):
        return [exact]
    for allowed in ([exact.mapping], without_crossings(mappings)) if schedule.adapt else ():
        adapted = [
            exact._replace(mapping=mapping, halo=halo, resident=resident, slides=False)
            for mapping in allowed
            for halo, resident in itertools.product(halos_worth_trying(mapping, machine), get_args(Resident))
        ]
        if fitting := [tiling for tiling in adapted if not fault(tiling)]:
            return fitting
    raise KohakuError(
        fault(exact._replace(halo=0, resident="none", slides=False) if schedule.adapt else exact)
    )


def tiling_of(fusion: plan.Fusion, candidate: Candidate, streamed: bool) -> Tiling:
    """The tiling that has the candidate's schedule and its layouts."""
    schedule, layouts = candidate.schedule, candidate.operand_layouts
    assert isinstance(schedule, GemmSchedule) and layouts[0] is not None
    problem = problem_of(fusion)
    if isinstance(problem, Convolution) and problem.gives_weights:
        return schedule.tiling(_named(schedule.mapping, slot_mappings_for(problem, layouts)))
    quantised = tuple(layout is not None and layout.dtype == "mxfp7" for layout in layouts)
    mapping = _mapping_for(problem, schedule.mapping, layouts[0], quantised, streamed)
    output = output_of(candidate.layout)
    written = with_output(mapping, output)
    if written is None:
        raise KohakuError(f"mapping={schedule.mapping!r} of this contraction cannot give a {output} result")
    return schedule.tiling(written)


def output_of(layout: Layout) -> Output:
    if layout.has_signs:
        return "signed"
    return "shuffled" if isinstance(layout, Swept) and layout.shuffled else "plain"


@functools.lru_cache(maxsize=1024)
def _mapping_for(
    problem: Matmul | Convolution, name: str, a: Layout, quantised: tuple[bool, ...], streamed: bool
) -> GemmMapping:
    plain = a.inner if isinstance(a, Quantised) else a
    given: Planes | Bands | PixelOrder | None = plain.sweep if isinstance(plain, Patches) else None
    if isinstance(plain, Planes | Bands) and isinstance(problem, Convolution):
        if not serves(plain, problem):
            raise KohakuError(
                f"the layout {plain.key} lacks the steps or the border that this convolution needs"
            )
        given = attrs.evolve(plain, blocks=1) if isinstance(plain, Bands) else plain
    mapping = _named(name, mappings_of(problem, quantised, (), given))
    if not streamed or isinstance(problem, Matmul):
        return mapping
    if isinstance(plain, StackedPatches):
        by_image = stack_by_stack(mapping, plain.stacks)
    else:
        by_image = image_by_image(mapping, plain.strips if isinstance(plain, Patches) else None)
    if by_image is None:
        raise KohakuError(f"mapping={name!r} of this contraction cannot feed a stream")
    return by_image


def _named(name: str, mappings: tuple[GemmMapping, ...]) -> GemmMapping:
    known = {mapping.name: mapping for mapping in mappings}
    if name not in known:
        raise unknown("mapping for this contraction:", name, known)
    return known[name]


def _check_partition(partition: ClusterPartition) -> None:
    count, clusters = math.prod(partition.parts), partition.clusters
    lengths = {len(clusters), len(set(clusters)), len(partition.a_from), len(partition.b_from)}
    if min(partition.parts) < 1 or lengths != {count} or min(clusters) < 0:
        raise KohakuError(
            f"partition must name a cluster of its own, and two fetchers, for each of its {count} parts"
        )
    batch_part = {worker.cluster: worker.part[0] for worker in partition.workers}
    for worker in partition.workers:
        if not batch_part.get(worker.a_from) == batch_part.get(worker.b_from) == worker.part[0]:
            raise KohakuError(
                f"in partition, the fetchers of cluster {worker.cluster} must work on its part of the batch"
            )
    if most_sharers(partition.workers) > MOST_SHARERS:
        raise KohakuError(
            f"in partition, a fetch is shared by more clusters than the limit of {MOST_SHARERS}"
        )


def _check_layouts(fusion: plan.Fusion) -> None:
    given, stream = chosen(fusion), fusion.stream
    tiling = tiling_of(fusion, given, stream is not None)
    if fault := tiling.shape_fault() or (stream and stream_fault(tiling)):
        raise KohakuError(fault)
    roles = [*(f"operand {number}" for number in range(len(fusion.inputs))), "its result"]
    layouts = *tiling.places.argument_layouts, tiling.places.result.layout
    for role, needed, layout in zip(roles, layouts, (*given.operand_layouts, given.layout), strict=True):
        if layout is not None and layout != needed:
            schedule = GemmSchedule.of(tiling)
            raise KohakuError(
                f"tile_m={schedule.tile_m}, tile_n={schedule.tile_n} and tile_k={schedule.tile_k} "
                f"need {role} in the layout {needed.key}, not {layout.key}; "
                "set a schedule before assign-layouts, which then finds layouts to match"
            )
    if stream is not None:
        tile = streamed_tile(tiling, fusion.shape)
        if stream.tile != tile:
            raise KohakuError(f"its schedule gives tiles of {tile}, and its stream takes {stream.tile}")
