"""The fusion that runs on the clusters."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.dialects.gating import Saturate
from kohaku_ir.dialects.plan.editing import outside
from kohaku_ir.ir.layout import Layout
from kohaku_ir.layouts import Entry, Tile
from kohaku_ir.layouts.convolution import Filters
from kohaku_ir.layouts.views import innermost
from kohaku_ir.machine import Machine
from kohaku_ir.machine.registers import CHUNKS
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.host_values import is_host_packed, is_read_by_host
from kohaku_ir.passes.lowering.gemm.mappings import (
    GemmMapping,
    image_by_image,
    with_output,
    without_crossings,
)
from kohaku_ir.passes.lowering.gemm.partitions import partitions_of
from kohaku_ir.passes.lowering.gemm.problems import Convolution, Matmul, problem_of
from kohaku_ir.passes.lowering.gemm.programs import GemmPrograms
from kohaku_ir.passes.lowering.gemm.ranking import Ranked, estimated, ranked, tile_sizes
from kohaku_ir.passes.lowering.gemm.schedule import GemmSchedule, fitted, free_mappings, output_of, tiling_of
from kohaku_ir.passes.lowering.gemm.sliding import sliding_sizes
from kohaku_ir.passes.lowering.gemm.streaming import stream_fault, streamed_mappings, takes_tile
from kohaku_ir.passes.lowering.gemm.tiling import BLOCK_DEPTH, GROUP_ROWS, MOST_GROUPS, Tiling, fits_residuals
from kohaku_ir.passes.lowering.gemm.weights.mappings import TURNED_GROUPS, SlotMapping, is_turned
from kohaku_ir.passes.lowering.gemm.weights.programs import SlotPrograms
from kohaku_ir.passes.lowering.gemm.weights.ranking import ranked_slot_tilings
from kohaku_ir.passes.lowering.gemm.weights.tiling import SlotTiling
from kohaku_ir.passes.lowering.interface import Intake, Kind, Output, Sender, Setting, Source
from kohaku_ir.passes.lowering.turn.entries import can_turn_into
from kohaku_ir.support.integers import ceil_div, round_up

_WORD_GROUPS = 4
"""Groups of columns that make 16, the width of a word that the cores write."""
_BLOCK_GROUPS = BLOCK_DEPTH // GROUP_ROWS
_BURST_WORDS = 8
_MANY_GROUPS, _EVEN_HEIGHTS = 256, (2, 4, 8, 16, 24, 32, 48, 64)
"""Among so many rows a ragged last tile costs little, and layouts whose heights divide are quick to copy."""
_ANY_GROUPS = set(range(MOST_GROUPS + 1))


class Gemm(Kind):
    def candidates(self, fusion: plan.Fusion, setting: Setting, machine: Machine) -> list[Candidate]:
        mappings, pinned = free_mappings(fusion), setting.layout
        output = output_of(pinned) if pinned else setting.output
        if isinstance(mappings[0], SlotMapping):
            pin = setting.schedule
            tilings = fitted(pin, mappings, machine) if isinstance(pin, GemmSchedule) else None
            found = _candidates(ranked_slot_tilings(mappings, machine, tilings))
        elif isinstance(setting.schedule, GemmSchedule):
            written = (
                tiling._replace(mapping=mapping)
                for tiling in fitted(setting.schedule, mappings, machine)
                if (mapping := with_output(tiling.mapping, output))
            )
            found = _candidates(
                estimated(t, machine) for t in written if not (t.shape_fault() or t.capacity_fault(machine))
            )
        elif isinstance(tile := innermost(pinned), Tile) and max(tile.gm, tile.gn) <= MOST_GROUPS:
            fitting = [m for m in mappings if (m.row_tiles is None or tile.gm in m.row_tiles) and not m.fused]
            found = _candidates(each for m in fitting for each in ranked(m, machine, [(tile.gm, tile.gn)]))
        else:
            found = _free_candidates(without_crossings(mappings), output, _width_unit(fusion), machine)
            found = _turnable(fusion, found)
        return [candidate for candidate in found if pinned in (None, candidate.layout)]

    def candidates_by_tile(
        self, fusion: plan.Fusion, machine: Machine, suits: Callable[[Candidate], bool]
    ) -> list[Candidate]:
        """The best among tiles that suit it. Each height is tried with the least width, and the reverse."""
        found: list[Ranked] = []
        for mapping in without_crossings(free_mappings(fusion)):
            if isinstance(mapping, SlotMapping):
                continue  # its operands' layouts hardly depend on the tile
            gms, gns = _sizes(mapping, _width_unit(fusion), machine)
            if gms and gns:
                plain = Tiling(mapping, gms[0], gns[0], 1, 0, "none", partitions_of(machine)[0].partition)
                gms = [gm for gm in gms if suits(_candidate(Ranked(0, plain._replace(gm=gm))))]
                gns = [gn for gn in gns if suits(_candidate(Ranked(0, plain._replace(gn=gn))))]
                found += ranked(mapping, machine, _aligned_tiles(mapping, gms, gns))
        return [candidate for candidate in _candidates(found) if suits(candidate)]

    def emit(
        self,
        section: SectionBuilder,
        fusion: plan.Fusion,
        candidate: Candidate,
        machine: Machine,
        part: float = 1,
    ) -> list[Source]:
        tiling = tiling_of(fusion, candidate, streamed=False)
        if isinstance(tiling, SlotTiling):
            SlotPrograms(section, tiling, machine, part).write()
            return list(fusion.arguments)
        programs = GemmPrograms(section, fusion, tiling, machine, part)
        programs.write()
        return programs.reads

    def can_send(self, fusion: plan.Fusion) -> bool:
        # Only a write to memory can say that it saturates on purpose.
        if isinstance(fusion.root, Saturate):
            return False
        problem = problem_of(fusion)
        if isinstance(problem, Matmul):
            return True
        return not problem.gives_weights and any(map(image_by_image, free_mappings(fusion)))

    def sending_candidates(
        self, fusion: plan.Fusion, given: Sequence[Layout | None], intake: Intake, machine: Machine
    ) -> list[Candidate]:
        return [
            candidate
            for candidate in self._sending_candidates(fusion, given, intake, machine)
            if all(
                layout in (None, own) for layout, own in zip(given, candidate.operand_layouts, strict=False)
            )
        ]

    def _sending_candidates(
        self, fusion: plan.Fusion, given: Sequence[Layout | None], intake: Intake, machine: Machine
    ) -> list[Candidate]:
        mappings, schedule = free_mappings(fusion), fusion.schedule
        if not isinstance(schedule, GemmSchedule):
            a, b = (_groups_of(innermost(each)) for each in (*given, None, None)[:2])
            unit = max(_WORD_GROUPS, _width_unit(fusion))
            found = _free_sending_candidates(without_crossings(mappings), intake, a, b, unit, machine)
            return _turnable(fusion, found)
        pinned = [
            tiling._replace(mapping=mapping)
            for tiling in fitted(schedule, mappings, machine)
            for mapping, gms in streamed_mappings(tiling.mapping, intake).items()
            if tiling.gm in gms and takes_tile(intake, mapping, tiling.gm, tiling.gn)
        ]
        pinned = [t for t in pinned if not (stream_fault(t) or t.capacity_fault(machine))]
        return _candidates(
            estimated(t, machine, intake) for t in pinned if len(t.partition.clusters) <= len(machine.cores)
        )

    def stream_depth(self, fusion: plan.Fusion, candidate: Candidate, intake: Intake) -> int:
        tiling = tiling_of(fusion, candidate, streamed=True)
        return 2 if (tiling.mapping.history + 2) * tiling.gm * tiling.gn <= intake.room else 1

    def sender(
        self,
        section: SectionBuilder,
        fusion: plan.Fusion,
        candidate: Candidate,
        machine: Machine,
        part: float,
    ) -> Sender:
        return GemmPrograms(section, fusion, tiling_of(fusion, candidate, streamed=True), machine, part)

    def gemm_count(self, fusion: plan.Fusion, candidate: Candidate, streamed: bool) -> tuple[int, int]:
        """Its tiles, and the GEMMs of each."""
        tiling = tiling_of(fusion, candidate, streamed)
        mapping = tiling.mapping
        if isinstance(mapping, SlotMapping):
            return math.prod((*mapping.outer, *tiling.tiles)), mapping.blocks
        own = mapping.blocks // tiling.nk * sum(map(len, mapping.phases))
        further = sum(addend.blocks for addend in tiling.places.addends) + mapping.constant_gemms
        return math.prod((*mapping.outer, *tiling.tiles)), own + further


def _groups_of(layout: Layout | None) -> int | None:
    """The size of tile that an operand's layout fixes."""
    return layout.groups if isinstance(layout, Entry) else layout.gn if isinstance(layout, Filters) else None


