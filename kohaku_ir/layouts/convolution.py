"""The orders of a convolution's operands and result, for batches in NCHW and any geometry."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from kohaku_ir.ir.layout import ABSENT, Layout, LayoutError, Shape, digits, to_fp16
from kohaku_ir.ir.records import record
from kohaku_ir.layouts.matrices import Entry
from kohaku_ir.support.integers import ceil_div, round_up

Unfolding = tuple[int, int, int, int, int]
"""Along one axis: kernel size, stride, dilation, leading padding and the number of outputs."""


@record
class PixelOrder:
    """Which row of a matmul an output pixel is: `(image * rows + y) * pitch + x`.

    With `band`, an image is cut into bands of that many rows, one for each lane. With four of them,
    pixel `(y, x)` is lane `y // band` of group `(image * rows + y % band) * pitch + x`.
    """

    stored_name: ClassVar[str] = "Sweep"

    rows: int
    pitch: int
    band: int = 0
    sideways: bool = False
    """The lanes are four bands of each row, so that neighbours along it are in different words."""
    cuts: Literal[1, 2, 4] = 4
    """The bands of one image. With fewer than four, neighbouring images fill the other lanes."""

    @property
    def abreast(self) -> int:
        """The images that share their groups."""
        return 4 // self.cuts

    def numbers(self, images: int, height: int, width: int) -> list[np.ndarray]:
        """What each index of each axis adds to the row number."""
        unit = 4 if self.band else 1
        down = (
            digits(height, (self.band, 4 * self.pitch), top=1)
            if self.band
            else self.pitch * np.arange(height)
        )
        across = digits(width, (self.pitch // 4, 4), top=1) if self.sideways else unit * np.arange(width)
        return [digits(images, (self.abreast, self.cuts), top=unit * self.rows * self.pitch), down, across]

    def groups(self, images: int, height: int, width: int) -> int:
        """The groups of four rows up to the last pixel."""
        return sum(int(table.max(initial=0)) for table in self.numbers(images, height, width)) // 4 + 1


@record
class Planes(Layout):
    """`ConvEntry` for a batch, with any stride and padding: `[C/32][ry][rx][image][row][pitch][32]`.

    Pixels are split by residue modulo `step`. Each row starts with `lead[1]` zeros and each sub-plane
    with `lead[0]` rows of them; one row's or image's leading border is the trailing one of the last.
    """

    sweep: PixelOrder
    step: tuple[int, int]
    lead: tuple[int, int]
    tail: int
    """Zero entries at the end, for tiles that read past the last pixel."""

    @property
    def key(self) -> str:
        (sy, sx), (ly, lx) = self.step, self.lead
        return f"planes:{self.sweep.rows}x{self.sweep.pitch}+{ly}+{lx}:s{sy}x{sx}:{self.tail}"

    def sub_plane(self, images: int) -> int:
        """The positions of one residue and channel block."""
        return (images * self.sweep.rows + self.lead[0] + 1) * self.sweep.pitch

    def elements(self, shape: Shape) -> int:
        self._require_rank(shape, 4)
        room = (self.sweep.rows * self.step[0], (self.sweep.pitch - self.lead[1]) * self.step[1])
        if shape[2] > room[0] or shape[3] > room[1]:
            raise LayoutError(f"an image of {shape[2]}x{shape[3]} is larger than {self.key} holds")
        return round_up(shape[1], 32) * math.prod(self.step) * self.sub_plane(shape[0]) + 128 * self.tail

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        self.elements(shape)
        (sy, sx), sub, pitch = self.step, self.sub_plane(shape[0]), self.sweep.pitch
        return [
            32 * digits(shape[0], top=self.sweep.rows * pitch),
            digits(shape[1], (32, 1), top=32 * sy * sx * sub),
            32 * (digits(shape[2], (sy, sx * sub), top=pitch) + self.lead[0] * pitch),
            32 * (digits(shape[3], (sx, sub), top=1) + self.lead[1]),
        ]


@record
class Strips:
    """Output rows as `count` overlapping strips of `height`, `step` apart, the first from row `-lead`.

    A row outside the image is a copy of the nearest one, which does not change a maximum.
    """

    count: int
    height: int
    step: int
    lead: int
    sideways: bool = False
    """As in `PixelOrder`. A pool then combines whole words, and moves lanes only for its results."""

    @property
    def starts(self) -> np.ndarray:
        return self.step * np.arange(self.count) - self.lead

    def rows(self, extent: int) -> np.ndarray:
        return np.clip(np.add.outer(self.starts, np.arange(self.height)).reshape(-1), 0, extent - 1)


def patches_of(images: np.ndarray, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
    """`images[:, :, ys][..., xs]`, with zeros outside."""
    ys, xs = (
        np.where((index >= 0) & (index < extent), index, -1)
        for index, extent in zip((ys, xs), images.shape[2:], strict=True)
    )
    return np.asarray(np.pad(images, ((0, 0), (0, 0), (0, 1), (0, 1)))[:, :, ys][..., xs])


@record
class Patches(Layout):
    """A convolution's input unfolded by the host: a row for each output pixel, of `[C][kh][kw]` elements."""

    entries: Entry
    sweep: PixelOrder
    ys: Unfolding
    xs: Unfolding
    strips: Strips | None = None

    @property
    def key(self) -> str:
        return f"patches:{self.ys[0]}x{self.xs[0]}:{self.entries.key}"

    def _rows(self) -> np.ndarray:
        return self.strips.rows(self.ys[4]) if self.strips else np.arange(self.ys[4])

    def _matrix_shape(self, shape: Shape) -> Shape:
        self._require_rank(shape, 4)
        groups = self.sweep.groups(shape[0], len(self._rows()), self.xs[4])
        return 4 * groups, shape[1] * self.ys[0] * self.xs[0]

    def elements(self, shape: Shape) -> int:
        return self.entries.elements(self._matrix_shape(shape))

    def pack(self, array: np.ndarray) -> bytes:
        halves = to_fp16(array)
        matrix = np.zeros(self._matrix_shape(halves.shape), "<f2")
        ys, xs = (
            np.add.outer(stride * np.arange(count) - pad, dilation * np.arange(kernel))
            for kernel, stride, dilation, pad, count in (self.ys, self.xs)
        )
        patches = patches_of(halves, ys[self._rows()], xs)
        numbers = sum(np.ix_(*self.sweep.numbers(len(halves), len(self._rows()), self.xs[4])))
        matrix[np.ravel(numbers)] = patches.transpose(0, 2, 4, 1, 3, 5).reshape(-1, matrix.shape[1])
        return self.entries.pack(matrix)

    def unpack(self, raw: bytes, shape: Sequence[int]) -> np.ndarray:
        raise LayoutError(f"{self.key} repeats some pixels and leaves out those that no tap reads")


