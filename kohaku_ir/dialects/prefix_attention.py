"""Attention over the part of a cache that is filled."""

import numpy as np

from kohaku_ir.dialects.tensor.base import TensorOp, dtype_of, require_float
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError

KEY_BLOCK = 32
"""The machine reads a cache so many positions at a time."""


@op("tensor.prefix_attention")
class PrefixAttention(TensorOp):
    """For each query, the visible values weighted by `exp(score - greatest score)`, then the weights' sum.

    Queries are [batch, heads, rows, D], keys [batch, heads, T, D], values [batch, heads, T, E], and
    `visible` is [batch, 1, rows, T]. No position from `length` on may be visible, so that few need be read.
    """

    since = 2

    queries: Op = operand()
    keys: Op = operand()
    values: Op = operand()
    visible: Op = operand()
    length: Op = operand()

    def infer(self) -> TensorType:
        require_float(self.name, self.queries, self.keys, self.values)
        if any(len(each.shape) != 4 for each in (self.queries, self.keys, self.values)):
            raise KohakuError("queries, keys and values have four axes")
        batch, heads, rows, depth = self.queries.shape
        positions, width = self.values.shape[2:]
        if (
            self.keys.shape != (batch, heads, positions, depth)
            or self.values.shape[:2] != (batch, heads)
            or (self.visible.shape, dtype_of(self.visible)) != ((batch, 1, rows, positions), "bool")
            or (self.length.tensor_type.size, dtype_of(self.length)) != (1, "int64")
        ):
            raise KohakuError(f"its operands do not match: {', '.join(str(v.type) for v in self.operands)}")
        if positions % KEY_BLOCK or width % 4 or not self.keys.tensor_type.size:
            raise KohakuError(f"a cache has a multiple of {KEY_BLOCK} positions, and of 4 columns of values")
        return TensorType((batch, heads, rows, width + 1))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        queries, keys, values, visible, length = arrays
        filled = slice(int(length.item()))
        scores = np.where(visible[..., filled], queries @ keys[:, :, filled].swapaxes(2, 3), -np.inf)
        greatest = scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min)
        weights = np.exp(scores - greatest)
        return np.concatenate([weights @ values[:, :, filled], weights.sum(-1, keepdims=True)], -1)
