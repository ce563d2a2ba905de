"""Ops that hold a body of tensor ops, which sees the rest of the module only through its arguments."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from kohaku_ir.dialects.tensor import TensorOp
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.op import Op, op, op_family, operand
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError


@op_family
class Region(TensorOp):
    """Its body is a `plan.argument` for each input, then tensor ops, then a `plan.yield`.

    With one result the op itself is that value. With several it has no type, and `plan.result` picks each.
    """

    has_body = True
    since = 2

    inputs: tuple[Op, ...] = operand(converter=tuple)

    @property
    def arguments(self) -> list["Argument"]:
        return [op for op in self.body if isinstance(op, Argument)]

    @property
    def ops(self) -> list[TensorOp]:
        """What it computes, in order."""
        return [op for op in self.body if isinstance(op, TensorOp)]

    @property
    def yielded(self) -> tuple[Op, ...]:
        if not isinstance(self.body.last, Yield):
            raise KohakuError("its body must end with a plan.yield")
        return self.body.last.values

    @property
    def results(self) -> list[Op]:
        """The ops that stand for what it yields, in order."""
        if self.type is not None:
            return [self]
        picked = {user.index: user for user in self.users if isinstance(user, Result)}
        if sorted(picked) != list(range(len(self.yielded))) or len(picked) != self.user_count:
            raise KohakuError(f"each of the results of {self.name} needs one plan.result, even if unused")
        return [picked[index] for index in sorted(picked)]

    def check(self) -> None:
        body, arguments, yielded = list(self.body), self.arguments, self.yielded
        if body[:-1] != [*arguments, *self.ops] or len(arguments) != len(self.inputs):
            raise KohakuError(f"its body must be {len(self.inputs)} arguments, tensor ops and a yield")
        inside = set(body)
        for inner in body:
            if not inside.issuperset(inner.operands):
                raise KohakuError(f"{inner!r} uses a value from outside; pass it as an input")
        for value, argument in zip(self.inputs, arguments, strict=True):
            if _elements(value) != _elements(argument):
                raise KohakuError(f"its input {value!r} does not match the argument {argument.type}")
        if _elements(self) != (_elements(yielded[0]) if len(yielded) == 1 else None):
            raise KohakuError(
                "its type must be that of the value that it yields, or none if it yields several"
            )

    def compute(self, *arrays: np.ndarray) -> Any:
        """An array, or a tuple of them for several results."""
        values: dict[Op, np.ndarray] = dict(zip(self.arguments, arrays, strict=True))
        for inner in self.ops:
            try:
                values[inner] = inner.compute(*(values[used] for used in inner.operands))
            except KohakuError as error:
                raise KohakuError(f"{describe(inner)}: {error}") from error
        results = tuple(values[value] for value in self.yielded)
        return results[0] if self.type else results

    def graph_edges(self) -> Iterable[tuple[Op, Op, str]]:
        for value, argument in zip(self.inputs, self.arguments, strict=False):
            yield value, argument, "argument"
        if self.body.last is not None:
            yield self.body.last, self, "yield"

    def signature(self, *, planned: bool) -> Hashable:
        """Equal for regions that compute the same. If `planned`, so are their schedules and layouts."""
        numbers = {inner: number for number, inner in enumerate(self.nested())}
        layouts = [result.tensor_type.layout for result in self.results] if planned else []
        return *layouts, *(
            (
                inner.name,
                tuple(value for name, value in inner.attributes.items() if planned or name != "schedule"),
                inner.type if planned else _elements(inner),
                tuple(numbers.get(used) for used in inner.operands),
            )
            for inner in numbers
        )


def _elements(value: Op) -> tuple[tuple[int, ...], str] | None:
    return None if value.type is None else (value.type.shape, value.type.dtype)


@op("plan.argument")
class Argument(Op):
    """An input as the body sees it. In a fusion, its layout is the one in which the fusion reads it."""

    since = 2
    prefix = "arg"

    @property
    def region(self) -> Region:
        if not isinstance(self.parent, Region):
            raise KohakuError("an argument stands in a fusion, a group or the host's prologue")
        return self.parent

    @property
    def given(self) -> Op:
        """The input that it stands for."""
        return self.region.inputs[self.region.arguments.index(self)]

    def check(self) -> None:
        owner = self.region
        if self.type is None:
            raise KohakuError(f"an argument of {owner.name} needs a type")


@op("plan.yield")
class Yield(Op):
    """Ends a body and names its results."""

    since = 2

    values: tuple[Op, ...] = operand(converter=tuple)

    def check(self) -> None:
        if not isinstance(self.parent, Region) or not self.values or not all(v.type for v in self.values):
            raise KohakuError("it must end a fusion, a group or the host's prologue, and name tensors")


@op("plan.result")
class Result(TensorOp):
    """One of the several results of a fusion, a group or the host's prologue."""

    since = 2

    of: Region = operand()
    index: int

    def infer(self) -> TensorType:
        yielded = self.of.yielded
        if len(yielded) == 1 or not 0 <= self.index < len(yielded):
            raise KohakuError(f"{self.of.name} gives {len(yielded)} result(s), so {self.index} picks none")
        return yielded[self.index].tensor_type.with_layout(None)

    def check(self) -> None:
        # A schedule must suit the layouts of the results, which may have changed without it.
        self.of.check()

    def compute(self, *arrays: np.ndarray) -> np.ndarray:
        return np.asarray(arrays[0][self.index])
