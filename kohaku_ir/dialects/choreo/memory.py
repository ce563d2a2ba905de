"""The top level of a choreography: what goes in and out, and the tensors in global memory."""

from typing import Literal

import attrs

from kohaku_ir.dialects.encodings import Encoding, Part
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.signature import ModuleInput, ModuleOutput
from kohaku_ir.ir.types import TensorType
from kohaku_ir.machine import WORD_BYTES
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.integers import ceil_div


def is_choreography(op: Op) -> bool:
    return op.name.startswith("choreo.") or isinstance(op, Input | Output | Assign)


@op("host.input")
class Input(ModuleInput):
    """An array that each run is given. The host packs it into every tensor whose `source` it is."""

    gradient: bool = False
    """The outputs that depend on it are linear in it, so the host may scale it by a power of two."""


@op("host.state")
class State(Input):
    """A state that the machine never writes. The host keeps it, and gives it to each run like an input."""

    since = 2
    is_state = True

    data: Data = attrs.field(kw_only=True)
    aliases: tuple[str, ...] = attrs.field(default=(), converter=tuple)
    encoding: Encoding = "plain"
    part: Part = "whole"


@op("host.assign")
class Assign(ModuleOutput):
    """The host gives the state of that key a value that it has computed, once the run has ended."""

    since = 2
    is_state = True

    value: Op = operand()

    def infer(self) -> TensorType:
        return self.value.tensor_type


@op("choreo.tensor")
class Tensor(Op):
    """Words of global memory, in the order that its type's layout gives.

    An input or a constant starts full, its padding zero, and is never written. An activation starts
    undefined. A state starts as its data, may be updated in part, and lasts from one run to the next.
    An integer input has no layout and stays on the host, to give addresses and counts.
    """

    prefix = "t"

    role: Literal["input", "constant", "activation", "state"] = "activation"
    source: Op | None = operand(default=None)
    data: Data | None = None
    address: int | None = None
    """In words. `plan-memory` sets it."""
    masks: bool = False
    """It may hold softmax masks, such as -3.4e38, and the host gives those a value that FP16 can hold."""
    key: str | None = None
    """For a state, the name under which users read and set it. By default that is its origin."""
    aliases: tuple[str, ...] = attrs.field(default=(), converter=tuple)
    encoding: Encoding = "plain"
    part: Literal["high", "low"] = "high"
    """What it holds of the state whose first value is its data."""

    @property
    def since(self) -> int:  # type: ignore[override]
        return 1 if self.key is None else 2

    @property
    def is_index(self) -> bool:
        return self.tensor_type.layout is None

    @property
    def layout(self) -> Layout:
        if self.tensor_type.layout is None:
            raise KohakuError("a tensor in global memory needs a layout")
        return self.tensor_type.layout

    @property
    def words(self) -> int:
        return 0 if self.is_index else ceil_div(self.layout.nbytes(self.shape), WORD_BYTES)

    def check(self) -> None:
        if self.parent is not None:
            raise KohakuError("tensors are declared at the top level; a section takes them as parameters")
        if (self.role == "input", self.role in ("constant", "state")) != (
            self.source is not None,
            self.data is not None,
        ):
            raise KohakuError("an input has a source, a constant or a state has data, an activation neither")
        given = self.data.array.shape if self.data else self.source.shape if self.source else self.shape
        if given != self.shape:
            raise KohakuError(f"its shape is {self.shape}, but it is filled from an array of shape {given}")
        if self.is_index and (self.role in ("activation", "state") or self.tensor_type.dtype == "float32"):
            raise KohakuError("a tensor in global memory needs a layout")
        if self.address is not None and self.address < 0:
            raise KohakuError(f"its address, {self.address}, is negative")


@op("host.output")
class Output(ModuleOutput):
    """An array that the host unpacks from a tensor after the run, by the layout of this op's type."""

    tensor: Tensor = operand()
    gradient: bool = False
    """It is linear in the gradient inputs, so the host undoes their scale on it."""

    def check(self) -> None:
        super().check()
        layout = self.tensor_type.layout
        if layout is None or layout.nbytes(self.shape) > self.tensor.words * WORD_BYTES:
            raise KohakuError(
                f"{self.key!r} needs a layout that fits its tensor of {self.tensor.words} words"
            )