@record
class Filters(Layout):
    """Weights `[O][C/groups][kh][kw]` as side B: `[bundle][tile][chunk][kx][ky][gn][blocks][4][32]`.

    Columns are output channels, or input channels if `transposed`. A bundle is `bundled` groups of
    the convolution as one block-diagonal matrix, so that it fills whole K blocks.
    """

    gn: int
    blocks: int
    transposed: bool = False
    groups: int = 1
    bundled: int = 1
    shuffled: bool = False
    """As in `Swept`."""

    @property
    def key(self) -> str:
        grouped = f":{self.bundled}of{self.groups}" if self.groups > 1 else ""
        flags = (":t" if self.transposed else "") + (":sh" if self.shuffled else "")
        return f"filters:{self.gn}x{self.blocks}{flags}{grouped}"

    def _bundle(self, shape: Shape) -> tuple[int, int]:
        """A bundle's padded columns and depth."""
        self._require_rank(shape, 4)
        columns, depth = (shape[0] // self.groups, shape[1])[:: -1 if self.transposed else 1]
        return round_up(self.bundled * columns, 4 * self.gn), round_up(self.bundled * depth, 32 * self.blocks)

    def elements(self, shape: Shape) -> int:
        return ceil_div(self.groups, self.bundled) * math.prod(self._bundle(shape)) * shape[2] * shape[3]

    def _tables(self, shape: Shape) -> list[np.ndarray]:
        """Offsets within a bundle, along its O, C, kh and kw."""
        columns, depth = self._bundle(shape)
        page, taps = 128 * self.gn * self.blocks, shape[2] * shape[3]
        by_column = digits(columns, (4, 32), (self.gn, 128 * self.blocks), top=4 * self.gn * depth * taps)
        channels = [
            by_column[columns_of(columns, self.shuffled)],
            digits(depth, (32, 1), (self.blocks, 128), top=page * taps),
        ]
        kernel = [digits(shape[2], top=page), digits(shape[3], top=page * shape[2])]
        return channels[:: -1 if self.transposed else 1] + kernel

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        if self.groups == 1:
            return [table[:size] for table, size in zip(self._tables(shape), shape, strict=True)]
        channels = self._channel_places(shape)
        if not channels.size or np.diff(channels - channels[:, :1], axis=0).any():
            return super().offsets(shape)
        return [channels[:, 0], channels[0] - channels[0, 0], *self._tables(shape)[2:]]

    def places(self, shape: Shape) -> np.ndarray:
        return np.asarray(np.add.outer(self._channel_places(shape), np.add.outer(*self._tables(shape)[2:])))

    def _channel_places(self, shape: Shape) -> np.ndarray:
        """Of the first tap, at `[O][C/groups]`."""
        outs, ins, _, _ = self._tables(shape)
        each = max(shape[0] // self.groups, 1)
        group, out = np.divmod(np.arange(shape[0]), each)
        bundle, member = np.divmod(group, self.bundled)
        starts = bundle * math.prod(self._bundle(shape)) * shape[2] * shape[3] + outs[member * each + out]
        return np.asarray(starts[:, None] + ins[np.add.outer(member * shape[1], np.arange(shape[1]))])


def has_regular_groups(shape: Shape, groups: int) -> bool:
    """Whether the cores can write them as `Filters`: each group lies in one word, or alone in a bundle."""
    return 16 % shape[1] == 0 or shape[1] % 32 == shape[0] // groups % 32 == 0


@record
class PhaseFilters(Layout):
    """A gradient's weights, all phases as columns of one tile: `[chunk][x][y][phase][C/4][blocks][4][32]`.

    Here y and x count the distinct shifts of the taps. A phase that has no tap at a shift has zeros there.
    """

    blocks: int
    ys: tuple[tuple[int, int], ...]
    """The shift and the phase of each kernel row, both counted from 0; (-1, -1) if no phase uses it."""
    xs: tuple[tuple[int, int], ...]

    @property
    def key(self) -> str:
        (shifts_y, phases_y), (shifts_x, phases_x) = self._counts()
        return f"phase-filters:{shifts_y}x{shifts_x}:p{phases_y}x{phases_x}:{self.blocks}"

    def _counts(self) -> list[list[int]]:
        return [[1 + max(column) for column in zip(*taps, strict=True)] for taps in (self.ys, self.xs)]

    def elements(self, shape: Shape) -> int:
        self._require_rank(shape, 4)
        return (
            round_up(shape[0], 32 * self.blocks)
            * round_up(shape[1], 4)
            * math.prod(map(math.prod, self._counts()))
        )

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        (shifts_y, phases_y), (shifts_x, phases_x) = self._counts()
        phase = 32 * self.blocks * round_up(shape[1], 4)
        page = phase * phases_y * phases_x
        ys, xs = np.array(self.ys).T, np.array(self.xs).T
        return [
            digits(shape[0], (32, 1), (self.blocks, 128), top=page * shifts_y * shifts_x),
            digits(shape[1], (4, 32), top=128 * self.blocks),
            np.where(ys[0] < 0, ABSENT, ys[0] * page + ys[1] * phase * phases_x),
            np.where(xs[0] < 0, ABSENT, xs[0] * page * shifts_y + xs[1] * phase),
        ]


@record
class Swept(Layout):
    """`[N][C][H][W]` as a convolution's DRAINs write it: `[bundle][tile][phase][group][gn][4][4]`.

    The phases of a gradient lie side by side. One without taps is zero and takes no room.
    """

    sweep: PixelOrder
    groups: int
    """Groups of four rows in each phase, waste included."""
    gn: int
    bundle: int
    """Channels in a bundle."""
    stride: tuple[int, int] = (1, 1)
    phases: tuple[tuple[int, ...], tuple[int, ...]] = ((0,), (0,))
    fused: bool = False
    """The phases are columns of one tile instead: `[group][phase][gn][4][4]`."""
    shuffled: bool = False
    """Of each 32 channels, number `16h + 4i + j` is column `8i + 4h + j`. A selector undoes just that."""

    @property
    def key(self) -> str:
        phases = f":{'f' if self.fused else 'p'}{len(self.phases[0])}x{len(self.phases[1])}"
        bands = f":b{self.sweep.band}" if self.sweep.band else ""
        flags = ("" if self.stride == (1, 1) else phases) + (":sh" if self.shuffled else "")
        return f"swept:{self.sweep.pitch}{bands}:{self.groups}x{self.gn}{flags}"

    def _column_elements(self) -> int:
        return 4 * self.groups * len(self.phases[0]) * len(self.phases[1])

    def elements(self, shape: Shape) -> int:
        self._require_rank(shape, 4)
        return ceil_div(shape[1], self.bundle) * round_up(self.bundle, 4 * self.gn) * self._column_elements()

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        self._require_rank(shape, 4)
        counts = [ceil_div(size, stride) for size, stride in zip(shape[2:], self.stride, strict=True)]
        group = 16 * self.gn * (len(self.phases[0]) * len(self.phases[1]) if self.fused else 1)
        images, *axes = (
            numbers // 4 * group + numbers % 4 * 4 for numbers in self.sweep.numbers(shape[0], *counts)
        )
        phase = 16 * self.gn * (1 if self.fused else self.groups)
        for axis, apart in enumerate((phase * len(self.phases[1]), phase)):
            starts = np.full(self.stride[axis], ABSENT)
            starts[list(self.phases[axis])] = apart * np.arange(len(self.phases[axis]))
            index, first = np.divmod(np.arange(shape[2 + axis]), self.stride[axis])
            axes[axis] = axes[axis][index] + starts[first]
        column = self._column_elements()
        bundle, channel = np.divmod(np.arange(shape[1]), self.bundle)
        columns = round_up(self.bundle, 4 * self.gn)
        within = digits(columns, (4, 1), (self.gn, 16), top=4 * self.gn * column)
        return [
            images,
            bundle * columns * column + within[columns_of(columns, self.shuffled)[channel]],
            *axes,
        ]


def columns_of(channels: int, shuffled: bool) -> np.ndarray:
    """The column of a GEMM that gives each channel."""
    if shuffled and channels % 32:
        raise LayoutError(f"channels are shuffled 32 at a time, so {channels} columns will not do")
    return digits(channels, (4, 1), (4, 8), (2, 4), top=32) if shuffled else np.arange(channels)