def _candidate(option: Ranked) -> Candidate:
    places = option.tiling.places
    return Candidate(
        GemmSchedule.of(option.tiling), places.result.layout, places.argument_layouts, option.cycles
    )


def _candidates(options: Iterable[Ranked]) -> list[Candidate]:
    return [_candidate(option) for option in sorted(options, key=lambda option: option.cycles)]


def _width_unit(fusion: plan.Fusion) -> int:
    """Turned weights come 32 columns at a time. What the cores write or read needs whole words."""
    weights, problem = outside(fusion.inputs[1]), problem_of(fusion)
    if is_turned(weights):
        return TURNED_GROUPS
    has_written_groups = (
        isinstance(problem, Convolution) and problem.groups > 1 and not is_host_packed(weights)
    )
    return 1 if is_read_by_host(fusion) and not has_written_groups else _WORD_GROUPS


def _turnable(fusion: plan.Fusion, candidates: list[Candidate]) -> list[Candidate]:
    """If its weights are turned, those whose weights the clusters can turn, unless there are none."""
    weights = outside(fusion.inputs[1])
    if not is_turned(weights):
        return candidates
    return [
        each for each in candidates if can_turn_into(each.operand_layouts[1], weights.shape)
    ] or candidates


def _sizes(mapping: GemmMapping, unit: int, machine: Machine) -> tuple[list[int], list[int]]:
    """The heights, and the widths. Those are multiples of `unit` groups, or hold all columns."""
    parts, rows = len(machine.clusters), mapping.row_tiles
    heights = [*tile_sizes(mapping.rows, parts), *sliding_sizes(mapping)] if rows is None else rows
    gms = sorted({gm for gm in heights if gm <= MOST_GROUPS})
    if mapping.fused:
        return gms, tile_sizes(mapping.columns, parts, mapping.columns)
    if (
        unit == _BLOCK_GROUPS
        or mapping.output != "plain"
        or any(addend.is_identity for addend in mapping.addends)
    ):
        blocks = ceil_div(mapping.columns, _BLOCK_GROUPS)
        gns = {_BLOCK_GROUPS * size for size in (1, *tile_sizes(blocks, parts))}
        return gms, sorted(gn for gn in gns if gn <= MOST_GROUPS and fits_residuals(mapping, gn))
    return gms, tile_sizes(mapping.columns, parts, unit)


