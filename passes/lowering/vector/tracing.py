"""Turns a fusion with its layouts into a `VectorOp`."""

import functools
import math
import operator
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.dialects.columns import FusedColumns
from kohaku_ir.dialects.relayout import Relayout
from kohaku_ir.dialects.tensor.base import identity_map
from kohaku_ir.dialects.tensor.pooling import Windowed
from kohaku_ir.formula import LANES, Formula, Term
from kohaku_ir.formula.functions import short_normal_cdf
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Layout, Shape, row_major
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.matrices import Lanes
from kohaku_ir.layouts.views import Reshaped
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.layouts import has_every_element, is_addressable, lane_axes
from kohaku_ir.passes.lowering.vector.bodies import anchor_op, anchors, feeding, is_relayout
from kohaku_ir.passes.lowering.vector.masks import with_masks_clamped
from kohaku_ir.passes.lowering.vector.ops import Indices, Lookup, Reduce, Trace, VectorOp, or_zero
from kohaku_ir.passes.lowering.vector.pools import combine_taps, total
from kohaku_ir.passes.lowering.vector.results import further_layouts
from kohaku_ir.passes.lowering.vector.schedule import VectorSchedule, kept_lanes
from kohaku_ir.passes.lowering.vector.words import Word

Terms = dict[Op, Term]


def vector_op_of(fusion: plan.Fusion, candidate: Candidate) -> VectorOp:
    given = zip((fusion, *fusion.arguments), (candidate.layout, *candidate.operand_layouts), strict=True)
    layouts: dict[Op, Layout] = {value: layout for value, layout in given if layout is not None}
    anchor = anchor_op(fusion)
    layouts |= zip(fusion.yielded[1:], further_layouts(fusion), strict=True)
    if isinstance(anchor, tensor.Reduction):
        assert isinstance(candidate.schedule, VectorSchedule)
        return _reduction(fusion, layouts, anchor, Lanes(*candidate.schedule.lanes))
    if is_relayout(fusion) and not all(is_addressable(layout, fusion.shape) for layout in layouts.values()):
        return _flat_copy(fusion, layouts)
    vector_op = _in_layout(fusion, layouts, fusion.shape, candidate.layout)
    indices = _identity(fusion.shape)
    anchored = {} if isinstance(anchor, tensor.Elementwise) else _trace_anchors(vector_op, anchors(fusion))
    formulas = _Formulas(vector_op, fusion.yielded, indices, anchored)

    def trace(value: Op, word: Word) -> Term:
        moved_last = None if anchored else formulas.in_place(word, value)
        return (
            moved_last
            if moved_last is not None
            else formulas(word, {op: inner(word) for op, inner in anchored.items()})[value]
        )

    vector_op.trace, vector_op.work = functools.partial(trace, fusion.root), _work(fusion, vector_op.shape)
    for value in fusion.yielded[1:]:
        vector_op.further[vector_op.add_source(value, indices)] = functools.partial(trace, value)
    return vector_op


def _work(fusion: plan.Fusion, walked: Shape) -> Hashable:
    """All that a trace takes from the body."""
    numbers = {op: number for number, op in enumerate(fusion.body)}

    def meaning(op: Op) -> Hashable:
        if isinstance(op, tensor.Elementwise):
            return op.formula
        if isinstance(op, plan.Argument):
            return op.shape == walked
        shapes = () if isinstance(op, Relayout | plan.Yield) else (each.shape for each in op.operands)
        return *op.attributes.values(), *shapes

    steps: list[object] = [
        (type(op), op.type and op.type.dtype, meaning(op), *map(numbers.get, op.operands)) for op in numbers
    ]
    return tuple(steps)


def _in_layout(fusion: plan.Fusion, layouts: dict[Op, Layout], shape: Shape, layout: Layout) -> VectorOp:
    result = layout.offsets(shape)
    return VectorOp(fusion, layouts, shape, result, layout.repeats, result, _unweighted(shape))


