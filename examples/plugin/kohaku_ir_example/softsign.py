"""A custom op."""

import kohaku_ir as kir
from kohaku_ir.dialects import tensor
from kohaku_ir.formula import Term


@kir.op("example.softsign")
class Softsign(tensor.Unary):
    """x / (knee + |x|)"""

    knee: float = 1.0

    def trace(self, x: Term) -> Term:
        return x / (abs(x) + self.knee)
