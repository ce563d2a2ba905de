"""The operands of a convolution that makes its result in the order in which a pool reads it.

The rows that one step of the pool adds are stacked: they are columns of one tile, and share a patch.
"""

import math
from collections.abc import Sequence

import numpy as np

from kohaku_ir.ir.layout import Layout, LayoutError, Shape, to_fp16
from kohaku_ir.ir.records import record
from kohaku_ir.layouts.convolution import Strips, Unfolding, patches_of
from kohaku_ir.layouts.matrices import Entry
from kohaku_ir.support.integers import ceil_div, round_up


@record
class Stacks:
    """A tile is one strip of `rows` by four strips of `columns`, one in each lane.

    Tiles go down the image. Only the strips of columns overlap, so a window may reach into earlier tiles.
    """

    rows: Strips
    columns: Strips
    history: int
    """The tiles before its last that a window reads."""

    @property
    def passes(self) -> int:
        """How often the tiles go down one image."""
        return ceil_div(self.columns.count, 4)


def stacked_taps(ys: Unfolding, height: int) -> np.ndarray:
    """For each row of a stack and each row of the kernel, how far down from the patch's start it reads."""
    kernel, stride, dilation, _, _ = ys
    return np.add.outer(stride * np.arange(height), dilation * np.arange(kernel))


def patch_depth(channels: int, ys: Unfolding, height: int, width: int) -> int:
    return channels * len(np.unique(stacked_taps(ys, height))) * width


@record
class StackedPatches(Layout):
    """An input unfolded by the host, with the rows `[image][pass][strip of rows][column][lane]`."""

    entries: Entry
    stacks: Stacks
    ys: Unfolding
    xs: Unfolding

    @property
    def key(self) -> str:
        return f"patches:{self.ys[0]}x{self.xs[0]}:stack{self.stacks.rows.height}:{self.entries.key}"

    def _matrix_shape(self, shape: Shape) -> Shape:
        self._require_rank(shape, 4)
        rows, columns = self.stacks.rows, self.stacks.columns
        patches = shape[0] * self.stacks.passes * rows.count * columns.height * 4
        return patches, patch_depth(shape[1], self.ys, rows.height, self.xs[0])

    def elements(self, shape: Shape) -> int:
        return self.entries.elements(self._matrix_shape(shape))

    def pack(self, array: np.ndarray) -> bytes:
        halves, rows, columns = to_fp16(array), self.stacks.rows, self.stacks.columns
        shape, (_, y_stride, _, y_pad, _), (kernel, stride, dilation, pad, count) = (
            self._matrix_shape(halves.shape),
            self.ys,
            self.xs,
        )
        taps = np.unique(stacked_taps(self.ys, rows.height))
        ys = np.add.outer(y_stride * rows.starts - y_pad, taps)
        outputs = np.resize(columns.rows(count), (self.stacks.passes, 4, columns.height))
        xs = np.add.outer(stride * outputs - pad, dilation * np.arange(kernel))
        # The axes are [image][channel][strip][tap][pass][lane][column][tap].
        return self.entries.pack(patches_of(halves, ys, xs).transpose(0, 4, 2, 6, 5, 1, 3, 7).reshape(shape))

    def unpack(self, raw: bytes, shape: Sequence[int]) -> np.ndarray:
        raise LayoutError(f"{self.key} repeats some pixels and leaves out those that no tap reads")


@record
class StackedFilters(Layout):
    """Weights for `StackedPatches`, with the columns `[tile][row of the stack][channel]`."""

    entries: Entry
    ys: Unfolding
    height: int
    channels: int
    """Those of one tile."""

    @property
    def key(self) -> str:
        return f"filters:stack{self.height}:{self.entries.key}"

    def _matrix_shape(self, shape: Shape) -> Shape:
        self._require_rank(shape, 4)
        self._require_at_least(1, self.height, self.channels)
        columns = self.height * round_up(shape[0], self.channels)
        return columns, patch_depth(shape[1], self.ys, self.height, shape[3])

    def elements(self, shape: Shape) -> int:
        return self.entries.elements(self._matrix_shape(shape))

    def _matrix_places(self, shape: Shape) -> np.ndarray:
        """Where each weight stands in the matrix, for each row of the stack."""
        taps = np.unique(stacked_taps(self.ys, self.height), return_inverse=True)[1].reshape(self.height, -1)
        grid = np.arange(math.prod(self._matrix_shape(shape))).reshape(
            -1, self.height, self.channels, shape[1], taps.max() + 1, shape[3]
        )
        rows = [grid[:, row][:, :, :, own].reshape(-1, *shape[1:]) for row, own in enumerate(taps)]
        return np.stack(rows)[:, : shape[0]]

    def pack(self, array: np.ndarray) -> bytes:
        halves = to_fp16(array)
        matrix = np.zeros(self._matrix_shape(halves.shape), "<f2")
        matrix.reshape(-1)[self._matrix_places(halves.shape)] = halves
        return self.entries.pack(matrix)

    def unpack(self, raw: bytes, shape: Sequence[int]) -> np.ndarray:
        matrix = self.entries.unpack(raw, self._matrix_shape(tuple(shape)))
        return np.asarray(matrix.reshape(-1)[self._matrix_places(tuple(shape))[0]])
