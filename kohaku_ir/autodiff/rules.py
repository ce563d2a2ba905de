"""The gradient of each tensor op, as more tensor ops."""

import functools

import numpy as np

from kohaku_ir.autodiff.formulas import pullback
from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.tensor.discrete import FloorDivide, Remainder
from kohaku_ir.dialects.tensor.editing import broadcast_to, reshaped_to
from kohaku_ir.dialects.tensor.elementwise import ClampMax, ClampMin
from kohaku_ir.dialects.tensor.gradient_marks import (
    ScaledGradient,
    StopGradient,
    SurrogateGradient,
    UnknownGradient,
)
from kohaku_ir.dialects.tensor.indexing import GatherAlong, Scatter, resized
from kohaku_ir.dialects.tensor.patterns import match_gelu, match_normalization, match_softmax
from kohaku_ir.formula import Formula, argument
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

_IDENTITY = Formula.of(argument(0))
_PRODUCT = Formula.of(argument(0) * argument(1))


@functools.singledispatch
def gradient(op: Op, d: Op, index: int) -> Op | None:
    """New ops for the gradient of `op.operands[index]`, given that of the op; None if it is zero.

    `@gradient.register` adds the rule for an op of your own.
    """
    raise NotImplementedError


def has_gradient(op: Op) -> bool:
    return gradient.dispatch(op.__class__) is not gradient.dispatch(object)


def composite_gradient(op: Op, d: Op) -> tuple[Op, Op | None] | None:
    """The input and its gradient, if the op ends a softmax, a normalisation or a GELU.

    Op by op, their gradients would go through sums that cancel or that FP16 cannot hold.
    """
    if gelu := match_gelu(op):
        return gelu.value, gradient(gelu, d, 0)
    if softmax := match_softmax(op):
        return softmax.value, t.Mul(op, t.Sub(d, t.ReduceSum(t.Mul(d, op), softmax.axes, True)))
    if norm := match_normalization(op):
        across = t.Sub(d, t.Mul(op, t.ReduceMean(t.Mul(d, op), norm.axes, True)))
        return norm.value, (t.Mul if isinstance(norm.root, t.Rsqrt) else t.Div)(across, norm.root)
    return None


def _summed_to(d: Op, shape: t.Shape) -> Op:
    """The gradient of a value of that shape, given that of its broadcast."""
    sizes = (1,) * (len(d.shape) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(sizes) if size != d.shape[axis])
    return reshaped_to(t.ReduceSum(d, axes, True) if axes else d, shape)


def _swapped(value: Op, first: int, second: int) -> Op:
    perm = list(range(len(value.shape)))
    perm[first], perm[second] = perm[second], perm[first]
    return t.Transpose(value, tuple(perm))


@gradient.register
def _elementwise(op: t.Elementwise, d: Op, index: int) -> Op | None:
    operands = op.operands
    formula = pullback(op.formula, len(operands), index)
    if formula is None:
        return None
    available = [*operands, op, d]
    used = list(dict.fromkeys(int(step.numbers[0]) for step in formula.steps if step.kind == "arg"))
    inputs = tuple(available[at] for at in used)
    formula = Formula.of(
        *formula.apply(*(argument(used.index(at) if at in used else 0) for at in range(len(available))))
    )
    # Plain ops where they suffice, so that other passes know them.
    share = d if formula == _IDENTITY else t.Mul(*inputs) if formula == _PRODUCT else t.Fused(inputs, formula)
    return _summed_to(share, operands[index].shape)


@gradient.register
def _extremum(op: t.Maximum | t.Minimum, d: Op, index: int) -> Op:
    """The two share a tie equally."""
    own, other, gradient = map(argument, range(3))
    loses = own < other if isinstance(op, t.Maximum) else own > other
    formula = Formula.of(loses.select(0, own.equals(other).select(gradient * 0.5, gradient)))
    value, rival = op.operands[index], op.operands[1 - index]
    return _summed_to(t.Fused((value, rival, d), formula), value.shape)


