"""Between ops and the terms of the formulas that read them."""

from kohaku_ir.dialects import tensor
from kohaku_ir.formula import Formula, Term, argument
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.types import TensorType

_MOST_INPUTS = 6
"""A kernel has a descriptor for each."""
_SMALL_AND_WHOLE = ("floor", "lt", "eq")
"""The steps that give carries and truth values, which lose nothing if they are stored."""


class Formulas:
    def __init__(self) -> None:
        self._terms: dict[Op, Term] = {}

    def term(self, value: Op) -> Term:
        return self._terms.setdefault(value, argument(len(self._terms)))

    def op(self, term: Term, shape: tensor.Shape | None = None, dtype: str = "float32") -> Op:
        """New ops that compute the term. By default it has the shape of the ops that it reads."""
        formula = Formula.of(term)
        if len(_arguments(formula)) <= _MOST_INPUTS:
            return self._fused(formula, shape, dtype)
        terms: list[Term] = []
        for kind, uses, numbers in formula.steps:
            step = Term(kind, *(terms[use] for use in uses), numbers=numbers)
            is_stored = kind in _SMALL_AND_WHOLE and len(_arguments(Formula.of(step))) >= _MOST_INPUTS // 2
            terms.append(self.term(self._fused(Formula.of(step), None, "float32")) if is_stored else step)
        return self._fused(Formula.of(terms[formula.results[0]]), shape, dtype)

    def _fused(self, formula: Formula, shape: tensor.Shape | None, dtype: str) -> Op:
        known, used = list(self._terms), _arguments(formula)
        inputs = tuple(known[at] for at in used)
        shape = tensor.broadcast_shapes(*(value.shape for value in inputs)) if shape is None else shape
        if len(formula.steps) == len(inputs) == 1 and inputs[0].type == TensorType(shape, dtype):
            return inputs[0]
        renumbered = (argument(used.index(at) if at in used else 0) for at in range(len(known)))
        return tensor.Fused(inputs, Formula.of(*formula.apply(*renumbered)), type=TensorType(shape, dtype))


def _arguments(formula: Formula) -> list[int]:
    return [int(step.numbers[0]) for step in formula.steps if step.kind == "arg"]
