"""Element types that the IR holds in wider ones: which values have them, and what may be done with them."""

from typing import Any

from kohaku_ir.frontends.onnx.registry import INTEGER_RANGES, WIDENED_DTYPES, OnnxBuilder
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

# These make no new numbers of the type.
_EXACT = {
    *("Clip", "Concat", "Constant", "ConstantOfShape", "DepthToSpace", "Dropout", "Expand", "Flatten"),
    *("Gather", "GatherElements", "GatherND", "Identity", "Max", "MaxPool", "Min", "Pad", "ReduceMax"),
    *("ReduceMin", "Reshape", "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose"),
    *("Trilu", "Unsqueeze", "Where"),
}


def narrow_result(node: Any, narrow: dict[str, int]) -> int | None:
    """The narrow element type of a node's numbers, given those of the values so far; None for a plain one."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if node.domain or node.op_type in ("Shape", "Size"):
        return None
    if node.op_type == "Cast":
        return attributes["to"].i if attributes["to"].i in WIDENED_DTYPES else None
    if node.op_type in ("Constant", "ConstantOfShape"):
        return next((a.t.data_type for a in attributes.values() if a.t.data_type in WIDENED_DTYPES), None)
    typed_like = node.input[1:2] if node.op_type in ("CastLike", "Where") else node.input[:1]
    return narrow.get(typed_like[0]) if typed_like else None


def narrowed(b: OnnxBuilder, node: Any, value: Op, element_type: int) -> Op:
    """A node's result, brought into the range of its narrow type if it can have left it."""
    if node.op_type in _EXACT:
        return value
    if element_type in INTEGER_RANGES:
        return b.wrapped(value, INTEGER_RANGES[element_type])
    if node.op_type == "CastLike":
        raise KohakuError(f"a cast to the element type of {node.input[1]!r} is not supported")
    raise KohakuError(f"arithmetic on the element type of {node.input[0]!r} is not supported; cast it first")
