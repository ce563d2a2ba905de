"""Buffers for kernels, and strides counted in elements."""

import math
import threading
from collections.abc import Sequence

import numpy as np

from kohaku_ir.dialects.tensor import Shape

LINE_BYTES = 64
LINE = LINE_BYTES // 4
CHANNELS_LAST = (0, 2, 3, 1)

Strides = tuple[int, ...]
"""In elements, and 0 along an axis of size one, so that equal orders have equal strides."""


def address(array: np.ndarray) -> int:
    return array.ctypes.data


def allocate(size: int) -> np.ndarray:
    """`size` bytes that start on a cache line. Every buffer that a kernel writes comes from here."""
    block = np.empty(size + LINE_BYTES, np.uint8)
    start = -address(block) % LINE_BYTES
    return block[start : start + size]


class Blank:
    """Makes dense arrays of one shape, dtype and memory order."""

    def __init__(self, shape: Shape, strides: Strides, dtype: str = "float32") -> None:
        self._shape, self._dtype = shape, np.dtype(dtype)
        self._size = math.prod(shape) * self._dtype.itemsize
        self._strides = tuple(max(stride, 1) * self._dtype.itemsize for stride in strides)

    def __call__(self) -> np.ndarray:
        return np.ndarray(self._shape, self._dtype, allocate(self._size), 0, self._strides)


class _Scratch(threading.local):
    block = np.empty(0, np.uint8)
    start = 0


_scratch = _Scratch()


def scratch(size: int) -> int:
    """The address of at least `size` bytes that belong to the calling thread, and that it keeps."""
    if _scratch.block.size < size:
        block = allocate(size)
        _scratch.block, _scratch.start = block, address(block)
    return _scratch.start


def strides_of(array: np.ndarray) -> Strides:
    pairs = zip(array.shape, array.strides, strict=True)
    return tuple([stride // array.itemsize if size > 1 else 0 for size, stride in pairs])


def dense(shape: Shape, order: Sequence[int] | None = None) -> Strides:
    """The strides without gaps that have the axes in `order`, outermost first; by default row-major."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] > 1 else 0
        step *= max(shape[axis], 1)
    return tuple(strides)


def order_of(strides: Strides) -> list[int]:
    """The axes from outermost to innermost. Those that do not move keep their places."""
    moving = iter(sorted((axis for axis, s in enumerate(strides) if s), key=lambda axis: -abs(strides[axis])))
    return [next(moving) if stride else axis for axis, stride in enumerate(strides)]
