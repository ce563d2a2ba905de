"""The orders of a weight gradient's operands and result. Its sum is over pixels, so they lie along K."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from kohaku_ir.ir.layout import Layout, LayoutError, Shape, digits, to_fp16
from kohaku_ir.ir.records import record
from kohaku_ir.support.integers import ceil_div, round_up

SLOTS = 32
_BURST_WORDS = 8


@record
class Segments:
    """An axis as `count` segments, `apart` from each other, of `size` indices that are `spacing` apart.

    The first index is `-lead`. Those outside the axis, and those `span` or more after the first, are zeros.
    """

    count: int
    apart: int
    size: int
    spacing: int
    lead: int
    span: int

    def indices(self, extent: int, start: int = 0) -> np.ndarray:
        """At `[segment][position]`, counted from `start`; -1 for a zero."""
        distances = np.add.outer(self.apart * np.arange(self.count), self.spacing * np.arange(self.size))
        indices = start - self.lead + distances
        return np.where((distances < self.span) & (indices >= 0) & (indices < extent), indices, -1)


@record
class Slots(Layout):
    """`[N][C][H][W]` as entries of 4 channels by 32 *slots*: `[tile][images][row][column][groups][4][32]`.

    Each slot is an image or a part of one, with its own border, so a tap is a whole number of entries away.
    The slots are `[image / abreast][ys][xs][image % abreast][cut]`: each four are the lanes of a `Bands`.
    """

    cuts: Literal[1, 2, 4]
    band: int
    """The rows from one cut to the next."""
    ys: Segments
    xs: Segments
    groups: int
    """The entries of one position in a tile."""
    bundle: int
    """The channels in one group of the convolution."""
    bundle_groups: int
    """The entries that those take, padding included."""
    by_columns: bool = False
    """The order is `[column][row]` instead."""

    @property
    def key(self) -> str:
        parts, order = f"{self.cuts * self.ys.count}x{self.xs.count}", ":t" if self.by_columns else ""
        return f"slots:{parts}:{self.ys.size}x{self.xs.size}:{self.groups}{order}"

    @property
    def images(self) -> int:
        """Those that share their entries."""
        return SLOTS // (self.cuts * self.ys.count * self.xs.count)

    def strides(self, images: int) -> tuple[int, int, int, int]:
        """In entries: of a tile, a set of images, a row and a column."""
        plane = self.groups * self.ys.size * self.xs.size
        row, column = (1, self.ys.size) if self.by_columns else (self.xs.size, 1)
        return plane * ceil_div(images, self.images), plane, self.groups * row, self.groups * column

    def _tiles(self, channels: int) -> int:
        return ceil_div(ceil_div(channels, self.bundle) * self.bundle_groups, self.groups)

    def lanes(self, channels: int) -> np.ndarray:
        """Of each channel, counted through all tiles."""
        return digits(channels, (self.bundle, 1), top=4 * self.bundle_groups)

    def elements(self, shape: Shape) -> int:
        self._require_rank(shape, 4)
        sizes = (number for axis in (self.ys, self.xs) for number in (axis.count, axis.size, axis.spacing))
        self._require_at_least(1, self.band, self.groups, self.bundle, *sizes)
        if 8 % (self.ys.count * self.xs.count) or self.bundle > 4 * self.bundle_groups:
            raise LayoutError(f"the segments of {self.key} must divide 8, and its bundles fit their entries")
        return 4 * SLOTS * self._tiles(shape[1]) * self.strides(shape[0])[0]

    def pixels(self, shape: Shape) -> np.ndarray:
        """At `[position][slot]`, the pixel's number in `[N][H][W]`; -1 for a zero."""
        images, _, height, width = shape
        numbers = np.arange(round_up(images, self.images)).reshape(
            -1, self.images * self.cuts // 4, 4 // self.cuts
        )
        ys = np.stack([self.ys.indices(height, cut * self.band) for cut in range(self.cuts)], -1)
        # The axes are [images][row][column] and then those of the slots.
        n = numbers[:, None, None, :, None, None, :, None]
        y = ys.swapaxes(0, 1)[None, :, None, None, :, None, None, :]
        x = self.xs.indices(width).T[None, None, :, None, None, :, None, None]
        pixels = np.where((n < images) & (y >= 0) & (x >= 0), (n * height + y) * width + x, -1)
        return (pixels.swapaxes(1, 2) if self.by_columns else pixels).reshape(-1, SLOTS)

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        self.elements(shape)
        axes = list(zip((self.ys, self.xs), shape[2:], strict=True))
        if self.images < SLOTS or any(
            axis.spacing > 1 or axis.lead + extent > min(axis.size, axis.span) for axis, extent in axes
        ):
            raise LayoutError(f"the cores cannot write {self.key}, which repeats or leaves out pixels")
        tile, plane, row, column = (4 * SLOTS * stride for stride in self.strides(shape[0]))
        tiles, lanes = np.divmod(self.lanes(shape[1]), 4 * self.groups)
        return [
            digits(shape[0], (SLOTS, 1), top=plane),
            tile * tiles + SLOTS * lanes,
            digits(shape[2], top=row, start=self.ys.lead),
            digits(shape[3], top=column, start=self.xs.lead),
        ]

    def pack(self, array: np.ndarray) -> bytes:
        halves = to_fp16(array)
        self.elements(halves.shape)
        channels, pixels = halves.shape[1], halves[:, 0].size
        planes = np.zeros((4 * self.groups * self._tiles(channels), pixels + 1), "<f2")
        planes[self.lanes(channels), :-1] = halves.swapaxes(0, 1).reshape(channels, pixels)
        picked = planes[:, self.pixels(halves.shape)]
        return picked.reshape(-1, 4 * self.groups, *picked.shape[1:]).swapaxes(1, 2).tobytes()

    def unpack(self, raw: bytes, shape: Sequence[int]) -> np.ndarray:
        """A pixel that it leaves out is 0."""
        shape = tuple(shape)
        self._require_bytes(raw, shape)
        pixels, (images, channels, *plane) = self.pixels(shape), shape
        stored = np.frombuffer(raw, "<f2", self.elements(shape)).reshape(
            -1, len(pixels), 4 * self.groups, SLOTS
        )
        planes = np.zeros((channels, images * math.prod(plane) + 1), "<f2")
        planes[:, pixels] = stored.swapaxes(1, 2).reshape(-1, *pixels.shape)[self.lanes(channels)]
        return planes[:, :-1].reshape(channels, images, *plane).swapaxes(0, 1)


