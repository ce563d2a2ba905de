"""Ops that give their value unchanged, and only tell `grad` what to do there."""

from kohaku_ir.dialects.tensor.elementwise import Unary
from kohaku_ir.formula import Term
from kohaku_ir.ir.op import Op, op, op_family, operand


@op_family
class GradientMark(Unary):
    since = 2
    gives = None

    def trace(self, value: Term, *others: Term) -> Term:
        return value


@op("tensor.stop_gradient")
class StopGradient(GradientMark):
    """The value. No gradient passes."""


@op("tensor.surrogate_gradient")
class SurrogateGradient(GradientMark):
    """The value. Its gradient goes to the surrogate instead."""

    surrogate: Op = operand()


@op("tensor.scaled_gradient")
class ScaledGradient(GradientMark):
    """The value. Its gradient is multiplied by the slope."""

    slope: Op = operand()


@op("tensor.unknown_gradient")
class UnknownGradient(GradientMark):
    """The value. `grad` refuses to pass it, and gives the cause."""

    cause: str
