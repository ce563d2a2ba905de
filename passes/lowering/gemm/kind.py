"""The fusion that runs on the clusters."""

import functools
import math
from collections.abc import Callable, Iterable

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.dialects.plan.editing import outside
from kohaku_ir.ir.layout import Layout
from kohaku_ir.layouts import Tile
from kohaku_ir.layouts.views import Wrapper
from kohaku_ir.machine import Machine
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.host_values import is_host_packed, is_read_by_host
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, image_by_image
from kohaku_ir.passes.lowering.gemm.partitions import partitions_of
from kohaku_ir.passes.lowering.gemm.programs import GemmPrograms
from kohaku_ir.passes.lowering.gemm.ranking import Ranked, estimated, ranked, tile_sizes
from kohaku_ir.passes.lowering.gemm.schedule import GemmSchedule, fitted, free_mappings, tiling_of
from kohaku_ir.passes.lowering.gemm.tiling import GROUP_ROWS, MOST_GROUPS, Tiling
from kohaku_ir.passes.lowering.interface import Intake, Kind, Sender, Setting

_WORD_GROUPS = 4
"""Groups of columns that make 16, the width of a word that the cores write."""


class Gemm(Kind):
    def candidates(self, fusion: plan.Fusion, setting: Setting, machine: Machine) -> list[Candidate]:
        mappings, pinned = free_mappings(fusion), setting.layout
        if isinstance(setting.schedule, GemmSchedule):
            found = _candidates(
                estimated(tiling, machine) for tiling in fitted(setting.schedule, mappings, machine)
            )
        elif (tile := _tile_in(pinned)) and max(tile.gm, tile.gn) <= MOST_GROUPS:
            fitting = [m for m in mappings if (m.row_tiles is None or tile.gm in m.row_tiles) and not m.fused]
            found = _candidates(each for m in fitting for each in ranked(m, machine, [tile.gm], [tile.gn]))
        else:
            found = _free_candidates(mappings, is_read_by_host(fusion), machine)
        return [candidate for candidate in found if pinned in (None, candidate.layout)]

    def candidates_by_tile(
        self, fusion: plan.Fusion, machine: Machine, suits: Callable[[Candidate], bool]
    ) -> list[Candidate]:
        """The best among tiles that suit it. Each height is tried with the least width, and the reverse."""
        found: list[Ranked] = []
        for mapping in free_mappings(fusion):
            gms, gns = _sizes(mapping, is_read_by_host(fusion), machine)
            if gms and gns:
                plain = Tiling(mapping, gms[0], gns[0], 1, 0, "none", partitions_of(machine)[0].partition)
                gms = [gm for gm in gms if suits(_candidate(Ranked(0, plain._replace(gm=gm))))]
                gns = [gn for gn in gns if suits(_candidate(Ranked(0, plain._replace(gn=gn))))]
                found += ranked(mapping, machine, gms, gns)
        return [candidate for candidate in _candidates(found) if suits(candidate)]

    def emit(
        self, section: SectionBuilder, fusion: plan.Fusion, candidate: Candidate, machine: Machine
    ) -> list[plan.Argument]:
        GemmPrograms(section, tiling_of(fusion, candidate, streamed=False), fusion.shape, machine).write()
        return fusion.arguments

    def can_send(self, fusion: plan.Fusion) -> bool:
        return is_host_packed(outside(fusion.inputs[1])) and any(map(image_by_image, free_mappings(fusion)))

    def sending_candidates(
        self, fusion: plan.Fusion, schedule: plan.Schedule | None, intake: Intake, machine: Machine
    ) -> list[Candidate]:
        mappings = free_mappings(fusion)
        if not isinstance(schedule, GemmSchedule):
            return _free_sending_candidates(mappings, intake, machine)
        pinned = [
            tiling._replace(mapping=mapping)
            for tiling in fitted(schedule, mappings, machine)
            for mapping, gms in _streamed_mappings(tiling.mapping, intake).items()
            if tiling.gm in gms
            and GROUP_ROWS * tiling.gn in intake.channels
            and tiling.gm * tiling.gn <= intake.room
        ]
        return _candidates(
            estimated(t, machine, intake) for t in pinned if len(t.partition.clusters) <= len(machine.cores)
        )

    def sender(
        self, section: SectionBuilder, fusion: plan.Fusion, candidate: Candidate, machine: Machine
    ) -> Sender:
        return GemmPrograms(section, tiling_of(fusion, candidate, streamed=True), fusion.shape, machine)

    def gemm_count(self, fusion: plan.Fusion, candidate: Candidate, streamed: bool) -> tuple[int, int]:
        """Its tiles, and the GEMMs of each."""
        tiling = tiling_of(fusion, candidate, streamed)
        mapping = tiling.mapping
        return math.prod((*mapping.outer, *tiling.tiles)), mapping.blocks // tiling.nk * sum(
            map(len, mapping.phases)
        )


def _tile_in(layout: Layout | None) -> Tile | None:
    while isinstance(layout, Wrapper):
        layout = layout.inner
    return layout if isinstance(layout, Tile) else None


def _candidate(option: Ranked) -> Candidate:
    a, b, result = option.tiling.places
    return Candidate(GemmSchedule.of(option.tiling), result.layout, (a.layout, b.layout), option.cycles)


def _candidates(options: Iterable[Ranked]) -> list[Candidate]:
    return [_candidate(option) for option in sorted(options, key=lambda option: option.cycles)]


def _sizes(mapping: GemmMapping, is_final: bool, machine: Machine) -> tuple[list[int], list[int]]:
    """Only the host reads a result that `is_final`, so its tiles need not be whole words wide."""
    parts, rows = len(machine.clusters), mapping.row_tiles
    gms = (
        tile_sizes(mapping.rows, parts) if rows is None else sorted({gm for gm in rows if gm <= MOST_GROUPS})
    )
    step = mapping.columns if mapping.fused else 1 if is_final else _WORD_GROUPS
    return gms, tile_sizes(mapping.columns, parts, step)


@functools.lru_cache(maxsize=256)
def _free_candidates(mappings: tuple[GemmMapping, ...], is_final: bool, machine: Machine) -> list[Candidate]:
    return _candidates(each for m in mappings for each in ranked(m, machine, *_sizes(m, is_final, machine)))


@functools.lru_cache(maxsize=256)
def _free_sending_candidates(
    mappings: tuple[GemmMapping, ...], intake: Intake, machine: Machine
) -> list[Candidate]:
    gns = [channels // GROUP_ROWS for channels in intake.channels]
    return _candidates(
        each
        for mapping in mappings
        for streamed, gms in _streamed_mappings(mapping, intake).items()
        for each in ranked(streamed, machine, gms, gns, intake)
    )


def _streamed_mappings(mapping: GemmMapping, intake: Intake) -> dict[GemmMapping, list[int]]:
    """The forms of a mapping whose tiles the intake can take, each with the groups of rows of those tiles."""
    found: dict[GemmMapping, list[int]] = {}
    for height, strips in intake.heights if intake.channels and image_by_image(mapping) else ():
        groups = height * mapping.pitch // GROUP_ROWS
        if groups * intake.channels[0] // GROUP_ROWS > intake.room or groups > MOST_GROUPS:
            break
        if streamed := image_by_image(mapping, strips):
            found.setdefault(streamed, []).append(groups)
    return found
