"""ONNX's constants, shape arithmetic and data movement."""

import math
from typing import Any

import numpy as np

from kohaku_ir.dialects.tensor import broadcast_shapes, dtype_of
from kohaku_ir.dialects.tensor.known import scalar_of
from kohaku_ir.frontends.builder.core import Operand, axes_of, axis_of
from kohaku_ir.frontends.onnx.building import OnnxBuilder as B
from kohaku_ir.frontends.onnx.building import Typed
from kohaku_ir.frontends.onnx.element_types import PLAIN_TYPES
from kohaku_ir.frontends.onnx.narrow import cast_to
from kohaku_ir.frontends.onnx.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.integers import ceil_div
from kohaku_ir.support.limits import limits

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}

register_converter("Identity")(lambda b, x: x)
register_converter("Size")(lambda b, x: b.constant(x.tensor_type.size))
register_converter("Shape")(lambda b, x, *, start=0, end=None: b.constant(x.shape[start:end], "int64"))
register_converter("Concat")(lambda b, *xs, axis: b.cat(xs, axis))
register_converter("Tile")(lambda b, x, repeats: b.tile(x, b.known_ints(repeats, "the repeats")))


@register_converter("Constant")
def _constant(
    b: B,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Op:
    forms = [
        (value, None),
        (value_float, float),
        (value_floats, float),
        (value_int, "int64"),
        (value_ints, "int64"),
    ]
    given = [form for form in forms if form[0] is not None]
    if len(given) != 1:
        raise KohakuError("it must have exactly one value")
    return b.constant(*given[0])


@register_converter("ConstantOfShape")
def _constant_of_shape(b: B, shape: Op, *, value: Any = 0.0) -> Op:
    return b.full(b.known_ints(shape, "the shape"), value)


@register_converter("Range")
def _range(b: B, start: Op, limit: Op, delta: Op, *, stash_type: int = 1) -> Op:
    first, end, step = (b.known(value, "a range").item() for value in (start, limit, delta))
    count = max(
        math.ceil((end - first) / step) if isinstance(step, float) else ceil_div(end - first, step), 0
    )
    limits.require("file_bytes", 8 * count, f"a range of {count} numbers")
    return b.constant(first + step * np.arange(count), dtype_of(start))


@register_converter("Dropout")
def _dropout(
    b: B, x: Op, ratio: Operand = None, training_mode: Op | None = None, *, seed: int = 0
) -> list[Op]:
    training = training_mode is not None and b.known(training_mode, "training_mode").any()
    if training and (ratio is None or b.known(ratio, "the ratio").any()):
        raise KohakuError("training mode is not supported; export the model for inference")
    return [x, b.full(x.shape, True, bool if b.opset >= 10 else dtype_of(x))]


@register_converter("Reshape")
def _reshape(b: B, x: Op, shape: Op, *, allowzero: int = 0) -> Op:
    sizes = b.known_ints(shape, "the shape")
    return b.reshape(
        x, [x.shape[axis] if not size and not allowzero else size for axis, size in enumerate(sizes)]
    )


@register_converter("Flatten")
def _flatten(b: B, x: Op, *, axis: int = 1) -> Op:
    at = axis if axis == len(x.shape) else axis_of(axis, len(x.shape))
    return b.reshape(x, (math.prod(x.shape[:at]), math.prod(x.shape[at:])))


@register_converter("Squeeze")
def _squeeze(b: B, x: Op, axes: Operand = None) -> Op:
    dims = None if axes is None else axes_of(b.known_ints(axes, "the axes"), len(x.shape))
    if any(x.shape[axis] != 1 for axis in dims or ()):
        raise KohakuError(f"the axes {dims} of {x.shape} do not all have size 1")
    return b.squeeze(x, dims)


@register_converter("Unsqueeze")
def _unsqueeze(b: B, x: Op, axes: Operand) -> Op:
    dims, shape = b.known_ints(axes, "the axes"), list(x.shape)
    for axis in axes_of(dims, len(shape) + len(dims)):
        shape.insert(axis, 1)
    return b.reshape(x, shape)


@register_converter("Transpose")
def _transpose(b: B, x: Op, *, perm: list[int] | None = None) -> Op:
    return b.permute(x, range(len(x.shape))[::-1] if perm is None else perm)


@register_converter("Expand")
def _expand(b: B, x: Op, shape: Op) -> Op:
    return b.broadcast_to(x, broadcast_shapes(x.shape, b.known_ints(shape, "the shape")))


@register_converter("Slice")
def _slice(b: B, x: Op, starts: Operand, ends: Operand, axes: Operand = None, steps: Operand = None) -> Op:
    firsts, lasts = b.known_ints(starts, "the starts"), b.known_ints(ends, "the ends")
    dims = range(len(firsts)) if axes is None else b.known_ints(axes, "the axes")
    strides = (1,) * len(firsts) if steps is None else b.known_ints(steps, "the steps")
    axes_of(dims, len(x.shape))
    for dim, first, last, step in zip(dims, firsts, lasts, strides, strict=True):
        # Going backward from before the start, ONNX takes the first element where Python takes none.
        x = b.slice(x, dim, max(first, -x.shape[dim]), last, step)
    return x


@register_converter("Split")
def _split(b: B, x: Op, split: Operand = None, *, axis: int = 0, num_outputs: int | None = None) -> list[Op]:
    if split is not None:
        return b.split(x, b.known_ints(split, "the sizes"), axis)
    extent, count = x.shape[axis_of(axis, len(x.shape))], b.output_count
    if num_outputs not in (None, count) or (num_outputs is None and extent % count):
        raise KohakuError(f"cannot split an axis of {extent} into its {count} outputs")
    size = ceil_div(extent, count)
    return [b.slice(x, axis, at * size, (at + 1) * size) for at in range(count)]


@register_converter("Pad")
def _pad(
    b: B, x: Op, pads: Operand, value: Operand = None, axes: Operand = None, *, mode: str = "constant"
) -> Op:
    if mode not in _PAD_MODES:
        raise unknown("mode", mode, _PAD_MODES)
    rank, amounts = len(x.shape), b.known_ints(pads, "the pads")
    dims = range(rank) if axes is None else b.known_ints(axes, "the axes")
    pairs = [(0, 0)] * rank
    for dim, before, after in zip(dims, amounts[: len(dims)], amounts[len(dims) :], strict=True):
        pairs[axis_of(dim, rank)] = (before, after)
    is_zero = value is None or (isinstance(value, Op) and scalar_of(value) == 0)
    flat = [n for pair in reversed(pairs) for n in pair]
    if mode != "constant" and min(flat, default=0) < 0:
        # Unlike PyTorch, ONNX repeats only what cropping leaves.
        x, flat = b.pad(x, [min(n, 0) for n in flat]), [max(n, 0) for n in flat]
    return b.pad(x, flat, _PAD_MODES[mode], 0 if is_zero else value)


@register_converter("EyeLike")
def _eye_like(b: B, x: Op, *, dtype: int | None = None, k: int = 0) -> Typed:
    rows, columns = x.shape
    ones = b.eq(np.arange(rows)[:, None] + k, np.arange(columns))
    return cast_to(b, ones, dtype or b.narrow_types[0] or PLAIN_TYPES[dtype_of(x)])


@register_converter("Trilu")
def _trilu(b: B, x: Op, k: Operand = 0, *, upper: int = 1) -> Op:
    diagonals = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return b.where((b.ge if upper else b.le)(diagonals, k), x, b.cast(0, dtype_of(x)))


def _block_order(mode: str) -> bool:
    """Whether the channel comes before the place within a block."""
    if mode not in ("DCR", "CRD"):
        raise unknown("mode", mode, ("DCR", "CRD"))
    return mode == "CRD"


@register_converter("DepthToSpace")
def _depth_to_space(b: B, x: Op, *, blocksize: int, mode: str = "DCR") -> Op:
    (batch, depth, height, width), n = x.shape, blocksize
    split, perm = (
        ((depth // n**2, n, n), (0, 1, 4, 2, 5, 3))
        if _block_order(mode)
        else ((n, n, depth // n**2), (0, 3, 4, 1, 5, 2))
    )
    return b.reshape(
        b.permute(b.reshape(x, (batch, *split, height, width)), perm),
        (batch, depth // n**2, height * n, width * n),
    )


@register_converter("SpaceToDepth")
def _space_to_depth(b: B, x: Op, *, blocksize: int, mode: str = "DCR") -> Op:
    (batch, depth, height, width), n = x.shape, blocksize
    blocks = b.reshape(x, (batch, depth, height // n, n, width // n, n))
    perm = (0, 1, 3, 5, 2, 4) if _block_order(mode) else (0, 3, 5, 1, 2, 4)
    return b.reshape(b.permute(blocks, perm), (batch, depth * n**2, height // n, width // n))