@gradient.register
def _clamp(op: ClampMin | ClampMax, d: Op, index: int) -> Op:
    """A value that lies on the bound keeps all of the gradient."""
    value, bound, gradient = map(argument, range(3))
    is_outside = value < bound if isinstance(op, ClampMin) else value > bound
    formula = Formula.of(is_outside.select(gradient, 0) if index else is_outside.select(0, gradient))
    return _summed_to(t.Fused((op.a, op.b, d), formula), op.operands[index].shape)


@gradient.register
def _no_gradient(op: StopGradient | FloorDivide | t.MaxPoolArgmax, d: Op, index: int) -> None:
    return None


@gradient.register
def _surrogate_gradient(op: SurrogateGradient, d: Op, index: int) -> Op | None:
    return _summed_to(d, op.surrogate.shape) if index else None


@gradient.register
def _scaled_gradient(op: ScaledGradient, d: Op, index: int) -> Op | None:
    return None if index else _summed_to(t.Mul(d, op.slope), op.value.shape)


@gradient.register
def _unknown_gradient(op: UnknownGradient, d: Op, index: int) -> None:
    raise KohakuError(f"cannot differentiate {describe(op)}: {op.cause}")


@gradient.register
def _remainder(op: Remainder, d: Op, index: int) -> Op:
    if index == 0:
        return _summed_to(d, op.a.shape)
    if op.sign_of == "divisor":
        times: Op = FloorDivide(op.a, op.b)
    else:
        quotient = t.Div(op.a, op.b)
        fits = t.Compare(t.Abs(quotient), t.constant(2.0**52), "lt")
        times = t.Where(fits, t.Cast(t.Cast(quotient, "int64"), "float32"), quotient)
    return _summed_to(t.Mul(d, t.Neg(times)), op.b.shape)


@gradient.register
def _matmul(op: t.Matmul, d: Op, index: int) -> Op:
    if index == 0:
        return _summed_to(t.Matmul(d, _swapped(op.b, -2, -1)), op.a.shape)
    return _summed_to(t.Matmul(_swapped(op.a, -2, -1), d), op.b.shape)


@gradient.register
def _reshape(op: t.Reshape, d: Op, index: int) -> Op:
    return reshaped_to(d, op.value.shape)


@gradient.register
def _transpose(op: t.Transpose, d: Op, index: int) -> Op:
    return t.Transpose(d, tuple(map(op.perm.index, range(len(op.perm)))))


@gradient.register
def _broadcast_to(op: t.BroadcastTo, d: Op, index: int) -> Op:
    return _summed_to(d, op.value.shape)


@gradient.register
def _slice(op: t.Slice, d: Op, index: int) -> Op:
    kept = [
        range(start, start + size * step, step)
        for start, size, step in zip(op.starts, op.sizes, op.steps, strict=True)
    ]
    for axis, run in enumerate(kept):
        if run.step < 0:
            d, kept[axis] = t.Slice.along(d, axis, range(len(run))[::-1]), run[::-1]
    after = tuple(extent - 1 - run[-1] for extent, run in zip(op.value.shape, kept, strict=True))
    return t.Pad(d, tuple(run[0] for run in kept), after, tuple(run.step - 1 for run in kept))


@gradient.register
def _pad(op: t.Pad, d: Op, index: int) -> Op:
    return t.Slice(d, op.before, op.value.shape, tuple(gap + 1 for gap in op.interior))


@gradient.register
def _concat(op: t.Concat, d: Op, index: int) -> Op:
    start = sum(value.shape[op.axis] for value in op.inputs[:index])
    return t.Slice.along(d, op.axis, range(start, start + op.inputs[index].shape[op.axis]))


@gradient.register
def _gather(op: t.Gather, d: Op, index: int) -> Op:
    shape, count = op.table.shape, op.indices.tensor_type.size
    rows = reshaped_to(op.indices, resized((1,) * len(shape), op.axis, count))
    return Scatter(_filled(0, shape), rows, reshaped_to(d, resized(shape, op.axis, count)), op.axis, "add")


@gradient.register
def _gather_along(op: GatherAlong, d: Op, index: int) -> Op:
    return Scatter(_filled(0, op.value.shape), op.indices, d, op.axis, "add")


