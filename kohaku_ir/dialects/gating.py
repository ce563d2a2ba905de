"""Activations in the forms in which clusters can compute them. `precision="fast"` brings these in."""

from kohaku_ir.dialects.tensor import Elementwise, Unary
from kohaku_ir.formula import Term
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.support.errors import KohakuError

SATURATION = 2.0**16
"""Where FP16 ends. It stores this as 65504."""


@op("tensor.gate")
class Gate(Elementwise):
    """The value times `factor`, and 0 wherever `sign` is not positive. It may be rounded to MXFP7."""

    since = 2

    value: Op = operand()
    sign: Op | None = operand(default=None)
    factor: float = 1.0

    def trace(self, value: Term, sign: Term | None = None) -> Term:
        scaled = value if self.factor == 1 else value * self.factor
        return scaled if sign is None else (sign > 0).select(scaled, 0)

    def check(self) -> None:
        if any(value.shape != self.shape for value in self.operands):
            raise KohakuError("its value and its sign must have one shape")


@op("tensor.saturate")
class Saturate(Unary):
    """The value times 2 to the power `shift`, cut off where FP16 ends."""

    since = 2

    shift: int

    def trace(self, value: Term) -> Term:
        return (value * 2.0**self.shift).min(SATURATION).max(-SATURATION)
