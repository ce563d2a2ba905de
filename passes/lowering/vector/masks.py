"""Gives the softmax masks in a formula the values that the host gives those in arrays."""

import math

import numpy as np

from kohaku_ir.formula import Formula, Term, as_term
from kohaku_ir.runtime.packing import MASKED, MINUS_INFINITY, clamped_masks, is_masked

_MARGIN = (MASKED - MINUS_INFINITY) / 2


def with_masks_clamped(formula: Formula) -> Formula:
    """A mask such as -3.4e38 must survive a store in FP16. The bound of a maximum keeps its value."""
    terms: list[Term] = []
    for kind, uses, numbers in formula.steps:
        used = [terms[use] for use in uses]
        if kind in ("add", "mul", "select"):
            terms.append(Term(kind, *map(_clamped, used)))
        elif kind in ("lt", "eq") and any(map(_is_mask, used)):
            terms.append(Term(kind, *map(_level, used)))
        else:
            terms.append(Term(kind, *used, numbers=numbers))
    return Formula.of(*(terms[result] for result in formula.results))


def _is_mask(term: Term) -> bool:
    return term.kind == "const" and bool(is_masked(np.array(term.numbers[0])))


def _clamped(term: Term) -> Term:
    return as_term(float(clamped_masks(np.array(term.numbers[0])))) if _is_mask(term) else term


def _level(term: Term) -> Term:
    """For a comparison with a mask: 0 for minus infinity, 1 for a finite mask and 2 for a number."""
    if _is_mask(term):
        return as_term(float(math.isfinite(term.numbers[0])))
    return (term > MASKED - _MARGIN) + (term > MASKED + _MARGIN)
