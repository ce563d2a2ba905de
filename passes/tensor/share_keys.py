"""Lets the heads of a group read one copy of their keys and values."""

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.tensor.editing import is_pinned, replace_value, unplanned
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module


@register_pass("share-keys")
def share_keys(module: Module, ctx: Context) -> None:
    """Where a product's second factor repeats its matrices, split the batch so that they are broadcast."""
    for op in unplanned(module, t.Matmul):
        rank = len(op.b.shape)
        is_swapped = isinstance(op.b, t.Transpose) and op.b.perm == _last_two_swapped(rank)
        merged = op.b.operands[0] if is_swapped else op.b
        repeated = merged.value if isinstance(merged, t.Reshape) else None
        if not isinstance(repeated, t.BroadcastTo) or any(map(is_pinned, (op.b, merged, repeated))):
            continue
        shared: Op = repeated.value
        keeps_matrices = shared.shape[-2:] == repeated.shape[-2:] == merged.shape[-2:]
        if keeps_matrices and op.a.shape[:-2] == merged.shape[:-2]:
            a = t.Reshape(op.a, (*repeated.shape[:-2], *op.a.shape[-2:]))
            b = t.Transpose(shared, _last_two_swapped(len(shared.shape))) if is_swapped else shared
            replace_value(ctx.rewriter, op, t.Reshape(t.Matmul(a, b), op.shape))


def _last_two_swapped(rank: int) -> tuple[int, ...]:
    return *range(rank - 2), rank - 1, rank - 2
