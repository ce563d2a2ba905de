"""Element types that the IR holds in wider ones: what may be done with them, and how integers wrap."""

from typing import Any

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.frontends.onnx.registry import INTEGER_RANGES, WIDENED_DTYPES, OnnxBuilder
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

_UINT32 = 12
# These are right as they stand, because they make no new numbers of the type.
_EXACT = {
    *("Cast", "CastLike", "Clip", "Concat", "Dropout", "Equal", "Expand", "Flatten", "Gather", "Greater"),
    *("Identity", "Less", "LessOrEqual", "Max", "Min", "Pad", "Reshape", "Shape", "Size", "Slice", "Split"),
    *("GreaterOrEqual", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"),
}
_WRAPPING = {"Add", "Sub", "Mul", "Div", "Mod"}


def narrow_result(node: Any, narrow: dict[str, int]) -> int | None:
    """The narrow element type of a node's results, given those of the values so far; None for a plain one."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if node.domain or node.op_type in (
        "Shape",
        "Size",
        "Equal",
        "Less",
        "Greater",
        "LessOrEqual",
        "GreaterOrEqual",
    ):
        return None
    if node.op_type == "Cast":
        return attributes["to"].i if attributes["to"].i in WIDENED_DTYPES else None
    for name in node.input[1:] if node.op_type == "CastLike" else node.input:
        if name in narrow:
            # The product of two 32-bit integers is beyond what the remainder that wraps it can take.
            wraps = narrow[name] in INTEGER_RANGES and (node.op_type, narrow[name]) != ("Mul", _UINT32)
            if node.op_type == "CastLike" and not wraps:
                raise KohakuError(f"a cast to the element type of {name!r} is not supported")
            if node.op_type not in _EXACT and not (wraps and node.op_type in _WRAPPING):
                raise KohakuError(
                    f"arithmetic on the element type of {name!r} is not supported; cast it first"
                )
            return narrow[name]
    return next((a.t.data_type for a in attributes.values() if a.t.data_type in WIDENED_DTYPES), None)


def wrapped(b: OnnxBuilder, node: Any, value: Op, element_type: int) -> Op:
    """A node's result, brought into the range of its narrow integer type if it can have left it."""
    if element_type not in INTEGER_RANGES or node.op_type not in (*_WRAPPING, "Cast", "CastLike"):
        return value
    span = INTEGER_RANGES[element_type]
    return b.cast(
        b.add(b.remainder(b.sub(b.cast(value, "int64"), span.start), len(span)), span.start), dtype_of(value)
    )
