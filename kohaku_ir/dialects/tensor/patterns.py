"""Finds the softmaxes, normalisations and GELUs that tensor ops spell out."""

from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects.tensor.base import Shape, dtype_of
from kohaku_ir.dialects.tensor.editing import is_pinned
from kohaku_ir.dialects.tensor.elementwise import Add, Div, Erf, Exp, Gelu, Mul, Rsqrt, Sqrt, Sub, Tanh
from kohaku_ir.dialects.tensor.known import scalar_of
from kohaku_ir.dialects.tensor.reduction import ReduceMax, ReduceMean, ReduceSum, Reduction
from kohaku_ir.ir.op import Op

# Only smooth ops are followed, and few, so that agreement at these points is agreement everywhere.
_PROBES = np.concatenate([np.linspace(-6, 6, 49), [-1e4, -100, 100, 1e4]])
_MOST_OPS = 16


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


def match_gelu(op: Op) -> Gelu | None:
    """A new op that equals this one, if it ends a GELU of either form, with its factors in any order."""
    if not isinstance(op, Mul) or dtype_of(op) != "float32":
        return None
    inner = [factor for value in op.operands if isinstance(value, Mul) for factor in value.operands]
    for x in (*op.operands, *inner):
        values = _probe(op, x) if x.type == op.type else None
        if values is not None:
            for gelu in (Gelu(x, "none"), Gelu(x, "tanh")):
                if np.allclose(values, gelu.formula.evaluate(_PROBES)[0], 1e-6, 1e-6):
                    return gelu
    return None


def _probe(root: Op, x: Op) -> np.ndarray | None:
    """The root's values at the probes, if it is a small smooth function of x alone, with erf or tanh."""
    values: dict[Op, np.ndarray] = {x: _PROBES}
    stack, visits = [root], 0
    while stack and visits < 2 * _MOST_OPS:
        op, visits = stack[-1], visits + 1
        number = scalar_of(op)
        if number is not None:
            values[stack.pop()] = np.array(number)
        elif not isinstance(op, Add | Mul | Div | Erf | Tanh) or (op is not root and is_pinned(op)):
            return None
        elif missing := [value for value in op.operands if value not in values]:
            stack.append(missing[0])
            visits -= scalar_of(missing[0]) is not None
        else:
            values[stack.pop()] = op.formula.evaluate(*(values[value] for value in op.operands))[0]
    return values.get(root) if any(isinstance(op, Erf | Tanh) for op in values) else None