@gradient.register
def _scatter(op: Scatter, d: Op, index: int) -> Op:
    if op.combine == "mul":
        return _scattered_product(op, d, index)
    if op.combine == "replace" and index == 0:
        return Scatter(d, op.indices, _filled(0, op.updates.shape), op.axis)
    if op.combine in ("replace", "add"):
        # As in PyTorch, an update that a later one replaces has a gradient too.
        return d if index == 0 else GatherAlong(d, op.indices, op.axis)
    # Equal extremes share the gradient.
    base_wins = t.Cast(t.Compare(op.base, op, "eq"), "float32")
    update_wins = t.Cast(t.Compare(op.updates, GatherAlong(op, op.indices, op.axis), "eq"), "float32")
    share = t.Div(d, Scatter(base_wins, op.indices, update_wins, op.axis, "add"))
    return (
        t.Mul(base_wins, share) if index == 0 else t.Mul(update_wins, GatherAlong(share, op.indices, op.axis))
    )


def _scattered_product(op: Scatter, d: Op, index: int) -> Op:
    """Each factor gets the product of the others. Zeros are counted apart, since nothing divides by them."""
    if index == 0:
        return op.copy(base=d)
    is_zero = t.Cast(t.Compare(op.updates, t.constant(0), "eq"), "float32")
    factors = t.Add(op.updates, is_zero)
    zeros = GatherAlong(
        Scatter(_filled(0, op.shape), op.indices, is_zero, op.axis, "add"), op.indices, op.axis
    )
    others = t.Div(GatherAlong(t.Mul(d, op.copy(updates=factors)), op.indices, op.axis), factors)
    return t.Where(t.Compare(zeros, is_zero, "eq"), others, t.constant(0))


def _filled(number: float, shape: t.Shape) -> Op:
    return broadcast_to(t.constant(number), shape)


@gradient.register
def _reduce_sum(op: t.ReduceSum, d: Op, index: int) -> Op:
    return broadcast_to(reshaped_to(d, op.kept_shape), op.value.shape)


@gradient.register
def _reduce_mean(op: t.ReduceMean, d: Op, index: int) -> Op:
    # Scaled after the broadcast, so that the scale fuses into whatever reads it.
    return t.Mul(broadcast_to(reshaped_to(d, op.kept_shape), op.value.shape), t.constant(1 / op.count))


@gradient.register
def _reduce_max(op: t.ReduceMax, d: Op, index: int) -> Op:
    """Equal maxima share the gradient."""
    winners = t.Cast(t.Compare(op.value, reshaped_to(op, op.kept_shape), "eq"), "float32")
    return t.Mul(winners, t.Div(reshaped_to(d, op.kept_shape), t.ReduceSum(winners, op.axes, True)))


@gradient.register
def _max_pool(op: t.MaxPool, d: Op, index: int) -> Op:
    return t.MaxPoolGrad(d, t.MaxPoolArgmax(op.value, op.windows), op.windows, op.value.shape)


@gradient.register
def _max_pool_grad(op: t.MaxPoolGrad, d: Op, index: int) -> Op | None:
    """Each window takes the element of d at its winner."""
    if index == 1:
        return None
    before = tuple(window.pad[0] for window in op.windows)
    after = tuple(window.pad[1] + window.stride - 1 for window in op.windows)
    padded = t.Pad(d, before, after, (0,) * len(before))
    picked: Op = t.constant(0)
    for number, tap in enumerate(np.ndindex(*(window.size for window in op.windows))):
        starts = tuple(at * window.dilation for at, window in zip(tap, op.windows, strict=True))
        met = t.Slice(padded, starts, op.d.shape, tuple(window.stride for window in op.windows))
        picked = t.Where(t.Compare(op.winners, t.constant(number), "eq"), met, picked)
    return picked


@gradient.register
def _avg_pool(op: t.AvgPool, d: Op, index: int) -> Op:
    return t.AvgPoolGrad(d, op.windows, op.count_pad, op.value.shape)


@gradient.register
def _avg_pool_grad(op: t.AvgPoolGrad, d: Op, index: int) -> Op:
    return t.AvgPool(d, op.windows, op.count_pad)
