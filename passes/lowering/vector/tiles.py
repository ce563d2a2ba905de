"""A vector op that takes one operand from a stream, finishes each tile, and writes it once."""

import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from kohaku_ir.dialects import choreo, plan, tensor
from kohaku_ir.dialects.choreo.builder import Channel, Program, SectionBuilder
from kohaku_ir.formula import LANES
from kohaku_ir.ir.affine import Index
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import ABSENT
from kohaku_ir.layouts.convolution import Strips
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.interface import CHANNELS, COLUMNS, IMAGES, ROWS, Intake, Sender, TileOrder
from kohaku_ir.passes.lowering.progressions import Vector, progressions
from kohaku_ir.passes.lowering.vector.bodies import anchor_op
from kohaku_ir.passes.lowering.vector.nests import MASK_WORDS
from kohaku_ir.passes.lowering.vector.ops import VectorOp
from kohaku_ir.passes.lowering.vector.padding import add_padding
from kohaku_ir.passes.lowering.vector.programs import Landing, VectorPrograms

_LEAST_PAGE = 32
"""Words of L1 that are kept for one page of each large tensor. A broadcast one gets a quarter of it."""
_LARGEST_TILE = 1020
"""The most rows or channels that a cluster's tile can have."""


def takes_tiles(fusion: plan.Fusion, argument: plan.Argument) -> bool:
    """Whether the fusion reads the argument in a way that tiles of whole rows of an image can serve."""
    anchor = anchor_op(fusion)
    if isinstance(anchor, tensor.MaxPool | tensor.AvgPool):
        plain = anchor.windows[:ROWS] == (tensor.Window(),) * ROWS and len(anchor.windows) == 4
        return plain and anchor.windows[ROWS].dilation == 1 and argument.users == [anchor]
    return (
        isinstance(anchor, tensor.Elementwise) and argument.shape == fusion.shape and len(fusion.shape) == 4
    )


