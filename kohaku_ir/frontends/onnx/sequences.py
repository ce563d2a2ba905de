"""ONNX's sequences, which exporters use within a model for Python's lists."""

from kohaku_ir.frontends.builder.core import Operand
from kohaku_ir.frontends.onnx.building import OnnxBuilder as B
from kohaku_ir.frontends.onnx.building import TensorSequence
from kohaku_ir.frontends.onnx.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

register_converter("SequenceEmpty")(lambda b, *, dtype=1: TensorSequence(()))
register_converter("SequenceConstruct")(lambda b, *items: TensorSequence(items))
register_converter("SequenceLength")(lambda b, sequence: b.constant(len(sequence.items)))


def _position(b: B, position: Operand, length: int, most: int) -> int:
    (at,) = b.known_ints(position, "the position in a sequence")
    if not -length <= at <= most:
        raise KohakuError(f"a sequence of {length} has no position {at}")
    return at + length if at < 0 else at


@register_converter("SequenceAt")
def _at(b: B, sequence: TensorSequence, position: Op) -> Op:
    items = sequence.items
    return items[_position(b, position, len(items), len(items) - 1)]


@register_converter("SequenceInsert")
def _insert(b: B, sequence: TensorSequence, item: Op, position: Op | None = None) -> TensorSequence:
    items = sequence.items
    at = len(items) if position is None else _position(b, position, len(items), len(items))
    return TensorSequence((*items[:at], item, *items[at:]))


@register_converter("SequenceErase")
def _erase(b: B, sequence: TensorSequence, position: Operand = -1) -> TensorSequence:
    items = sequence.items
    at = _position(b, position, len(items), len(items) - 1)
    return TensorSequence(items[:at] + items[at + 1 :])


@register_converter("SplitToSequence")
def _split(b: B, x: Op, split: Op | None = None, *, axis: int = 0, keepdims: int = 1) -> TensorSequence:
    if split is None:
        parts = [b.select(x, axis, at) for at in range(x.shape[axis])]
        return TensorSequence(tuple(b.unsqueeze(part, axis) if keepdims else part for part in parts))
    sizes = b.known_ints(split, "the sizes")
    return TensorSequence(tuple(b.split(x, sizes if split.shape else sizes[0], axis)))


@register_converter("ConcatFromSequence")
def _concat(b: B, sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Op:
    return (b.stack if new_axis else b.cat)(sequence.items, axis)
