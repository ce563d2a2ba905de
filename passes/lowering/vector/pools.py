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
    (number, tap, weights), *later = word.taps
    best, found = _contender(word, source, tap, weights), as_term(number)
    for number, tap, weights in later:
        value = _contender(word, source, tap, weights)
        best, found = best.max(value), (best < value).select(number, found)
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