@record
class TapTiles(Layout):
    """Weights `[O][C/groups][kh][kw]` as their gradient's DRAINs write them.

    The axes are `[group][ky / down][kx / across][O tile][C tile][gm][across][down][gn][4][4]`.
    Each tile starts with a whole burst, which then cannot cross 4 KB.
    """

    gm: int
    gn: int
    down: int
    across: int
    groups: int = 1

    @property
    def key(self) -> str:
        return f"taps:{self.gm}x{self.gn}:{self.down}x{self.across}"

    def strides(self, shape: Shape) -> list[int]:
        """In words: all of it, and then those of the five outer axes."""
        self._require_rank(shape, 4)
        self._require_at_least(1, self.gm, self.gn, self.down, self.across, self.groups)
        sizes = *shape[2:], ceil_div(shape[0], self.groups), shape[1]
        counts = self.groups, *map(ceil_div, sizes, (self.down, self.across, 4 * self.gm, 4 * self.gn))
        tile = round_up(self.gm * self.gn * self.down * self.across, _BURST_WORDS)
        return [tile * math.prod(counts[axis:]) for axis in range(len(counts) + 1)]

    def elements(self, shape: Shape) -> int:
        return 16 * self.strides(shape)[0]

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        _, group, ky, kx, row_tile, column_tile = (16 * stride for stride in self.strides(shape))
        tap, each = 16 * self.gn, ceil_div(shape[0], self.groups)
        rows = digits(each, (4, 4), (self.gm, tap * self.down * self.across), top=row_tile)
        return [
            np.add.outer(group * np.arange(self.groups), rows).reshape(-1)[: shape[0]],
            digits(shape[1], (4, 1), (self.gn, 16), top=column_tile),
            digits(shape[2], (self.down, tap), top=ky),
            digits(shape[3], (self.across, tap * self.down), top=kx),
        ]
