"""Rewrites reading and writing at indices as lookups at the host's addresses, and as masks."""

import math

import numpy as np

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.dialects.tensor.editing import broadcast_to, replace_value, reshaped_to, unplanned
from kohaku_ir.dialects.tensor.indexing import GatherAlong, Scatter, along, in_reverse_order, resized
from kohaku_ir.formula import LANES
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import derived_from_integers, host_values
from kohaku_ir.passes.analysis.integer_spans import Span, integer_spans
from kohaku_ir.passes.tensor.fold_constants import fold_constants
from kohaku_ir.passes.tensor.simplify import simplify

_FEW = 8
"""So many passes over a tensor cost about as much as a lookup of single elements."""
_MOST_IN_TURN = 64
_MOST_MASKED = 1 << 26
_COMBINED = {"add": t.Add, "mul": t.Mul, "max": t.Maximum, "min": t.Minimum}
_ELSEWHERE = "the reference and cpu targets run it"


@register_pass("lower-indexing")
def lower_indexing(module: Module, ctx: Context) -> None:
    """Rewrite `tensor.gather_along` and `tensor.scatter`, and lookups at indices that the machine computes.

    Those indices become masks over the whole axis. Long sums of whole rows become products with such a mask.
    """
    ops = [op for op in unplanned(module, t.TensorOp) if isinstance(op, t.Gather | GatherAlong | Scatter)]
    if not ops:
        return
    on_host, derived, spans = host_values(module), derived_from_integers(module), integer_spans(module)
    # Read before any rewrite, since indices may be results of these ops too.
    computed = {
        op: spans[op.indices]
        for op in ops
        if not (op.indices in derived or isinstance(op.indices, t.Constant))
    }
    pending = [op for op in ops if op not in on_host and (op in computed or not isinstance(op, t.Gather))]
    for op in pending:
        replace_value(ctx.rewriter, op, _Lowering(op, computed.get(op)).run())
    if pending:
        fold_constants(module, ctx)
        simplify(module, ctx)


class _Lowering:
    def __init__(self, op: t.Gather | GatherAlong | Scatter, span: Span | None) -> None:
        """There is a span if the machine computes the indices."""
        self.op, self.axis, self.is_known = op, op.axis, span is None
        self.extent = op.operands[0].shape[op.axis]
        self.indices = op.indices
        if span is None:
            # The lookup refuses an index outside the axis, and counts a negative one from the end.
            self.indices = t.Gather(t.constant(np.arange(self.extent), "int64"), op.indices)
        elif not span.is_bounded:
            message = "the machine has no addresses but the host's, and these indices come from floats"
            raise refuse(op, "unsupported", message, _ELSEWHERE)
        elif span.least < 0:
            zero, extent = (t.constant(number, dtype_of(op.indices)) for number in (0, self.extent))
            self.indices = t.Where(t.Compare(op.indices, zero, "lt"), t.Add(op.indices, extent), op.indices)

    def run(self) -> Op:
        op = self.op
        if not op.tensor_type.size or not self.extent:
            return broadcast_to(t.constant(0, dtype_of(op)), op.shape)
        if isinstance(op, Scatter):
            return self._scattered(op) if op.updates.tensor_type.size else op.base
        if isinstance(op, GatherAlong):
            return self._gathered(op.value, self.indices)
        rows = resized((1,) * len(op.table.shape), self.axis, op.indices.tensor_type.size)
        return reshaped_to(self._gathered(op.table, reshaped_to(self.indices, rows)), op.shape)

    def _gathered(self, value: Op, indices: Op) -> Op:
        axis, count = self.axis, indices.shape[self.axis]
        if self.is_known and (_are_rows(indices, axis) or count > _FEW):
            return _looked_up(value, indices, axis)
        hits = self._hits(indices)
        if _suits_a_product(value, indices, axis, self.extent):
            return _product(t.Reshape(hits, (count, self.extent)), value, axis)
        candidates = _with_axis(value, axis)
        if dtype_of(value) == "float32":
            return self._reduced(t.ReduceSum, t.Where(hits, candidates, t.constant(0)), axis + 1)
        return self._largest(hits, candidates, axis + 1)

    def _scattered(self, op: Scatter) -> Op:
        axis, count = self.axis, op.indices.shape[self.axis]
        are_rows = _are_rows(op.indices, axis)
        if self.is_known and (are_rows or count > _FEW):
            turns = [along(np.arange(count), axis, len(op.shape))] if op.combine == "replace" else _turns(op)
            if turns is not None:
                return self._by_lookups(op, turns)
        if count <= _FEW or op.combine in ("replace", "mul"):
            return self._in_turn(op)
        hits, updates = self._hits(self.indices), _with_axis(op.updates, axis + 1)
        if op.combine == "add" and _suits_a_product(op.updates, op.indices, axis, count):
            ones = t.Transpose(t.Reshape(hits, (count, self.extent)), (1, 0))
            return _combined(op, op.base, _product(ones, op.updates, axis))
        if op.combine == "add":
            terms = t.Where(hits, updates, t.constant(0, dtype_of(op)))
            kind = t.ReduceMax if dtype_of(op) == "bool" else t.ReduceSum
            return _combined(op, op.base, self._reduced(kind, terms, axis))
        contenders = t.Where(hits, updates, _with_axis(op.base, axis))
        if op.combine == "max":
            return _combined(op, op.base, self._reduced(t.ReduceMax, contenders, axis))
        return _combined(
            op, op.base, in_reverse_order(self._reduced(t.ReduceMax, in_reverse_order(contenders), axis))
        )

    def _by_lookups(self, op: Scatter, turns: list[np.ndarray]) -> Op:
        """In each turn, every element looks up the last of that turn's updates that names it."""
        axis, result = self.axis, op.base
        nobody = broadcast_to(t.constant(-1, "int64"), resized(op.indices.shape, axis, self.extent))
        for numbers in turns:
            named = broadcast_to(t.constant(numbers, "int64"), op.indices.shape)
            sources, zero = Scatter(nobody, self.indices, named, axis, "max"), t.constant(0, "int64")
            picked = _looked_up(op.updates, t.Maximum(sources, zero), axis)
            result = t.Where(t.Compare(sources, zero, "lt"), result, _combined(op, result, picked))
        return result

    def _in_turn(self, op: Scatter) -> Op:
        axis, result, count = self.axis, op.base, op.indices.shape[self.axis]
        if count > _MOST_IN_TURN:
            message = (
                f"the machine applies such updates one after another: {_MOST_IN_TURN} at most, not {count}"
            )
            raise refuse(op, "unsupported", message, _ELSEWHERE)
        positions = t.constant(along(np.arange(self.extent), axis, len(op.shape)), dtype_of(self.indices))
        for number in range(count):
            index, update = (
                t.Slice.along(x, axis, range(number, number + 1)) for x in (self.indices, op.updates)
            )
            result = t.Where(t.Compare(index, positions, "eq"), _combined(op, result, update), result)
        return result

    def _hits(self, indices: Op) -> Op:
        """Whether each index names each position. The positions are a new axis, after that of the indices."""
        positions = along(np.arange(self.extent), self.axis + 1, len(indices.shape) + 1)
        return t.Compare(_with_axis(indices, self.axis + 1), t.constant(positions, dtype_of(indices)), "eq")

    def _reduced(self, kind: type[t.Reduction], value: Op, axis: int) -> Op:
        if value.tensor_type.size > _MOST_MASKED:
            message = (
                f"as masks it takes {value.tensor_type.size:,} elements, and the limit is {_MOST_MASKED:,}"
            )
            raise refuse(self.op, "too-large", message, _ELSEWHERE)
        return kind(value, (axis,))

    def _largest(self, hits: Op, candidates: Op, axis: int) -> Op:
        """A maximum keeps the bounds of integers, which a sum would widen."""
        least = in_reverse_order(t.ReduceMax(in_reverse_order(candidates), (axis,), True))
        return self._reduced(t.ReduceMax, t.Where(hits, candidates, least), axis)


