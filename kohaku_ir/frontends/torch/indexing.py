"""ATen's reading and writing at indices and through masks."""

from collections.abc import Callable, Sequence

import numpy as np

from kohaku_ir.dialects.tensor import BroadcastTo, Constant, broadcast_shapes, dtype_of
from kohaku_ir.dialects.tensor.indexing import along
from kohaku_ir.frontends.builder.core import Operand, axis_of
from kohaku_ir.frontends.importing import ImportBuilder as B
from kohaku_ir.frontends.torch.registry import register_aten
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

Indices = Sequence[Op | None]
_COMBINES = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}
_SUM, _MEAN, _MAX = range(3)


def _as_vector(b: B, x: Op) -> Op:
    """A scalar counts as a vector."""
    return b.reshape(x, x.shape or (1,))


def _chosen_axes(b: B, x: Op, indices: Indices) -> tuple[list[int], int, list[Op]]:
    """An order of the axes in which the indexed ones are neighbours, where they start, and their indices."""
    spelled: list[Op | None] = []
    for index in indices:
        if index is None or dtype_of(index) != "bool":
            spelled.append(index)
        elif isinstance(index, Constant) and index.shape:
            spelled += [b.constant(places) for places in index.data.array.nonzero()]
        else:
            raise KohakuError("indexing by a mask gives a shape that depends on data; use torch.where")
    chosen = {axis: index for axis, index in enumerate(spelled) if index is not None}
    axes, order = list(chosen), list(range(len(x.shape)))
    if axes[-1] - axes[0] < len(axes):
        return order, axes[0], list(chosen.values())
    return axes + [axis for axis in order if axis not in chosen], 0, list(chosen.values())


def _permuted(b: B, x: Op, order: list[int]) -> Op:
    return x if order == sorted(order) else b.permute(x, order)


def _index(b: B, x: Op, indices: Indices) -> Op:
    order, first, chosen = _chosen_axes(b, x, indices)
    return b.take(_permuted(b, x, order), first, chosen)


def _masked_index(b: B, x: Op, mask: Op, indices: Indices, fill: float) -> Op:
    """torch's decomposition takes a negative index for 0, and its kernel does not."""
    return (
        b.where(mask, _index(b, x, _inside(b, x, indices)), fill)
        if x.tensor_type.size
        else b.full(mask.shape, fill)
    )


def _masked_accumulate(b: B, x: Op, mask: Op, indices: Indices, values: Op) -> Op:
    return (
        _index_put(b, x, _inside(b, x, indices), b.where(mask, values, 0), True) if x.tensor_type.size else x
    )


def _inside(b: B, x: Op, indices: Indices) -> Indices:
    return [at and b.clamp(at, -n, n - 1) for at, n in zip(indices, x.shape, strict=False)]


