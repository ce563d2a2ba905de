"""ONNX's Resize and Upsample."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.frontends.builder.core import Operand, axis_of
from kohaku_ir.frontends.onnx.building import OnnxBuilder
from kohaku_ir.frontends.onnx.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError, unknown


def _symmetric(i: np.ndarray, n: int, s: np.float32) -> np.ndarray:
    offset = np.float32(n / 2) * (np.float32(1) - np.float32(len(i)) / (s * np.float32(n)))
    return (offset + (i.astype(float) + 0.5) / s - 0.5).astype(np.float32)


# Where each output position `i` lies in an input of `n` elements that is scaled by `s`. They are worked
# out in float32 as in onnxruntime, since rounding decides which element is nearest.
_COORDINATES: dict[str, Callable[[np.ndarray, int, np.float32], np.ndarray]] = {
    "half_pixel": lambda i, n, s: (i + 0.5) / s - 0.5,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda i, n, s: (i + 0.5) / s - 0.5 if len(i) > 1 else i * 0,
    "align_corners": lambda i, n, s: i * (n - 1) / max(len(i) - 1, 1),
    "asymmetric": lambda i, n, s: i / s,
    "tf_half_pixel_for_nn": lambda i, n, s: (i + 0.5) / s,
}
# A position this close to halfway counts as halfway.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CROPPING = "tf_crop_and_resize"


@register_converter("Upsample")
def _upsample(b: OnnxBuilder, x: Op, scales: Operand, *, mode: str = "nearest") -> Op:
    """Also Resize at opset 10. As in onnxruntime, an axis that shrinks rounds its positions up."""
    factors = b.known(scales, "the scales").astype(np.float32)
    for rounding, own in (("ceil", np.minimum(factors, 1)), ("floor", np.maximum(factors, 1))):
        x = _resize(
            b,
            x,
            None,
            b.constant(own),
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode=rounding,
        )
    return x


@register_converter("Resize")
def _resize_of_any_opset(b: OnnxBuilder, *inputs: Op, **attributes: Any) -> Op:
    return (_resize if b.opset >= 11 else _upsample)(b, *inputs, **attributes)


def _resize(
    b: OnnxBuilder,
    x: Op,
    roi: Op | None = None,
    scales: Op | None = None,
    sizes: Op | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    exclude_outside: int = 0,
    cubic_coeff_a: float = -0.75,
    extrapolation_value: float = 0.0,
) -> Op:
    for what, choice, choices in (
        ("mode", mode, ("nearest", "linear", "cubic")),
        ("coordinate_transformation_mode", coordinate_transformation_mode, (*_COORDINATES, _CROPPING)),
        ("nearest_mode", nearest_mode, _ROUNDINGS),
        ("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller")),
    ):
        if choice not in choices:
            raise unknown(what, choice, choices)
    dims = [axis_of(axis, len(x.shape)) for axis in axes or range(len(x.shape))]
    extents = np.array([x.shape[axis] for axis in dims])
    if sizes is not None and sizes.tensor_type.size:
        factors = b.known(sizes, "the sizes") / extents
        if keep_aspect_ratio_policy != "stretch":
            factors[:] = factors.min() if keep_aspect_ratio_policy == "not_larger" else factors.max()
        counts = np.floor(extents * factors + 0.5)
    else:
        factors = b.known(scales, "the scales")
        counts = np.floor(extents.astype(np.float32) * factors)
    crops = coordinate_transformation_mode == _CROPPING
    if np.array_equal(counts, extents) and not crops:
        return x
    dtype, outside = dtype_of(x), np.zeros((1,) * len(x.shape), bool)
    bounds = b.known(roi, "the region") if crops else np.repeat([0, 1], len(dims))
    regions = bounds.astype(np.float32).reshape(2, -1).T
    for axis, count, factor, region in zip(
        dims, counts.tolist(), factors.astype(np.float32), regions, strict=True
    ):
        if factor == 1 and tuple(region) == (0, 1):
            continue
        if coordinate_transformation_mode == "align_corners" and abs(count - x.shape[axis] * factor) > 1e-3:
            raise KohakuError(
                "runtimes disagree on align_corners with a scale that gives a fractional size; give sizes"
            )
        places, extent = np.arange(count, dtype=np.float32), x.shape[axis]
        if crops:
            at = _cropped(places, extent, *region)
            outside = outside | _along((at < 0) | (at > extent - 1), x, axis)
        else:
            at = _COORDINATES[coordinate_transformation_mode](places, extent, factor)
        widening = max(1 / float(factor), 1) if antialias else 1
        if mode == "nearest":
            x = b.interpolate(x, axis, _ROUNDINGS[nearest_mode](at))
        elif mode == "linear" and widening == 1:
            x = b.interpolate(x, axis, at)
        else:
            kernel = _triangle if mode == "linear" else functools.partial(_cubic, a=cubic_coeff_a)
            x = _filtered(b, x, axis, at, kernel, widening, bool(exclude_outside))
    if mode == "cubic" and b.narrow_types[0] is not None:
        raise KohakuError("cubic resizing can leave the range of a narrow type; cast to float first")
    return b.cast(b.where(outside, extrapolation_value, x) if outside.any() else x, dtype)


def _cropped(i: np.ndarray, n: int, start: np.float32, end: np.float32) -> np.ndarray:
    if len(i) == 1:
        return i + (start + end) * (n - 1) / 2
    return start * (n - 1) + i * (end - start) * (n - 1) / (len(i) - 1)


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys's kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.select([distance <= 1, distance < 2], [near, far])


def _filtered(
    b: OnnxBuilder,
    x: Op,
    axis: int,
    at: np.ndarray,
    kernel: Callable[[np.ndarray], np.ndarray],
    widening: float,
    exclude_outside: bool,
) -> Op:
    """Weighted means around the positions. The edges repeat, unless what is outside is left out."""
    reach, extent = math.ceil(2 * widening), x.shape[axis]
    taps = np.add.outer(np.arange(1 - reach, reach + 1), np.floor(at).astype(np.int64))
    weights = kernel(np.abs(taps - at.astype(float)) / widening)
    if exclude_outside:
        weights *= (taps >= 0) & (taps < extent)
    terms = [
        b.mul(b.index_select(x, axis, tap.clip(0, extent - 1)), _along(weight, x, axis))
        for tap, weight in zip(taps, weights / weights.sum(0), strict=True)
        if weight.any()
    ]
    return functools.reduce(b.add, terms)


def _along(vector: np.ndarray, x: Op, axis: int) -> np.ndarray:
    return vector.reshape(-1, *(1,) * (len(x.shape) - 1 - axis))
