"""ONNX's ops that give positions, and those that read or write at positions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kohaku_ir.dialects.tensor import Window, dtype_of
from kohaku_ir.frontends.builder.core import Operand, axis_of
from kohaku_ir.frontends.onnx.building import OnnxBuilder as B
from kohaku_ir.frontends.onnx.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import unknown

register_converter("Gather")(lambda b, x, indices, *, axis=0: b.index_select(x, axis, indices))
register_converter("GatherElements")(lambda b, x, indices, *, axis=0: b.gather(x, axis, indices))


@register_converter("GatherND")
def _gather_nd(b: B, x: Op, indices: Op, *, batch_dims: int = 0) -> Op:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return b.take(x, 0, [*batches, *_coordinates(b, indices)])


def _coordinates(b: B, indices: Op) -> list[Op]:
    return [b.select(indices, -1, at) for at in range(indices.shape[-1])]


def _combining(reduction: str) -> str:
    return "replace" if reduction == "none" else reduction


@register_converter("Scatter", "ScatterElements")
def _scatter(b: B, x: Op, indices: Op, updates: Op, *, axis: int = 0, reduction: str = "none") -> Op:
    return b.scatter(x, axis, indices, updates, _combining(reduction))


@register_converter("ScatterND")
def _scatter_nd(b: B, x: Op, indices: Op, updates: Op, *, reduction: str = "none") -> Op:
    return b.put(x, 0, _coordinates(b, indices), updates, _combining(reduction))


@register_converter("TensorScatter")
def _tensor_scatter(
    b: B, cache: Op, update: Op, starts: Operand = 0, *, axis: int = -2, mode: str = "linear"
) -> Op:
    if mode not in ("linear", "circular"):
        raise unknown("mode", mode, ("linear", "circular"))
    at, rank = axis_of(axis, len(cache.shape)), len(cache.shape)
    steps = np.arange(update.shape[at]).reshape(-1, *(1,) * (rank - 1 - at))
    places = b.add(b.reshape(starts, (-1, *(1,) * (rank - 1))), steps)
    places = b.remainder(places, cache.shape[at]) if mode == "circular" else places
    return b.scatter(cache, at, b.broadcast_to(places, update.shape), update)


def _position_of(extreme: Callable[..., Op]) -> Callable[..., Op]:
    def convert(b: B, x: Op, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Op:
        if not select_last_index:
            return extreme(b, x, axis, bool(keepdims))
        return b.sub(x.shape[axis] - 1, extreme(b, b.slice(x, axis, step=-1), axis, bool(keepdims)))

    return convert


register_converter("ArgMax")(_position_of(B.argmax))
register_converter("ArgMin")(_position_of(B.argmin))


# Results that need not be sorted may be.
@register_converter("TopK")
def _top_k(b: B, x: Op, k: Operand, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Op, Op]:
    (count,) = b.known_ints(k, "k")
    return b.topk(x, count, axis, bool(largest))


@register_converter("OneHot")
def _one_hot(b: B, indices: Op, depth: Op, values: Op, *, axis: int = -1) -> Op:
    count, at = int(b.known(depth, "the depth").item()), axis_of(axis, len(indices.shape) + 1)
    named = b.unsqueeze(b.cast(indices, "int64"), at)
    classes = np.arange(count).reshape(-1, *(1,) * (len(indices.shape) - at))
    is_hot = b.eq(named, classes)
    if b.opset >= 11:
        is_hot = b.logical_or(is_hot, b.eq(named, classes - count))
    return b.where(is_hot, b.select(values, 0, 1), b.select(values, 0, 0))


@register_converter("Compress")
def _compress(b: B, x: Op, condition: Op, *, axis: int | None = None) -> Op:
    kept = np.flatnonzero(b.known(condition, "the condition"))
    return b.index_select(b.flatten(x) if axis is None else x, axis or 0, kept)


@register_converter("ReverseSequence")
def _reverse_sequence(b: B, x: Op, lengths: Op, *, batch_axis: int = 1, time_axis: int = 0) -> Op:
    rows = b.permute(x, (batch_axis, time_axis, *range(2, len(x.shape))))
    times, lengths = np.arange(rows.shape[1]), b.unsqueeze(lengths, 1)
    sources = b.where(b.lt(times, lengths), b.sub(lengths, times + 1), times)
    reversed_rows = b.take(rows, 0, [np.arange(rows.shape[0])[:, None], sources])
    return b.permute(reversed_rows, (batch_axis, time_axis, *range(2, len(x.shape))))


@register_converter("MaxUnpool")
def _max_unpool(
    b: B,
    x: Op,
    indices: Op,
    output_shape: Op | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Op:
    rank = len(kernel_shape)
    cropped = np.reshape(pads or [0] * 2 * rank, (2, rank)).sum(0)
    plane = (np.array(x.shape[2:]) - 1) * (strides or 1) + kernel_shape - cropped
    shape = (*x.shape[:2], *plane.tolist())
    if output_shape is not None:
        shape = b.known_ints(output_shape, "the output's shape")
    zeros = b.full((math.prod(shape),), 0, dtype_of(x))
    return b.reshape(b.index_put(zeros, 0, indices, x), shape)


@register_converter("Col2Im")
def _col2im(
    b: B,
    x: Op,
    image_shape: Op,
    block_shape: Op,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Op:
    image, block = (
        b.known_ints(image_shape, "the image's shape"),
        b.known_ints(block_shape, "the block's shape"),
    )
    rank, size = len(image), math.prod(image)
    ones, pads = [1] * rank, pads or [0] * 2 * rank
    # [taps..., blocks...]: the element that each lands on. Padding lands on one more, which is dropped.
    places, is_inside = np.zeros((), np.int64), np.ones((), bool)
    for axis, extent in enumerate(image):
        window = Window(block[axis], (strides or ones)[axis], pads[axis::rank], (dilations or ones)[axis])
        read = np.expand_dims(window.positions(extent).T, [at for at in range(2 * rank) if at % rank != axis])
        places, is_inside = places * extent + read, is_inside & (read >= 0) & (read < extent)
    columns = b.reshape(x, (x.shape[0], -1, places.size))
    zeros = b.full((*columns.shape[:2], size + 1), 0, dtype_of(x))
    sums = b.index_put(zeros, 2, np.where(is_inside, places, size).ravel(), columns, "add")
    return b.reshape(b.slice(sums, 2, 0, size), (*columns.shape[:2], *image))
