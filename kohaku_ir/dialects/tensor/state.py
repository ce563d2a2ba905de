"""Arrays that last from one run to the next."""

import attrs

from kohaku_ir.dialects.encodings import Encoding, Part
from kohaku_ir.dialects.tensor.base import Input, Output, dtype_of
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError


@op("tensor.state")
class State(Input):
    """An array that lasts between runs, as it is when a run starts. At first it holds `data`."""

    since = 2
    is_state = True

    data: Data = attrs.field(kw_only=True)
    frozen: bool = False
    """Training leaves it alone."""
    aliases: tuple[str, ...] = attrs.field(default=(), converter=tuple)
    """Its other names, such as those of a tied parameter."""
    encoding: Encoding = "plain"
    part: Part = "whole"
    """`encode-states` splits a state whose encoding is not plain into its parts."""

    def infer(self) -> TensorType:
        return TensorType(self.data.array.shape, self.data.array.dtype.name)

    @property
    def assignment(self) -> "Assign | None":
        return next((user for user in self.users if isinstance(user, Assign) and user.state is self), None)

    def check(self) -> None:
        super().check()
        if self.encoding != "plain" and dtype_of(self) != "float32":
            raise KohakuError(f"only floats have the encoding {self.encoding!r}")


@op("tensor.assign")
class Assign(Output):
    """The value that a state has when the run has ended. Its key is the state's."""

    since = 2
    is_state = True

    state: State = operand()

    def check(self) -> None:
        super().check()
        if self.key != self.state.key:
            raise KohakuError(f"its key must be that of its state, {self.state.key!r}")
        if (self.value.shape, dtype_of(self.value)) != (self.state.shape, dtype_of(self.state)):
            raise KohakuError(
                f"the state {self.key!r} is {self.state.type}, and cannot take {self.value.type}"
            )


def assign(state: State, value: Op, origin: str = "") -> Assign:
    return Assign(state.key, value, state, origin=origin)


def is_written_by_machine(value: Op) -> bool:
    """The host keeps every other state: it computes integers itself, and packs the rest as inputs."""
    return isinstance(value, State) and dtype_of(value) == "float32" and value.assignment is not None


def is_kept_by_machine(user: Op) -> bool:
    return isinstance(user, Assign) and dtype_of(user) == "float32"
