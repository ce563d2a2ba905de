"""Quantised ONNX: the QDQ, operator and dynamic forms.

The machine has no integers. So a quantised value is computed as whole floats, and a quantised op is its plain
op between a dequantisation and a quantisation.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor.known import scalar_of
from kohaku_ir.frontends.builder.core import Operand, axis_of
from kohaku_ir.frontends.onnx import layers
from kohaku_ir.frontends.onnx.building import OnnxBuilder as B
from kohaku_ir.frontends.onnx.building import Typed
from kohaku_ir.frontends.onnx.element_types import FLOAT_FORMATS, INTEGER_RANGES, UINT8
from kohaku_ir.frontends.onnx.narrow import cast_to
from kohaku_ir.frontends.onnx.recurrent import lstm
from kohaku_ir.frontends.onnx.registry import ONNXRUNTIME, register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

# float32 holds any sum of this many products of two differences of bytes.
_EXACT_TERMS = 256


def _spread(b: B, parameter: Op | None, x: Op, axis: int, block_size: int = 0) -> Op | None:
    """A scale or a zero point in a shape that broadcasts to x."""
    if parameter is None or parameter.tensor_type.size == 1:
        return parameter and b.reshape(parameter, ())
    at = axis_of(axis, len(x.shape))
    if block_size:
        return b.index_select(parameter, at, np.arange(x.shape[at]) // block_size)
    if len(parameter.shape) > 1:
        return parameter
    return b.reshape(parameter, (x.shape[at], *(1,) * (len(x.shape) - 1 - at)))


def _centred(b: B, x: Op, zero: Op | None) -> Op:
    floats = b.cast(x, float)
    return floats if zero is None or scalar_of(zero) == 0 else b.sub(floats, b.cast(zero, float))


def _real(b: B, x: Op, scale: Op, zero: Op | None = None, axis: int = 1, block_size: int = 0) -> Op:
    """What quantised values stand for."""
    if isinstance(x, tensor.Gather) and isinstance(x.table, tensor.Constant) and scalar_of(scale) is not None:
        # An embedding's table is dequantised, or else the host would have to look up its integers.
        return b.index_select(_real(b, x.table, scale, zero), x.axis, x.indices)
    factor, origin = (_spread(b, each, x, axis, block_size) for each in (scale, zero))
    return b.mul(_centred(b, x, origin), factor)


def _quantised(
    b: B, x: Op, scale: Operand, zero: Op | None, element_type: int | None, saturate: bool = True
) -> Typed:
    steps, element_type = b.div(x, scale), element_type or UINT8
    origin = None if zero is None or scalar_of(zero) == 0 else b.cast(zero, float)
    if element_type in FLOAT_FORMATS:
        return cast_to(b, steps if origin is None else b.add(steps, origin), element_type, saturate)
    if element_type not in INTEGER_RANGES or len(span := INTEGER_RANGES[element_type]) > 1 << 16:
        raise KohakuError(f"quantising to element type {element_type} is not supported")
    levels = b.round(steps) if origin is None else b.add(b.round(steps), origin)
    return Typed(b.integers(b.clamp(levels, span[0], span[-1]), span), element_type)


# `precision` and the `output_dtype` of DequantizeLinear choose among floats, which are all float32 here.
@register_converter("QuantizeLinear")
@register_converter("QuantizeLinear", domain=ONNXRUNTIME)
def _quantize(
    b: B,
    x: Op,
    scale: Op,
    zero: Op | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Typed:
    element_type = output_dtype if zero is None else b.narrow_types[2] or -1
    factor, origin = (_spread(b, each, x, axis, block_size) for each in (scale, zero))
    return _quantised(b, x, factor, origin, element_type, bool(saturate))


@register_converter("DequantizeLinear")
@register_converter("DequantizeLinear", domain=ONNXRUNTIME)
def _dequantize(
    b: B,
    x: Op,
    scale: Op,
    zero: Op | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Typed:
    return Typed(_real(b, x, scale, zero, axis, block_size))


@register_converter("DynamicQuantizeLinear")
def _dynamic_quantize(b: B, x: Op) -> list[Any]:
    below, above = b.relu(b.amax(b.neg(x))), b.relu(b.amax(x))
    width = b.add(below, above)
    scale = b.where(b.eq(width, 0), 1, b.div(width, 255))
    zero = b.integers(b.round(b.clamp(b.div(below, scale), 0, 255)), INTEGER_RANGES[UINT8])
    return [_quantised(b, x, scale, zero, UINT8), scale, Typed(zero, UINT8)]


def _integer_contraction(
    b: B, contract: Callable[[Op, Op], Op], x: Op, w: Op, channel_axis: int, exact: Op
) -> Typed:
    """Whole sums, which a dynamic model at once casts and scales. FP16 holds only the scaled ones."""
    floats = contract(x, w)

    def rescaled(scale: Op) -> Op:
        factors, product = [x, w], floats
        remaining = []
        for factor in scale.operands if isinstance(scale, tensor.Mul) else [scale]:
            sizes = (1,) * (len(floats.shape) - len(factor.shape)) + factor.shape
            if len(sizes) > len(floats.shape) or not sizes:
                remaining.append(factor)
            elif math.prod(sizes) == 1:
                # The scale of weights is a constant, and that of an activation is not.
                side = int(isinstance(factor, tensor.Constant) or factors[0] is not x)
                factors[side] = b.mul(factors[side], b.reshape(factor, ()))
            elif math.prod(sizes) == sizes[channel_axis] and len(w.shape) > 1:
                by_channel = _spread(b, b.flatten(factor), w, -1 if channel_axis == -1 else 0)
                factors[1] = b.mul(factors[1], by_channel)
            else:
                remaining.append(factor)
        return functools.reduce(b.mul, remaining, product if factors == [x, w] else contract(*factors))

    b.floats[exact], b.rescalings[floats] = floats, rescaled
    return Typed(exact)


@register_converter("MatMulInteger")
def _matmul_integer(b: B, x: Op, w: Op, x_zero: Op | None = None, w_zero: Op | None = None) -> Typed:
    x, w = _centred(b, x, _spread(b, x_zero, x, -2)), _centred(b, w, _spread(b, w_zero, w, -1))
    parts = zip(b.split(x, _EXACT_TERMS, -1), b.split(w, _EXACT_TERMS, max(len(w.shape) - 2, 0)), strict=True)
    exact = functools.reduce(b.add, [b.cast(b.matmul(*pair), "int32") for pair in parts])
    return _integer_contraction(b, b.matmul, x, w, -1, exact)


@register_converter("ConvInteger")
def _conv_integer(
    b: B, x: Op, w: Op, x_zero: Op | None = None, w_zero: Op | None = None, **geometry: Any
) -> Typed:
    x, w = _centred(b, x, _spread(b, x_zero, x, 1)), _centred(b, w, _spread(b, w_zero, w, 0))
    convolve: Callable[[Op, Op], Op] = functools.partial(layers.conv, b, **geometry)
    grouped = b.reshape(x, (x.shape[0], geometry.get("group", 1), w.shape[1], *x.shape[2:]))
    width = max(_EXACT_TERMS // math.prod(w.shape[2:]), 1)
    parts = zip(b.split(grouped, width, 2), b.split(w, width, 1), strict=True)
    sums = [b.cast(convolve(b.flatten(images, 1, 2), kernel), "int32") for images, kernel in parts]
    return _integer_contraction(b, convolve, x, w, 1, functools.reduce(b.add, sums))


def _result(b: B, y: Op, scale: Op, zero: Op | None, zero_at: int, like: int = 0) -> Typed:
    """Quantised to the type of the zero point, which is that input, or else to that of another input."""
    factor, origin = (_spread(b, each, y, -2) for each in (scale, zero))
    return _quantised(b, y, factor, origin, b.narrow_types[like if zero is None else zero_at])


def _real_bias(b: B, bias: Op | None, x_scale: Op, w_scale: Op) -> Op | None:
    return bias and b.mul(b.cast(bias, float), b.mul(b.reshape(x_scale, ()), w_scale))


@register_converter("QLinearMatMul")
def _matmul(
    b: B, x: Op, x_scale: Op, x_zero: Op, w: Op, w_scale: Op, w_zero: Op, scale: Op, zero: Op
) -> Typed:
    y = b.matmul(_real(b, x, x_scale, x_zero, -2), _real(b, w, w_scale, w_zero, -1))
    return _result(b, y, scale, zero, 7)


@register_converter("QLinearConv")
def _conv(
    b: B,
    x: Op,
    x_scale: Op,
    x_zero: Op,
    w: Op,
    w_scale: Op,
    w_zero: Op,
    scale: Op,
    zero: Op,
    bias: Op | None = None,
    **geometry: Any,
) -> Typed:
    factors = _real(b, x, x_scale, x_zero), _real(b, w, w_scale, w_zero, 0)
    return _result(
        b, layers.conv(b, *factors, _real_bias(b, bias, x_scale, w_scale), **geometry), scale, zero, 7
    )


@register_converter("QGemm", domain=ONNXRUNTIME)
def _gemm(
    b: B,
    x: Op,
    x_scale: Op,
    x_zero: Op,
    w: Op,
    w_scale: Op,
    w_zero: Op,
    bias: Op | None = None,
    scale: Op | None = None,
    zero: Op | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Op | Typed:
    factors = _real(b, x, x_scale, x_zero), _real(b, w, w_scale, w_zero, 0 if transB else 1)
    offset = _real_bias(b, bias, x_scale, w_scale)
    y = layers.gemm(b, *factors, offset, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if scale is None else _result(b, y, scale, zero, 8)


def _of_one(function: Callable[..., Op]) -> Callable[..., Typed]:
    def convert(
        b: B, x: Op, x_scale: Op, x_zero: Op, scale: Op, zero: Op | None = None, **attributes: Any
    ) -> Typed:
        return _result(b, function(b, _real(b, x, x_scale, x_zero), **attributes), scale, zero, 4)

    return convert


def _of_two(function: Callable[..., Op]) -> Callable[..., Typed]:
    def convert(
        b: B,
        x: Op,
        x_scale: Op,
        x_zero: Op,
        y: Op,
        y_scale: Op,
        y_zero: Op,
        scale: Op,
        zero: Op | None = None,
    ) -> Typed:
        return _result(
            b, function(b, _real(b, x, x_scale, x_zero), _real(b, y, y_scale, y_zero)), scale, zero, 7
        )

    return convert


def _by_channel_first(pool: Callable[..., Op]) -> Callable[..., Op]:
    def apply(b: B, x: Op, *, channels_last: int = 0, **attributes: Any) -> Op:
        if not channels_last:
            return pool(b, x, **attributes)
        last = len(x.shape) - 1
        y = pool(b, b.permute(x, (0, last, *range(1, last))), **attributes)
        return b.permute(y, (0, *range(2, last + 1), 1))

    return apply


def _softmax(b: B, x: Op, *, opset: int, axis: int | None = None) -> Op:
    at = axis_of((-1 if opset >= 13 else 1) if axis is None else axis, len(x.shape))
    return b.softmax(x, at if opset >= 13 else range(at, len(x.shape)))


_OPERATORS = {
    "QLinearAdd": _of_two(B.add),
    "QLinearAveragePool": _of_one(_by_channel_first(layers.average_pool)),
    "QLinearGlobalAveragePool": _of_one(
        _by_channel_first(lambda b, x: b.mean(x, range(2, len(x.shape)), True))
    ),
    "QLinearLeakyRelu": _of_one(lambda b, x, *, alpha=0.01: b.leaky_relu(x, alpha)),
    "QLinearMul": _of_two(B.mul),
    "QLinearSigmoid": _of_one(B.sigmoid),
    "QLinearSoftmax": _of_one(_softmax),
}
for _name, _convert in _OPERATORS.items():
    register_converter(_name, domain=ONNXRUNTIME)(_convert)


def _all_real(b: B, triples: tuple[Op, ...]) -> list[Op]:
    return [_real(b, *each) for each in zip(triples[::3], triples[1::3], triples[2::3], strict=True)]


@register_converter("QLinearConcat", domain=ONNXRUNTIME)
def _concat(b: B, scale: Op, zero: Op, *triples: Op, axis: int) -> Typed:
    return _result(b, b.cat(_all_real(b, triples), axis), scale, zero, 1, 2)


@register_converter("QLinearWhere", domain=ONNXRUNTIME)
def _where(b: B, condition: Op, *inputs: Op) -> Typed:
    return _result(b, b.where(condition, *_all_real(b, inputs[:6])), inputs[6], inputs[7], 8, 1)


def _dynamically_rounded(b: B, x: Op) -> Op:
    (levels, _), scale, (zero, _) = _dynamic_quantize(b, x)
    return _real(b, levels, scale, zero)


@register_converter("MatMulIntegerToFloat", domain=ONNXRUNTIME)
def _matmul_to_float(
    b: B,
    x: Op,
    w: Op,
    x_scale: Op,
    w_scale: Op,
    x_zero: Op | None = None,
    w_zero: Op | None = None,
    bias: Op | None = None,
) -> Op:
    y = b.matmul(_real(b, x, x_scale, x_zero, -1), _real(b, w, w_scale, w_zero, -1))
    return y if bias is None else b.add(y, bias)


@register_converter("DynamicQuantizeMatMul", domain=ONNXRUNTIME)
def _dynamic_matmul(b: B, x: Op, w: Op, w_scale: Op, w_zero: Op | None = None, bias: Op | None = None) -> Op:
    y = b.matmul(_dynamically_rounded(b, x), _real(b, w, w_scale, w_zero, -1))
    return y if bias is None else b.add(y, bias)


# accuracy_level allows a runtime to round the input, which no target needs.
@register_converter("MatMulNBits", domain=ONNXRUNTIME)
def _matmul_of_packed_weights(
    b: B,
    x: Op,
    w: Op,
    scales: Op,
    zeros: Op | None = None,
    groups: Op | None = None,
    bias: Op | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Op:
    if bits not in (2, 4, 8) or groups is not None:
        raise KohakuError("only weights of 2, 4 or 8 bits in consecutive blocks are supported")

    def unpacked(packed: Op) -> np.ndarray:
        """A row for each output. The first of a byte's numbers is in its low bits."""
        octets = b.known(packed, "packed weights").astype(np.uint8).reshape(N, -1, 1)
        return (octets >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1).reshape(N, -1)

    if zeros is None:
        zeros = b.constant(1 << bits - 1)
    else:
        zeros = (
            b.reshape(zeros, (N, -1)) if tensor.dtype_of(zeros) == "float32" else b.constant(unpacked(zeros))
        )
    levels = b.constant(unpacked(w)[:, :K], float)
    return b.linear(x, _real(b, levels, b.reshape(scales, (N, -1)), zeros, 1, block_size), bias)


@register_converter("DynamicQuantizeLSTM", domain=ONNXRUNTIME)
def _dynamic_lstm(b: B, x: Op, w: Op, r: Op, *inputs: Op, **attributes: Any) -> list[Op]:
    *plain, w_scale, w_zero, r_scale, r_zero = inputs

    def weights(*operands: Op) -> Op:
        levels, scale, zero = operands[0], *(b.reshape(each, (w.shape[0], 1, -1)) for each in operands[1:])
        return b.transpose(_real(b, levels, scale, zero), 1, 2)

    def recur(h: Op, matrix: Op) -> Op:
        return b.matmul(_dynamically_rounded(b, h), matrix)

    operands = _dynamically_rounded(b, x), weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return lstm(b, recur, *operands, *plain, **attributes)
