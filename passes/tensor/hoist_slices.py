"""Slices before elementwise ops, so that a projection's bias and its split into heads are one pass."""

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor.editing import is_pinned, replace_value, unplanned
from kohaku_ir.dialects.tensor.known import folded
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import host_values


@register_pass("hoist-slices")
def hoist_slices(module: Module, ctx: Context) -> None:
    """Rewrite `slice(f(x))` as `f(slice(x))` where slices are all that is used of an elementwise `f`.

    Slices of the columns of a product with weights become products of their own.
    """
    on_host = host_values(module)
    for f in list(unplanned(module, tensor.Elementwise)):
        slices = [user for user in f.users if isinstance(user, tensor.Slice)]
        # One slice joins the fusion of `f`; any other must fold away.
        varying = [value for value in f.operands if not isinstance(value, tensor.Constant)]
        if (
            f not in on_host
            and not is_pinned(f)
            and len(slices) == f.user_count
            and sum(part.tensor_type.size for part in slices) <= f.tensor_type.size
            and [value.shape for value in varying] == [f.shape]
        ):
            for part in slices:
                operands = {value: _sliced(value, part) for value in f.operands}
                replace_value(ctx.rewriter, part, f.copy(operands, type=part.type))
    for product in list(unplanned(module, tensor.Matmul)):
        slices = [user for user in product.users if isinstance(user, tensor.Slice) and _cuts_columns(user)]
        has_weights = isinstance(product.b, tensor.Constant) and len(product.b.shape) == 2
        is_split = (
            len(slices) == product.user_count and sum(part.shape[-1] for part in slices) <= product.shape[-1]
        )
        if has_weights and is_split and not (is_pinned(product) or is_pinned(product.b)):
            for part in slices:
                start, size, step = part.starts[-1], part.sizes[-1], part.steps[-1]
                weights = tensor.Slice.along(product.b, 1, range(start, start + size * step, step))
                replace_value(ctx.rewriter, part, product.copy(b=folded(weights) or weights, type=part.type))


def _cuts_columns(part: tensor.Slice) -> bool:
    return part.shape[:-1] == part.value.shape[:-1] and all(step == 1 for step in part.steps[:-1])


def _sliced(value: Op, part: tensor.Slice) -> Op:
    """What the slice needs of a value that is broadcast to its operand."""
    axes = list(zip(part.starts, part.sizes, part.steps, strict=True))[len(part.shape) - len(value.shape) :]
    own = [axis if size > 1 else (0, 1, 1) for axis, size in zip(axes, value.shape, strict=True)]
    sliced = tensor.Slice(value, *(tuple(axis[field] for axis in own) for field in range(3)))
    return folded(sliced) or sliced
