"""Appends an optimizer's states and formulas to a module."""

from collections.abc import Callable

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.encodings import Encoding
from kohaku_ir.dialects.tensor.state import State, assign
from kohaku_ir.formula import Formula, Term, argument
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.op import Op, OpT
from kohaku_ir.ir.rewriter import Rewriter

PREFIX = "optimizer."
"""The names of the states that `training_step` adds start with this."""


class Writer:
    """Reports count its ops as the update of `owner`."""

    def __init__(self, rewriter: Rewriter, owner: str) -> None:
        self._rewriter, self._origin = rewriter, f"{owner} (update)"

    def add(self, op: OpT) -> OpT:
        """Its operands must be in the module."""
        self._rewriter.update(self._rewriter.insert(op), origin=self._origin)
        return op

    def state(self, name: str, first: np.ndarray | float, encoding: Encoding) -> State:
        return self.add(State(PREFIX + name, data=Data(np.asarray(first, np.float32)), encoding=encoding))

    def formula(self, function: Callable[..., Term], *operands: Op) -> Op:
        """One op, so that nothing within it is rounded to FP16."""
        return self.add(tensor.Fused(operands, Formula.of(function(*map(argument, range(len(operands)))))))

    def assign(self, state: State, function: Callable[..., Term], *operands: Op) -> Op:
        """The state's next value, as a function of the state and the operands."""
        value = self.formula(function, state, *operands)
        self.add(assign(state, value))
        return value

    def increase(self, state: State, function: Callable[..., Term], *operands: Op) -> None:
        """As a sum, so that a compensated state keeps all of a small increment."""
        self.add(assign(state, self.add(tensor.Add(state, self.formula(function, *operands)))))
