"""ATen's sorting and searching, and all that names elements by their rank."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.dialects.tensor.indexing import along
from kohaku_ir.frontends.builder.core import Operand, axis_of
from kohaku_ir.frontends.importing import ImportBuilder as B
from kohaku_ir.frontends.torch.registry import register_aten
from kohaku_ir.ir.op import Op

Named = Callable[..., list[Op]]
"""It gives elements and their positions."""


def _along_one_axis(find: Callable[..., tuple[Op, Op]]) -> Named:
    """`find` gets a vector for a scalar, and keeps the axis."""

    def convert(b: B, x: Op, dim: int = -1, keepdim: bool = False) -> list[Op]:
        rows = b.reshape(x, x.shape or (1,))
        found = find(b, rows, axis_of(dim, len(rows.shape)))
        return [each if keepdim and x.shape else b.squeeze(each, dim) for each in found]

    return convert


def _first_extreme(reduce: Callable[..., Op], locate: Callable[..., Op]) -> Named:
    """The first of equal extremes has all of the gradient."""

    def find(b: B, x: Op, axis: int) -> tuple[Op, Op]:
        first = locate(b, x, axis, True)
        return b.with_gradient_of(b.gather(x, axis, first), reduce(b, x, axis, True)), first

    return _along_one_axis(find)


def _topk(b: B, x: Op, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Op]:
    return list(b.topk(x, k, dim, largest))


def _kthvalue(b: B, x: Op, k: int, dim: int = -1, keepdim: bool = False) -> list[Op]:
    def find(b: B, x: Op, axis: int) -> tuple[Op, Op]:
        position = b.slice(b.topk(x, k, axis, largest=False)[1], axis, k - 1)
        return b.gather(x, axis, position), position

    return _along_one_axis(find)(b, x, dim, keepdim)


def _median(b: B, x: Op, axis: int) -> tuple[Op, Op]:
    """The lower of two middle elements; or the first NaN."""
    middle = (x.shape[axis] - 1) // 2
    position = b.slice(b.topk(x, middle + 1, axis, largest=False)[1], axis, middle)
    if dtype_of(x) == "float32":
        position = b.where(b.amax(b.is_nan(x), axis, True), b.argmax(b.is_nan(x), axis, True), position)
    return b.gather(x, axis, position), position


def _median_of_numbers(b: B, x: Op, axis: int) -> tuple[Op, Op]:
    count = b.sub(x.shape[axis], b.sum(b.is_nan(x), axis, True))
    position = b.gather(b.sort(x, axis)[1], axis, b.floor_divide(b.relu(b.sub(count, 1)), 2))
    return b.gather(x, axis, position), position


def _of_all(find: Callable[..., tuple[Op, Op]]) -> Callable[..., Op]:
    """Here the elements that equal the result share its gradient."""

    def convert(b: B, x: Op) -> Op:
        if not x.tensor_type.size:
            return b.constant(np.nan)
        value = b.reshape(find(b, b.flatten(x), 0)[0], ())
        equals = b.where(b.is_nan(value), b.is_nan(x), b.eq(x, value))
        return b.with_gradient_of(b.div(b.sum(b.where(equals, x, 0)), b.sum(b.cast(equals, float))), value)

    return convert


def _running_extreme(is_kept: Callable[..., Op]) -> Named:
    """Of equal extremes the last is named, and a NaN beats any number."""

    def convert(b: B, x: Op, dim: int) -> list[Op]:
        rows = b.reshape(x, x.shape or (1,))
        axis = axis_of(dim, len(rows.shape))
        best, extent = rows, rows.shape[axis]
        places = b.broadcast_to(along(np.arange(extent), axis, len(rows.shape)), rows.shape)
        for power in range(max(extent - 1, 0).bit_length()):
            by = 1 << power
            earlier, earlier_places = (
                b.cat([b.slice(v, axis, 0, by), b.slice(v, axis, 0, -by)], axis) for v in (best, places)
            )
            stays = b.logical_or(is_kept(b, best, earlier), b.is_nan(best))
            best, places = b.where(stays, best, earlier), b.where(stays, places, earlier_places)
        return [b.reshape(best, x.shape), b.reshape(places, x.shape)]

    return convert


def _searchsorted(
    b: B,
    bounds: Op,
    x: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Op:
    """A binary search, with as many steps as the longest takes."""
    x, extent = b.constant(x) if not isinstance(x, Op) else x, bounds.shape[-1]
    bounds = bounds if sorter is None else b.gather(bounds, -1, sorter)
    is_past = b.gt if right or side == "right" else b.ge
    start, end = b.full(x.shape, 0), b.full(x.shape, extent)
    for _ in range(extent.bit_length()):
        middle = b.minimum(b.floor_divide(b.add(start, end), 2), extent - 1)
        met = b.index_select(bounds, 0, middle) if len(bounds.shape) == 1 else b.gather(bounds, -1, middle)
        goes_left = is_past(met, x)
        start = b.where(goes_left, start, b.minimum(b.add(middle, 1), end))
        end = b.where(goes_left, b.maximum(middle, start), end)
    return start


def _isin(b: B, x: Operand, tests: Operand, *, assume_unique: bool = False, invert: bool = False) -> Op:
    found = b.amax(b.eq(b.unsqueeze(x, -1), b.flatten(tests)), -1)
    return b.logical_not(found) if invert else found


register_aten(
    {
        "argmax": B.argmax,
        "argmin": B.argmin,
        "max.dim": _first_extreme(B.amax, B.argmax),
        "min.dim": _first_extreme(B.amin, B.argmin),
        "topk": _topk,
        "sort.default sort.stable": lambda b, x, dim=-1, descending=False, stable=None: b.sort(
            x, dim, descending
        ),
        "kthvalue": _kthvalue,
        "median.default": _of_all(_median),
        "median.dim": _along_one_axis(_median),
        "nanmedian.default": _of_all(_median_of_numbers),
        "nanmedian.dim": _along_one_axis(_median_of_numbers),
        "cummax": _running_extreme(B.ge),
        "cummin": _running_extreme(B.le),
        "searchsorted": _searchsorted,
        "bucketize": lambda b, x, bounds, **options: _searchsorted(b, bounds, x, **options),
        "isin": _isin,
    }
)
