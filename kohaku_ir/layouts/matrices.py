"""The orders of a cluster's operands and results, and plain row-major order."""

import math

import attrs
import numpy as np

from kohaku_ir.ir.layout import Layout, LayoutError, Shape, as_shape, digits, row_major, to_fp16
from kohaku_ir.ir.records import record
from kohaku_ir.support.integers import ceil_div, round_up


@record
class Entry(Layout):
    """`[rows][K]` as a FILL streams it: a tile of `groups` by `blocks` entries is one contiguous run."""

    groups: int
    blocks: int

    def __attrs_post_init__(self) -> None:
        self._require_at_least(1, self.groups, self.blocks)

    @property
    def key(self) -> str:
        return f"entry:{self.groups}x{self.blocks}"

    def padded(self, shape: Shape) -> tuple[int, int]:
        self._require_rank(shape, 2)
        return round_up(shape[0], 4 * self.groups), round_up(shape[1], 32 * self.blocks)

    def elements(self, shape: Shape) -> int:
        return math.prod(self.padded(shape))

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        depth = self.padded(shape)[1]
        return [
            digits(shape[0], (4, 32), (self.groups, 128 * self.blocks), top=4 * self.groups * depth),
            digits(shape[1], (32, 1), (self.blocks, 128), top=128 * self.groups * self.blocks),
        ]

    def pack(self, array: np.ndarray) -> bytes:
        # Operands are most of what is ever packed, and this is several times faster than by offsets.
        halves = to_fp16(array)
        rows, depth = self.padded(halves.shape)
        padded = np.pad(halves, ((0, rows - len(halves)), (0, depth - halves.shape[1])))
        tiles = (rows // (4 * self.groups), self.groups, 4, depth // (32 * self.blocks), self.blocks, 32)
        return padded.reshape(tiles).transpose(0, 3, 1, 4, 2, 5).tobytes()


@record
class Tile(Layout):
    """`[M][N]` as DRAINs write it: a grid of instances, each of `gm` by `gn` words of 4x4 elements."""

    grid: Shape = attrs.field(converter=as_shape)
    gm: int
    gn: int

    def __attrs_post_init__(self) -> None:
        if len(self.grid) != 2:
            raise LayoutError(f"a grid is two counts, not {self.grid}")
        self._require_at_least(1, *self.grid, self.gm, self.gn)

    @property
    def key(self) -> str:
        return f"tile:{self.grid[0]}x{self.grid[1]}:{self.gm}x{self.gn}"

    @property
    def span(self) -> int:
        """The words of one instance."""
        return self.gm * self.gn

    def elements(self, shape: Shape) -> int:
        self._require_rank(shape, 2)
        room = (4 * self.gm * self.grid[0], 4 * self.gn * self.grid[1])
        if shape[0] > room[0] or shape[1] > room[1]:
            raise LayoutError(f"{tuple(shape)} is larger than the {room} that {self.key} holds")
        return math.prod(room)

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        self.elements(shape)
        return [
            digits(shape[0], (4, 4), (self.gm, 16 * self.gn), top=16 * self.span * self.grid[1]),
            digits(shape[1], (4, 1), (self.gn, 16), top=16 * self.span),
        ]


@record
class ChannelBias(Layout):
    """`[N]` with each word holding four elements on all four rows, to be read beside a `Tile`."""

    gn: int

    def __attrs_post_init__(self) -> None:
        self._require_at_least(1, self.gn)

    @property
    def key(self) -> str:
        return f"bias:{self.gn}"

    @property
    def repeats(self) -> tuple[int, ...]:
        return (0, 4, 8, 12)

    def padded(self, shape: Shape) -> tuple[int]:
        self._require_rank(shape, 1)
        return (round_up(shape[0], 4 * self.gn),)

    def elements(self, shape: Shape) -> int:
        return 4 * self.padded(shape)[0]

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        self.padded(shape)
        return [digits(shape[0], (4, 1), top=16)]


@record
class Flat(Layout):
    """Any rank, row-major."""

    @property
    def key(self) -> str:
        return "flat"

    def elements(self, shape: Shape) -> int:
        self._require_rank(shape, len(shape))
        return math.prod(shape)

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        return row_major(shape, 1)


@record
class Lanes(Layout):
    """Any rank, in row-major words of 4x4 lanes: four steps along axis `high` by four along `low`.

    With the same axis twice a word is 16 neighbours. With None, the element repeats in those lanes.
    """

    high: int | None
    low: int | None

    @property
    def key(self) -> str:
        return f"lanes:{self.high}x{self.low}".replace("None", "_")

    @property
    def repeats(self) -> tuple[int, ...]:
        highs, lows = (range(4 if axis is None else 1) for axis in (self.high, self.low))
        return tuple(4 * high + low for high in highs for low in lows)

    def _grid(self, shape: Shape) -> Shape:
        if not all(axis is None or 0 <= axis < len(shape) for axis in (self.high, self.low)):
            raise LayoutError(f"{self.key} names an axis that {tuple(shape)} does not have")
        return tuple(
            ceil_div(size, 4 ** (self.high, self.low).count(axis)) for axis, size in enumerate(shape)
        )

    def elements(self, shape: Shape) -> int:
        return 16 * math.prod(self._grid(shape))

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        grid = self._grid(shape)
        return [
            digits(
                size,
                *([(4, 1)] if axis == self.low else []),
                *([(4, 4)] if axis == self.high else []),
                top=16 * math.prod(grid[axis + 1 :]),
            )
            for axis, size in enumerate(shape)
        ]
