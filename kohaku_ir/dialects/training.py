"""The ops that only training needs."""

import attrs
import numpy as np

from kohaku_ir.dialects.tensor.base import Shape, TensorOp, dtype_of, ints
from kohaku_ir.dialects.tensor.elementwise import Unary
from kohaku_ir.formula import Term
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError

FINITE = 1e38


@op("tensor.in_range")
class InRange(Unary):
    """1 if the target's numbers hold the value with room to spare, and else 0."""

    since = 2

    def trace(self, value: Term) -> Term:
        return abs(value) < FINITE


@op("tensor.random_mask")
class RandomMask(TensorOp):
    """Each element is true with the given chance. The seed and the stream decide which, on every target."""

    since = 2

    seed: Op = operand()
    stream: int
    shape: Shape = attrs.field(converter=ints)
    chance: float

    def infer(self) -> TensorType:
        if (self.seed.shape, dtype_of(self.seed)) != ((), "int64") or self.stream < 0:
            raise KohakuError(f"a seed is one int64, not {self.seed.type}, and a stream is not negative")
        return TensorType(self.shape, "bool")

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        generator = np.random.default_rng([int(arrays[0]) % 2**64, self.stream])
        return np.asarray(generator.random(self.shape, np.float32) < self.chance)
