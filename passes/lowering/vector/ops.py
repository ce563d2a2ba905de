"""A fusion as the cores see it: tables of addresses, and the formula of one word."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from kohaku_ir.dialects import plan
from kohaku_ir.formula import Term, as_term
from kohaku_ir.ir.layout import ABSENT, Layout, Shape
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.bits import Bits
from kohaku_ir.passes.analysis.layouts import as_stored
from kohaku_ir.passes.lowering.vector.words import Combine, Word

Indices = list[tuple[int, np.ndarray]]
"""For each axis of a value, the vector op's axis and the value's index at each [index, tap] of it, or -1."""
Trace = Callable[[Word], Term]


class Source(NamedTuple):
    """A tensor besides the first result: an argument, or a further result."""

    value: Op
    tables: list[np.ndarray]
    """For each axis of the vector op, the offset in elements at [index, tap]."""
    repeats: int = 0
    """The bits of a lane number that do not matter, because the layout repeats elements."""
    bits: list[np.ndarray] | None = None
    """For a mask in `Bits`: as `tables`, but the position of the bit."""
    bit_count: int = 0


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

    fusion: plan.Fusion
    layouts: Mapping[Op, Layout]
    """Of the fusion and its arguments."""
    shape: Shape
    frame: list[np.ndarray]
    frame_repeats: Sequence[int]
    result: list[np.ndarray]
    weights: list[np.ndarray]
    trace: Trace = attrs.field(default=lambda _: as_term(0))
    sources: list[Source] = attrs.Factory(list)
    further: dict[int, Trace] = attrs.Factory(dict)
    """The sources that it writes."""
    reduce: Reduce | None = None
    lookup: Lookup | None = None
    work: Hashable = attrs.Factory(object)
    """Equal for vector ops whose traces give the same formula for the same word, whatever their shapes."""

    @property
    def layout(self) -> Layout:
        return self.layouts[self.fusion]

    def add_source(self, value: Op, indices: Indices, offsets: list[np.ndarray] | None = None) -> int:
        """`indices` may be those of a larger shape that the value is broadcast to."""
        layout, bits, count = self.layouts.get(value), None, 0
        if isinstance(layout, Bits):
            offsets, bits = (
                layout.number_offsets(value.shape),
                self._tables(layout.bit_offsets(value.shape), indices),
            )
            count = layout.count
        elif offsets is None:
            offsets = self.layouts[value].offsets(value.shape)
        repeats = max(as_stored(layout, value.shape)[0].repeats) if layout else 0
        self.sources.append(Source(value, self._tables(offsets, indices), repeats, bits, count))
        return len(self.sources) - 1

    def _tables(self, offsets: list[np.ndarray], indices: Indices) -> list[np.ndarray]:
        tables = [np.zeros((size, 1), np.int64) for size in self.shape]
        for table, (axis, index) in zip(offsets, indices[len(indices) - len(offsets) :], strict=True):
            picked = table[np.clip(index, 0, len(table) - 1)]
            tables[axis] = np.where((index < 0) | (picked < ABSENT // 2), ABSENT, picked)
        return tables


def or_zero(term: Term | None) -> Term:
    return as_term(0) if term is None else term
