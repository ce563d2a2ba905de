"""Layouts made from another: the same bytes under other axes, repeated, or quantised."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import attrs
import numpy as np

from kohaku_ir.ir.layout import ABSENT, Layout, LayoutError, Shape, Storage, as_shape, row_major
from kohaku_ir.ir.records import record
from kohaku_ir.machine import mxfp7
from kohaku_ir.support.integers import round_up

DROPPED = -65504.0


@attrs.frozen
class Wrapper(Layout):
    inner: Layout

    @property
    def dtype(self) -> Storage:
        return self.inner.dtype

    @property
    def repeats(self) -> tuple[int, ...]:
        return self.inner.repeats

    @property
    def has_signs(self) -> bool:
        return self.inner.has_signs


@record
class Permuted(Wrapper):
    """`array.transpose(perm)` in the order `inner`."""

    perm: Shape = attrs.field(converter=as_shape)

    @property
    def key(self) -> str:
        return f"{self.inner.key}:t{'.'.join(map(str, self.perm))}"

    def _inner_shape(self, shape: Sequence[int]) -> Shape:
        if sorted(self.perm) != list(range(len(shape))):
            raise LayoutError(f"{self.perm} is not a permutation of the axes of {tuple(shape)}")
        return tuple(shape[axis] for axis in self.perm)

    def elements(self, shape: Shape) -> int:
        return self.inner.elements(self._inner_shape(shape))

    def copies(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        return self.inner.copies(self._inner_shape(shape))

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        inner = self.inner.offsets(self._inner_shape(shape))
        return [inner[self.perm.index(axis)] for axis in range(len(shape))]

    def pack(self, array: np.ndarray) -> bytes:
        self._inner_shape(np.shape(array))
        return self.inner.pack(np.transpose(array, self.perm))

    def unpack(self, raw: bytes, shape: Sequence[int]) -> np.ndarray:
        return self.inner.unpack(raw, self._inner_shape(shape)).transpose(np.argsort(self.perm))


@record
class Reshaped(Wrapper):
    """`array.reshape(shape)` in the order `inner`."""

    shape: Shape = attrs.field(converter=as_shape)

    @property
    def key(self) -> str:
        return f"{self.inner.key}:r{'.'.join(map(str, self.shape))}"

    def elements(self, shape: Shape) -> int:
        if math.prod(shape) != math.prod(self.shape):
            raise LayoutError(f"{tuple(shape)} cannot be reshaped to {self.shape}")
        return self.inner.elements(self.shape)

    def copies(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        return self.inner.copies(self.shape)

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        """Axes can always be merged, but split only where the offsets fall apart into two sums."""
        self.elements(shape)
        if not math.prod(shape):
            return [np.zeros(size, np.int64) for size in shape]
        inner = self.inner.offsets(self.shape)[::-1]
        merged = np.zeros(1, np.int64)
        tables = []
        for size in shape:
            while inner and (len(merged) % size or len(inner[-1]) == 1):
                merged = np.add.outer(merged, inner.pop()).reshape(-1)
            table, merged = self._split(merged.reshape(size, -1))
            tables.append(table)
        start = int(merged[0]) + sum(int(table[0]) for table in inner)
        if start and not tables:
            raise LayoutError(f"a scalar cannot stand at offset {start}")
        return [table + start if axis == 0 else table for axis, table in enumerate(tables)]

    def _split(self, grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if grid.shape[1] == 1:
            return grid[:, 0], np.zeros(1, np.int64)
        outer, rest = grid[:, 0] - grid[0, 0], grid[0]
        carries = (outer % 16).max() + (rest % 16).max() >= 16
        if carries or grid.min() < ABSENT // 2 or not np.array_equal(np.add.outer(outer, rest), grid):
            raise LayoutError(f"only the host can put an array in the order {self.key}")
        return outer, rest

    def pack(self, array: np.ndarray) -> bytes:
        self.elements(np.shape(array))
        return self.inner.pack(np.reshape(array, self.shape))

    def unpack(self, raw: bytes, shape: Sequence[int]) -> np.ndarray:
        self.elements(tuple(shape))
        return self.inner.unpack(raw, self.shape).reshape(shape)


@record
class Stacked(Wrapper):
    """A batch of matrices one after another, each in the order `inner`."""

    @property
    def key(self) -> str:
        return f"{self.inner.key}:stack"

    def stride(self, shape: Shape) -> int:
        return round_up(self.inner.elements(shape[-2:]), 16)

    def elements(self, shape: Shape) -> int:
        return math.prod(shape[:-2]) * self.stride(shape)

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        return row_major(shape[:-2], self.stride(shape)) + self.inner.offsets(shape[-2:])


@record
class Merged(Wrapper):
    """A batch of matrices as the rows of one, in the order `inner`. Each starts at a multiple of four rows.

    A tile of `inner` must hold whole matrices.
    """

    @property
    def key(self) -> str:
        return f"{self.inner.key}:merged"

    def elements(self, shape: Shape) -> int:
        return self.inner.elements((merged_pitches(shape[:-1])[0], shape[-1]))

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        total, *pitches = merged_pitches(shape[:-1])
        rows, columns = self.inner.offsets((total, shape[-1]))
        tables = [rows[::pitch][:size] for size, pitch in zip(shape, pitches, strict=False)]
        starts = functools.reduce(
            np.add.outer, (np.arange(n) * p for n, p in zip(shape, pitches, strict=False))
        )
        if not np.array_equal(functools.reduce(np.add.outer, tables), rows[starts]):
            raise LayoutError(f"the tiles of {self.key} do not hold whole matrices of {tuple(shape)}")
        return [*tables, columns]


def merged_pitches(batch_and_rows: Shape) -> list[int]:
    """The rows of a `Merged` matrix, and then how many lie between neighbours along each axis."""
    pitches = [1]
    for size in reversed(batch_and_rows):
        pitches.insert(0, pitches[0] * size if pitches[0] > 1 or size == 1 else round_up(size, 4))
    return pitches


@record
class Quantised(Wrapper):
    """The entries of `inner` in MXFP7, as one side of a cluster takes them: half the bytes."""

    side: Literal["a", "b"]

    @property
    def key(self) -> str:
        return f"{self.inner.key}:q{self.side}"

    @property
    def dtype(self) -> Storage:
        return "mxfp7"

    def elements(self, shape: Shape) -> int:
        return round_up(self.inner.elements(shape), 128) // 2

    def pack(self, array: np.ndarray) -> bytes:
        raw = self.inner.pack(array)
        entries = np.frombuffer(raw + bytes(-len(raw) % 256), "<f2").reshape(-1, 4, 32)
        return mxfp7.pack_entries(*mxfp7.quantise(entries), self.side).tobytes()

    def unpack(self, raw: bytes, shape: Sequence[int]) -> np.ndarray:
        self._require_bytes(raw, tuple(shape))
        entries = np.frombuffer(raw, np.uint8, self.nbytes(shape)).reshape(-1, 128)
        values = mxfp7.dequantise(*mxfp7.unpack_entries(entries, self.side))
        return self.inner.unpack(values.clip(-65504, 65504).astype("<f2").tobytes(), shape)


@record
class Signed(Wrapper):
    """The image of `inner`, and then one of a mask: 0 for a positive element, and `DROPPED` for any other.

    A cluster can make such a mask beside its result, and can apply it as a ReLU or as a ReLU's gradient.
    """

    @property
    def key(self) -> str:
        return f"{self.inner.key}:signed"

    @property
    def has_signs(self) -> bool:
        return True

    def elements(self, shape: Shape) -> int:
        return 2 * self.inner.elements(shape)

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        return self.inner.offsets(shape)

    def pack(self, array: np.ndarray) -> bytes:
        return self.inner.pack(array) + self.inner.pack(np.where(np.asarray(array) > 0, 0, DROPPED))


def permuted(layout: Layout, perm: Sequence[int]) -> Layout:
    if isinstance(layout, Permuted):
        perm, layout = [perm[axis] for axis in layout.perm], layout.inner
    return layout if list(perm) == sorted(perm) else Permuted(layout, tuple(map(int, perm)))


def reshaped(layout: Layout, inner_shape: Shape, shape: Shape) -> Layout:
    """The order, for an array of `shape`, that is `layout` once it is reshaped to `inner_shape`."""
    if isinstance(layout, Reshaped):
        inner_shape, layout = layout.shape, layout.inner
    return layout if shape == inner_shape else Reshaped(layout, inner_shape)


def innermost(layout: Layout | None) -> Layout | None:
    while isinstance(layout, Wrapper):
        layout = layout.inner
    return layout