def intake_of(vector_op: VectorOp, streamed: plan.Argument, machine: Machine) -> Intake:
    """The tiles that it could take are those that are alike in all its other tensors."""
    shape, window = vector_op.shape, _window(vector_op, ROWS)
    others = [source for source in vector_op.sources if source.value is not streamed]

    def sizes(axis: int, unit: int) -> list[int]:
        tables = [source.tables[axis][:, 0] for source in others] + [vector_op.result[axis]]
        return [
            size
            for size in range(unit, min(shape[axis], _LARGEST_TILE) + 1, unit)
            if shape[axis] % size == 0 and all(_repeats_every(table, size) for table in tables)
        ]

    across = _window(vector_op, COLUMNS).stride
    sideways = shape[COLUMNS] % 4 == 0 and streamed.shape[COLUMNS] == across * shape[COLUMNS]
    heights: list[tuple[int, Strips | None]] = []
    for rows in sizes(ROWS, 1) if 1 in sizes(IMAGES, 1) else ():
        step, height = rows * window.stride, (rows - 1) * window.stride + window.size
        if (height, window.pad[0], shape[ROWS] * window.stride) == (step, 0, streamed.shape[ROWS]):
            heights.append((height, None))
        elif isinstance(anchor_op(vector_op.fusion), tensor.MaxPool):
            heights.append((height, Strips(shape[ROWS] // rows, height, step, window.pad[0], sideways)))
    reads = sum(source.value.shape == shape for source in others)
    pages = _LEAST_PAGE * (1 + reads) + _LEAST_PAGE // 4 * (len(others) - reads)
    room = machine.core_l1_words - MASK_WORDS - 2 * pages
    return Intake(tuple(heights), tuple(sizes(CHANNELS, LANES)), room, reads, math.prod(shape[ROWS:]))


class TilePrograms:
    """Its parameters are the vector op's sources in memory, and then its result."""

    def __init__(
        self,
        section: SectionBuilder,
        vector_op: VectorOp,
        streamed: plan.Argument,
        sender: Sender,
        depth: int,
        machine: Machine,
    ) -> None:
        intake, tile = intake_of(vector_op, streamed, machine), sender.tile
        if (tile[ROWS], sender.strips) not in intake.heights or tile[CHANNELS] not in intake.channels:
            raise refuse(
                vector_op.fusion,
                "unsupported",
                f"its layouts do not repeat from one tile of {tile} to the next",
            )
        self._section = section
        values = [source.value for source in vector_op.sources]
        self.reads = [value for value in values if value is not streamed]
        self._source, window = values.index(streamed), _window(vector_op, ROWS)
        sizes = {IMAGES: 1, CHANNELS: tile[CHANNELS], ROWS: (tile[ROWS] - window.size) // window.stride + 1}
        self._starts = {
            axis: _tile_starts(vector_op, axis, size, self._source) for axis, size in sizes.items()
        }
        first = _first_tile(vector_op, sizes, self._source)
        self._cores = VectorPrograms(section, first, machine, Landing(self._source, sender.tile_words, depth))
        self._zeros = add_padding(section, self._cores, vector_op, machine)

    def landing(self, core: int) -> choreo.Fifo:
        return self._cores.buffer(core, self._source)

    def write(self, core: int, channel: Channel, order: TileOrder) -> None:
        cores, landing = self._cores, self.landing(core)
        starts = [[self._starts[axis][number] for number in numbers] for axis, numbers in order]
        for kind in ("read", "compute", "write"):
            program = self._section.program(choreo.core_site(core), kind)
            for shifts in _each_shift(program, *starts):
                # The compute engine takes the tile itself, so that the reader can run ahead of it.
                if kind == "compute":
                    program.add(*channel.receive(landing), choreo.Wait(landing))
                cores.write(core, kind, cores.whole(cores.plans), shifts)
                if kind == "compute":
                    program.add(choreo.Pop(landing))

    def finish(self, cores: Sequence[int]) -> None:
        self._cores.write_shares(self._zeros, cores)


def _window(vector_op: VectorOp, axis: int) -> tensor.Window:
    anchor = anchor_op(vector_op.fusion)
    return anchor.windows[axis] if isinstance(anchor, tensor.Pool) else tensor.Window()


def _repeats_every(table: np.ndarray, size: int) -> bool:
    tiles = table.reshape(-1, size)
    moved = tiles - tiles[0]
    return bool((moved == moved[:, :1]).all() and not (moved % LANES).any())


def _tile_starts(vector_op: VectorOp, axis: int, size: int, streamed: int) -> list[Vector]:
    """For each tile along the axis, its distance from the first in every source and in the result."""
    tables = [source.tables[axis][:, 0] for source in vector_op.sources] + [vector_op.result[axis]]
    return [
        tuple(0 if k == streamed else int(table[first] - table[0]) // LANES for k, table in enumerate(tables))
        for first in range(0, vector_op.shape[axis], size)
    ]


def _each_shift(program: Program, outer: list[Vector], *inner: list[Vector]) -> Iterator[list[Index]]:
    """Loops over the sums of one vector from each of a few lists."""
    for progression in progressions(outer):
        with program.loops(progression.counts) as counters:
            shift = progression.at(counters)
            for rest in _each_shift(program, *inner) if inner else [[0] * len(shift)]:
                yield [a + b for a, b in zip(shift, rest, strict=True)]


def _first_tile(vector_op: VectorOp, sizes: dict[int, int], streamed: int) -> VectorOp:
    def cut(tables: list[np.ndarray]) -> list[np.ndarray]:
        return [table[: sizes.get(axis)] for axis, table in enumerate(tables)]

    value = vector_op.sources[streamed].value
    windows = [_window(vector_op, axis) for axis in range(len(value.shape))]
    # A tile holds every row that its windows read.
    windows[ROWS] = attrs.evolve(windows[ROWS], pad=(0, windows[ROWS].size))
    # With the rows of its padding, a tile can be higher than the whole image.
    height = max(value.shape[ROWS], (sizes[ROWS] - 1) * windows[ROWS].stride + windows[ROWS].size)
    offsets = vector_op.layouts[value].offsets((*value.shape[:ROWS], height, value.shape[COLUMNS]))
    landed = []
    for window, table, size in zip(windows, offsets, vector_op.shape, strict=True):
        index = window.positions(len(table))[:size]
        landed.append(np.where((index >= 0) & (index < len(table)), table[index % len(table)], ABSENT))
    weights = list(vector_op.weights)
    if isinstance(anchor_op(vector_op.fusion), tensor.MaxPool):
        weights[ROWS] = np.ones_like(weights[ROWS])
    sources = [
        own._replace(tables=cut(landed if k == streamed else own.tables))
        for k, own in enumerate(vector_op.sources)
    ]
    frame = cut(vector_op.frame)
    return attrs.evolve(
        vector_op,
        shape=tuple(map(len, frame)),
        frame=frame,
        result=frame,
        weights=cut(weights),
        sources=sources,
    )
