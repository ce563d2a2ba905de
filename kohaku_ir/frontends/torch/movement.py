"""ATen's views and copies."""

from collections.abc import Sequence

import numpy as np

from kohaku_ir.frontends.builder.core import axes_of, axis_of
from kohaku_ir.frontends.importing import ImportBuilder as B
from kohaku_ir.frontends.torch import indexing, ordering  # noqa: F401
from kohaku_ir.frontends.torch.registry import register_aten
from kohaku_ir.ir.op import Op


def _expand(b: B, x: Op, size: Sequence[int], *, implicit: bool = False) -> Op:
    return b.broadcast_to(x, [x.shape[axis] if n == -1 else n for axis, n in enumerate(size, -len(size))])


def _cat(b: B, tensors: Sequence[Op], dim: int = 0) -> Op:
    # An empty vector may stand beside tensors of any rank.
    return b.cat([x for x in tensors if x.shape != (0,)] or tensors, dim)


def _flip(b: B, x: Op, dims: Sequence[int]) -> Op:
    for dim in dims:
        x = b.slice(x, dim, step=-1)
    return x


def _slice_scatter(
    b: B, x: Op, source: Op, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Op:
    extent = x.shape[dim]
    if step == 1:
        first = range(extent)[start:end].start
        return b.cat([b.slice(x, dim, 0, first), source, b.slice(x, dim, first + source.shape[dim])], dim)
    order = list(range(extent))
    order[start:end:step] = range(extent, extent + source.shape[dim])
    return b.index_select(b.cat([x, source], dim), dim, b.constant(order, "int64"))


def _select_scatter(b: B, x: Op, source: Op, dim: int, index: int) -> Op:
    at = range(x.shape[dim])[index]
    return _slice_scatter(b, x, b.unsqueeze(source, dim), dim, at, at + 1)


def _diagonal_scatter(b: B, x: Op, source: Op, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Op:
    order = [axis for axis in range(len(x.shape)) if axis not in axes_of([dim1, dim2], len(x.shape))]
    order += [axis_of(dim, len(x.shape)) for dim in (dim1, dim2)]
    steps = np.arange(source.shape[-1])
    placed = b.put(
        b.permute(x, order), len(order) - 2, [steps + max(-offset, 0), steps + max(offset, 0)], source
    )
    return b.permute(placed, np.argsort(order).tolist())


register_aten(
    {
        "alias clone _to_copy lift_fresh_copy": lambda b, x: x,
        "copy.default": lambda b, x, source, non_blocking=False: b.broadcast_to(source, x.shape),
        "view.default view_copy.default _unsafe_view": B.reshape,
        "permute permute_copy.default": B.permute,
        "squeeze.dim squeeze.dims": B.squeeze,
        "unsqueeze": B.unsqueeze,
        "expand": _expand,
        "repeat": B.tile,
        "slice.Tensor": B.slice,
        "select.int": B.select,
        "split_with_sizes": B.split,
        "flip": _flip,
        "cat": _cat,
        "pad": lambda b, x, pad, mode="constant", value=None: b.pad(x, pad, mode, value or 0),
        "constant_pad_nd": lambda b, x, pad, value=0: b.pad(x, pad, "constant", value),
        "slice_scatter": _slice_scatter,
        "select_scatter": _select_scatter,
        "unfold": B.unfold,
        "diagonal": B.diagonal,
        "diagonal_scatter": _diagonal_scatter,
    }
)
