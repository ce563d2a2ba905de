"""The order that KohakuTPU's own driver gives a convolution's activation."""

import numpy as np

from kohaku_ir.ir.layout import Layout, Shape, digits
from kohaku_ir.ir.records import record
from kohaku_ir.support.integers import ceil_div, round_up


@record
class ConvEntry(Layout):
    """`[H][W][C]` in blocks of 32 channels, as `step` x `step` bordered sub-planes: a tap is an offset."""

    pad: int = 1
    gm: int = 8
    step: int = 1

    def __attrs_post_init__(self) -> None:
        self._require_at_least(0, self.pad)
        self._require_at_least(1, self.gm, self.step)

    @property
    def key(self) -> str:
        return f"conv:{self.pad}:{self.gm}" + (f":s{self.step}" if self.step != 1 else "")

    def geometry(self, shape: Shape) -> tuple[int, int, int]:
        """The row pitch and the size of a plane, in positions, and the zero entries after the last plane."""
        rows, columns, pitch, sub = self._sub_plane(shape)
        plane = sub * self.step**2
        swept = round_up((rows - 1) * pitch + columns, 4 * self.gm)
        reach = self.tap(shape, 1, 1) - (self.pad - 1) * (pitch + 1)
        return pitch, plane, max(0, ceil_div(swept + reach - plane, 4))

    def tap(self, shape: Shape, dy: int, dx: int) -> int:
        """The position of pixel `(step * oy + dy, step * ox + dx)`, less `oy * pitch + ox`."""
        _, _, pitch, sub = self._sub_plane(shape)
        (down, ry), (across, rx) = divmod(dy, self.step), divmod(dx, self.step)
        return (ry * self.step + rx) * sub + (down + self.pad) * pitch + across + self.pad

    def elements(self, shape: Shape) -> int:
        _, plane, tail = self.geometry(shape)
        return 32 * (ceil_div(shape[2], 32) * plane + 4 * tail)

    def offsets(self, shape: Shape) -> list[np.ndarray]:
        _, _, pitch, sub = self._sub_plane(shape)
        step = self.step
        return [
            32 * (digits(shape[0], (step, step * sub), top=pitch) + self.pad * pitch),
            32 * (digits(shape[1], (step, sub), top=1) + self.pad),
            digits(shape[2], (32, 1), top=32 * sub * step**2),
        ]

    def _sub_plane(self, shape: Shape) -> tuple[int, int, int, int]:
        self._require_rank(shape, 3)
        rows, columns = (ceil_div(size, self.step) for size in shape[:2])
        pitch = columns + 2 * self.pad
        return rows, columns, pitch, round_up((rows + 2 * self.pad) * pitch, 4)
