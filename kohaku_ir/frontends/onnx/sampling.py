"""ONNX's GridSample."""

import functools
import itertools

import numpy as np

from kohaku_ir.formula import Term
from kohaku_ir.frontends.onnx.building import OnnxBuilder as B
from kohaku_ir.frontends.onnx.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError, unknown

_TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_PADDINGS = ("zeros", "border", "reflection")


@register_converter("GridSample")
def _grid_sample(
    b: B, x: Op, grid: Op, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Op:
    # Opset 16 calls them bilinear and bicubic.
    mode, rank = mode.removeprefix("bi"), len(x.shape) - 2
    for what, choice, choices in (("mode", mode, _TAPS), ("padding_mode", padding_mode, _PADDINGS)):
        if choice not in choices:
            raise unknown(what, choice, choices)
    if len(grid.shape) != len(x.shape) or grid.shape[-1] != rank:
        raise KohakuError(f"a grid of {grid.shape} does not name points of {x.shape}")
    axes = [
        _taps(b, b.select(grid, -1, rank - 1 - axis), size, mode, padding_mode, bool(align_corners))
        for axis, size in enumerate(x.shape[2:])
    ]
    pixels, images = (
        b.permute(x, (0, *range(2, rank + 2), 1)),
        np.arange(x.shape[0]).reshape(-1, *(1,) * rank),
    )
    terms = []
    for corner in itertools.product(*axes):
        indices, weights = zip(*corner, strict=True)
        weight = b.unsqueeze(functools.reduce(b.mul, weights), -1)
        terms.append(b.mul(b.take(pixels, 0, [images, *indices]), weight))
    return b.permute(functools.reduce(b.add, terms), (0, rank + 1, *range(1, rank + 1)))


def _taps(b: B, grid: Op, size: int, mode: str, padding: str, align_corners: bool) -> list[tuple[Op, Op]]:
    """Along one axis, each index that a point reads, and its weight."""
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    at = b.add(b.mul(b.add(grid, 1), span / 2), low)
    first, taps = b.round(at) if mode == "nearest" else b.floor(at), []
    for offset in _TAPS[mode]:
        index = b.add(first, offset)
        weight = (
            b.constant(1.0) if mode == "nearest" else b.elementwise(_KERNELS[mode], b.abs(b.sub(at, index)))
        )
        if padding == "zeros":
            weight = b.where(b.logical_and(b.ge(index, 0), b.lt(index, size)), weight, 0)
        elif padding == "reflection" and span:
            index = b.sub(low + span, b.abs(b.sub(b.remainder(b.sub(index, low), 2 * span), span)))
        taps.append((b.clamp(b.cast(b.clamp(index, 0, size - 1), "int64"), 0, size - 1), weight))
    return taps


def _cubic(distance: Term) -> Term:
    """Keys's kernel with a = -0.75, up to a distance of 2."""
    near = (distance * 1.25 - 2.25) * distance * distance + 1
    return (distance < 1).select(near, (distance - 1) * (distance - 2) * (distance - 2) * -0.75)


_KERNELS = {"linear": lambda distance: 1 - distance, "cubic": _cubic}