def _aligned_tiles(mapping: GemmMapping, gms: Iterable[int], gns: Iterable[int]) -> list[tuple[int, int]]:
    """Each pair, enlarged until every tile starts with a whole burst, which cannot cross 4 KB."""
    tiles: dict[tuple[int, int], None] = {}
    for gm, gn in itertools.product(gms, gns):
        is_alone = (
            gm >= mapping.rows
            and gn >= mapping.columns
            and math.prod(mapping.outer) * len(mapping.phases) == 1
        )
        options = [
            (round_up(gm, rows), round_up(gn, _BURST_WORDS // rows))
            for rows in (1, 2, 4, 8)
            if (mapping.row_tiles is None or gm % rows == 0)
            and not (mapping.fused and gn % (_BURST_WORDS // rows))
        ]
        tiles[(gm, gn) if is_alone else min(options, key=math.prod)] = None
    return [tile for tile in tiles if max(tile) <= MOST_GROUPS]


@functools.lru_cache(maxsize=512)
def _free_candidates(
    mappings: tuple[GemmMapping, ...], output: Output, unit: int, machine: Machine
) -> list[Candidate]:
    written = filter(None, (with_output(mapping, output) for mapping in mappings))
    return _candidates(
        each for m in written for each in ranked(m, machine, _aligned_tiles(m, *_sizes(m, unit, machine)))
    )


@functools.lru_cache(maxsize=1024)
def _free_sending_candidates(
    mappings: tuple[GemmMapping, ...],
    intake: Intake,
    gm: int | None,
    gn: int | None,
    unit: int,
    machine: Machine,
) -> list[Candidate]:
    """`gm` and `gn` are given where an operand's layout fixes them."""
    found: list[Ranked] = []
    for mapping in mappings:
        gns = [gn] if gn else _streamed_widths(mapping, unit, machine)
        for streamed, gms in streamed_mappings(mapping, intake).items():
            if not intake.images and mapping.row_tiles is None:
                gms = [gm] if gm else _streamed_heights(mapping, machine)
            tiles = itertools.product(
                gms, (streamed.stacked * width for width in gns if fits_residuals(mapping, width))
            )
            found += ranked(streamed, machine, [t for t in tiles if takes_tile(intake, streamed, *t)], intake)
    return _candidates(found)


def _streamed_heights(mapping: GemmMapping, machine: Machine) -> list[int]:
    """Also whole words of a transposed result, and whole registers of a core."""
    if mapping.rows >= _MANY_GROUPS:
        return list(_EVEN_HEIGHTS)
    sizes = tile_sizes(mapping.rows, len(machine.cores))
    return sorted({round_up(gm, unit) for gm in sizes for unit in (1, 2, _WORD_GROUPS, CHUNKS)} & _ANY_GROUPS)


def _streamed_widths(mapping: GemmMapping, least_unit: int, machine: Machine) -> list[int]:
    sizes = tile_sizes(mapping.columns, len(machine.cores), _WORD_GROUPS)
    units = [least_unit, *(_BLOCK_GROUPS for addend in mapping.addends if addend.is_identity)]
    return sorted({round_up(gn, unit) for gn in sizes for unit in units} & _ANY_GROUPS)
