"""ATen's views, copies and indexing."""

from collections.abc import Sequence

from kohaku_ir.dialects.tensor import Constant, dtype_of
from kohaku_ir.frontends.importing import ImportBuilder as B
from kohaku_ir.frontends.torch.registry import register_aten
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError


def _expand(b: B, x: Op, size: Sequence[int], *, implicit: bool = False) -> Op:
    return b.broadcast_to(x, [x.shape[axis] if n == -1 else n for axis, n in enumerate(size, -len(size))])


def _cat(b: B, tensors: Sequence[Op], dim: int = 0) -> Op:
    # An empty vector may stand beside tensors of any rank.
    return b.cat([x for x in tensors if x.shape != (0,)] or tensors, dim)


def _flip(b: B, x: Op, dims: Sequence[int]) -> Op:
    for dim in dims:
        x = b.slice(x, dim, step=-1)
    return x


def _index(b: B, x: Op, indices: Sequence[Op | None]) -> Op:
    chosen = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(dtype_of(index) == "bool" for index in chosen.values()):
        raise KohakuError("indexing by a mask gives a shape that depends on data; use torch.where")
    axes = list(chosen)
    if axes[-1] - axes[0] < len(axes):
        return b.take(x, axes[0], list(chosen.values()))
    rest = [axis for axis in range(len(x.shape)) if axis not in chosen]
    return b.take(b.permute(x, axes + rest), 0, list(chosen.values()))


def _masked_index(b: B, x: Op, mask: Op, indices: Sequence[Op | None], fill: float) -> Op:
    """torch's decomposition takes a negative index for 0, and its kernel does not."""
    inside = [at and b.clamp(at, -n, n - 1) for at, n in zip(indices, x.shape, strict=False)]
    return b.where(mask, _index(b, x, inside), fill) if x.tensor_type.size else b.full(mask.shape, fill)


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


def _index_select(b: B, x: Op, dim: int, index: Op) -> Op:
    return b.index_select(x, dim, b.flatten(index)) if x.shape else _gather(b, x, dim, b.reshape(index, ()))


def _gather(b: B, x: Op, dim: int, index: Op, sparse_grad: bool = False) -> Op:
    if not index.tensor_type.size:
        return b.full(index.shape, 0)
    # A scalar counts as a vector.
    picked = b.gather(b.reshape(x, x.shape or (1,)), dim, b.reshape(index, index.shape or (1,)))
    return b.reshape(picked, index.shape)


def _embedding(
    b: B,
    weight: Op,
    indices: Op,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Op:
    rows = surrogate = b.embedding(indices, weight)
    if isinstance(weight, Constant):
        return rows
    names = b.unsqueeze(indices, -1)
    if padding_idx >= 0:
        surrogate = b.where(b.eq(names, padding_idx), 0, surrogate)
    if scale_grad_by_freq:
        surrogate = b.div(surrogate, b.sum(b.eq(names, b.flatten(indices)), -1, True))
    return rows if surrogate is rows else b.with_gradient_of(surrogate, rows)


register_aten(
    {
        "alias clone _to_copy lift_fresh_copy": lambda b, x: x,
        "copy.default": lambda b, x, source, non_blocking=False: b.broadcast_to(source, x.shape),
        "view.default _unsafe_view": B.reshape,
        "permute": B.permute,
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
        "index.Tensor": _index,
        "_unsafe_masked_index": _masked_index,
        "index_select.default": _index_select,
        "gather.default": _gather,
        "embedding": _embedding,
    }
)
