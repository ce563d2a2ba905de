"""Operands that MXFP7 holds exactly: small whole numbers times a power of two."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from kohaku_ir.ir.layout import Layout, LayoutError, Shape, Storage
from kohaku_ir.ir.records import record
from kohaku_ir.layouts.convolution import columns_of
from kohaku_ir.machine import mxfp7
from kohaku_ir.support.integers import ceil_div, round_up

_LEAST_POWER, _GREATEST_POWER = -20, 11
_BASE, _HIGH_DIGITS = 63, 8
ONES = np.array([_BASE] * _HIGH_DIGITS + [1] + [0] * (mxfp7.BLOCK - _HIGH_DIGITS - 1), np.float32)
"""The lane of side A against which a lane of `Digits` stands for its number."""


@record
class Exact(Layout):
    """`[entries][4][32]` for one side of a cluster. A lane is integers up to 63 times a power of two."""

    side: Literal["a", "b"]

    @property
    def key(self) -> str:
        return f"exact:{self.side}"

    @property
    def dtype(self) -> Storage:
        return "mxfp7"

    def elements(self, shape: Shape) -> int:
        if tuple(shape[1:]) != (mxfp7.LANES, mxfp7.BLOCK):
            raise LayoutError(f"{self.key} holds entries of 4 by 32, not {tuple(shape)}")
        return math.prod(shape) // 2

    def pack(self, array: np.ndarray) -> bytes:
        self.elements(np.shape(array))
        powers = _least_powers(np.abs(array).max(-1), _BASE)
        whole = np.ldexp(np.asarray(array, np.float64), -powers[..., None])
        if (whole != np.rint(whole)).any():
            raise LayoutError(f"{self.key} holds only what MXFP7 has exactly")
        return mxfp7.pack_entries(whole, (8 * (powers - _LEAST_POWER)).astype(np.uint8), self.side).tobytes()

    def unpack(self, raw: bytes, shape: Sequence[int]) -> np.ndarray:
        self._require_bytes(raw, tuple(shape))
        entries = np.frombuffer(raw, np.uint8, self.nbytes(shape)).reshape(-1, mxfp7.ENTRY_BYTES)
        return mxfp7.dequantise(*mxfp7.unpack_entries(entries, self.side))


@record
class Digits(Layout):
    """A number for each column, as a block of side B that adds it to a sum with 14 bits or more.

    The array has any shape. Its numbers come in bundles, and each is padded to tiles of `gn` entries.
    """

    gn: int
    bundle: int
    shuffled: bool = False
    """As in `Swept`."""

    @property
    def key(self) -> str:
        return f"digits:{self.gn}" + (":sh" if self.shuffled else "")

    @property
    def dtype(self) -> Storage:
        return "mxfp7"

    def elements(self, shape: Shape) -> int:
        self._require_at_least(1, self.gn, self.bundle)
        return ceil_div(math.prod(shape), self.bundle) * round_up(self.bundle, 4 * self.gn) * mxfp7.BLOCK // 2

    def _lanes(self, shape: Shape) -> np.ndarray:
        columns = round_up(self.bundle, 4 * self.gn)
        bundle, channel = np.divmod(np.arange(math.prod(shape)), self.bundle)
        return np.asarray(bundle * columns + columns_of(columns, self.shuffled)[channel])

    def pack(self, array: np.ndarray) -> bytes:
        numbers = np.zeros(2 * self.elements(np.shape(array)) // mxfp7.BLOCK)
        numbers[self._lanes(np.shape(array))] = np.ravel(array)
        powers = _least_powers(np.abs(numbers), _HIGH_DIGITS * _BASE * _BASE)
        whole = np.rint(np.ldexp(numbers, -powers))
        high = np.rint(whole / _BASE)
        lanes = np.zeros((len(numbers), mxfp7.BLOCK))
        lanes[:, :_HIGH_DIGITS] = np.add.outer(high, np.arange(_HIGH_DIGITS)) // _HIGH_DIGITS
        lanes[:, _HIGH_DIGITS] = whole - _BASE * high
        return Exact("b").pack(np.ldexp(lanes, powers[:, None]).reshape(-1, mxfp7.LANES, mxfp7.BLOCK))

    def unpack(self, raw: bytes, shape: Sequence[int]) -> np.ndarray:
        shape = tuple(shape)
        entries = Exact("b").unpack(raw, (self.nbytes(shape) // mxfp7.ENTRY_BYTES, mxfp7.LANES, mxfp7.BLOCK))
        return np.asarray((entries.reshape(-1, mxfp7.BLOCK) @ ONES)[self._lanes(shape)].reshape(shape))


def _least_powers(peaks: np.ndarray, most: int) -> np.ndarray:
    """The exponent of the least scale that brings each peak to `most` or below."""
    fraction, exponent = np.frexp(np.asarray(peaks, np.float64) / most)
    powers = np.maximum(exponent - (fraction == 0.5), _LEAST_POWER)
    if powers.max(initial=0) > _GREATEST_POWER:
        raise LayoutError(f"{peaks.max()} is beyond the {most << _GREATEST_POWER} that these digits can hold")
    return np.asarray(powers)
