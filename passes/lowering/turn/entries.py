"""Which entries of a turn's operand make each part of its result.

A *square* is eight consecutive entries of the result: 32 channels by 32 other elements. It is made of eight
entries of the operand, each with the 32 channels of four of those elements.
"""

import functools

import numpy as np

from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.layouts.bands import Bands
from kohaku_ir.layouts.convolution import Filters, PixelOrder
from kohaku_ir.layouts.slots import Slots
from kohaku_ir.machine.mxfp7 import BLOCK, LANES
from kohaku_ir.passes.analysis.layouts import has_every_element, remembered
from kohaku_ir.passes.lowering.selector.entries import ENTRY, is_target
from kohaku_ir.support.integers import ceil_div

SQUARE = BLOCK * BLOCK
SQUARE_ENTRIES = BLOCK // LANES
ZEROS = -1
"""In place of an entry, or of an element."""
_WORD = 16


@remembered
def can_turn_into(layout: Layout | None, shape: Shape) -> bool:
    """Whether it is made of squares."""
    if isinstance(layout, Slots):
        is_dense = np.array_equal(layout.lanes(shape[1]), np.arange(shape[1]))
        return is_dense and layout.groups == SQUARE_ENTRIES * ceil_div(shape[1], BLOCK)
    if not isinstance(layout, Filters) or not has_every_element(layout, shape):
        return False
    return layout.transposed and layout.blocks == 1 and layout.gn % SQUARE_ENTRIES == 0


def plainest_source(target: Layout, shape: Shape) -> Layout:
    if not isinstance(target, Slots):
        return Filters(SQUARE_ENTRIES, 1)
    if target.cuts == 1:
        return Bands(PixelOrder(shape[2], shape[3], shape[2], cuts=1), (1, 1), (0, 0), 1, 0)
    rows = max(target.ys.lead + target.band, target.ys.span)
    return Bands(PixelOrder(rows, shape[3], target.band, cuts=target.cuts), (1, 1), (target.ys.lead, 0), 1, 0)


def channel_lanes(target: Layout, shape: Shape) -> np.ndarray:
    """The lane of a square that each of its channels has."""
    if isinstance(target, Slots):
        return np.arange(min(BLOCK, shape[1]))
    return np.asarray(target.offsets(shape)[1][:BLOCK] // BLOCK)


@functools.lru_cache(maxsize=256)
def sources_of(source: Layout, target: Layout, shape: Shape) -> np.ndarray | None:
    """At `[square][8]`, the operand's entries. None unless it has each four elements in the same lanes."""
    # Others need not be whole entries, or have zeros where they hold no element.
    if not isinstance(source, Bands | Filters) or not is_target(source, shape):
        return None
    wanted, homes = _squares(target, shape).reshape(-1, LANES), _firsts(source, shape) // BLOCK
    held = np.full(LANES * ceil_div(source.elements(shape), ENTRY), ZEROS)
    held[homes] = np.arange(len(homes))
    originals, copies = (words * _WORD // BLOCK for words in source.copies(shape))
    held[copies] = held[originals]
    numbers = {lanes: entry for entry, lanes in enumerate(map(tuple, held.reshape(-1, LANES).tolist()))}
    numbers[(ZEROS,) * LANES] = ZEROS
    try:
        return np.array([numbers[tuple(lanes)] for lanes in wanted.tolist()]).reshape(-1, SQUARE_ENTRIES)
    except KeyError:
        return None


def _firsts(layout: Layout, shape: Shape) -> np.ndarray:
    """The places of the first of each 32 channels. An element's number is its index here."""
    images, channels, *others = layout.offsets(shape)
    return functools.reduce(np.add.outer, (channels[::BLOCK], images, *others)).reshape(-1)


def _squares(target: Layout, shape: Shape) -> np.ndarray:
    """At `[square][32]`, the numbers of its elements."""
    if isinstance(target, Slots):
        pixels, each = target.pixels(shape)[:, None], shape[0] * shape[2] * shape[3]
        starts = each * np.arange(ceil_div(shape[1], BLOCK))[:, None]
        return np.where(pixels < 0, ZEROS, starts + pixels).reshape(-1, BLOCK)
    squares, places = np.full((target.elements(shape) // SQUARE, BLOCK), ZEROS), _firsts(target, shape)
    squares[places // SQUARE, places % BLOCK] = np.arange(len(places))
    return squares
