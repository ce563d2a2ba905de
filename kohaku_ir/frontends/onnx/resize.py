"""ONNX's Resize, to the nearest element or linearly."""

from collections.abc import Callable

import numpy as np

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.frontends.builder.core import axis_of
from kohaku_ir.frontends.onnx.registry import OnnxBuilder, register_converter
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
}
# A position this close to halfway counts as halfway.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@register_converter("Resize")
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
    # `roi` and the last three attributes make no difference in the modes that are accepted.
    for what, choice, choices in (
        ("mode", mode, ("nearest", "linear")),
        ("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES),
        ("nearest_mode", nearest_mode, _ROUNDINGS),
        ("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller")),
    ):
        if choice not in choices:
            raise unknown(what, choice, choices)
    if antialias or b.opset < 11:
        raise KohakuError("antialias is not supported" if antialias else "export at opset 11 or later")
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
    if np.array_equal(counts, extents):
        return x
    dtype = dtype_of(x)
    for axis, count, factor in zip(dims, counts.tolist(), factors.astype(np.float32), strict=True):
        if coordinate_transformation_mode == "align_corners" and abs(count - x.shape[axis] * factor) > 1e-3:
            raise KohakuError(
                "runtimes disagree on align_corners with a scale that gives a fractional size; give sizes"
            )
        if factor != 1:
            places = np.arange(count, dtype=np.float32)
            at = _COORDINATES[coordinate_transformation_mode](places, x.shape[axis], factor)
            x = b.interpolate(x, axis, _ROUNDINGS[nearest_mode](at) if mode == "nearest" else at)
    return b.cast(x, dtype)
