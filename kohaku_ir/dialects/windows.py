"""Reading and replacing a window of an axis, at a position that is known only when a run starts."""

from collections.abc import Sequence

import attrs
import numpy as np

from kohaku_ir.dialects.tensor.base import TensorOp, dtype_of
from kohaku_ir.ir.op import Op, op, op_family, operand
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError


@op_family
class WindowOp(TensorOp):
    """The window starts at `offset * step` along the axis. A negative offset counts from the end."""

    since = 2

    value: Op = operand()
    offset: Op = operand()
    axis: int
    step: int = attrs.field(default=1, kw_only=True)

    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def starts(self) -> range:
        """Where the window starts, for each offset."""
        return range(0, self.value.shape[self.axis] - self.width + 1, self.step)

    @property
    def window_shape(self) -> tuple[int, ...]:
        shape = self.value.shape
        return (*shape[: self.axis], self.width, *shape[self.axis + 1 :])

    def _window(self, offset: np.ndarray) -> tuple[slice, ...]:
        count, at = len(self.starts), int(offset.item())
        if not -count <= at < count:
            raise KohakuError(f"the offset {at} is outside 0 to {count - 1}")
        return (*[slice(None)] * self.axis, slice(self.starts[at], self.starts[at] + self.width))

    def _check_window(self) -> None:
        shape = self.value.shape
        if dtype_of(self.offset) not in ("int32", "int64") or self.offset.tensor_type.size != 1:
            raise KohakuError(f"an offset is one integer, not {self.offset.type}")
        if not (0 <= self.axis < len(shape) and 1 <= self.width <= shape[self.axis] and self.step >= 1):
            raise KohakuError(f"{shape} has no such window along the axis {self.axis}")


@op("tensor.dynamic_slice")
class DynamicSlice(WindowOp):
    """The `size` positions of a window."""

    size: int

    @property
    def width(self) -> int:
        return self.size

    def infer(self) -> TensorType:
        self._check_window()
        return TensorType(self.window_shape, dtype_of(self.value))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        value, offset = arrays
        return value[self._window(offset)]

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return not scaled[1]


@op("tensor.update_slice")
class UpdateSlice(WindowOp):
    """The value, with the update in place of a window."""

    update: Op = operand()

    @property
    def width(self) -> int:
        return self.update.shape[self.axis] if self.axis < len(self.update.shape) else 0

    def infer(self) -> TensorType:
        self._check_window()
        if (self.update.shape, dtype_of(self.update)) != (self.window_shape, dtype_of(self.value)):
            raise KohakuError(f"{self.update.type} is no window of {self.value.type} along axis {self.axis}")
        return self.value.tensor_type.with_layout(None)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        value, offset, update = arrays
        updated = np.array(value)
        updated[self._window(offset)] = update
        return updated

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return list(scaled) == [True, False, True]
