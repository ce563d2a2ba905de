"""A convolution whose tiles go straight to the vector cores, which finish them and write them once."""

import math
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from kohaku_ir.dialects import choreo, tensor
from kohaku_ir.dialects.choreo.builder import Program, SectionBuilder
from kohaku_ir.formula import LANES
from kohaku_ir.ir.affine import Index
from kohaku_ir.ir.layout import ABSENT
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.convolution import PixelOrder, Planes, Strips
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.costs import MOST_GROUPS, Epilogue
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping, image_by_image
from kohaku_ir.passes.lowering.gemm.programs import GemmPrograms
from kohaku_ir.passes.lowering.gemm.schedule import Schedule, Worker
from kohaku_ir.passes.lowering.progressions import Vector, progressions
from kohaku_ir.passes.lowering.vector.nests import MASK_WORDS
from kohaku_ir.passes.lowering.vector.ops import VectorOp, anchor_op
from kohaku_ir.passes.lowering.vector.padding import add_padding
from kohaku_ir.passes.lowering.vector.programs import Landing, VectorPrograms

IMAGES, CHANNELS, ROWS, COLUMNS = range(4)
_LEAST_PAGE = 32


def _pitch(mapping: GemmMapping) -> int:
    sweep = mapping.geometry.sweep if isinstance(mapping.geometry, Planes) else mapping.geometry
    assert isinstance(sweep, PixelOrder)
    return sweep.pitch


def _tables(vector_op: VectorOp, axis: int) -> list[np.ndarray]:
    return [source.tables[axis][:, 0] for source in vector_op.sources] + [vector_op.result[axis]]


def _window(vector_op: VectorOp, axis: int) -> tensor.Window:
    core = anchor_op(vector_op.op)
    return core.windows[axis] if isinstance(core, tensor.Pool) else tensor.Window()


def takes_tiles(op: Op, contraction: Op) -> bool:
    """Whether the vector op of `op` reads the contraction in a way that tiles of whole rows can serve."""
    core = anchor_op(op)
    if isinstance(core, tensor.MaxPool | tensor.AvgPool):
        plain = core.windows[:ROWS] == (tensor.Window(),) * ROWS and core.windows[ROWS].dilation == 1
        return plain and core.value is contraction
    return core is op and isinstance(op, tensor.Elementwise) and contraction.shape == op.shape


