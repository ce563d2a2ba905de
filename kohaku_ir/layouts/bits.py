"""The layout of a mask whose truth values are the bits of small whole numbers."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from kohaku_ir.ir.layout import Layout, LayoutError, Shape
from kohaku_ir.ir.records import record
from kohaku_ir.layouts.matrices import Lanes

MOST_BITS = 11
"""FP16 holds every whole number of so many bits."""


@record
class Fold:
    """Along one axis, `count` indices that are `spacing` apart share a number."""

    count: int = 1
    spacing: int = 1

    def split(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For each index: that of its number, and its place among those that share it."""
        period, within = np.divmod(np.arange(size), self.count * self.spacing)
        return period * self.spacing + within % self.spacing, within // self.spacing


@record
class Bits(Layout):
    """Each element that is not zero sets one bit. The numbers are a smaller array, in the order `inner`."""

    inner: Lanes
    folds: tuple[Fold, ...]

    @property
    def key(self) -> str:
        return f"bits:{self.count}:{self.inner.key}"

    @property
    def count(self) -> int:
        return math.prod(fold.count for fold in self.folds)

    def _splits(self, shape: Shape) -> list[tuple[np.ndarray, np.ndarray]]:
        self._require_rank(shape, len(self.folds))
        self._require_at_least(1, *(n for fold in self.folds for n in (fold.count, fold.spacing)))
        if self.count > MOST_BITS:
            raise LayoutError(f"{self.key} has more bits than the limit of {MOST_BITS}")
        return [fold.split(size) for fold, size in zip(self.folds, shape, strict=True)]

    def folded(self, shape: Shape) -> Shape:
        """The shape of the numbers."""
        return tuple(int(indices.max(initial=-1)) + 1 for indices, _ in self._splits(shape))

    def elements(self, shape: Shape) -> int:
        return self.inner.elements(self.folded(shape))

    def number_offsets(self, shape: Shape) -> list[np.ndarray]:
        """As `offsets`, of the number that holds each element."""
        tables = self.inner.offsets(self.folded(shape))
        return [table[indices] for table, (indices, _) in zip(tables, self._splits(shape), strict=True)]

    def bit_offsets(self, shape: Shape) -> list[np.ndarray]:
        """For each axis, what an index adds to the position of its bit."""
        return [
            places * math.prod(fold.count for fold in self.folds[axis + 1 :])
            for axis, (_, places) in enumerate(self._splits(shape))
        ]

    def _grids(self, shape: Shape) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        """Each element's index among the numbers, and its bit."""
        indices = np.ix_(*(indices for indices, _ in self._splits(shape)))
        return indices, functools.reduce(np.add.outer, self.bit_offsets(shape), np.zeros((), np.int64))

    def pack(self, array: np.ndarray) -> bytes:
        (indices, bits), numbers = self._grids(np.shape(array)), np.zeros(self.folded(np.shape(array)))
        np.add.at(numbers, indices, np.where(array, 1 << bits, 0))
        return self.inner.pack(numbers)

    def unpack(self, raw: bytes, shape: Sequence[int]) -> np.ndarray:
        indices, bits = self._grids(tuple(shape))
        numbers = self.inner.unpack(raw, self.folded(tuple(shape))).astype(np.int64)
        return np.asarray(numbers[indices] >> bits & 1, "<f2")