def _flat_copy(fusion: plan.Fusion, layouts: dict[Op, Layout]) -> VectorOp:
    """With all axes merged into one, any layout has a table. That is slow, but serves whatever is pinned."""
    shape, (source,) = (fusion.tensor_type.size,), fusion.arguments
    vector_op = _in_layout(fusion, layouts, shape, Reshaped(layouts[fusion], fusion.shape))
    number = vector_op.add_source(
        source, _identity(shape), Reshaped(layouts[source], fusion.shape).offsets(shape)
    )
    vector_op.trace = lambda word: or_zero(word.fetch(number))
    return vector_op


def _identity(shape: Shape) -> Indices:
    return list(enumerate(identity_map(shape)))


def _unweighted(shape: Shape) -> list[np.ndarray]:
    return [np.ones((size, 1)) for size in shape]


@functools.lru_cache(maxsize=256)
def _for_the_lanes(formula: Formula) -> Formula:
    return with_masks_clamped(formula).expanded(instead={"normal_cdf": short_normal_cdf})


class _Formulas:
    """The elementwise ops that lead to some values. They start from sources, and from the anchors."""

    def __init__(
        self, vector_op: VectorOp, values: Sequence[Op], indices: Indices, anchored: Collection[Op]
    ) -> None:
        ops = [op for op in feeding(vector_op.fusion, values, anchored) if isinstance(op, tensor.Elementwise)]
        used = dict.fromkeys((*(each for op in ops for each in op.operands), *values))
        self._sources: dict[Op, int] = {
            each: vector_op.add_source(each, indices) for each in used if isinstance(each, plan.Argument)
        }
        self._formulas = {op: _for_the_lanes(op.formula) for op in ops}
        self._values = values
        self._whole = [each for each in self._sources if each.shape == vector_op.shape]

    def __call__(self, word: Word, anchored: Terms) -> Terms:
        return self._apply(
            anchored | {each: or_zero(word.fetch(source)) for each, source in self._sources.items()}
        )

    def in_place(self, word: Word, value: Op) -> Term | None:
        """The value, if it can be computed before its lanes move. They then move only once."""
        if not self._whole or len(self._sources) == 1 or len(self._values) > 1:
            return None
        order = list(dict.fromkeys([self._whole[0], *self._sources]))
        return word.computed_in_place(
            [(self._sources[each], ()) for each in order],
            lambda read: self._apply(dict(zip(order, read, strict=True)))[value],
        )

    def _apply(self, terms: Terms) -> Terms:
        for op, formula in self._formulas.items():
            (term,) = formula.apply(*(terms[used] for used in op.operands))
            # Storing a truth value would have made it 1 or 0.
            is_loose = (
                op not in self._values
                and tensor.dtype_of(op) == "bool"
                and not isinstance(op, tensor.Compare)
            )
            terms[op] = term.select(1, 0) if is_loose else term
        return terms


def _trace_anchors(vector_op: VectorOp, ops: Sequence[tensor.TensorOp]) -> dict[Op, Trace]:
    """Several are pools that read alike."""
    op = ops[-1]
    if isinstance(op, tensor.Gather):
        return {op: _trace_gather(vector_op, op)}
    sources = [
        vector_op.add_source(value, list(enumerate(op.index_map(number) or ())))
        for number, value in enumerate(op.operands)
    ]
    if isinstance(op, FusedColumns):
        return {op: _trace_columns(op, sources)}
    if isinstance(op, Windowed):
        vector_op.weights = op.tap_weights()

    def trace(anchor: Op, word: Word) -> Term:
        if isinstance(anchor, Windowed):
            return combine_taps(anchor, word, *sources)
        # Each element comes from at most one operand, and the others give zero.
        return total([term for term in map(word.fetch, sources) if term is not None])

    return {each: functools.partial(trace, each) for each in ops}


def _trace_columns(op: FusedColumns, sources: Sequence[int]) -> Trace:
    inputs, formula = [read.input for read in op.reads], _for_the_lanes(op.formula)
    leading = (0,) * (len(op.shape) - 1)
    reads = [(sources[number], (*leading, inputs[:at].count(number))) for at, number in enumerate(inputs)]

    def trace(word: Word) -> Term:
        moved_last = word.computed_in_place(reads, lambda terms: formula.apply(*terms)[0])
        if moved_last is not None:
            return moved_last
        return formula.apply(*(or_zero(word.fetch(*read)) for read in reads))[0]

    return trace