def streamed_mappings(
    mapping: GemmMapping, vector_op: VectorOp, contraction: Op, machine: Machine
) -> Iterator[tuple[GemmMapping, Epilogue]]:
    """The tiles that the vector op could take: those that are alike in all its other tensors."""
    whole, window = image_by_image(mapping), _window(vector_op, ROWS)
    if whole is None:
        return
    others = [source.value is not contraction for source in vector_op.sources] + [True]

    def sizes(axis: int, unit: int) -> list[int]:
        tables = [table for table, other in zip(_tables(vector_op, axis), others, strict=True) if other]
        extent = vector_op.shape[axis]
        return [
            size
            for size in range(unit, min(extent, 4 * MOST_GROUPS) + 1, unit)
            if extent % size == 0 and all(_repeats_every(table, size) for table in tables)
        ]

    columns = tuple(size // 4 for size in sizes(CHANNELS, LANES))
    reads = sum(
        source.value is not contraction and source.value.shape == vector_op.shape
        for source in vector_op.sources
    )
    pages = _LEAST_PAGE * (1 + reads) + _LEAST_PAGE // 4 * (len(vector_op.sources) - 1 - reads)
    room = machine.core_l1_words - MASK_WORDS - 2 * pages
    across = _window(vector_op, COLUMNS).stride
    sideways = (
        vector_op.shape[COLUMNS] % 4 == 0 and contraction.shape[COLUMNS] == across * vector_op.shape[COLUMNS]
    )
    tiles: dict[GemmMapping, list[int]] = {}
    for rows in sizes(ROWS, 1) if columns and 1 in sizes(IMAGES, 1) else ():
        step, height = rows * window.stride, (rows - 1) * window.stride + window.size
        groups = height * _pitch(whole) // 4
        if groups * columns[0] > room or groups > MOST_GROUPS:
            break
        own: GemmMapping | None = whole
        if (height, window.pad[0], vector_op.shape[ROWS] * window.stride) != (
            step,
            0,
            contraction.shape[ROWS],
        ):
            strips = Strips(vector_op.shape[ROWS] // rows, height, step, window.pad[0], sideways)
            own = (
                image_by_image(mapping, strips)
                if isinstance(anchor_op(vector_op.op), tensor.MaxPool)
                else None
            )
        if own is not None:
            tiles.setdefault(own, []).append(groups)
    for own, row_tiles in tiles.items():
        shrink = math.prod(vector_op.shape[ROWS:]) / (4 * own.rows)
        yield own, Epilogue(tuple(row_tiles), columns, reads, room, shrink)


def _repeats_every(table: np.ndarray, size: int) -> bool:
    tiles = table.reshape(-1, size)
    moved = tiles - tiles[0]
    return bool((moved == moved[:, :1]).all() and not (moved % LANES).any())


def write_direct(
    section: SectionBuilder,
    mapping: GemmMapping,
    schedule: Schedule,
    vector_op: VectorOp,
    contraction: Op,
    machine: Machine,
) -> None:
    """Its parameters are the contraction's operands, the vector op's other sources, and its result."""
    source = [source.value for source in vector_op.sources].index(contraction)
    window = _window(vector_op, ROWS)
    rows = (4 * schedule.gm // _pitch(mapping) - window.size) // window.stride + 1
    sizes = {IMAGES: 1, CHANNELS: 4 * schedule.gn, ROWS: rows}
    starts = {
        axis: [
            tuple(
                0 if k == source else int(t[first] - t[0]) // LANES
                for k, t in enumerate(_tables(vector_op, axis))
            )
            for first in range(0, vector_op.shape[axis], size)
        ]
        for axis, size in sizes.items()
    }
    contractions = GemmPrograms(section, mapping, schedule, machine)
    tile = _first_tile(vector_op, sizes, source, contractions.result.layout.offsets(contraction.shape))
    cores = VectorPrograms(section, tile, machine, Landing(source, schedule.gm * schedule.gn))
    zeros = add_padding(section, cores, vector_op, machine)
    partner = dict(zip(schedule.workers, cores.core_order(), strict=False))
    channels = {
        worker: section.channel(choreo.cluster_site(worker.cluster), [cores.buffer(core, source)])
        for worker, core in partner.items()
    }

    def deliver(worker: Worker, program: Program, buffer: choreo.Fifo) -> None:
        program.add(*channels[worker].send(buffer, discard=True))

    contractions.write(deliver)
    for worker, core in partner.items():
        landing = cores.buffer(core, source)
        for kind in ("read", "compute", "write"):
            program = section.program(choreo.core_site(core), kind)
            order = contractions.tile_order(worker, (IMAGES, ROWS, CHANNELS))
            for shifts in _each_shift(program, *([starts[axis][k] for k in own] for axis, own in order)):
                # The compute engine takes the tile itself, so that the reader can run ahead of it.
                program.add(
                    *([*channels[worker].receive(landing), choreo.Wait(landing)] if kind == "compute" else [])
                )
                cores.write(core, kind, cores.whole(cores.plans), shifts)
                program.add(*([choreo.Pop(landing)] if kind == "compute" else []))
    cores.write_shares(zeros, list(partner.values()))


def _each_shift(program: Program, outer: list[Vector], *inner: list[Vector]) -> Iterator[list[Index]]:
    """Loops over the sums of one vector from each of a few lists."""
    for progression in progressions(outer):
        with program.loops(progression.counts) as counters:
            shift = progression.at(counters)
            for rest in _each_shift(program, *inner) if inner else [[0] * len(shift)]:
                yield [a + b for a, b in zip(shift, rest, strict=True)]


def _first_tile(
    vector_op: VectorOp, sizes: dict[int, int], source: int, offsets: list[np.ndarray]
) -> VectorOp:
    def cut(tables: list[np.ndarray]) -> list[np.ndarray]:
        return [table[: sizes.get(axis)] for axis, table in enumerate(tables)]

    core = anchor_op(vector_op.op)
    windows = list(core.windows if isinstance(core, tensor.Pool) else [tensor.Window()] * len(offsets))
    # A tile holds every row that its windows read.
    windows[ROWS] = attrs.evolve(windows[ROWS], pad=(0, windows[ROWS].size))
    landed = []
    for window, table, size in zip(windows, offsets, vector_op.shape, strict=True):
        index = window.positions(len(table))[:size]
        landed.append(np.where((index >= 0) & (index < len(table)), table[index % len(table)], ABSENT))
    if isinstance(core, tensor.MaxPool):
        vector_op = _with(
            vector_op,
            weights=[np.ones_like(w) if axis == ROWS else w for axis, w in enumerate(vector_op.weights)],
        )
    sources = [
        own._replace(tables=cut(landed if k == source else own.tables))
        for k, own in enumerate(vector_op.sources)
    ]
    frame = cut(vector_op.frame)
    shape = tuple(map(len, frame))
    return _with(
        vector_op, shape=shape, frame=frame, result=frame, weights=cut(vector_op.weights), sources=sources
    )


def _with(vector_op: VectorOp, **changes: Any) -> VectorOp:
    changed = attrs.evolve(vector_op, **changes)
    changed.trace = vector_op.trace
    return changed