def _are_rows(indices: Op, axis: int) -> bool:
    return indices.tensor_type.size == indices.shape[axis]


def _suits_a_product(value: Op, indices: Op, axis: int, terms: int) -> bool:
    """A cluster is far quicker than masks are, but rounds to MXFP7."""
    is_wide = value.tensor_type.size >= LANES * value.shape[axis]
    return dtype_of(value) == "float32" and _are_rows(indices, axis) and is_wide and terms > _FEW


def _product(ones: Op, value: Op, axis: int) -> Op:
    """Sums of the value's slices along the axis, one for each row of a matrix of truth values."""
    shape, weights = value.shape, t.Cast(ones, "float32")
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if after == 1:
        product = t.Matmul(t.Reshape(value, (before, shape[axis])), t.Transpose(weights, (1, 0)))
    else:
        product = t.Matmul(weights, t.Reshape(value, (before, shape[axis], after)))
    return t.Reshape(product, resized(shape, axis, ones.shape[0]))


def _looked_up(value: Op, indices: Op, axis: int) -> Op:
    """One lookup, of whole slices or else of single elements."""
    if _are_rows(indices, axis):
        return t.Gather(value, t.Reshape(indices, (indices.tensor_type.size,)), axis)
    shape = value.shape
    strides = [math.prod(shape[other + 1 :]) for other in range(len(shape))]
    grids = np.indices(resized(shape, axis, 1), sparse=True)
    starts = np.asarray(sum(grid * stride for grid, stride in zip(grids, strides, strict=True)))
    places = t.Add(t.Mul(indices, t.constant(strides[axis], "int64")), t.constant(starts, "int64"))
    return t.Gather(t.Reshape(value, (value.tensor_type.size,)), places)


def _turns(op: Scatter) -> list[np.ndarray] | None:
    """A few sets of updates, in none of which two meet. Each has their numbers, and -1 for the others."""
    if not isinstance(op.indices, t.Constant):
        return None
    indices = np.moveaxis(op.indices.data.array % op.shape[op.axis], op.axis, -1)
    order = indices.argsort(-1, "stable")
    ordered, numbers = np.take_along_axis(indices, order, -1), np.arange(indices.shape[-1])
    is_first = np.diff(ordered, axis=-1, prepend=-1) > 0
    earlier = np.empty_like(order)
    np.put_along_axis(earlier, order, numbers - np.maximum.accumulate(numbers * is_first, -1), -1)
    if earlier.max() >= _FEW:
        return None
    return [
        np.moveaxis(np.where(earlier == turn, numbers, -1), -1, op.axis) for turn in range(earlier.max() + 1)
    ]


def _with_axis(value: Op, axis: int) -> Op:
    return t.Reshape(value, (*value.shape[:axis], 1, *value.shape[axis:]))


def _combined(op: Scatter, old: Op, new: Op) -> Op:
    return new if op.combine == "replace" else _COMBINED[op.combine](old, new)
