"""Which tiles a fusion on the cores could take from a stream."""

import math

import numpy as np

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.dialects.columns import FusedColumns
from kohaku_ir.formula import LANES
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.bits import Bits
from kohaku_ir.layouts.convolution import Strips
from kohaku_ir.layouts.stacks import Stacks
from kohaku_ir.machine import Machine
from kohaku_ir.machine.registers import CHUNKS
from kohaku_ir.passes.lowering.interface import CHANNELS, COLUMNS, IMAGES, ROWS, ImageTiles, Intake
from kohaku_ir.passes.lowering.vector.batches import lane_cycles
from kohaku_ir.passes.lowering.vector.bodies import anchor_op, anchors, feeding, is_from_a_matmul, is_relayout
from kohaku_ir.passes.lowering.vector.nests import MASK_WORDS, typical_nest
from kohaku_ir.passes.lowering.vector.ops import Source, VectorOp
from kohaku_ir.support.integers import ceil_div, round_up

_LEAST_PAGE = 32
"""Words of L1 that are kept for one page of each large tensor. A broadcast one gets a quarter of it."""
_LARGEST_TILE = 1020
"""The most rows or channels that a cluster's tile can have."""


def takes_tiles(fusion: plan.Fusion, argument: plan.Argument) -> bool:
    """Whether the fusion reads the argument in a way that the tiles of its producer can serve."""
    anchor, rank, is_matrix = anchor_op(fusion), len(argument.shape), is_from_a_matmul(argument)
    if isinstance(anchor, tensor.Pool):
        plain = not is_matrix and anchor.windows[:ROWS] == (tensor.Window(),) * ROWS
        return plain and anchor.windows[ROWS].dilation == 1 and set(argument.users) == set(anchors(fusion))
    if isinstance(anchor, tensor.Reduction):
        is_within_a_tile = sorted(anchor.axes) == ([rank - 1] if is_matrix else [ROWS, COLUMNS])
        is_only_reduced = argument not in feeding(fusion, [fusion.root], [anchor])
        return is_within_a_tile and is_only_reduced and argument.shape == anchor.value.shape
    if is_relayout(fusion):
        return is_matrix
    if isinstance(anchor, FusedColumns):
        return is_matrix and argument.users == [anchor] and argument.shape[:-1] == fusion.shape[:-1]
    return isinstance(anchor, tensor.Elementwise) and argument.shape == fusion.shape


