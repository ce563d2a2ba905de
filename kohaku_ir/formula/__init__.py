"""Straight-line arithmetic on elements: the meaning of elementwise ops and of vector kernels."""

from kohaku_ir.formula.formula import PRIMITIVES, Formula, Step
from kohaku_ir.formula.terms import LANES, Term, argument, as_term

__all__ = ["LANES", "PRIMITIVES", "Formula", "Step", "Term", "argument", "as_term"]
