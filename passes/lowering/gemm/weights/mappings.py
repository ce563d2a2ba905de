"""A weight gradient as GEMMs: rows are output channels, columns are taps by input channels, and K is slots.

Each position of the slots is one GEMM. The taps of a tile are consecutive entries in L1, so the next position
along a row needs only another offset.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import attrs

from kohaku_ir.dialects import phase, plan
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.convolution import Unfolding
from kohaku_ir.layouts.slots import SLOTS, Segments, Slots
from kohaku_ir.layouts.views import innermost
from kohaku_ir.passes.lowering.gemm.geometry import cuts_for
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping
from kohaku_ir.passes.lowering.gemm.problems import Convolution
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.integers import ceil_div, round_up

TURNED_GROUPS = 8
"""A turn writes the entries of 32 channels at a time."""
_BORDER_WEIGHT = 0.25
"""What a position of the input costs, beside one of the gradient, which is also a GEMM."""


class Split(NamedTuple):
    """The parts of an image that get slots of their own: bands as in `Bands`, and segments of those."""

    cuts: Literal[1, 2, 4] = 1
    down: int = 1
    across: int = 1


@attrs.frozen(cache_hash=True)
class SlotMapping(GemmMapping):
    """`outer` counts the convolution's groups, and the kernel's rows and columns that are not in one tile."""

    slots: tuple[Slots, Slots] = attrs.field(kw_only=True)
    """Of the gradient and of the input. Where the host packs one, its channels are yet to follow the tile."""
    down: int = attrs.field(kw_only=True)
    across: int = attrs.field(kw_only=True)
    """The taps of one tile."""

    @property
    def conv(self) -> Convolution:
        assert isinstance(self.problem, Convolution)
        return self.problem

    @property
    def taps(self) -> int:
        return self.down * self.across

    @property
    def positions(self) -> tuple[int, int, int]:
        """The sets of images, the rows and the columns that the sum runs over."""
        d = self.slots[0]
        return ceil_div(self.conv.images, d.images), d.ys.size, d.xs.size

    @property
    def steps(self) -> list[tuple[int, int]]:
        """Down and across: the input's positions between two outputs, and between two taps."""
        assert self.conv.unfolding is not None
        pairs = zip(self.conv.unfolding, (self.slots[1].ys, self.slots[1].xs), strict=True)
        return [
            (stride // own.spacing, dilation // own.spacing) for (_, stride, dilation, _, _), own in pairs
        ]

    @property
    def advance(self) -> int:
        """The columns in L1 from one position's taps to the next's. If they overlap, they share them."""
        stride, dilation = self.steps[1]
        return min(stride, self.across) if dilation == 1 else self.across


def is_turned(value: Op) -> bool:
    return isinstance(value.root if isinstance(value, plan.Fusion) else value, phase.Turn)


@functools.lru_cache(maxsize=256)
def slot_mappings(
    conv: Convolution, host_packed: tuple[bool, ...], turned: tuple[bool, ...]
) -> tuple[SlotMapping, ...]:
    """The cores cannot cut images into slots, so an operand that they write has a slot for each image."""
    may_cut = [packed or each for packed, each in zip(host_packed, turned, strict=True)]
    return _mappings(conv, host_packed, turned, best_split(conv) if all(may_cut) else Split(), not may_cut[1])


def slot_mappings_for(conv: Convolution, layouts: Sequence[Layout | None]) -> tuple[SlotMapping, ...]:
    """Those in which the operands could have these layouts."""
    d, x = given = [innermost(layout) for layout in layouts]
    if not (isinstance(d, Slots) and isinstance(x, Slots)):
        raise KohakuError("a weight gradient reads both its operands in the layout Slots")
    quantised = tuple(layout is not None and layout.dtype == "mxfp7" for layout in layouts)
    padded = tuple(isinstance(each, Slots) and each.groups % TURNED_GROUPS == 0 for each in given)
    split = Split(d.cuts, d.ys.count, d.xs.count)
    least = slots_of(conv, split)[1]
    return _mappings(conv, quantised, padded, split, (x.ys, x.xs) != (least.ys, least.xs))


@functools.lru_cache(maxsize=256)
def _mappings(
    conv: Convolution, quantised: tuple[bool, ...], padded: tuple[bool, ...], split: Split, whole: bool
) -> tuple[SlotMapping, ...]:
    """Many groups of channels are always `padded`, so that tiles of some usual size divide them."""
    d, x = (
        attrs.evolve(slots, groups=round_up(slots.groups, TURNED_GROUPS))
        if is_padded or slots.groups > TURNED_GROUPS
        else slots
        for slots, is_padded in zip(slots_of(conv, split, whole), padded, strict=True)
    )
    height, width = conv.kernel
    names = {(1, 1): "taps", (height, width): "windows", (1, width): "tap-rows"}
    return tuple(
        SlotMapping(
            name,
            conv,
            quantised,
            (conv.groups, height // down, width // across),
            d.bundle_groups,
            down * across * x.bundle_groups,
            ceil_div(conv.images, d.images) * d.ys.size * d.xs.size,
            slots=(d, attrs.evolve(x, by_columns=down > 1)),
            down=down,
            across=across,
        )
        for (down, across), name in names.items()
    )


def best_split(conv: Convolution) -> Split:
    """The one with the fewest positions. Its bands are those in which the convolution itself reads images."""

    def cost(split: Split) -> float:
        d, x = slots_of(conv, split)
        positions = d.ys.size * d.xs.size + _BORDER_WEIGHT * x.ys.size * x.xs.size / (
            conv.y.step * conv.x.step
        )
        return ceil_div(conv.images, d.images) * positions

    counts = [pair for pair in itertools.product((1, 2, 4, 8), repeat=2) if math.prod(pair) <= SLOTS // 4]
    return min((Split(cuts_for(conv.images), *pair) for pair in counts), key=cost)


def slots_of(conv: Convolution, split: Split, whole: bool = False) -> tuple[Slots, Slots]:
    """Of the gradient and of the input, with all channels in one tile. A `whole` input has every pixel."""
    assert conv.unfolding is not None
    band = ceil_div(max(conv.y.size, conv.y.count), split.cuts)
    outputs = min(band, conv.y.count), conv.x.count
    cut = list(zip((split.down, split.across), outputs, strict=True))
    d = [segments_of((1, 1, 1, 0, n), count) for count, n in cut]
    x = [
        segments_of((*unfolding[:4], n), count, axis.extent if whole else None)
        for (count, n), unfolding, axis in zip(cut, conv.unfolding, (conv.y, conv.x), strict=True)
    ]

    def slots(rows: int, axes: list[Segments], channels: int) -> Slots:
        bundle = channels // conv.groups
        each = ceil_div(bundle, 4)
        return Slots(split.cuts, rows, axes[0], axes[1], each * conv.groups, bundle, each)

    return slots(band, d, conv.channels), slots(band * conv.y.step, x, conv.depth)


def segments_of(unfolding: Unfolding, count: int, extent: int | None = None) -> Segments:
    """The inputs of so many equal parts of the outputs. With an `extent`, all up to it are kept."""
    kernel, stride, dilation, pad, outputs = unfolding
    each, reach = ceil_div(outputs, count), dilation * (kernel - 1)
    span = (outputs - 1) * stride + reach + 1
    if extent is not None:
        span = max(span, pad + extent)
        return Segments(count, each * stride, span, 1, pad, span)
    spacing = math.gcd(stride, dilation) if kernel > 1 else stride
    return Segments(count, each * stride, ((each - 1) * stride + reach) // spacing + 1, spacing, pad, span)
