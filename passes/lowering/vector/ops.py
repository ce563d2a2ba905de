"""Turns an op, and those inlined into it, into tables of addresses and the formula of one word."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.relayout import Relayout
from kohaku_ir.formula import LANES, Term, as_term
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import ABSENT, Layout, Shape, row_major
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.matrices import Lanes
from kohaku_ir.layouts.views import Inline, Reshaped
from kohaku_ir.passes.lowering.vector.masks import with_masks_clamped
from kohaku_ir.passes.lowering.vector.words import Combine, Word

POOL_GRADIENTS = (tensor.MaxPoolGrad, tensor.AvgPoolGrad)
COPIES = (Relayout, tensor.BroadcastTo)

Indices = list[tuple[int, np.ndarray]]
"""For each axis of a value, the vector op's axis and the value's index at each [index, tap] of it, or -1."""
Trace = Callable[[Word], Term]


class Source(NamedTuple):
    value: Op
    tables: list[np.ndarray]
    """For each axis of the vector op, the offset in elements at [index, tap]."""
    repeats: int = 0
    """The bits of a lane number that do not matter, because the layout repeats elements."""


class Lookup(NamedTuple):
    """Source `table` is read `stride` words further on for each unit of the integer at source `indices`."""

    table: int
    indices: int
    stride: int
    extent: int


class Reduce(NamedTuple):
    axes: Shape
    identity: float
    combine: Combine
    finish: Callable[[Word, Term], Term]
    """The result from the accumulator."""


@attrs.define
class VectorOp:
    """For each word of `frame`, `trace` gives the result, or under `reduce` what is added to it."""

    op: Op
    shape: Shape
    frame: list[np.ndarray]
    frame_repeats: Sequence[int]
    result: list[np.ndarray]
    weights: list[np.ndarray]
    trace: Trace = attrs.field(init=False)
    sources: list[Source] = attrs.Factory(list)
    reduce: Reduce | None = None
    lookup: Lookup | None = None


def layout_of(value: Op) -> Layout:
    layout = value.tensor_type.layout
    if layout is None:
        raise refuse(value, "no-layout", "it has no layout", "run assign-layouts first")
    return layout


def is_inline(value: Op) -> bool:
    return isinstance(value.tensor_type.layout, Inline)


def anchor_op(op: Op) -> Op:
    """The op that decides how a vector op walks: itself, or the one inlined into it."""
    inlined = [value for value in op.operands if is_inline(value)]
    return inlined[0] if inlined and isinstance(op, tensor.Elementwise) else op


def vector_op_of(op: Op) -> VectorOp:
    core, layout = anchor_op(op), layout_of(op)
    if isinstance(core, tensor.Reduction):
        return _reduction(op, core)
    result = layout.offsets(op.shape)
    vector_op = VectorOp(
        op, op.shape, result, layout.repeats, result, [np.ones((size, 1)) for size in op.shape]
    )
    indices = _identity(op.shape)
    inner = _trace_core(vector_op, core, indices)
    if core is op:
        vector_op.trace = inner
    else:
        finish = _trace_epilogue(vector_op, op, core, indices)
        vector_op.trace = lambda word: finish(word, inner(word))
    return vector_op


def _identity(shape: Shape) -> Indices:
    return [(axis, np.arange(size)[:, None]) for axis, size in enumerate(shape)]


def _add_source(
    vector_op: VectorOp, value: Op, indices: Indices, offsets: list[np.ndarray] | None = None
) -> int:
    """`indices` may be those of a larger shape that the value is broadcast to."""
    layout = None if offsets is not None else layout_of(value)
    offsets = layout.offsets(value.shape) if layout else offsets or []
    tables = [np.zeros((size, 1), np.int64) for size in vector_op.shape]
    for table, (axis, index) in zip(offsets, indices[len(indices) - len(offsets) :], strict=True):
        picked = table[np.clip(index, 0, len(table) - 1)]
        tables[axis] = np.where((index < 0) | (picked < ABSENT // 2), ABSENT, picked)
    vector_op.sources.append(Source(value, tables, max(layout.repeats) if layout else 0))
    return len(vector_op.sources) - 1


def _reader(vector_op: VectorOp, value: Op, indices: Indices) -> Trace:
    source = _add_source(vector_op, value, indices)
    return lambda word: _or_zero(word.fetch(source))


def _or_zero(term: Term | None) -> Term:
    return as_term(0) if term is None else term


def _trace_epilogue(
    vector_op: VectorOp, op: Op, inlined: Op | None, indices: Indices
) -> Callable[[Word, Term], Term]:
    """An elementwise op, given the term of the operand that is `inlined`."""
    assert isinstance(op, tensor.Elementwise)
    formula = with_masks_clamped(op.formula)
    readers = {
        value: _reader(vector_op, value, indices)
        for value in dict.fromkeys(op.operands)
        if value is not inlined
    }

    def trace(word: Word, given: Term) -> Term:
        terms = {value: read(word) for value, read in readers.items()}
        return formula.apply(*(terms.get(value, given) for value in op.operands))[0]

    return trace


def _trace_core(vector_op: VectorOp, op: Op, indices: Indices) -> Trace:
    if isinstance(op, tensor.Elementwise):
        whole = _trace_epilogue(vector_op, op, None, indices)
        return lambda word: whole(word, as_term(0))
    if isinstance(op, COPIES):
        return _reader(vector_op, op.value, indices)
    if isinstance(op, tensor.Slice):
        return _reader(vector_op, op.value, [(a, op.starts[a] + index * op.steps[a]) for a, index in indices])
    if isinstance(op, tensor.Pad):
        unpadded = [
            _source_index(i - op.before[a], op.interior[a] + 1, op.value.shape[a]) for a, i in indices
        ]
        return _reader(vector_op, op.value, list(enumerate(unpadded)))
    if isinstance(op, tensor.Concat):
        return _trace_concat(vector_op, op, indices)
    if isinstance(op, tensor.Gather):
        return _trace_gather(vector_op, op, indices)
    if isinstance(op, tensor.Pool):
        return _trace_pool(vector_op, op)
    if isinstance(op, POOL_GRADIENTS):
        return _trace_pool_gradient(vector_op, op, indices)
    hint = (
        "run conv-grad-to-phases first"
        if isinstance(op, tensor.Conv2dInputGrad)
        else ("rewrite it into other tensor ops, or declare it as an Elementwise op")
    )
    raise refuse(op, "unsupported", "the machine has no program for this op", hint)


def _source_index(position: np.ndarray, spacing: int, count: int) -> np.ndarray:
    """Which of `count` evenly spaced things is at each position, or -1."""
    index, between = np.divmod(position, spacing)
    return np.where((between == 0) & (index >= 0) & (index < count), index, -1)


def _trace_concat(vector_op: VectorOp, op: tensor.Concat, indices: Indices) -> Trace:
    sources, start = [], 0
    for value in op.inputs:
        own = list(indices)
        own[op.axis] = (op.axis, _source_index(indices[op.axis][1] - start, 1, value.shape[op.axis]))
        sources.append(_add_source(vector_op, value, own))
        start += value.shape[op.axis]

    def trace(word: Word) -> Term:
        present = [term for term in map(word.fetch, sources) if term is not None]
        return functools.reduce(operator.add, present) if present else as_term(0)

    return trace


def _trace_gather(vector_op: VectorOp, op: tensor.Gather, indices: Indices) -> Trace:
    rank, offsets = len(op.indices.shape), layout_of(op.table).offsets(op.table.shape)
    rows = offsets[op.axis]
    stride = int(rows[1] - rows[0]) if len(rows) > 1 else 0
    picked = indices[op.axis : op.axis + rank]
    in_lanes = any((vector_op.frame[axis] % LANES).any() for axis, _ in picked)
    if stride % LANES or (np.diff(rows) != stride).any() or in_lanes:
        raise refuse(
            op, "unsupported", "each row of its table and of its result must be whole words of its own"
        )
    others = [axis for axis in range(len(offsets)) if axis != op.axis]
    table = _add_source(
        vector_op, op.table, indices[: op.axis] + indices[op.axis + rank :], [offsets[a] for a in others]
    )
    vector_op.sources[table] = vector_op.sources[table]._replace(repeats=max(layout_of(op.table).repeats))
    positions = _add_source(vector_op, op.indices, picked, row_major(op.indices.shape, LANES))
    vector_op.lookup = Lookup(table, positions, stride // LANES, len(rows))
    return lambda word: _or_zero(word.fetch(table))


def _weighted_sum(word: Word, source: int) -> Term:
    by_weights: dict[bytes, tuple[np.ndarray, list[tuple[int, ...]]]] = {}
    for _, tap, weights in word.taps:
        by_weights.setdefault(weights.tobytes(), (weights, []))[1].append(tap)
    sums = [(word.fold(source, taps, operator.add), weights) for weights, taps in by_weights.values()]
    terms = [word.scaled(total, weights) for total, weights in sums if total is not None]
    return functools.reduce(operator.add, terms) if terms else as_term(0)


def _trace_pool(vector_op: VectorOp, op: tensor.Pool) -> Trace:
    indices: Indices = []
    for axis, (window, extent) in enumerate(zip(op.windows, op.value.shape, strict=True)):
        index = _source_index(window.positions(extent), 1, extent)
        divisors = (
            window.divisors(extent, op.count_pad) if isinstance(op, tensor.AvgPool) else np.ones(len(index))
        )
        vector_op.weights[axis] = (index >= 0) / np.maximum(divisors, 1)[:, None]
        indices.append((axis, index))
    source = _add_source(vector_op, op.value, indices)

    def candidate(word: Word, tap: tuple[int, ...], weights: np.ndarray) -> Term:
        return word.where(weights > 0, _or_zero(word.fetch(source, tap)), -math.inf)

    def maximum(word: Word) -> Term:
        whole = [tap for _, tap, weights in word.taps if weights.all()]
        terms = [_or_zero(word.fold(source, whole, Term.max))] if whole else []
        terms += [candidate(word, tap, weights) for _, tap, weights in word.taps if not weights.all()]
        return functools.reduce(Term.max, terms)

    def winner(word: Word) -> Term:
        (number, tap, weights), *later = word.taps
        best, found = candidate(word, tap, weights), as_term(number)
        for number, tap, weights in later:
            value = candidate(word, tap, weights)
            best, found = best.max(value), (best < value).select(number, found)
        return found

    if isinstance(op, tensor.AvgPool):
        return lambda word: _weighted_sum(word, source)
    return maximum if isinstance(op, tensor.MaxPool) else winner


def _trace_pool_gradient(
    vector_op: VectorOp, op: tensor.MaxPoolGrad | tensor.AvgPoolGrad, positions: Indices
) -> Trace:
    indices: Indices = []
    for (axis, position), window in zip(positions, op.windows, strict=True):
        starts = position + window.pad[0] - window.dilation * np.arange(window.size)
        index = _source_index(starts, window.stride, op.d.shape[axis])
        vector_op.weights[axis] = (index >= 0) * 1.0
        if isinstance(op, tensor.AvgPoolGrad):
            vector_op.weights[axis] /= np.maximum(window.divisors(op.shape[axis], op.count_pad), 1)[index]
        indices.append((axis, index))
    d = _add_source(vector_op, op.d, indices)
    if isinstance(op, tensor.AvgPoolGrad):
        return lambda word: _weighted_sum(word, d)
    winners = _add_source(vector_op, op.winners, indices)

    def trace(word: Word) -> Term:
        shares = [(number, tap, word.fetch(d, tap)) for number, tap, _ in word.taps]
        terms = [
            _or_zero(word.fetch(winners, tap)).equals(number).select(share, 0)
            for number, tap, share in shares
            if share is not None
        ]
        return functools.reduce(operator.add, terms) if terms else as_term(0)

    return trace


def _reduction(op: Op, core: tensor.Reduction) -> VectorOp:
    shape, layout = core.value.shape, layout_of(op)
    lanes = layout.inner if isinstance(layout, Reshaped) else layout
    if not isinstance(lanes, Lanes) or {lanes.high, lanes.low} & set(core.axes):
        raise refuse(op, "unsupported", f"a reduction cannot give the order {layout.key}")
    # The lanes that repeat the result are free to hold neighbours along a reduced axis meanwhile.
    along = _reduced_lanes(core)
    frame = Lanes(
        *(
            axis if axis is not None else free
            for axis, free in zip((lanes.high, lanes.low), along, strict=True)
        )
    )
    result = [
        np.broadcast_to(table, size)
        for table, size in zip(lanes.offsets(core.kept_shape), shape, strict=True)
    ]
    vector_op = VectorOp(
        op, shape, frame.offsets(shape), frame.repeats, result, [np.ones((size, 1)) for size in shape]
    )
    indices = _identity(shape)
    element = (
        _trace_core(vector_op, core.value, indices)
        if is_inline(core.value)
        else _reader(vector_op, core.value, indices)
    )
    identity, combine = (-math.inf, Term.max) if isinstance(core, tensor.ReduceMax) else (0.0, operator.add)
    vector_op.trace = lambda word: word.padded(element(word), identity)
    kept = [(a, i * (a not in core.axes)) for a, i in indices if core.keepdims or a not in core.axes]
    epilogue = None if core is op else _trace_epilogue(vector_op, op, core, kept)

    def finish(word: Word, total: Term) -> Term:
        if frame.high in core.axes:
            for distance in (8, 4):
                total = combine(total, total.rotate(distance))
        if frame.low in core.axes:
            for distance in (2, 1):
                partner = Term("lanes", numbers=[bool(lane & distance) for lane in range(LANES)])
                total = combine(total, partner.select(total.rotate(-distance), total.rotate(distance)))
        if isinstance(core, tensor.ReduceMean):
            total = total * (1 / core.count)
        return total if epilogue is None else epilogue(word, total)

    vector_op.reduce = Reduce(core.axes, identity, combine, finish)
    return vector_op


def _reduced_lanes(core: tensor.Reduction) -> tuple[int | None, int | None]:
    stored = core.value.operands if is_inline(core.value) else [core.value]
    whole = [value for value in stored if value.shape == core.value.shape]
    high, low = lane_axes(layout_of(whole[0]), whole[0].shape) if whole else (None, None)
    return high if high in core.axes else None, low if low in core.axes else None


def lane_axes(layout: Layout, shape: Shape) -> tuple[int | None, int | None]:
    """The axes whose neighbouring elements are four lanes apart and one lane apart, as `Lanes` takes them."""
    high = low = None
    for axis, table in enumerate(layout.offsets(shape)):
        steps = (table[1:5] - table[0]).tolist()
        if steps[:1] == [1]:
            low = axis
        if steps[:1] == [4] or steps == [1, 2, 3, 4]:
            high = axis
    return high, low
