"""The positions of the largest elements, from maxima and masks alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.folds import FoldedArgmax, FoldedMax
from kohaku_ir.dialects.tensor.indexing import ArgSort, along, resized
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.numerals import BASE
from kohaku_ir.passes.analysis.integer_spans import Span
from kohaku_ir.passes.tensor.integers.formulas import Formulas
from kohaku_ir.passes.tensor.integers.numerals import carried, digit_count
from kohaku_ir.support.integers import ceil_div

MOST_RANKS = 16
"""Each further element takes further passes over the axis."""
_LOWEST = -65504.0
_FOLDED_FROM = 256
_COLUMNS = 128
_MOST_FOLDS = 32


class Key(NamedTuple):
    value: Op
    descending: bool


def extremes(keys: Sequence[Key], axes: tensor.Shape, among: Op | None = None) -> list[Op]:
    """The first value of each key, among the elements that have those of the keys before it."""
    formulas = Formulas()
    found: list[Op] = []
    left = None if among is None else formulas.term(among)
    for value, descending in keys:
        rank = formulas.term(value) if descending else -formulas.term(value)
        if not found:
            # Only the first key can hold a NaN, which counts as the largest number.
            rank = abs(rank).min(0).select(math.inf if descending else _LOWEST, rank)
        # Even minus infinity must beat the elements that are out.
        rank = rank if among is None else rank.max(_LOWEST)
        best = tensor.ReduceMax(formulas.op(rank if left is None else left.select(rank, _LOWEST)), axes, True)
        found.append(best if descending else tensor.Neg(best))
        is_best = rank.equals(formulas.term(best))
        left = is_best if left is None else left * is_best
    return found


def ranked_positions(op: ArgSort, digits: Sequence[Op]) -> list[Op]:
    """The digits of its result, given those of its operand. A float is one digit."""
    axis, shape = op.axis, op.value.shape
    keys = [Key(digit, op.descending) for digit in reversed(digits)]
    if op.count == 1 and len(keys) == 1 and _FOLDED_FROM < shape[axis] <= BASE**2:
        return _first_of_many(keys[0], axis)
    places = _position_digits(shape[axis], axis, len(shape))
    keys += [Key(place, descending=False) for place in reversed(places)]
    ranks: list[list[Op]] = []
    remaining: Op | None = None
    for _ in range(op.count):
        found = extremes(keys, (axis,), remaining)
        ranks.append(found[: -len(places) - 1 : -1])
        remaining = _without(remaining, places, ranks[-1])
    return [tensor.Concat(digit, axis) if op.count > 1 else digit[0] for digit in zip(*ranks, strict=True)]


def _without(remaining: Op | None, places: Sequence[Op], winner: Sequence[Op]) -> Op:
    formulas = Formulas()
    first, *others = (formulas.term(a).equals(formulas.term(b)) for a, b in zip(places, winner, strict=True))
    for other in others:
        first = first * other
    return formulas.op(first.select(0, 1 if remaining is None else formulas.term(remaining)), dtype="bool")


def _position_digits(extent: int, axis: int, rank: int) -> list[Op]:
    positions, count = along(np.arange(extent), axis, rank), digit_count(Span(0, extent - 1))
    digits = [positions // BASE**place for place in range(count)]
    return [tensor.constant(digit) for digit in (*(each % BASE for each in digits[:-1]), digits[-1])]


def _first_of_many(key: Key, axis: int) -> list[Op]:
    """The digits of the winner's position, with a single pass over a long axis.

    That pass leaves the best of every few elements. They are then ranked as a matrix, column by column,
    since one core alone would work through a whole row.
    """
    value = key.value if key.descending else tensor.Neg(key.value)
    extent, rank = value.shape[axis], len(value.shape)
    columns = max(_COLUMNS, 1 << (ceil_div(extent, BASE) - 1).bit_length())
    rows = ceil_div(extent, _MOST_FOLDS * columns)
    folds = ceil_div(extent, rows * columns)
    window = tensor.Window(folds, pad=(0, folds * rows * columns - extent), dilation=rows * columns)
    windows = tuple(window if other == axis else tensor.Window() for other in range(rank))
    matrix = (*value.shape[:axis], rows, columns, *value.shape[axis + 1 :])
    best, fold = (tensor.Reshape(pool(value, windows), matrix) for pool in (FoldedMax, FoldedArgmax))
    peak = tensor.ReduceMax(tensor.ReduceMax(best, (axis,), True), (axis + 1,), True)
    formulas = Formulas()
    term = formulas.term
    row_of, column_of = (
        tensor.constant(along(np.arange(matrix[at]), at, rank + 1)) for at in (axis, axis + 1)
    )
    # Rows count through all folds, and are negated so that a maximum finds the first.
    peak_rows = term(best).equals(term(peak)).select(term(fold) * -rows - term(row_of), -2 * BASE)
    first_rows = tensor.ReduceMax(formulas.op(peak_rows), (axis,), True)
    negated_row, column = extremes([Key(first_rows, True), Key(column_of, False)], (axis + 1,))
    position = carried([term(negated_row) * -columns], Span(0, extent - 1)).digits
    digits = [position[0] + term(column), *position[1:]]
    return [tensor.Reshape(formulas.op(digit), resized(value.shape, axis, 1)) for digit in digits]
