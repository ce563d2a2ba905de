"""The formula of one word of a pool or its gradient, from the taps of a window."""

import functools
import math
import operator

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor.pooling import Windowed
from kohaku_ir.formula import Term, as_term
from kohaku_ir.passes.lowering.vector.ops import or_zero
from kohaku_ir.passes.lowering.vector.words import Tap, Word

_NO_TAP = 2.0**14
_REPEAT = 0.5
"""The weight of a tap that may win in place of the element that it repeats."""


def with_repeated_edges(op: tensor.TensorOp, weights: np.ndarray) -> np.ndarray:
    """The weights along one axis, if taps outside it read the nearest element. Borders then cost little."""
    if isinstance(op, tensor.MaxPoolArgmax):
        is_leading = weights.cumsum(1) == 0
        return np.where(is_leading, _REPEAT, 1.0)
    return np.ones_like(weights) if isinstance(op, tensor.MaxPool) else weights


@functools.singledispatch
def combine_taps(op: Windowed, word: Word, source: int, *others: int) -> Term:
    """By default, their sum by the op's weights."""
    by_weights: dict[bytes, tuple[np.ndarray, list[Tap]]] = {}
    for _, tap, weights in word.taps:
        by_weights.setdefault(weights.tobytes(), (weights, []))[1].append(tap)
    sums = [(word.fold(source, taps, operator.add), weights) for weights, taps in by_weights.values()]
    return total([word.scaled(each, weights) for each, weights in sums if each is not None])


@combine_taps.register
def _maximum(op: tensor.MaxPool, word: Word, source: int) -> Term:
    whole = [tap for _, tap, weights in word.taps if weights.all()]
    terms = [or_zero(word.fold(source, whole, Term.max))] if whole else []
    terms += [_contender(word, source, tap, weights) for _, tap, weights in word.taps if not weights.all()]
    return functools.reduce(Term.max, terms)


@combine_taps.register
def _winner(op: tensor.MaxPoolArgmax, word: Word, source: int) -> Term:
    taps = {tap: (number, weights > 0) for number, tap, weights in word.taps}
    values, numbers = [], []
    for group in word.alike(source, taps):
        own, present = [taps[tap][0] for tap in group.words], taps[next(iter(group.words))][1]
        values.append(
            word.where(present, word.moved(group, functools.partial(functools.reduce, Term.max)), -math.inf)
        )
        numbers.append(word.moved(group, functools.partial(_first_maximum, own)))
    if len(numbers) > 1:
        best = functools.reduce(Term.max, values)
        numbers = [(best - v).select(_NO_TAP, n) for v, n in zip(values, numbers, strict=True)]
    found = functools.reduce(Term.min, numbers)
    # Only the last axis has repeats, and each is a copy of the tap after it.
    for number, _, weights in word.taps:
        if (weights == _REPEAT).any():
            found = word.where(weights == _REPEAT, (found - number).select(found, number + 1), found)
    return found


def _first_maximum(numbers: list[int], values: list[Term]) -> Term:
    """A difference is a quicker test than a comparison is."""
    best, found = values[0], as_term(numbers[0])
    for number, value in zip(numbers[1:], values[1:], strict=True):
        risen = best.max(value)
        best, found = risen, (risen - best).select(number, found)
    return found


@combine_taps.register
def _winners_share(op: tensor.MaxPoolGrad, word: Word, d: int, winners: int) -> Term:
    shares = [(number, tap, word.fetch(d, tap)) for number, tap, _ in word.taps]
    return total(
        [
            or_zero(word.fetch(winners, tap)).equals(number).select(share, 0)
            for number, tap, share in shares
            if share is not None
        ]
    )


def _contender(word: Word, source: int, tap: Tap, weights: np.ndarray) -> Term:
    return word.where(weights > 0, or_zero(word.fetch(source, tap)), -math.inf)


def total(terms: list[Term]) -> Term:
    return functools.reduce(operator.add, terms) if terms else as_term(0)