def _trace_gather(vector_op: VectorOp, op: tensor.Gather) -> Trace:
    indices, rank = _identity(op.shape), len(op.indices.shape)
    offsets = vector_op.layouts[op.table].offsets(op.table.shape)
    rows = offsets[op.axis]
    stride = int(rows[1] - rows[0]) if len(rows) > 1 else 0
    picked = indices[op.axis : op.axis + rank]
    in_lanes = any((vector_op.frame[axis] % LANES).any() for axis, _ in picked)
    if stride % LANES or (np.diff(rows) != stride).any() or in_lanes:
        raise refuse(
            op, "unsupported", "each row of its table and of its result must be whole words of its own"
        )
    others = [table for axis, table in enumerate(offsets) if axis != op.axis]
    table = vector_op.add_source(op.table, indices[: op.axis] + indices[op.axis + rank :], others)
    positions = vector_op.add_source(op.indices, picked, row_major(op.indices.shape, LANES))
    vector_op.lookup = Lookup(table, positions, stride // LANES, len(rows))
    return lambda word: or_zero(word.fetch(table))


def _reduction(
    fusion: plan.Fusion, layouts: dict[Op, Layout], op: tensor.Reduction, frame: Lanes
) -> VectorOp:
    """The lanes that repeat the result are free to hold neighbours along a reduced axis meanwhile."""
    shape = op.value.shape
    kept_offsets = kept_lanes(op, (frame.high, frame.low)).offsets(op.kept_shape)
    result = [np.broadcast_to(table, size) for table, size in zip(kept_offsets, shape, strict=True)]
    tables = _reduction_frame(fusion, layouts, op, frame)
    vector_op = VectorOp(fusion, layouts, shape, tables, frame.repeats, result, _unweighted(shape))
    indices = _identity(shape)
    element = _Formulas(vector_op, [op.value], indices, ())
    identity, combine = (-math.inf, Term.max) if isinstance(op, tensor.ReduceMax) else (0.0, operator.add)
    vector_op.trace = lambda word: word.padded(element(word, {})[op.value], identity)
    kept = [
        (a, np.zeros_like(i) if a in op.axes else i) for a, i in indices if op.keepdims or a not in op.axes
    ]
    epilogue = _Formulas(vector_op, [fusion.root], kept, [op])

    def finish(word: Word, total: Term) -> Term:
        if frame.high in op.axes:
            for distance in (8, 4):
                total = combine(total, total.rotate(distance))
        if frame.low in op.axes:
            for distance in (2, 1):
                partner = Term("lanes", numbers=[bool(lane & distance) for lane in range(LANES)])
                total = combine(total, partner.select(total.rotate(-distance), total.rotate(distance)))
        if isinstance(op, tensor.ReduceMean):
            total = total * (1 / op.count)
        return epilogue(word, {op: total})[fusion.root]

    vector_op.reduce = Reduce(op.axes, identity, combine, finish)
    vector_op.work = _work(fusion, shape), frame
    return vector_op


def _reduction_frame(
    fusion: plan.Fusion, layouts: dict[Op, Layout], op: tensor.Reduction, frame: Lanes
) -> list[np.ndarray]:
    """The order along a reduced axis does not matter, so there it takes the operand's words as they are."""
    shape, tables = op.value.shape, frame.offsets(op.value.shape)
    whole = [layouts[v] for v in feeding(fusion, [op.value]) if v in layouts and v.shape == shape]
    if (
        not whole
        or not has_every_element(whole[0], shape)
        or lane_axes(whole[0], shape) != (frame.high, frame.low)
    ):
        return tables
    for axis, table in enumerate(whole[0].offsets(shape)):
        own_lanes = (0b1100 if axis == frame.high else 0) | (0b0011 if axis == frame.low else 0)
        if axis in op.axes and own_lanes and not (table % LANES & ~own_lanes).any():
            # Words are numbered in the order in which the axis first meets them.
            _, firsts, words = np.unique(table // LANES, return_index=True, return_inverse=True)
            tables[axis] = np.argsort(np.argsort(firsts))[words] * LANES + table % LANES
    return tables
