"""The layout in which every tap of a convolution is a whole number of entries away."""

import functools
import math

import numpy as np

from kohaku_ir.ir.layout import Layout, LayoutError, Shape, digits, to_fp16
from kohaku_ir.ir.records import record
from kohaku_ir.layouts.convolution import PixelOrder
from kohaku_ir.support.integers import ceil_div, round_up


@record
class Bands(Layout):
    """`Planes` whose lanes are bands of an image, so that every tap is an offset in L1.

    The axes are `[chunk][ry][rx][image][row][pitch][blocks][lane][32]`. Each band has a halo: copies of
    the rows of its neighbours that it reads.
    """

    sweep: PixelOrder
    step: tuple[int, int]
    lead: tuple[int, int]
    blocks: int
    tail: int

    @property
    def key(self) -> str:
        (sy, sx), (ly, lx), sweep = self.step, self.lead, self.sweep
        return f"bands:{sweep.band}:{sweep.rows}x{sweep.pitch}+{ly}+{lx}:s{sy}x{sx}:{self.blocks}:{self.tail}"

    def sub_plane(self, images: int) -> int:
        return ceil_div(images, self.sweep.abreast) * self.sweep.rows * self.sweep.pitch

    def elements(self, shape: Shape) -> int:
        self._require_rank(shape, 4)
        self._require_at_least(1, self.sweep.band, self.blocks, *self.step)
        positions = math.prod(self.step) * self.sub_plane(shape[0])
        return 4 * round_up(shape[1], 32 * self.blocks) * positions + 128 * self.tail

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        self.elements(shape)
        sweep, (sy, sx), position = self.sweep, self.step, 128 * self.blocks
        room = sy * sweep.cuts * sweep.band, sx * (sweep.pitch - self.lead[1])
        if shape[2] > room[0] or shape[3] > room[1] or sweep.rows < self.lead[0] + sweep.band:
            raise LayoutError(f"only the host can pack {self.key}, which leaves out pixels that no tap reads")
        plane, row = position * self.sub_plane(shape[0]), position * sweep.pitch
        return [
            digits(shape[0], (sweep.abreast, 32 * sweep.cuts), top=sweep.rows * row),
            digits(shape[1], (32, 1), (self.blocks, 128), top=plane * sy * sx),
            digits(shape[2], (sy, sx * plane), (sweep.band, row), top=32) + self.lead[0] * row,
            digits(shape[3], (sx, plane), top=position) + self.lead[1] * position,
        ]

    def copies(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        images, channels, homes, columns = (table // 16 for table in self.offsets(shape))
        ys, position = self._sources(shape)[0], 8 * self.blocks
        residue, row, band = np.nonzero(ys >= 0)
        places = (
            position * (residue * self.step[1] * self.sub_plane(shape[0]) + row * self.sweep.pitch) + 2 * band
        )
        originals = homes[ys[residue, row, band]]
        others = functools.reduce(np.add.outer, (images, channels[::16], columns)).reshape(-1)
        moved = places != originals
        return np.add.outer(originals[moved], others).reshape(-1), np.add.outer(
            places[moved], others
        ).reshape(-1)

    def _sources(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """The pixel row at `[ry][row][band]` and the column at `[rx][pitch]`; -1 outside the image."""
        sweep, (sy, sx) = self.sweep, self.step
        rows = np.add.outer(np.arange(sweep.rows) - self.lead[0], sweep.band * np.arange(sweep.cuts))
        ys = np.add.outer(np.arange(sy), sy * rows)
        xs = np.add.outer(np.arange(sx), sx * (np.arange(sweep.pitch) - self.lead[1]))
        return np.where((ys >= 0) & (ys < shape[2]), ys, -1), np.where((xs >= 0) & (xs < shape[3]), xs, -1)

    def pack(self, array: np.ndarray) -> bytes:
        halves, abreast = to_fp16(array), self.sweep.abreast
        self.elements(halves.shape)
        ys, xs = self._sources(halves.shape)
        images, channels = -len(halves) % abreast, -halves.shape[1] % (32 * self.blocks)
        padded = np.pad(halves, ((0, images), (0, channels), (0, 1), (0, 1)))
        axes = len(padded) // abreast, abreast, -1, self.blocks, 32, *ys.shape, *xs.shape
        picked = padded[:, :, ys][..., xs].reshape(axes)
        return picked.transpose(2, 5, 8, 0, 6, 9, 3, 1, 7, 4).tobytes() + bytes(256 * self.tail)
