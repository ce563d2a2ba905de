"""Pools before bias and ReLU, which then touch fewer elements and need no pass of their own."""

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor.editing import replace_value
from kohaku_ir.formula import Formula
from kohaku_ir.ir.module import Module
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass


@register_pass("hoist-max-pools")
def hoist_max_pools(module: Module, ctx: Context) -> None:
    """Rewrite `max_pool(f(x))` as `f(max_pool(x))` where `f` never falls and is the same across a window."""
    for pool in module.walk(tensor.MaxPool):
        f = pool.value
        if not isinstance(f, tensor.Elementwise) or f.user_count > 1:
            continue
        moving = [
            axis - len(f.shape) for axis, window in enumerate(pool.windows) if window != tensor.Window()
        ]
        varying = [
            v for v in f.operands if any(-axis <= len(v.shape) and v.shape[axis] > 1 for axis in moving)
        ]
        if (
            len(varying) == 1
            and varying[0].shape == f.shape
            and _never_falls(f.formula, f.operands.index(varying[0]))
        ):
            pooled = tensor.MaxPool(varying[0], pool.windows, origin=pool.origin)
            inputs = tuple(pooled if value is varying[0] else value for value in f.operands)
            replace_value(ctx.rewriter, pool, tensor.Fused(inputs, f.formula, type=pool.type))


def _never_falls(formula: Formula, argument: int) -> bool:
    """Whether the argument reaches the result only through sums, maxima and minima."""
    depends: list[bool] = []
    for kind, uses, numbers in formula.steps:
        depends.append(numbers[0] == argument if kind == "arg" else any(depends[use] for use in uses))
        if depends[-1] and kind not in ("arg", "add", "max", "min"):
            return False
    return True
