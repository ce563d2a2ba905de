"""What a layout is: the place in memory of every element of an array."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from kohaku_ir.support.errors import KohakuError

Shape = tuple[int, ...]
Storage = Literal["fp16", "mxfp7"]

ABSENT = -(1 << 48)
"""The offset of an index whose elements are all zero and are not stored."""


class LayoutError(KohakuError, ValueError):
    """An array cannot take a layout."""


def as_shape(numbers: Iterable[int]) -> Shape:
    return tuple(numbers)


class Layout:
    """A byte order. Elements are little-endian FP16 and padding is zero.

    A subclass is a record that defines `key`, `elements` and `offsets`; packing, and every
    relayout on the machine, follow from those.
    """

    __slots__ = ()

    @property
    def key(self) -> str:
        raise NotImplementedError

    @property
    def dtype(self) -> Storage:
        return "fp16"

    @property
    def repeats(self) -> tuple[int, ...]:
        """Each element stands at all these distances from its offset, within one word."""
        return (0,)

    @property
    def has_signs(self) -> bool:
        """Whether a mask of the elements' signs follows them. The vector cores cannot write that."""
        return False

    def copies(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """The words that stand in a second place too, and those places."""
        return np.zeros(0, np.int64), np.zeros(0, np.int64)

    def elements(self, shape: Shape) -> int:
        """The length of the image, padding included. Raises `LayoutError` if the shape does not fit."""
        raise NotImplementedError

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        """One array for each axis: element `(i, j, ...)` is at `offsets[0][i] + offsets[1][j] + ...`.

        Raises `LayoutError` for an order without such a form, which only the host can pack.
        """
        raise LayoutError(f"only the host can put an array in the order {self.key}")

    def nbytes(self, shape: Sequence[int]) -> int:
        return 2 * self.elements(tuple(shape))

    def places(self, shape: Shape) -> np.ndarray:
        """Every element's place in the image, or a negative number if it is absent."""
        return functools.reduce(np.add.outer, self.offsets(shape), np.zeros((), np.int64))

    def pack(self, array: np.ndarray) -> bytes:
        halves = to_fp16(array)
        image = np.zeros(self.elements(halves.shape) + 1, "<f2")
        places = self.places(halves.shape)
        for repeat in self.repeats:
            image[np.maximum(places + repeat, -1)] = halves
        return image[:-1].tobytes()

    def unpack(self, raw: bytes, shape: Sequence[int]) -> np.ndarray:
        shape = tuple(shape)
        self._require_bytes(raw, shape)
        image = np.append(np.frombuffer(raw, "<f2", self.elements(shape)), np.float16(0))
        return np.asarray(image[np.maximum(self.places(shape), -1)])

    def _require_bytes(self, raw: bytes, shape: Shape) -> None:
        given = memoryview(raw).nbytes
        if given < self.nbytes(shape):
            raise LayoutError(f"{self.key} needs {self.nbytes(shape)} bytes for {shape}, not {given}")

    def _require_rank(self, shape: Sequence[int], rank: int) -> None:
        if len(shape) != rank or min(shape, default=0) < 0:
            raise LayoutError(f"{self.key} holds an array of rank {rank}, not one of shape {tuple(shape)}")

    def _require_at_least(self, least: int, *numbers: int) -> None:
        if not all(isinstance(number, int | np.integer) and number >= least for number in numbers):
            raise LayoutError(f"{self!r} needs whole numbers of at least {least}")


def to_fp16(array: np.ndarray) -> np.ndarray:
    array = np.asarray(array)
    if array.dtype.kind not in "biuf":
        raise LayoutError(f"only real numbers can be packed, not {array.dtype}")
    with np.errstate(over="ignore"):
        halves = array.astype("<f2", copy=False)
    if ((halves.view("<u2") & 0x7FFF) == 0x7C00).any():
        overflowed = np.isinf(halves) & np.isfinite(array)
        if overflowed.any():
            raise LayoutError(f"{array[overflowed].flat[0]} is beyond FP16, whose largest value is 65504")
    return halves


def digits(count: int, *radices_and_strides: tuple[int, int], top: int, start: int = 0) -> np.ndarray:
    """Offsets of `start + range(count)`, split into digits from the lowest; `top` is the last stride."""
    rest = np.arange(start, start + count, dtype=np.int64)
    total = np.zeros(count, np.int64)
    for radix, stride in radices_and_strides:
        rest, digit = np.divmod(rest, radix)
        total += digit * stride
    return total + rest * top


def row_major(shape: Shape, unit: int) -> list[np.ndarray]:
    return [digits(size, top=unit * math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]
