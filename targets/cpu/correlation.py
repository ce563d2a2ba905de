"""The one problem that the kernels solve. Gradients, convolutions and matrix products are cases of it."""

import functools
from typing import NamedTuple

import attrs

from kohaku_ir.support.integers import ceil_div

Taps = tuple[tuple[int, int], ...]
"""Pairs of a kernel index and a source offset."""


@attrs.frozen(cache_hash=True)
class Axis:
    """Output `first + j*step` sums `w[t] * source[j*reach + offset]` over the taps of `phases[first]`.

    `j` is a *position*. A gradient has a `step`, and a forward convolution has a `reach`.
    """

    source_extent: int
    extent: int
    kernel: int
    phases: tuple[Taps, ...]
    step: int = 1
    reach: int = 1

    @property
    def positions(self) -> int:
        return ceil_div(self.extent, self.step)

    @functools.cached_property
    def offsets(self) -> list[int]:
        return sorted({offset for taps in self.phases for _, offset in taps}) or [0]

    def sources(self, positions: int) -> int:
        """The most source elements that so many consecutive positions span."""
        return min((positions - 1) * self.reach + self.offsets[-1] - self.offsets[0] + 1, self.source_extent)

    def outputs(self, positions: int) -> int:
        return min(positions * self.step, self.extent)

    def inside(self, offset: int, start: int, stop: int) -> range:
        """The positions in `range(start, stop)` that find a source element at this offset."""
        low = min(max(start, ceil_div(-offset, self.reach)), stop)
        return range(low, max(low, min(stop, ceil_div(self.source_extent - offset, self.reach))))


def plain_axis(extent: int) -> Axis:
    return Axis(extent, extent, 1, (((0, 0),),))


class ImageStrides(NamedTuple):
    image: int
    group: int
    channel: int
    y: int
    x: int


class WeightStrides(NamedTuple):
    group: int
    depth: int
    channel: int
    y: int
    x: int


@attrs.frozen(cache_hash=True)
class Correlation:
    """In each image and group, `depth` source planes give `channels` output planes. No size is zero."""

    images: int
    groups: int
    depth: int
    channels: int
    y: Axis
    x: Axis
    source: ImageStrides
    weights: WeightStrides
    target: ImageStrides

    def flattened(self) -> "Correlation":
        """Where each pixel depends on itself alone and rows have no gaps, a plane is one long row."""
        rows, columns = self.y.extent, self.x.extent
        pointwise = (self.y, self.x) == (plain_axis(rows), plain_axis(columns))
        if pointwise and all(side.y == columns * side.x for side in (self.source, self.target)):
            return attrs.evolve(self, y=plain_axis(1), x=plain_axis(rows * columns))
        return self
