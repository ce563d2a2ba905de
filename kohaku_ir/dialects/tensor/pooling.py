"""Maxima and means over sliding windows, and their gradients."""

import functools
import operator
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from kohaku_ir.dialects.tensor.base import (
    IndexMap,
    Shape,
    TensorOp,
    identity_map,
    ints,
    require_float,
    spaced_index,
)
from kohaku_ir.ir.op import Op, op, op_family, operand
from kohaku_ir.ir.records import record
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError


@record
class Window:
    """How a pool slides along one axis. Tap `t` of window `j` reads `j*stride + t*dilation - pad[0]`."""

    size: int = 1
    stride: int = 1
    pad: Shape = attrs.field(default=(0, 0), converter=ints)
    dilation: int = 1
    ceil: bool = False
    """Keep a last window that overhangs the padding, unless it starts after the last element."""

    def __attrs_post_init__(self) -> None:
        if min(self.size, self.stride, self.dilation) < 1 or len(self.pad) != 2 or min(self.pad) < 0:
            raise KohakuError(f"{self} needs a positive size, stride and dilation, and two pads of 0 or more")

    def count(self, extent: int) -> int:
        """The number of windows along an axis of that extent."""
        if self.size == 1 and self.stride == 1 and self.pad == (0, 0):
            return extent
        room = extent + sum(self.pad) - self.dilation * (self.size - 1) - 1
        count = (room + (self.stride - 1) * self.ceil) // self.stride + 1
        if self.ceil and (count - 1) * self.stride >= extent + self.pad[0]:
            count -= 1
        if count < 1:
            raise KohakuError(f"{self} does not fit an axis of {extent}")
        return count

    def positions(self, extent: int) -> np.ndarray:
        """[window, tap]: the index that is read, which may lie outside the axis."""
        starts = np.arange(self.count(extent)) * self.stride - self.pad[0]
        return np.add.outer(starts, np.arange(self.size) * self.dilation)

    def divisors(self, extent: int, count_pad: bool) -> np.ndarray:
        """How many taps of each window a mean counts. An overhang beyond the padding never counts."""
        before, after = self.pad if count_pad else (0, 0)
        positions = self.positions(extent)
        return np.asarray(((positions >= -before) & (positions < extent + after)).sum(1))


Windows = tuple[Window, ...]


def pooled_axes(windows: Windows) -> list[int]:
    """The axes that a pool does not leave as they are."""
    return [axis for axis, window in enumerate(windows) if window != Window()]


def pooled_shape(shape: Shape, windows: Windows, count_pad: bool = False) -> Shape:
    if len(windows) != len(shape):
        raise KohakuError(f"a pool over {shape} takes {len(shape)} windows, not {len(windows)}")
    for window, extent in zip(windows, shape, strict=True):
        if any(window.pad) and not count_pad and not window.divisors(extent, False).all():
            raise KohakuError(f"on an axis of {extent}, {window} has a window of nothing but padding")
    return tuple(window.count(extent) for window, extent in zip(windows, shape, strict=True))


def pool_divisors(shape: Shape, windows: Windows, count_pad: bool) -> np.ndarray:
    """What each sum of an average pool over `shape` is divided by."""
    each = [window.divisors(extent, count_pad) for window, extent in zip(windows, shape, strict=True)]
    return np.asarray(functools.reduce(operator.mul, np.ix_(*each), 1))


def _taps(
    shape: Shape, windows: Windows
) -> Iterator[tuple[int, tuple[np.ndarray, ...], tuple[np.ndarray, ...]]]:
    """Each tap's row-major number, the windows in which it meets an element, and those elements."""
    positions = [window.positions(extent) for window, extent in zip(windows, shape, strict=True)]
    for number, tap in enumerate(np.ndindex(*(window.size for window in windows))):
        read = [table[:, t] for table, t in zip(positions, tap, strict=True)]
        inside = [np.flatnonzero((at >= 0) & (at < extent)) for at, extent in zip(read, shape, strict=True)]
        yield number, np.ix_(*inside), np.ix_(*(at[keep] for at, keep in zip(read, inside, strict=True)))


class Windowed(TensorOp):
    """A pool or its gradient: each result combines the taps of a window."""

    __slots__ = ()

    windows: Windows

    @property
    def gathered_axes(self) -> list[int]:
        return pooled_axes(self.windows)

    def tap_weights(self) -> list[np.ndarray]:
        """For each axis, what each [index of the result, tap] counts for. It is 0 for a tap outside."""
        return [(index >= 0) * 1.0 for index in self.index_map(0)]

    def index_map(self, operand: int) -> IndexMap:
        raise NotImplementedError


