"""Brings the two columns that a gate or a rotary embedding combines into one tile of one matrix product."""

import math
from collections.abc import Iterable

import numpy as np

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.choreo.access import Dims, simplest
from kohaku_ir.dialects.columns import Columns, FusedColumns
from kohaku_ir.dialects.tensor.editing import is_absorbable, is_pinned, replace_value, reshaped_to, unplanned
from kohaku_ir.formula import LANES, Formula, Term, argument
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_view
from kohaku_ir.passes.tensor.affine import weights_of

_MOST_OPERANDS = 5
_HEADS_FIRST = 0, 2, 1, 3


@register_pass("join-products")
def join_products(module: Module, ctx: Context) -> None:
    """Reorder and join weights, so that a gate such as SwiGLU's or a rotary embedding can take a stream."""
    for op in unplanned(module, t.Elementwise):
        if _has_only_floats(op) and (joined := _gate(op) or _rotation(op)) is not None:
            replace_value(ctx.rewriter, op, joined)


class _Reading:
    """Collects the arguments of a `FusedColumns` with so many columns."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.inputs: dict[Op, int] = {}
        self._reads: dict[Columns, int] = {}

    def columns(self, value: Op, start: int = 0, dims: Dims | None = None) -> Term:
        """Without `dims`, all in order."""
        if value.shape[-1] == 1:
            start, dims = 0, ((self.width, 0),)
        number = self.inputs.setdefault(value, len(self.inputs))
        read = Columns(number, start, simplest(dims or ((self.width, 1),)))
        return argument(self._reads.setdefault(read, len(self._reads)))

    def finish(self, result: Term) -> FusedColumns:
        return FusedColumns(tuple(self.inputs), tuple(self._reads), Formula.of(result))


def _has_only_floats(op: Op) -> bool:
    return all(value.shape and t.dtype_of(value) == "float32" for value in (op, *op.operands))


def _projections(op: Op, values: Iterable[Op]) -> list[tuple[t.Matmul, np.ndarray]]:
    """Those of the values that are products with weights, have the op's shape, and are read only once."""
    return [
        (value, weights)
        for value in values
        if isinstance(value, t.Matmul) and is_absorbable(value) and value.shape == op.shape
        if (weights := weights_of(value)) is not None
    ]


def _gate(op: t.Elementwise) -> Op | None:
    """Two products of one value take turns by words."""
    products, width = _projections(op, op.operands), op.shape[-1]
    if len(products) != 2 or width % LANES or not op.tensor_type.size:
        return None
    (first, first_weights), (second, second_weights) = products
    if first.a is not second.a:
        return None
    words = [each.reshape(len(each), -1, LANES) for each in (first_weights, second_weights)]
    joined = first.copy(b=t.constant(np.stack(words, 2).reshape(-1, 2 * width)), type=None)
    reading, every_other = _Reading(width), ((width // LANES, 2 * LANES), (LANES, 1))
    terms = {
        first: reading.columns(joined, 0, every_other),
        second: reading.columns(joined, LANES, every_other),
    }
    (result,) = op.formula.apply(
        *(terms[value] if value in terms else reading.columns(value) for value in op.operands)
    )
    return reading.finish(result)


def _rotation(op: t.Elementwise) -> Op | None:
    """It is what `pair-halves` leaves, in the shape [batch, head, position, 2, half]."""
    reverse = next((value for value in op.operands if _reverses_halves(value)), None)
    halves = reverse and reverse.operands[0]
    if halves is None or halves.shape != op.shape or set(halves.users) != {op, reverse} or is_pinned(halves):
        return None
    (batch, heads, positions, _, half), source = op.shape, _before_the_split(halves)
    epilogue = source if isinstance(source, t.Elementwise) and _has_only_floats(source) else None
    products = _projections(source, epilogue.operands if epilogue else [source]) if source else []
    tables = [value for value in op.operands if value not in (halves, reverse)]
    is_shared = all(
        table.shape[-3:] == op.shape[-3:] and table.shape[-4:-3] in ((), (1,)) for table in tables
    )
    if len(products) != 1 or half % LANES or not is_shared:
        return None
    ((product, weights),), words, width = products, half // LANES, 2 * heads * half
    # All heads' words of one frequency come together, so that a tile needs little of the tables.
    ordered = weights.reshape(-1, heads, 2, words, LANES).transpose(0, 3, 1, 2, 4).reshape(weights.shape)
    joined, reading = product.copy(b=t.constant(ordered)), _Reading(width)

    def projected(own: int) -> Term:
        """The half that each result is in if `own` is 1, and the other half if it is -1."""
        dims = (heads, 2 * LANES), (2, own * LANES), (words, 2 * heads * LANES), (LANES, 1)
        term = reading.columns(joined, 0 if own == 1 else LANES, dims)
        if epilogue is None:
            return term
        place = 0 if own == 1 else half, ((heads, 2 * half), (2, own * half), (half, 1))
        given = (term if value is product else reading.columns(value, *place) for value in epilogue.operands)
        return epilogue.formula.apply(*given)[0]

    terms = {halves: projected(1), reverse: projected(-1)}
    for table in tables:
        rows = reshaped_to(table, (math.prod(table.shape[:-3]), positions, 2 * half))
        terms[table] = reading.columns(rows, 0, ((heads, 0), (2 * half, 1)))
    if len(reading.inputs) > _MOST_OPERANDS:
        return None
    rotated = reading.finish(op.formula.apply(*(terms[value] for value in op.operands))[0])
    return t.Reshape(
        t.Transpose(t.Reshape(rotated, (batch, positions, heads, 2 * half)), _HEADS_FIRST), op.shape
    )


def _reverses_halves(op: Op) -> bool:
    if not (isinstance(op, t.Slice) and is_absorbable(op) and len(op.shape) == 5 and op.shape[3] == 2):
        return False
    return op.attributes == t.Slice.along(op.value, 3, range(1, -1, -1)).attributes


def _before_the_split(halves: Op) -> Op | None:
    """The value [batch, position, columns], if only its split into heads leads from it to the halves."""
    batch, heads, positions, _, half = halves.shape
    views, value = [], halves
    while is_view(value) and is_absorbable(value.operands[0]):
        views.append(value)
        value = value.operands[0]
    if value.shape != (batch, positions, 2 * heads * half):
        return None
    found = numbers = np.arange(value.tensor_type.size).reshape(value.shape)
    for view in reversed(views):
        assert isinstance(view, t.TensorOp)
        found = view.evaluate(found)
    split = numbers.reshape(batch, positions, heads, 2 * half).transpose(_HEADS_FIRST)
    return value if np.array_equal(found.ravel(), split.ravel()) else None