def intake_of(vector_op: VectorOp, streamed: plan.Argument, machine: Machine) -> Intake | None:
    """The tiles that it could take are those that share no word of any of its other tensors."""
    if is_relayout(vector_op.fusion) and vector_op.shape != streamed.shape:
        return None  # A copy element by element knows no rows.
    others = [source for source in vector_op.sources if source.value is not streamed and not source.bits]
    tables = [
        [source.tables[axis][:, 0] for source in others] + [result]
        for axis, result in enumerate(vector_op.result)
    ]
    reads, writes = (
        sum(source.value.shape == vector_op.shape for source in others),
        0 if vector_op.reduce else 1,
    )
    large = reads + writes
    pages = _LEAST_PAGE * large + _LEAST_PAGE // 4 * (len(vector_op.sources) - large)
    room, lanes = machine.core_l1_words - MASK_WORDS - 2 * pages, _lane_cycles(vector_op, streamed, machine)
    if not is_from_a_matmul(streamed):
        return Intake(_image_tiles(vector_op, streamed, tables), (), room, reads, writes, lanes)
    reduced = vector_op.reduce.axes if vector_op.reduce else ()
    is_folded = any(vector_op.sources[number].bits for number in vector_op.further)
    units = tuple(
        size
        if axis in reduced or is_folded
        else next((n for n in (1, 4, LANES) if _splits_no_word(tables[axis], n)), size)
        for axis, size in enumerate(vector_op.shape)
    )
    intake = Intake(None, units, room, reads, writes, lanes, (_margin(others, -2), _margin(others, -1)))
    if (columns := columns_read(vector_op, streamed)) is None:
        return intake
    width = streamed.shape[-1]
    unit = next(
        (n for n in range(LANES, width, LANES) if _serves_words(columns // n, vector_op.result[-1])), width
    )
    return intake._replace(units=(*units[:-1], unit), writes=writes * len(columns) / width)


def _margin(sources: list[Source], axis: int) -> float:
    """The words for four indices of one of the last two axes, in the sources that ignore the other."""
    tables = (each.tables[axis][:, 0] for each in sources if not np.ptp(each.tables[-3 - axis]))
    return sum(4 * len(np.unique(table // LANES)) / len(table) for table in tables if np.ptp(table))


def columns_read(vector_op: VectorOp, streamed: Op) -> np.ndarray | None:
    """[column of the result, tap], if they are not simply the same columns."""
    anchor = anchor_op(vector_op.fusion)
    return anchor.index_map(anchor.inputs.index(streamed))[-1] if isinstance(anchor, FusedColumns) else None


def _serves_words(tiles: np.ndarray, result: np.ndarray) -> bool:
    """Whether each word of the result reads one tile only."""
    words = np.broadcast_to((result // LANES)[:, None], tiles.shape)
    return len(np.unique(words * (tiles.max() + 1) + tiles)) == len(np.unique(words))


def _lane_cycles(vector_op: VectorOp, streamed: plan.Argument, machine: Machine) -> int:
    """For each word of the stream, if registers are full."""
    nest, elements = typical_nest(vector_op)
    registers = math.prod(vector_op.shape) / (elements * CHUNKS)
    return round(registers * lane_cycles(nest.formula, CHUNKS, machine) * LANES / streamed.tensor_type.size)


def _image_tiles(vector_op: VectorOp, streamed: plan.Argument, tables: list[list[np.ndarray]]) -> ImageTiles:
    shape, window, anchor = vector_op.shape, window_of(vector_op, ROWS), anchor_op(vector_op.fusion)
    is_apart = [_splits_no_word(each, 1) for each in tables]
    least = shape[ROWS] if vector_op.reduce else 1
    sizes = [size for size in range(least, min(shape[ROWS], _LARGEST_TILE) + 1) if shape[ROWS] % size == 0]
    across = window_of(vector_op, COLUMNS).stride
    sideways = shape[COLUMNS] % 4 == 0 and streamed.shape[COLUMNS] == across * shape[COLUMNS]
    heights: list[tuple[int, Strips | None]] = []
    for rows in [size for size in sizes if is_apart[IMAGES] and _splits_no_word(tables[ROWS], size)]:
        step, height = rows * window.stride, (rows - 1) * window.stride + window.size
        if (height, window.pad[0], shape[ROWS] * window.stride) == (step, 0, streamed.shape[ROWS]):
            heights.append((height, None))
        elif isinstance(anchor, tensor.MaxPool):
            heights.append((height, Strips(shape[ROWS] // rows, height, step, window.pad[0], sideways)))
    is_pool, is_loose = isinstance(anchor, tensor.Pool), is_apart[IMAGES] and is_apart[ROWS]
    masks = [vector_op.layouts[vector_op.sources[number].value] for number in vector_op.further]
    widths = range(LANES, min(round_up(shape[CHANNELS], 2 * LANES), _LARGEST_TILE) + 1, LANES)
    return ImageTiles(
        heights=tuple(heights),
        stacks=_stacks(vector_op) if is_pool and is_loose and is_apart[COLUMNS] else (),
        scatters=not (is_pool or vector_op.reduce) and is_loose and is_apart[COLUMNS],
        window=window.size if is_pool and is_loose and heights[:1] == [(window.size, None)] else None,
        takes_images=vector_op.reduce is not None and bool(heights),
        folds=next((layout.folds for layout in masks if isinstance(layout, Bits)), ()),
        channels=tuple(width for width in widths if _splits_no_word(tables[CHANNELS], width)),
        pixels=math.prod(shape[ROWS:]),
    )


def _splits_no_word(tables: list[np.ndarray], size: int) -> bool:
    return all(_keeps_words_whole(table, size) for table in tables)


def _stacks(vector_op: VectorOp) -> tuple[Stacks, ...]:
    """With about a register of windows in each lane, or with fewer, for which a core may have more room."""
    (y, x), (height, width) = (window_of(vector_op, axis) for axis in (ROWS, COLUMNS)), vector_op.shape[ROWS:]
    if y.size <= y.stride or x.dilation > 1:
        return ()
    history, fewest = ceil_div(y.size, y.stride) - 1, ceil_div(width, 4 * CHUNKS)
    rows = Strips(height + history, y.stride, y.stride, y.pad[0] + (history + 1) * y.stride - y.size)
    return tuple(
        Stacks(
            rows,
            Strips(ceil_div(width, each), (each - 1) * x.stride + x.size, each * x.stride, x.pad[0]),
            history,
        )
        for each in dict.fromkeys(ceil_div(width, 4 * passes) for passes in (fewest, 2 * fewest))
    )


def _keeps_words_whole(table: np.ndarray, size: int) -> bool:
    """Whether runs of so many indices have no word in common. An axis outside the lanes never has."""
    if not (table % LANES).any():
        return True
    order = np.argsort(table // LANES)
    return not np.diff(order // size)[np.diff(table[order] // LANES) == 0].any()


def window_of(vector_op: VectorOp, axis: int) -> tensor.Window:
    anchor = anchor_op(vector_op.fusion)
    return anchor.windows[axis] if isinstance(anchor, tensor.Pool) else tensor.Window()
