"""ATen's resizing. Positions are worked out in float32 as torch does, since rounding decides the element."""

from collections.abc import Callable, Sequence

import numpy as np

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.frontends.importing import ImportBuilder as B
from kohaku_ir.frontends.torch.registry import register_aten
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

Sizes = Sequence[int] | None
Factors = Sequence[float] | None


def _axes(x: Op, sizes: Sizes, factors: Factors) -> list[tuple[int, int, np.float32]]:
    """Each spatial axis, its new size, and the distance in x from one new element to the next."""
    if factors:
        return [(at, int(x.shape[at] * f), np.float32(1 / f)) for at, f in enumerate(factors, 2)]
    return [(at, n, np.float32(x.shape[at]) / np.float32(n)) for at, n in enumerate(sizes or (), 2)]


def _nearest(offset: float) -> Callable[..., Op]:
    def convert(b: B, x: Op, sizes: Sizes, factors: Factors) -> Op:
        axes = _axes(x, sizes, factors)
        # torch's kernel for small images ignores the factor of an axis that keeps or doubles its size.
        is_small_image = not offset and len(axes) == 2 and sum(count for _, count, _ in axes) <= 128
        for axis, count, step in axes:
            if is_small_image and count in (x.shape[axis], 2 * x.shape[axis]):
                step = np.float32(x.shape[axis] / count)
            x = b.interpolate(x, axis, np.floor((np.arange(count, dtype=np.float32) + offset) * step))
        return x

    return convert


def _linear(b: B, x: Op, sizes: Sizes, align_corners: bool, factors: Factors) -> Op:
    if dtype_of(x) != "float32":
        raise KohakuError("torch interpolates integers in fixed point, which is not supported; cast to float")
    for axis, count, step in _axes(x, sizes, factors):
        places, extent = np.arange(count, dtype=np.float32), x.shape[axis]
        if align_corners:
            x = b.interpolate(x, axis, places * (np.float32(extent - 1) / np.float32(max(count - 1, 1))))
        elif count != extent:
            x = b.interpolate(x, axis, (places + 0.5) * step - 0.5)
    return x


register_aten(
    {
        "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec": _nearest(0),
        "_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec": _nearest(0.5),
        "_upsample_nearest_exact3d.vec": _nearest(0.5),
        "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec": _linear,
    }
)
