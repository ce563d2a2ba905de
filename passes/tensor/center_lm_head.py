"""Rewrites a language model's head so that its weights survive quantisation.

The last norm's gain and bias, and the part of the weights that all words share, are large beside what
tells words apart. Taken out of the matrix product, they no longer set its rounding error.
"""

import numpy as np

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.tensor.editing import replace_value
from kohaku_ir.dialects.tensor.patterns import match_normalization
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Pass, register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.tensor.affine import peeled


@register_pass("center-lm-head")
class CenterLmHead(Pass):
    """Fold the last norm's gain and bias into a wide final matrix product, and centre its weights."""

    min_ratio: float = 2.0
    """A head has at least this many outputs for each input."""

    def run(self, module: Module, ctx: Context) -> None:
        for op in _last_products(module):
            weights = op.b
            if isinstance(weights, t.Constant) and len(weights.shape) == 2:
                width, words = weights.shape
                head = _centred(op, weights.data.array) if words >= self.min_ratio * width > 0 else None
                if head is not None:
                    replace_value(ctx.rewriter, op, head)


def _last_products(module: Module) -> list[t.Matmul]:
    """The matrix products that feed no other product or convolution."""
    last, feeding = [], set[Op]()
    for op in reversed(list(module.body)):
        if isinstance(op, t.Matmul) and op not in feeding:
            last.append(op)
        if op in feeding or isinstance(op, t.Matmul | t.Conv2d | t.Conv2dInputGrad):
            feeding.update(op.operands)
    return last


def _keeps_rows(op: Op) -> bool:
    if isinstance(op, t.Gather):
        return op.axis < len(op.table.shape) - 1
    if not isinstance(op, t.Reshape | t.Slice):
        return False
    return op.value.shape[-1:] == op.shape[-1:] and (isinstance(op, t.Reshape) or op.starts[-1] == 0)


def _centred(head: t.Matmul, weights: np.ndarray) -> Op | None:
    views, value = [], head.a
    while _keeps_rows(value):
        views.append(value)
        value = value.operands[0]
    value, bias = peeled(value, t.Add, 0)
    value, gain = peeled(value, t.Mul, 1)
    if match_normalization(value) is None or not np.isfinite(weights).all():
        return None
    for view in reversed(views):
        value = view.copy({view.operands[0]: value})
    centred = weights * gain[:, None]
    shared = centred.mean(1, dtype=np.float64).astype(np.float32)
    centred -= shared[:, None]
    # The logits stay what they were: what centring takes from each row is added back, unquantised.
    shift = t.ReduceSum(t.Mul(value, t.constant(shared)), (len(value.shape) - 1,), True)
    offsets = t.constant(np.einsum("k,kn->n", bias, weights, dtype=np.float64))
    return t.Add(t.Add(t.Matmul(value, t.constant(centred)), offsets), shift)
