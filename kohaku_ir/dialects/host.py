"""The host's share of a plan, beyond packing inputs and unpacking outputs."""

import numpy as np

from kohaku_ir.dialects.plan.regions import Region
from kohaku_ir.dialects.tensor import Input, Output, TensorOp, dtype_of
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.signature import ModuleInput
from kohaku_ir.ir.types import TensorType
from kohaku_ir.layouts.numerals import Numerals, joined_digits
from kohaku_ir.support.errors import KohakuError


@op("host.prologue")
class Prologue(Region):
    """All that the host computes before a run: addresses, counts and masks, from integer inputs."""

    def check(self) -> None:
        super().check()
        for value in self.inputs:
            if not isinstance(value, ModuleInput) or value.tensor_type.dtype == "float32":
                raise KohakuError(f"the host computes only from integer and bool inputs, not from {value!r}")


@op("host.unscale")
class Unscale(TensorOp):
    """An output that is linear in the seeds. The host scales those by a power of two, and undoes it here."""

    since = 2

    value: Op = operand()
    seeds: tuple[Input, ...] = operand(converter=tuple)

    def infer(self) -> TensorType:
        return self.value.tensor_type.with_layout(None)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0]

    def check(self) -> None:
        if not all(isinstance(user, Output) for user in self.users):
            raise KohakuError("the host unscales after the run, so only an output can use this")


@op("host.integer_output")
class IntegerOutput(Output):
    """An output of integers. The host joins their digits in base 2048, which are the value's first axis."""

    since = 2

    dtype: str = "int64"

    def infer(self) -> TensorType:
        if not self.value.shape or not self.value.shape[0] or dtype_of(self.value) != "float32":
            raise KohakuError(f"{self.key!r} needs floats with a first axis of digits, not {self.value.type}")
        if self.dtype not in ("int32", "int64"):
            raise KohakuError(f"{self.key!r} must be int32 or int64, not {self.dtype!r}")
        return TensorType(self.value.shape[1:], self.dtype)

    def stored_in(self, layout: Layout) -> Layout:
        return Numerals(layout, self.value.shape[0])

    def evaluate(self, array: np.ndarray) -> np.ndarray:
        return joined_digits(array).astype(self.dtype)
