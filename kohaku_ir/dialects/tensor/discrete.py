"""Exact arithmetic on each element that no formula can express, so that the vector cores cannot run it."""

from typing import Literal

import numpy as np

from kohaku_ir.dialects.tensor.base import TensorOp, broadcast_shapes, dtype_of
from kohaku_ir.dialects.tensor.elementwise import as_stored, require_divisors
from kohaku_ir.ir.op import Op, op, op_family, operand
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError


@op_family
class Discrete(TensorOp):
    since = 2

    a: Op = operand()
    b: Op = operand()

    def infer(self) -> TensorType:
        if dtype_of(self.a) != dtype_of(self.b):
            raise KohakuError(f"{self.name} takes one dtype, not {self.a.type} and {self.b.type}")
        return TensorType(broadcast_shapes(self.a.shape, self.b.shape), dtype_of(self.a))


@op("tensor.floor_divide")
class FloorDivide(Discrete):
    """The exact quotient of a and b, rounded down."""

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        require_divisors(arrays[1])
        return np.asarray(np.floor_divide(*map(as_stored, arrays)))


@op("tensor.remainder")
class Remainder(Discrete):
    """What a whole multiple of b leaves of a, with the divisor's sign as in Python or the dividend's."""

    sign_of: Literal["divisor", "dividend"] = "divisor"

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        require_divisors(arrays[1])
        return np.asarray((np.remainder if self.sign_of == "divisor" else np.fmod)(*map(as_stored, arrays)))


@op("tensor.bitwise")
class Bitwise(Discrete):
    """The function of each pair of bits of two integers."""

    function: Literal["and", "or", "xor"]

    def check(self) -> None:
        if dtype_of(self) == "float32":
            raise KohakuError(f"{self.name} takes integers, not {self.type}")

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        functions = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
        return np.asarray(functions[self.function](*arrays))
