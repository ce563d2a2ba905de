"""Pools before bias and ReLU, which then touch fewer elements and need no pass of their own."""

import math

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor.editing import is_pinned, replace_value, unplanned
from kohaku_ir.dialects.tensor.pooling import pooled_axes
from kohaku_ir.formula import Formula, argument
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.epilogues import epilogue_of
from kohaku_ir.passes.tensor.pool_splitting import MOST_CONTENDERS

_RELU_GRADIENT = Formula.of((argument(0) > 0).select(argument(1), 0))
_WINNER_CODE = Formula.of((argument(0) > 0).select(argument(1), -1))


@register_pass("hoist-max-pools")
def hoist_max_pools(module: Module, ctx: Context) -> None:
    """Rewrite `max_pool(f(x))` as `f(max_pool(x))` where `f` never falls and is the same across a window.

    In a gradient, ReLU's mask likewise moves to the pooled side: only a window's winner gets anything. It
    becomes part of the winner's code.
    """
    for mask in unplanned(module, tensor.Fused):
        _mask_before_spreading(mask, ctx.rewriter)
    for pool in unplanned(module, tensor.MaxPool):
        f, x = pool.value, _pooled_operand(pool)
        if x is not None and isinstance(f, tensor.Elementwise) and f.user_count == 1 and not is_pinned(f):
            pooled = tensor.MaxPool(x, pool.windows, origin=pool.origin)
            inputs = tuple(pooled if value is x else value for value in f.operands)
            replace_value(ctx.rewriter, pool, tensor.Fused(inputs, f.formula, type=pool.type))


def _pooled_operand(pool: tensor.Pool) -> Op | None:
    """The one operand of the pool's input that varies within a window, if the input never falls with it."""
    f = pool.value
    if not isinstance(f, tensor.Elementwise):
        return None
    moving = [axis - len(f.shape) for axis in pooled_axes(pool.windows)]
    varying = [v for v in f.operands if any(-axis <= len(v.shape) and v.shape[axis] > 1 for axis in moving)]
    alone = len(varying) == 1 and varying[0].shape == f.shape and tensor.dtype_of(varying[0]) == "float32"
    return varying[0] if alone and _never_falls(f.formula, f.operands.index(varying[0])) else None


def _mask_before_spreading(mask: tensor.Fused, rewriter: Rewriter) -> None:
    if mask.formula != _RELU_GRADIENT:
        return
    h, spread = mask.inputs
    winners = spread.winners if isinstance(spread, tensor.MaxPoolGrad) and spread.user_count == 1 else None
    if not isinstance(winners, tensor.MaxPoolArgmax) or winners.value is not h:
        return
    assert isinstance(spread, tensor.MaxPoolGrad)
    pools = [user for user in h.users if isinstance(user, tensor.MaxPool) and user.windows == winners.windows]
    if not pools or spread.windows != winners.windows or mask.shape != h.shape:
        return
    rewriter.move(pools[0], after=h)
    x, epilogue = _pooled_operand(pools[0]), epilogue_of(h) if isinstance(h, tensor.Elementwise) else None
    is_relu = x is not None and epilogue is not None and epilogue.is_relu and epilogue.limit is None
    if is_relu and math.prod(window.size for window in winners.windows) <= MOST_CONTENDERS:
        # Where the maximum is positive, it stands where that of x does. Elsewhere no tap has won.
        codes = tensor.Fused((pools[0], winners.copy(value=x)), _WINNER_CODE, origin=winners.origin)
        replace_value(rewriter, mask, spread.copy({winners: codes}))
    else:
        replace_value(
            rewriter, mask, spread.copy({spread.d: tensor.Fused((pools[0], spread.d), _RELU_GRADIENT)})
        )


def _never_falls(formula: Formula, index: int) -> bool:
    """Whether that argument reaches the result only through sums, maxima and minima."""
    depends: list[bool] = []
    for kind, uses, numbers in formula.steps:
        depends.append(numbers[0] == index if kind == "arg" else any(depends[use] for use in uses))
        if depends[-1] and kind not in ("arg", "add", "max", "min"):
            return False
    return True