def _index_put(b: B, x: Op, indices: Indices, values: Op, accumulate: bool = False) -> Op:
    (start, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if not others and dtype_of(mask) == "bool" and not isinstance(mask, Constant):
        return _assigned_through(b, x, start, mask, values, accumulate)
    order, first, chosen = _chosen_axes(b, x, indices)
    rank = len(x.shape) - len(chosen) + len(broadcast_shapes(*(index.shape for index in chosen)))
    values = b.reshape(values, values.shape[max(len(values.shape) - rank, 0) :])
    placed = b.put(_permuted(b, x, order), first, chosen, values, "add" if accumulate else "replace")
    return _permuted(b, placed, np.argsort(order).tolist())


def _assigned_through(b: B, x: Op, start: int, mask: Op, values: Op, accumulate: bool) -> Op:
    """`x[mask] = values`, where the mask's axes are those of x from `start` on."""
    after = len(x.shape) - start - len(mask.shape)
    shape = (1,) * (start + 1 + after - len(values.shape)) + values.shape
    *before, count = shape[: len(shape) - after]
    trailing = shape[len(shape) - after :]
    values = b.reshape(values, (*before, count, *trailing))
    if count == 1:
        values = b.reshape(values, (*before, *(1,) * len(mask.shape), *trailing))
    else:
        values = b.index_select(values, len(before), _ranks(b, mask))
    chosen = b.reshape(mask, mask.shape + (1,) * after)
    return b.where(chosen, b.add(x, values) if accumulate else values, x)


def _ranks(b: B, mask: Op) -> Op:
    """For each true element, how many are true before it."""
    return b.reshape(b.relu(b.sub(b.cumsum(b.flatten(mask), 0), 1)), mask.shape)


def _masked_scatter(b: B, x: Op, mask: Op, source: Op) -> Op:
    shape = broadcast_shapes(x.shape, mask.shape)
    if not source.tensor_type.size:
        return b.broadcast_to(x, shape)
    # A mask that is the same along the last axes moves whole rows.
    sizes = (1,) * len(shape) + _unbroadcast(mask).shape
    rank = max((axis + 1 for axis, size in enumerate(sizes[-len(shape) :]) if size != 1), default=0)
    width = int(np.prod(shape[rank:]))
    if not width or source.tensor_type.size % width:
        rank, width = len(shape), 1
    rows = b.broadcast_to(mask, shape)
    for axis in reversed(range(rank, len(shape))):
        rows = b.select(rows, axis, 0)
    picked = b.index_select(b.reshape(source, (-1, width)), 0, _ranks(b, rows))
    return b.where(mask, b.reshape(picked, shape), x)


def _unbroadcast(x: Op) -> Op:
    return x.value if isinstance(x, BroadcastTo) else x


def _index_select(b: B, x: Op, dim: int, index: Op) -> Op:
    return b.index_select(x, dim, b.flatten(index)) if x.shape else _gather(b, x, dim, b.reshape(index, ()))


def _gather(b: B, x: Op, dim: int, index: Op, sparse_grad: bool = False) -> Op:
    if not index.tensor_type.size:
        return b.full(index.shape, 0)
    return b.reshape(b.gather(_as_vector(b, x), dim, _as_vector(b, index)), index.shape)


def _scatter(b: B, x: Op, dim: int, index: Op, src: Operand, reduce: str = "replace") -> Op:
    if not index.tensor_type.size:
        return x
    rows = b.scatter(_as_vector(b, x), dim, _as_vector(b, index), src, _COMBINES.get(reduce, reduce))
    return b.reshape(rows, x.shape)


def _put_slices(b: B, x: Op, dim: int, index: Op, src: Operand, reduce: str = "replace") -> Op:
    rows = b.index_put(_as_vector(b, x), dim, b.flatten(index), src, _COMBINES.get(reduce, reduce))
    return b.reshape(rows, x.shape)


def _reducing(place: Callable[..., Op]) -> Callable[..., Op]:
    def convert(b: B, x: Op, dim: int, index: Op, src: Op, reduce: str, *, include_self: bool = True) -> Op:
        if reduce in ("amax", "amin") and not include_self:
            return _extreme_of_updates(b, x, src, reduce, lambda base, *how: place(b, base, dim, index, *how))
        start = x if include_self else place(b, x, dim, index, int(reduce == "prod"))
        total = place(b, start, dim, index, src, reduce)
        if reduce != "mean":
            return total
        if dtype_of(x) == "int32":
            # It may stand for a narrower type, whose sum would have wrapped before the division.
            raise KohakuError("a mean of integers of fewer than 64 bits is not supported; cast them to int64")
        counts = b.maximum(place(b, b.full(x.shape, int(include_self), dtype_of(x)), dim, index, 1, "add"), 1)
        return b.div(total, counts) if dtype_of(x) == "float32" else b.floor_divide(total, counts)

    return convert


def _extreme_of_updates(b: B, x: Op, src: Op, reduce: str, place: Callable[..., Op]) -> Op:
    """Any one of an element's updates serves as its start, where an infinity would not fit the machine."""
    total = place(place(x, src), src, reduce)
    if dtype_of(x) != "float32":
        return total
    # In torch, an element that is left out still takes a share of the gradient if it ties.
    worse = -1 if reduce == "amax" else 1
    rivals = b.elementwise(lambda x, best: x.equals(best).select(x, best + (abs(best) + 1) * worse), x, total)
    is_named = place(b.full(x.shape, False), True)
    return b.with_gradient_of(place(b.where(is_named, b.detach(rivals), x), src, reduce), total)


def _index_fill(b: B, x: Op, dim: int, index: Op, value: Operand) -> Op:
    rows = _as_vector(b, x)
    axis = axis_of(dim, len(rows.shape))
    nothing = b.constant(along(np.zeros(rows.shape[axis], bool), axis, len(rows.shape)))
    return b.reshape(b.where(_put_slices(b, nothing, axis, index, True), value, rows), x.shape)


def _put(b: B, x: Op, index: Op, source: Op, accumulate: bool = False) -> Op:
    placed = b.index_put(
        b.flatten(x), 0, b.flatten(index), b.flatten(source), "add" if accumulate else "replace"
    )
    return b.reshape(placed, x.shape)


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


def _embedding_bag(
    b: B,
    weight: Op,
    indices: Op,
    offsets: Op,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Op | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Op]:
    bags, places = offsets.shape[0] - include_last_offset, np.arange(indices.shape[0])
    # What belongs to no bag goes to one more, which is dropped.
    owners = b.sub(b.sum(b.le(offsets, places[:, None]), 1), 1)
    owners = b.where(b.eq(indices, padding_idx), bags, owners)
    members = b.unsqueeze(b.eq(owners, np.arange(bags)[:, None]), 2)
    rows = b.embedding(indices, weight)
    if per_sample_weights is not None:
        rows = b.mul(rows, b.unsqueeze(per_sample_weights, 1))
    if mode == _MAX and places.size:
        first = b.argmax(b.where(members, rows, -np.inf), 1)
        result = b.where(b.amax(members, 1), b.gather(rows, 0, first), 0)
    else:
        sums = b.index_put(b.full((bags + 1, weight.shape[1]), 0.0), 0, owners, rows, "add")
        result = b.slice(sums, 0, 0, bags)
        result = b.div(result, b.maximum(b.sum(members, 1), 1)) if mode == _MEAN else result
    if scale_grad_by_freq:
        result = b.without_known_gradient(result, [weight], "an embedding bag with scale_grad_by_freq")
    return [result]


register_aten(
    {
        "index.Tensor": _index,
        "_unsafe_masked_index": _masked_index,
        "_unsafe_masked_index_put_accumulate": _masked_accumulate,
        "index_select.default": _index_select,
        "gather.default": _gather,
        "embedding": _embedding,
        "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
        "one_hot": lambda b, x, num_classes=-1: b.one_hot(x, num_classes),
        "index_put.default _unsafe_index_put": _index_put,
        "masked_scatter": _masked_scatter,
        "scatter": _scatter,
        "scatter_add": lambda b, x, dim, index, src: _scatter(b, x, dim, index, src, "add"),
        "scatter_reduce": _reducing(_scatter),
        "index_reduce": _reducing(_put_slices),
        "index_fill": _index_fill,
        "put": _put,
    }
)
