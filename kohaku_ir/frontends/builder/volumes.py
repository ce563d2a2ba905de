"""Convolutions over three axes, as convolutions of planes.

Each plane of the result is one image of a batch. The planes that it reads stand side by side as channels, so
the whole sum stays within one contraction.
"""

from collections.abc import Callable, Sequence

from kohaku_ir.dialects.tensor import Shape
from kohaku_ir.frontends.builder.shapes import ShapeBuilder
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.integers import ceil_div

PlaneConvolution = Callable[[Op, Op], Op]
"""From images and weights of four dimensions to the result, with its bias."""


def convolve_volume(
    b: ShapeBuilder,
    x: Op,
    w: Op,
    stride: int,
    pads: Shape,
    dilation: int,
    groups: int,
    planes: PlaneConvolution,
) -> Op:
    """The stride, pads and dilation are those of the depth."""
    _check(x, w, stride, dilation, groups)
    taps, depth = w.shape[2], x.shape[2]
    count = (depth + sum(pads) - dilation * (taps - 1) - 1) // stride + 1
    if count < 1 or min(pads) < 0 or x.shape[1] != w.shape[1] * groups:
        raise KohakuError(
            f"weights {w.shape} in {groups} group(s) do not fit {x.shape}, its depth padded by {pads}"
        )
    reads = [
        range(first, first + count * stride, stride)
        for first in range(-pads[0], taps * dilation - pads[0], dilation)
    ]
    y = planes(_side_by_side(b, x, reads, groups), b.flatten(b.transpose(w, 1, 2), 1, 2))
    return b.transpose(b.reshape(y, (x.shape[0], count, *y.shape[1:])), 1, 2)


def convolve_volume_transposed(
    b: ShapeBuilder,
    x: Op,
    w: Op,
    stride: int,
    pads: Shape,
    dilation: int,
    groups: int,
    planes: PlaneConvolution,
) -> Op:
    """By phases: the planes at one position modulo the stride share their taps, and no zero is inserted."""
    _check(x, w, stride, dilation, groups)
    (batch, channels, depth), taps = x.shape[:3], w.shape[2]
    total = (depth - 1) * stride + (taps - 1) * dilation + 1 - sum(pads)
    if total < 1 or channels != w.shape[0]:
        raise KohakuError(f"weights {w.shape} do not fit {x.shape}, the result's depth cropped by {pads}")
    count, phases = ceil_div(total, stride), []
    by_group = b.reshape(w, (groups, channels // groups, *w.shape[1:]))
    for phase in range(min(stride, total)):
        offsets = {tap: phase + pads[0] - tap * dilation for tap in range(taps)}
        firsts = {tap: offset // stride for tap, offset in offsets.items() if offset % stride == 0}
        # A phase that no tap reaches reads zeros, and so holds the bias alone.
        firsts = firsts or {0: depth}
        kernel = b.flatten(b.stack([b.select(by_group, 3, tap) for tap in firsts], 1), 0, 2)
        y = planes(_side_by_side(b, x, [range(at, at + count) for at in firsts.values()], groups), kernel)
        phases.append(b.reshape(y, (batch, count, *y.shape[1:])))
    return b.transpose(b.slice(b.flatten(b.stack(phases, 2), 1, 2), 1, 0, total), 1, 2)


def _check(x: Op, w: Op, stride: int, dilation: int, groups: int) -> None:
    if len(x.shape) != 5 or len(w.shape) != 5:
        raise KohakuError(
            f"a convolution over three axes takes operands of five dimensions, not {x.shape} and {w.shape}"
        )
    if min(stride, dilation, groups, w.shape[2]) < 1:
        raise KohakuError(
            f"stride {stride}, dilation {dilation}, kernel {w.shape[2:]} and groups {groups} must be positive"
        )
    if x.shape[1] % groups:
        raise KohakuError(f"{x.shape[1]} channels do not divide into {groups} groups")


def _side_by_side(b: ShapeBuilder, x: Op, reads: Sequence[range], groups: int) -> Op:
    """Images [N * planes, groups * taps * C / groups, H, W], given the depths that each tap reads."""
    batch, channels, depth, *plane = x.shape
    by_depth = b.transpose(x, 1, 2)
    parts = []
    for read in reads:
        inside = [at for at in read if 0 <= at < depth]
        before = sum(at < 0 for at in read)
        part = (
            b.slice(by_depth, 1, inside[0], inside[-1] + 1, read.step)
            if inside
            else b.slice(by_depth, 1, 0, 0)
        )
        if len(inside) < len(read):
            part = b.pad(part, (0,) * 6 + (before, len(read) - len(inside) - before))
        parts.append(b.reshape(part, (batch * len(read), groups, channels // groups, *plane)))
    return b.flatten(b.cat(parts, 2), 1, 2)
