"""Pools that fold a long axis onto itself. `lower-integers` brings them in, to find a maximum in one pass."""

from kohaku_ir.dialects.tensor.pooling import MaxPool, MaxPoolArgmax
from kohaku_ir.ir.op import op


@op("tensor.folded_max")
class FoldedMax(MaxPool):
    """A `tensor.max_pool` whose taps are whole words apart, so that its axis may lie along the lanes."""

    since = 2

    @property
    def gathered_axes(self) -> list[int]:
        return []


@op("tensor.folded_argmax")
class FoldedArgmax(MaxPoolArgmax):
    """As a float, the first tap that has the value of a `tensor.folded_max`."""

    since = 2

    @property
    def gathered_axes(self) -> list[int]:
        return []
