"""Finds the softmaxes and normalisations that tensor ops spell out."""

from typing import NamedTuple

from kohaku_ir.dialects.tensor.base import Shape
from kohaku_ir.dialects.tensor.elementwise import Add, Div, Exp, Mul, Rsqrt, Sqrt, Sub
from kohaku_ir.dialects.tensor.known import scalar_of
from kohaku_ir.dialects.tensor.reduction import ReduceMax, ReduceMean, ReduceSum, Reduction
from kohaku_ir.ir.op import Op


class Softmax(NamedTuple):
    value: Op
    axes: Shape


class Normalization(NamedTuple):
    """value / sqrt(mean(value * value) + epsilon): RMSNorm, and LayerNorm once the value is centred."""

    value: Op
    axes: Shape
    root: Sqrt | Rsqrt


def _reduces(op: Op, kind: type[Reduction], value: Op) -> Shape | None:
    """The axes, if the op is that reduction of the value and keeps its dimensions."""
    return op.axes if isinstance(op, kind) and op.value is value and op.keepdims else None


def match_softmax(op: Op) -> Softmax | None:
    if not (isinstance(op, Div) and isinstance(op.a, Exp)):
        return None
    axes, shifted = _reduces(op.b, ReduceSum, op.a), op.a.value
    if axes is None:
        return None
    if isinstance(shifted, Sub) and _reduces(shifted.b, ReduceMax, shifted.a) == axes:
        return Softmax(shifted.a, axes)
    return Softmax(shifted, axes)


def match_normalization(op: Op) -> Normalization | None:
    if not isinstance(op, Mul | Div):
        return None
    value, root = (op.b, op.a) if isinstance(op, Mul) and isinstance(op.a, Rsqrt) else (op.a, op.b)
    if not isinstance(root, Sqrt | Rsqrt) or isinstance(root, Sqrt) != isinstance(op, Div):
        return None
    mean = root.value
    if isinstance(mean, Add) and scalar_of(mean.b) is not None:
        mean = mean.a
    if not (isinstance(mean, ReduceMean) and mean.keepdims and op.shape == value.shape):
        return None
    is_square = isinstance(mean.value, Mul) and mean.value.a is value and mean.value.b is value
    return Normalization(value, mean.axes, root) if is_square else None
