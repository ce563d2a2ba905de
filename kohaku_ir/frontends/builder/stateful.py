"""The operations that work with state: updates at an offset known only to a run, and dropout."""

import numbers

from kohaku_ir.dialects.tensor import Shape
from kohaku_ir.dialects.training import RandomMask
from kohaku_ir.dialects.windows import UpdateSlice
from kohaku_ir.frontends.builder.core import Operand, axis_of
from kohaku_ir.frontends.builder.shapes import ShapeBuilder
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

SEED = "random_seed"


class StatefulBuilder(ShapeBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._seed: Op | None = None
        self._masks = 0

    def dropout(self, x: Operand, p: float = 0.5) -> Op:
        """As in training. The host draws a run's masks from the state "random_seed", which counts up."""
        x = self._float(x)
        if isinstance(p, bool) or not isinstance(p, numbers.Real) or not 0 <= float(p) <= 1:
            raise KohakuError(f"the chance of dropout must be from 0 to 1, not {p!r:.80}")
        if p == 0:
            return x
        return self.where(self._random_mask(x.shape, 1 - p), self.mul(x, 1 / (1 - p) if p < 1 else 0), 0)

    def _random_mask(self, shape: Shape, chance: float) -> Op:
        if self._seed is None:
            self._seed = self.state(SEED, 0)
            self.assign(self._seed, self.add(self._seed, 1))
        self._masks += 1
        return self.emit(RandomMask(self._seed, self._masks, shape, float(chance)))

    def update_slice(self, x: Operand, update: Operand, offset: Operand, dim: int = 0) -> Op:
        """x with the update in place of its positions from `offset` on, along one axis.

        The offset is one integer, and may follow from inputs and states. -1 is the last at which it fits.
        """
        x = self._value(x)
        update = self.cast(update, x.tensor_type.dtype)
        return self.emit(UpdateSlice(x, self._value(offset), axis_of(dim, len(x.shape)), update))
