"""ONNX's elementwise ops and reductions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.formula import Term
from kohaku_ir.frontends.builder.core import Operand, axis_of
from kohaku_ir.frontends.onnx.building import OnnxBuilder, Typed
from kohaku_ir.frontends.onnx.element_types import INTEGER_RANGES, PLAIN_TYPES, UINT64
from kohaku_ir.frontends.onnx.narrow import cast_to
from kohaku_ir.frontends.onnx.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError, unknown

B = OnnxBuilder


def _hard_sigmoid(x: Term, alpha: float, beta: float) -> Term:
    return (x * alpha + beta).max(0).min(1)


def _sign(b: B, x: Op) -> Op:
    if dtype_of(x) != "float32":
        return b.clamp(x, -1, 1)
    # What is left is zero or NaN, and stays so.
    return b.detach(b.elementwise(lambda x: (x > 0).select(1, (x < 0).select(-1, x)), x))


def _power(b: B, x: Op, y: Op) -> Op:
    if dtype_of(x) == "float32" or dtype_of(y) != "float32":
        return b.cast(b.pow(x, y), dtype_of(x))
    whole = b.cast(y, "int64")
    return b.cast(b.where(b.eq(whole, y), b.pow(x, whole), b.cast(b.pow(x, y), "int64")), dtype_of(x))


def _multiply(b: B, x: Op, y: Op) -> Op:
    for sums, scale in ((x, y), (y, x)):
        if sums in b.rescalings:
            return b.rescalings[sums](scale)
    return b.mul(x, y)


_SIMPLE: dict[str, Callable[..., Op]] = {
    "Abs": B.abs,
    "Add": B.add,
    "And": B.logical_and,
    "BitwiseAnd": lambda b, x, y: b.bitwise(x, y, "and"),
    "BitwiseNot": lambda b, x: b.sub(-1, x),
    "BitwiseOr": lambda b, x, y: b.bitwise(x, y, "or"),
    "BitwiseXor": lambda b, x, y: b.bitwise(x, y, "xor"),
    "Celu": lambda b, x, *, alpha=1.0: b.mul(b.elu(b.div(x, alpha)), alpha),
    "Clip": B.clamp,
    "Div": lambda b, x, y: b.div(x, y) if dtype_of(x) == "float32" else b.trunc_divide(x, y),
    "Elu": B.elu,
    "Equal": B.eq,
    "Erf": B.erf,
    "Exp": B.exp,
    "Gelu": B.gelu,
    "Greater": B.gt,
    "GreaterOrEqual": B.ge,
    "HardSigmoid": lambda b, x, *, alpha=0.2, beta=0.5: b.elementwise(
        lambda x: _hard_sigmoid(x, alpha, beta), x
    ),
    "HardSwish": lambda b, x: b.elementwise(lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5), x),
    "IsNaN": B.is_nan,
    "LeakyRelu": lambda b, x, *, alpha=0.01: b.leaky_relu(x, alpha),
    "Less": B.lt,
    "LessOrEqual": B.le,
    "Log": B.log,
    "Max": lambda b, *xs: functools.reduce(b.maximum, xs),
    "Mean": lambda b, *xs: b.div(functools.reduce(b.add, xs), len(xs)),
    "Min": lambda b, *xs: functools.reduce(b.minimum, xs),
    "Mish": lambda b, x: b.mul(x, b.tanh(b.softplus(x))),
    "Mod": lambda b, x, y, *, fmod=0: b.fmod(x, y) if fmod else b.remainder(x, y),
    "Mul": _multiply,
    "Neg": B.neg,
    "Not": B.logical_not,
    "Or": B.logical_or,
    "PRelu": lambda b, x, slope: b.where(b.gt(x, 0), x, b.mul(x, slope)),
    "Pow": _power,
    "Reciprocal": lambda b, x: b.div(1, x),
    "Relu": B.relu,
    "Selu": lambda b, x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: b.mul(b.elu(x, alpha), gamma),
    "Sigmoid": B.sigmoid,
    "Sign": _sign,
    "Softplus": B.softplus,
    "Softsign": lambda b, x: b.elementwise(lambda x: x / (abs(x) + 1), x),
    "Sqrt": B.sqrt,
    "Sub": B.sub,
    "Sum": lambda b, *xs: functools.reduce(b.add, xs),
    "Swish": lambda b, x, *, alpha=1.0: b.mul(x, b.sigmoid(b.mul(x, alpha))),
    "Tanh": B.tanh,
    "ThresholdedRelu": lambda b, x, *, alpha=1.0: b.where(b.gt(x, alpha), x, 0),
    "Where": B.where,
    "Xor": B.ne,
}
_SAME_NAMES = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Expm1 Floor Log1p Round Sin Sinh Tan"
_SIMPLE |= {name: getattr(B, name.lower()) for name in _SAME_NAMES.split()}
for _name, _convert in _SIMPLE.items():
    register_converter(_name)(_convert)


# round_mode concerns a type that no cast may give.
@register_converter("Cast")
def _cast(b: B, x: Op, *, to: int, saturate: int = 1, round_mode: str = "up") -> Typed:
    return Typed(x, to) if to == b.narrow_types[0] else cast_to(b, x, to, bool(saturate))


@register_converter("CastLike")
def _cast_like(b: B, x: Op, like: Op, *, saturate: int = 1, round_mode: str = "up") -> Typed:
    return cast_to(b, x, b.narrow_types[1] or PLAIN_TYPES[dtype_of(like)], bool(saturate))


@register_converter("BitShift")
def _bit_shift(b: B, x: Op, amounts: Op, *, direction: str) -> Op | Typed:
    if direction not in ("LEFT", "RIGHT"):
        raise unknown("direction", direction, ("LEFT", "RIGHT"))
    narrow = b.narrow_types[0]
    if narrow == UINT64 and direction == "LEFT":
        raise KohakuError("a left shift of uint64 is not supported")
    bits = (
        len(INTEGER_RANGES[narrow]).bit_length() - 1
        if narrow in INTEGER_RANGES
        else np.iinfo(dtype_of(x)).bits
    )
    amounts = b.cast(b.where(b.lt(amounts, 0), bits, b.minimum(amounts, bits)), "int64")
    # In two halves, since int64 does not hold 2**63.
    half, shifted = b.floor_divide(amounts, 2), b.cast(x, "int64")
    for part in (half, b.sub(amounts, half)):
        shifted = (b.mul if direction == "LEFT" else b.floor_divide)(shifted, b.pow(2, part))
    return (
        Typed(b.cast(shifted, dtype_of(x)), narrow) if direction == "RIGHT" else b.cast(shifted, dtype_of(x))
    )


def _running(accumulate: Callable[..., Op], neutral: int) -> Callable[..., Op]:
    def convert(b: B, x: Op, axis: Op, *, exclusive: int = 0, reverse: int = 0) -> Op:
        (dim,), step = b.known_ints(axis, "the axis"), -1 if reverse else 1
        ordered = b.slice(x, dim, step=step)
        if exclusive:
            later_axes = len(x.shape) - 1 - axis_of(dim, len(x.shape))
            ordered = b.pad(ordered, (0, 0) * later_axes + (1, -1), value=neutral)
        return b.cast(b.slice(accumulate(b, ordered, dim), dim, step=step), dtype_of(x))

    return convert


register_converter("CumSum")(_running(B.cumsum, 0))
register_converter("CumProd")(_running(B.cumprod, 1))


def _log_sum_exp(b: B, x: Op, *how: Any) -> Op:
    peak = b.detach(b.clamp(b.amax(x, how[0], True), -3e38, 3e38))
    total = b.log(b.sum(b.exp(b.sub(x, peak)), *how))
    return b.add(total, b.reshape(peak, total.shape))


def _reduction(reduce: Callable[..., Op]) -> Callable[..., Op]:
    def convert(b: B, x: Op, axes: Operand = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Op:
        dims = () if axes is None else b.known_ints(axes, "the axes")
        return b.cast(
            reduce(b, x, dims if dims or noop_with_empty_axes else None, bool(keepdims)), dtype_of(x)
        )

    return convert


def _mean(b: B, x: Op, *how: Any) -> Op:
    if dtype_of(x) == "float32":
        return b.mean(x, *how)
    total = b.sum(x, *how)
    return b.trunc_divide(total, x.tensor_type.size // max(total.tensor_type.size, 1))


_REDUCTIONS: dict[str, Callable[..., Op]] = {
    "ReduceL1": lambda b, x, *how: b.sum(b.abs(x), *how),
    "ReduceL2": lambda b, x, *how: b.root_of_sum(b.cast(b.sum(b.mul(x, x), *how), float), 0.5),
    "ReduceLogSum": lambda b, x, *how: b.log(b.sum(x, *how)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": B.amax,
    "ReduceMean": _mean,
    "ReduceMin": B.amin,
    "ReduceProd": B.prod,
    "ReduceSum": B.sum,
    "ReduceSumSquare": lambda b, x, *how: b.sum(b.mul(x, x), *how),
}
for _name, _convert in _REDUCTIONS.items():
    register_converter(_name)(_reduction(_convert))


def _softmax(apply: Callable[..., Op]) -> Callable[..., Op]:
    def convert(b: B, x: Op, *, axis: int | None = None) -> Op:
        if b.opset >= 13:
            return apply(b, x, -1 if axis is None else axis)
        # Older opsets take all the axes from that one on as one.
        return apply(b, x, range(axis_of(1 if axis is None else axis, len(x.shape)), len(x.shape)))

    return convert


register_converter("Softmax")(_softmax(B.softmax))
register_converter("LogSoftmax")(_softmax(B.log_softmax))


@register_converter("Hardmax")
def _hardmax(b: B, x: Op, *, axis: int | None = None) -> Op:
    at = axis_of((-1 if b.opset >= 13 else 1) if axis is None else axis, len(x.shape))
    rows = x if b.opset >= 13 else b.flatten(x, at)
    positions = np.arange(rows.shape[at]).reshape(-1, *(1,) * (len(rows.shape) - 1 - at))
    return b.reshape(b.cast(b.eq(b.argmax(rows, at, True), positions), float), x.shape)


@register_converter("IsInf")
def _is_inf(b: B, x: Op, *, detect_negative: int = 1, detect_positive: int = 1) -> Op:
    low, high = (
        b.logical_and(b.eq(x, -math.inf), detect_negative),
        b.logical_and(b.eq(x, math.inf), detect_positive),
    )
    return b.logical_or(low, high)
