"""The layout of integers that are too large for FP16."""

from collections.abc import Sequence

import numpy as np

from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.ir.records import record

BASE = 2048
"""FP16 holds every whole number up to this."""


def joined_digits(digits: np.ndarray) -> np.ndarray:
    """The integers whose digits lie along the first axis, the lowest first."""
    total = np.zeros(digits.shape[1:], np.int64)
    for digit in digits[::-1]:
        total *= BASE
        total += digit.astype(np.int64)
    return total


@record
class Numerals(Layout):
    """Integers as `count` digits in base 2048, of which the last has the sign.

    The digits are an array with one more axis in front, in the order `inner`.
    """

    inner: Layout
    count: int

    @property
    def key(self) -> str:
        return f"numerals:{self.count}:{self.inner.key}"

    def elements(self, shape: Shape) -> int:
        self._require_at_least(1, self.count)
        return self.inner.elements((self.count, *shape))

    def pack(self, array: np.ndarray) -> bytes:
        rest, digits = np.asarray(array, np.int64), []
        for _ in range(self.count - 1):
            rest, digit = np.divmod(rest, BASE)
            digits.append(digit)
        return self.inner.pack(np.stack([*digits, rest]))

    def unpack(self, raw: bytes, shape: Sequence[int]) -> np.ndarray:
        return joined_digits(self.inner.unpack(raw, (self.count, *shape)))
