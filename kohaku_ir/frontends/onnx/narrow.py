"""Element types that the IR holds in wider ones: which values have them, and what may be done with them."""

from collections.abc import Callable, Sequence
from typing import Any

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.formula import Term
from kohaku_ir.frontends.onnx.building import OnnxBuilder, Typed
from kohaku_ir.frontends.onnx.element_types import (
    DTYPES,
    FLOAT_FORMATS,
    INTEGER_RANGES,
    WIDENED_DTYPES,
    FloatFormat,
)
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

# These make no new numbers of the type.
_MOVING = {
    *("Clip", "Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GatherElements"),
    *("GatherND", "Identity", "Max", "MaxPool", "Min", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape"),
    *("Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu"),
    *("Unsqueeze", "Upsample", "Where"),
}
_EXACT = {
    *_MOVING,
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Compress", "ConcatFromSequence", "Constant"),
    *("ConstantOfShape", "Mod", "OneHot", "ReverseSequence", "SequenceAt", "TensorScatter"),
}
_POSITIONS = ("ArgMax", "ArgMin", "SequenceLength", "Shape", "Size")
# The input whose type the result has, where that is not the first.
_TYPED_LIKE = {"OneHot": 2, "SequenceInsert": 1, "Where": 1}


def converted(b: OnnxBuilder, node: Any, convert: Callable[..., Any], inputs: Sequence[Typed]) -> list[Typed]:
    """The results of `convert(*inputs)`, with their types."""
    narrow, values = _narrow_result(node, inputs), [each.value for each in inputs]
    # Quantised values stay floats while they are only moved and compared.
    data = range(len(values)) if node.op_type in ("Concat", "Max", "Min", "Where") else [0]
    floats = {at: b.floats[values[at]] for at in data if inputs[at:] and values[at] in b.floats}
    is_moved = bool(floats) and narrow in INTEGER_RANGES and node.op_type in _MOVING
    if is_moved or (node.op_type in _POSITIONS and not node.domain):
        values = [floats.get(at, value) for at, value in enumerate(values)]
    results = convert(*values)
    typed = []
    for at, result in enumerate(results if type(results) in (list, tuple) else [results]):
        if isinstance(result, Typed):
            typed.append(result)
        elif narrow is None or (at and node.op_type != "Split"):
            typed.append(Typed(result))
        elif not isinstance(result, Op):
            typed.append(Typed(result, narrow))
        elif is_moved and dtype_of(result) == "float32":
            whole = b.trunc(result) if node.op_type in ("Resize", "Upsample") else result
            typed.append(Typed(b.integers(whole, INTEGER_RANGES[narrow]), narrow))
        elif dtype_of(result) == WIDENED_DTYPES[narrow]:
            typed.append(Typed(_in_range(b, node, result, narrow), narrow))
        else:
            typed.append(Typed(result))
    return typed


def _narrow_result(node: Any, inputs: Sequence[Typed]) -> int | None:
    if node.domain or node.op_type in _POSITIONS:
        return None
    if node.op_type in ("Constant", "ConstantOfShape"):
        return next((a.t.data_type for a in node.attribute if a.t.data_type in WIDENED_DTYPES), None)
    return next((each.narrow for each in inputs[_TYPED_LIKE.get(node.op_type, 0) :]), None)


def _in_range(b: OnnxBuilder, node: Any, value: Op, narrow: int) -> Op:
    if node.op_type in _EXACT:
        return value
    if narrow in INTEGER_RANGES:
        return b.wrapped(value, INTEGER_RANGES[narrow])
    raise KohakuError(f"arithmetic on the element type of {node.input[0]!r} is not supported; cast it first")


def cast_to(b: OnnxBuilder, x: Op, element_type: int, saturate: bool = True) -> Typed:
    if element_type in DTYPES:
        return Typed(b.cast(x, DTYPES[element_type]))
    if element_type in INTEGER_RANGES:
        integers = b.cast(x, WIDENED_DTYPES[element_type])
        return Typed(b.wrapped(integers, INTEGER_RANGES[element_type]), element_type)
    if element_type in FLOAT_FORMATS:
        form = FLOAT_FORMATS[element_type]
        return Typed(b.elementwise(lambda x: _rounded(x, form, saturate), x), element_type)
    raise KohakuError(f"a cast to element type {element_type} is not supported")


def _rounded(x: Term, form: FloatFormat, saturate: bool) -> Term:
    limit = form.greatest if saturate else 2 * form.greatest
    x = x.max(-limit).min(limit)
    # Next to a power of two the logarithm may fall on either side, but both steps then round alike.
    step = (abs(x).max(2.0**form.least_exponent).log2().floor() - form.fraction_bits).exp2()
    rounded = (x / step).round() * step
    if saturate:
        return rounded
    return (abs(rounded) > form.greatest).select((x > 0).select(form.overflow, -form.overflow), rounded)
