"""Inputs, constants, states, outputs, and the record of where each op came from."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kohaku_ir.dialects.tensor import Input, Output, Shape, constant, dtype_of
from kohaku_ir.dialects.tensor.base import ints
from kohaku_ir.dialects.tensor.state import State, assign
from kohaku_ir.ir.diagnostics import caller_location
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.types import TensorType
from kohaku_ir.module import Module
from kohaku_ir.safety.verification import verify
from kohaku_ir.support.errors import KohakuError

Operand = Any
"""An op of this builder, or an array, tensor, list or number that becomes a constant."""
Axes = int | Sequence[int]


def dtype_name(dtype: Any) -> str:
    """The IR's dtype for one of numpy's, torch's or Python's, or its name. Every float is float32."""
    name = str(dtype).removeprefix("torch.")
    with contextlib.suppress(TypeError, ValueError):
        name = np.dtype(dtype if isinstance(dtype, type) else name).name
    if name in ("float16", "bfloat16", "float32", "float64"):
        return "float32"
    if name in ("int32", "int64", "bool"):
        return name
    raise KohakuError(f"the dtype {name} is not supported; use a float, int32, int64 or bool")


def whole(number: Any, what: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise KohakuError(f"{what} must be a whole number, not {number!r:.80}") from None


def axis_of(dim: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= whole(dim, "an axis") < rank:
        raise KohakuError(f"a tensor of {rank} dimensions has no axis {dim}")
    return int(dim) % rank


def axes_of(dims: Axes | None, rank: int) -> Shape:
    """Distinct axes in rising order; all of them for None."""
    if dims is None:
        return tuple(range(rank))
    axes = sorted(axis_of(dim, rank) for dim in (dims if isinstance(dims, Iterable) else [dims]))
    if len(set(axes)) < len(axes):
        raise KohakuError(f"the axes {dims} name one axis twice")
    return tuple(axes)


def numbers_of(values: Any, dtype: Any, what: str) -> tuple[np.ndarray, str]:
    """The array, and its dtype in the IR."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise KohakuError(f"{what} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise KohakuError(f"{what} must be an array of numbers, not {values!r:.80}")
    if dtype is None:
        dtype = "int64" if array.dtype.kind in "iu" and array.dtype.name != "int32" else array.dtype.name
    return array, dtype_name(dtype)


class CoreBuilder:
    def __init__(self) -> None:
        self._ops: dict[Op, None] = {}
        self._input_names: set[str] = set()
        self._assigned: dict[State, Op] = {}
        self._origin = ""
        self._first: tuple[Module, int] | None = None

    def input(self, name: str, shape: Sequence[int], dtype: Any = "float32") -> Op:
        return self._declare(Input(name, type=TensorType(ints(shape), dtype_name(dtype))), "an input")

    def constant(self, values: Any, dtype: Any = None) -> Op:
        """A copy of the values. Floats become float32, and narrow integers int64."""
        return self.emit(constant(*numbers_of(values, dtype, "a constant")))

    def state(self, name: str, values: Any, dtype: Any = None, *, frozen: bool = False) -> Op:
        """An array that lasts between runs, as it is when a run starts. At first it holds the values.

        `training_step` trains each state of floats that is neither frozen nor assigned.
        """
        data = constant(*numbers_of(values, dtype, "a state")).data
        return self._declare(State(name, data=data, frozen=bool(frozen)), "a state")

    def assign(self, state: Op, value: Operand) -> None:
        """Have a state hold the value once the run has ended. The last call for a state counts."""
        if not isinstance(state, State):
            raise KohakuError(f"assign takes what `state` gave, not {state!r:.80}")
        value = self._own(value) if isinstance(value, Op) else self.constant(value, dtype_of(state))
        if (value.shape, dtype_of(value)) != (state.shape, dtype_of(state)):
            raise KohakuError(f"the state {state.key!r} is {state.type}, and cannot take {value.type}")
        self._own(state)
        self._assigned[state] = value

    def emit(self, op: Op) -> Op:
        """Add any op, such as one of your own, whose operands came from this builder."""
        for used in op.operands:
            self._own(used)
        # The op is in no module yet, so there is no rewriter to tell.
        object.__setattr__(op, "origin", op.origin or self._origin)
        object.__setattr__(op, "location", op.location or self._location())
        self._ops[op] = None
        return op

    @contextlib.contextmanager
    def layer(self, name: str) -> Iterator[None]:
        """Name the ops that are added inside, for reports and diagrams. Nested names join with dots."""
        outer, self._origin = self._origin, f"{self._origin}.{name}" if self._origin else name
        try:
            yield
        finally:
            self._origin = outer

    def finish(self, outputs: Mapping[str, Operand]) -> Module:
        """The module with these outputs. The builder stays usable."""
        if not isinstance(outputs, Mapping) or not all(isinstance(name, str) for name in outputs):
            raise KohakuError('finish takes the outputs by name, as in b.finish({"y": y})')
        ends = [
            Output(name, self._value(value), location=self._location()) for name, value in outputs.items()
        ]
        ends += [assign(state, value, origin=value.origin) for state, value in self._assigned.items()]
        ops = [*self._kept(ends), *ends]
        if self._first is None:
            module = Module(ops)
            self._first = module, module.version
        elif self._first[0].version != self._first[1]:
            raise KohakuError("the module that this builder finished has been edited; start a new builder")
        else:
            # The ops themselves stand in the first module.
            copies: dict[Op, Op] = {}
            for op in ops:
                copies[op] = op.copy({used: copies[used] for used in op.operands})
            module = Module(copies.values())
        verify(module)
        return module

    def _declare(self, value: Input, what: str) -> Op:
        if not isinstance(value.key, str) or value.key in self._input_names:
            raise KohakuError(f"{what} needs a name of its own, not {value.key!r}")
        self._input_names.add(value.key)
        return self.emit(value)

    def _kept(self, outputs: Sequence[Op]) -> Iterable[Op]:
        return self._ops

    def _own(self, op: Op) -> Op:
        if op not in self._ops:
            raise KohakuError(f"{op!r:.80} did not come from this builder")
        return op

    def _value(self, operand: Operand) -> Op:
        return self._own(operand) if isinstance(operand, Op) else self.constant(operand)

    def _float(self, operand: Operand) -> Op:
        """Like `_value`, but an array of integers becomes float32."""
        return self._own(operand) if isinstance(operand, Op) else self.constant(operand, "float32")

    def _location(self) -> str:
        return caller_location()
