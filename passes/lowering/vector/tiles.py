"""A vector op that takes one operand from a stream, finishes each tile, and writes it once."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from kohaku_ir.dialects import choreo, plan, tensor
from kohaku_ir.dialects.choreo.builder import Channel, SectionBuilder
from kohaku_ir.formula import LANES
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import ABSENT
from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.interface import COLUMNS, Cut, Sender, TileCuts
from kohaku_ir.passes.lowering.progressions import Vector
from kohaku_ir.passes.lowering.rolling import Piece, each_piece, rolled
from kohaku_ir.passes.lowering.vector.bodies import anchor_op
from kohaku_ir.passes.lowering.vector.intakes import columns_read, window_of
from kohaku_ir.passes.lowering.vector.nests import first_word
from kohaku_ir.passes.lowering.vector.ops import VectorOp
from kohaku_ir.passes.lowering.vector.padding import add_padding
from kohaku_ir.passes.lowering.vector.pools import with_repeated_edges
from kohaku_ir.passes.lowering.vector.programs import Landing, VectorPrograms


class _AxisPart(NamedTuple):
    """A tile's share of one axis of the vector op. Its tables count from its `start` in each tensor."""

    sources: list[np.ndarray]
    frame: np.ndarray
    result: np.ndarray
    weights: np.ndarray
    bits: dict[int, np.ndarray]
    start: Vector

    @property
    def kind(self) -> Hashable:
        return tuple(
            table.tobytes()
            for table in (*self.sources, self.frame, self.result, self.weights, *self.bits.values())
        )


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
        values = [source.value for source in vector_op.sources]
        self._section, self._vector_op, self._source = section, vector_op, values.index(streamed)
        self.reads = [value for value in values if value is not streamed]
        self._columns = columns_read(vector_op, streamed)
        self._part = functools.cache(self._axis_part)
        self._kinds: dict[Hashable, int] = {}
        self._tiles: list[VectorOp] = []
        self._words: list[int] = []
        """Those of the result that a tile of each kind writes."""
        pieces = {cluster: list(map(self._piece, sender.tiles(cluster))) for cluster in sender.clusters}
        written = sum(
            self._words[kind] for some in pieces.values() for kind, _ in some if isinstance(kind, int)
        )
        if sender.is_whole and written != _words_of(vector_op.result):
            raise refuse(vector_op.fusion, "unsupported", "the tiles of its stream split words of its result")
        self._history = sender.history
        self._pieces = {cluster: rolled(some[self._history :]) for cluster, some in pieces.items()}
        landing = Landing(self._source, sender.tile_words, self._history + depth, self._tiles)
        self._cores = VectorPrograms(section, vector_op, machine, landing)
        self._zeros = add_padding(section, self._cores, vector_op, machine)

    def landing(self, core: int) -> choreo.Fifo:
        return self._cores.buffer(core, self._source)

    def write(self, core: int, channel: Channel, cluster: int) -> None:
        cores, landing, history = self._cores, self.landing(core), self._history
        for engine in ("read", "write"):
            program = self._section.program(choreo.core_site(core), engine)
            for kind, shifts in each_piece(program, self._pieces[cluster]):
                if kind is not None:
                    cores.write(core, engine, cores.whole_tile(kind), shifts)
        # The compute engine takes the tiles itself, so that the reader can run ahead of it.
        program = self._section.program(choreo.core_site(core), "compute")
        for _ in range(history):
            program.add(*channel.receive(landing))
        for kind, shifts in each_piece(program, self._pieces[cluster]):
            program.add(*channel.receive(landing), choreo.Wait(landing, history + 1))
            if kind is not None:
                cores.write(core, "compute", cores.whole_tile(kind), shifts)
            program.add(choreo.Pop(landing))
        if history:
            program.add(choreo.Wait(landing, history), choreo.Pop(landing, history))

    def finish(self, cores: Sequence[int]) -> None:
        self._cores.write_shares(self._zeros, cores)

    def _piece(self, cuts: TileCuts) -> Piece:
        """Its kind is a number in `_tiles`, or None for a tile that holds nothing but waste."""
        if not all(len(cut.indices) for cut in cuts):
            return Piece(None, (0,) * (len(self._vector_op.sources) + 1))
        parts = [self._part(axis, cut) for axis, cut in enumerate(cuts)]
        number = self._kinds.setdefault(tuple(part.kind for part in parts), len(self._kinds))
        if number == len(self._tiles):
            self._tiles.append(self._tile(parts))
            self._words.append(_words_of(self._tiles[-1].result))
        return Piece(number, tuple(map(sum, zip(*(part.start for part in parts), strict=True))))

    def _axis_part(self, axis: int, cut: Cut) -> _AxisPart:
        vector_op, window = self._vector_op, window_of(self._vector_op, axis)
        results, landed = cut.indices, cut.offsets[:, None]
        weights = vector_op.weights[axis]
        if self._columns is not None and axis == len(vector_op.shape) - 1:
            results, landed = _columns_in(cut, self._columns)
        elif window != tensor.Window() and axis == COLUMNS and not cut.repeats_edges:
            results, landed = np.arange(vector_op.shape[axis]), vector_op.sources[self._source].tables[axis]
        elif window != tensor.Window():
            results, landed = _windows_in(cut, window, vector_op.shape[axis])
            if cut.repeats_edges:
                weights = with_repeated_edges(anchor_op(vector_op.fusion), weights)
        tables = [source.tables[axis][results] for source in vector_op.sources] + [
            vector_op.result[axis][results]
        ]
        starts = list(map(first_word, tables))
        tables[self._source], starts[self._source] = landed, 0
        *sources, result = (
            np.where(table < ABSENT // 2, ABSENT, table - LANES * start)
            for table, start in zip(tables, starts, strict=True)
        )
        bits = {k: source.bits[axis][results] for k, source in enumerate(vector_op.sources) if source.bits}
        frame = vector_op.frame[axis][results]
        return _AxisPart(
            sources, frame - LANES * first_word(frame), result, weights[results], bits, tuple(starts)
        )

    def _tile(self, parts: list[_AxisPart]) -> VectorOp:
        frame = [part.frame for part in parts]
        sources = [
            source._replace(
                tables=[part.sources[number] for part in parts],
                bits=source.bits and [part.bits[number] for part in parts],
            )
            for number, source in enumerate(self._vector_op.sources)
        ]
        weights = [part.weights for part in parts]
        return attrs.evolve(
            self._vector_op,
            shape=tuple(map(len, frame)),
            frame=frame,
            result=[part.result for part in parts],
            weights=weights,
            sources=sources,
        )


def _windows_in(cut: Cut, window: tensor.Window, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Those whose taps follow each other in the cut, and the offsets of the taps."""
    taps = np.add.outer(np.arange(len(cut.indices) - window.size + 1), np.arange(window.size))
    read = cut.indices[taps] + window.pad[0]
    numbers = read[:, 0] // window.stride
    is_whole = (read == np.add.outer(window.stride * numbers, np.arange(window.size))).all(1)
    kept = is_whole & (numbers >= 0) & (numbers < count)
    return numbers[kept], cut.offsets[taps[kept]]


def _columns_in(cut: Cut, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The results that read only columns of the cut, and the offsets of those."""
    results = np.flatnonzero(np.isin(columns, cut.indices).all(1))
    return results, cut.offsets[np.searchsorted(cut.indices, columns[results])]


def _words_of(tables: list[np.ndarray]) -> int:
    return math.prod(len(np.unique(table // LANES)) for table in tables)