@op_family
class Pool(Windowed):
    value: Op = operand()
    windows: Windows = attrs.field(converter=tuple)
    """One for every axis."""

    def infer(self) -> TensorType:
        require_float("a pool", self.value)
        return TensorType(pooled_shape(self.value.shape, self.windows))

    def index_map(self, operand: int) -> IndexMap:
        axes = zip(self.windows, self.value.shape, strict=True)
        return [spaced_index(window.positions(extent), 1, extent) for window, extent in axes]


@op("tensor.max_pool")
class MaxPool(Pool):
    """The maximum of each window. Padding takes no part."""

    passes_masks = True

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        best = np.full(self.shape, -np.inf)
        for _, outputs, inputs in _taps(self.value.shape, self.windows):
            best[outputs] = np.maximum(best[outputs], arrays[0][inputs])
        return best


@op("tensor.max_pool_argmax")
class MaxPoolArgmax(Pool):
    """As a float, the row-major index within each window of its first maximum."""

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        best, winners = np.full(self.shape, -np.inf), np.full(self.shape, -1.0)
        for number, outputs, inputs in _taps(self.value.shape, self.windows):
            wins = (arrays[0][inputs] > best[outputs]) | (winners[outputs] < 0)
            best[outputs] = np.where(wins, arrays[0][inputs], best[outputs])
            winners[outputs] = np.where(wins, number, winners[outputs])
        return winners


@op("tensor.avg_pool")
class AvgPool(Pool):
    """The mean of each window. Padding counts as zeros under `count_pad`, and otherwise takes no part."""

    count_pad: bool = True

    def infer(self) -> TensorType:
        require_float("a pool", self.value)
        return TensorType(pooled_shape(self.value.shape, self.windows, self.count_pad))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        total = np.zeros(self.shape)
        for _, outputs, inputs in _taps(self.value.shape, self.windows):
            total[outputs] += arrays[0][inputs]
        return np.asarray(total / pool_divisors(self.value.shape, self.windows, self.count_pad))

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return True

    def tap_weights(self) -> list[np.ndarray]:
        return [
            present / np.maximum(window.divisors(extent, self.count_pad), 1)[:, None]
            for present, window, extent in zip(
                super().tap_weights(), self.windows, self.value.shape, strict=True
            )
        ]


class PoolGrad(Windowed):
    """Each result adds up its shares of d from the windows that it lies in."""

    __slots__ = ()

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return not any(scaled[1:])

    def index_map(self, operand: int) -> IndexMap:
        return [
            spaced_index(
                index + window.pad[0] - window.dilation * np.arange(window.size), window.stride, count
            )
            for index, window, count in zip(
                identity_map(self.shape), self.windows, self.operands[0].shape, strict=True
            )
        ]


def _gradient_type(input_shape: Shape, pooled: Shape, *values: Op) -> TensorType:
    require_float("a pool", *values)
    for value in values:
        if value.shape != pooled:
            raise KohakuError(f"the pool of {input_shape} gives {pooled}, not {value.shape}")
    return TensorType(input_shape)


@op("tensor.max_pool_grad")
class MaxPoolGrad(PoolGrad):
    """Adds each element of d to the input element that `winners`, a `max_pool_argmax`, names, if any."""

    d: Op = operand()
    winners: Op = operand()
    windows: Windows = attrs.field(converter=tuple)
    input_shape: Shape = attrs.field(converter=ints)

    def infer(self) -> TensorType:
        pooled = pooled_shape(self.input_shape, self.windows)
        return _gradient_type(self.input_shape, pooled, self.d, self.winners)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        d, winners = arrays
        dx = np.zeros(self.shape)
        for number, outputs, inputs in _taps(self.shape, self.windows):
            dx[inputs] += np.where(winners[outputs] == number, d[outputs], 0)
        return dx


@op("tensor.avg_pool_grad")
class AvgPoolGrad(PoolGrad):
    """Shares each element of d among the input elements of its window."""

    d: Op = operand()
    windows: Windows = attrs.field(converter=tuple)
    count_pad: bool
    input_shape: Shape = attrs.field(converter=ints)

    def infer(self) -> TensorType:
        pooled = pooled_shape(self.input_shape, self.windows, self.count_pad)
        return _gradient_type(self.input_shape, pooled, self.d)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        shares = arrays[0] / pool_divisors(self.shape, self.windows, self.count_pad)
        dx = np.zeros(self.shape)
        for _, outputs, inputs in _taps(self.shape, self.windows):
            dx[inputs] += shares[outputs]
        return dx

    def tap_weights(self) -> list[np.ndarray]:
        return [
            (index >= 0) / np.maximum(window.divisors(extent, self.count_pad), 1)[index]
            for index, window, extent in zip(self.index_map(0), self.windows, self.shape, strict=True)
        ]
