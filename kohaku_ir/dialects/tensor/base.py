"""What all tensor ops share, and the ops through which values enter and leave a module."""

import operator
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np

from kohaku_ir.ir.data import Data
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op, op, op_family, operand
from kohaku_ir.ir.signature import ModuleInput, ModuleOutput
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError

Shape = tuple[int, ...]
IndexMap = list[np.ndarray]
"""For each axis, the operand's index at each [index of the result, tap], or -1 where there is none."""


def ints(values: Iterable[int]) -> Shape:
    """Whole numbers of any kind as a tuple of Python's own."""
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise KohakuError(f"expected a sequence of whole numbers, not {values!r:.80}") from None


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise KohakuError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def dtype_of(value: Op) -> str:
    return value.tensor_type.dtype


def require_float(what: str, *values: Op) -> None:
    for value in values:
        if dtype_of(value) != "float32":
            raise KohakuError(f"{what} takes float32, not {value.type}; cast it first")


def spaced_index(position: np.ndarray, spacing: int, count: int) -> np.ndarray:
    """Which of `count` evenly spaced things is at each position, or -1."""
    index, between = np.divmod(position, spacing)
    return np.where((between == 0) & (index >= 0) & (index < count), index, -1)


def identity_map(shape: Shape) -> IndexMap:
    return [np.arange(size)[:, None] for size in shape]


def widen(array: np.ndarray) -> np.ndarray:
    """An array as `evaluate` takes it: floats in float64, integers and truth values as they are."""
    return array.astype(np.float64, copy=False) if array.dtype.kind == "f" else array


@op_family
class TensorOp(Op):
    """An op without side effects whose result depends on its fields alone.

    Passes go by the facts that an op declares here, not by its class.
    """

    is_view: ClassVar[bool] = False
    """Its result is the bytes of its operand under other axes, so it costs nothing."""
    passes_masks: ClassVar[bool] = False
    """A hugely negative element can reach the result only as itself, so its exact size does not matter."""

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        """Whether the result is multiplied by a factor when the operands so marked all are."""
        return False

    def index_map(self, operand: int) -> IndexMap | None:
        """Which elements of that operand each result reads, if each axis decides that alone."""
        return None

    @property
    def gathered_axes(self) -> list[int]:
        """The axes of the result along which it reads whole rows from several places."""
        return []

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        """The op's meaning, given one array for each of `operands`. They must not be modified."""
        raise KohakuError(f"{self.name} has no reference meaning; give its class an evaluate method")

    def compute(self, *arrays: np.ndarray) -> np.ndarray:
        """`evaluate`, with floats in float64 on both sides and the result checked against the op's type."""
        dtype = np.float64 if dtype_of(self) == "float32" else dtype_of(self)
        with np.errstate(all="ignore"):
            result = np.asarray(self.evaluate(*map(widen, arrays))).astype(dtype, copy=False)
        if result.shape != self.shape:
            raise KohakuError(f"{self.name} evaluated to the shape {result.shape}, not {self.shape}")
        return result


@op("tensor.input")
class Input(ModuleInput):
    """An array that each run is given: `Input("x", type=TensorType(shape))`."""

    seed: bool = False
    """It is the gradient of an output. `kir.grad` marks these, and the host may scale them together."""

    @property
    def since(self) -> int:  # type: ignore[override]
        return 2 if self.seed else 1


@op("tensor.constant")
class Constant(TensorOp):
    """An array that is known when compiling."""

    data: Data

    def infer(self) -> TensorType:
        return TensorType(self.data.array.shape, self.data.array.dtype.name)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return self.data.array


def constant(values: np.ndarray | float, dtype: str = "float32") -> Constant:
    with np.errstate(over="ignore"):
        return Constant(Data(np.asarray(values).astype(dtype, copy=False)))


@op("tensor.output")
class Output(ModuleOutput):
    """An array that each run gives back."""

    value: Op = operand()

    def infer(self) -> TensorType:
        return self.value.tensor_type.with_layout(None)

    def stored_in(self, layout: Layout) -> Layout:
        """The layout by which the host unpacks it, given that of its value."""
        return layout

    def evaluate(self, array: np.ndarray) -> np.ndarray:
        return array
