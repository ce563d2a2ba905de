"""Keeps axes apart for as long as can be.

A layout pads and tiles each axis by itself, so axes that a reshape has merged can be walked only by a
copy that is slow for most sizes. A group norm, for one, merges rows and columns only to sum over them.
"""

import itertools
import operator
from typing import NamedTuple

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor import Shape
from kohaku_ir.dialects.tensor.editing import is_absorbable, is_pinned, replace_value, reshaped_to, unplanned
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.types import TensorType
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import host_values, is_host_packed
from kohaku_ir.passes.tensor.eliminate_common_subexpressions import eliminate_common_subexpressions


class _Unmerged(NamedTuple):
    value: Op
    parts: list[Shape]
    """For each axis of the merged value, the sizes of the axes that it is made of."""


@register_pass("sink-reshapes")
def sink_reshapes(module: Module, ctx: Context) -> None:
    """Move a reshape that merges axes behind the elementwise ops and reductions that use it."""
    on_host, version = host_values(module), module.version
    for op in unplanned(module, tensor.TensorOp):
        if op in on_host or is_pinned(op) or not op.tensor_type.size:
            continue
        if isinstance(op, tensor.Reshape) and _source(op) is not op.value:
            replace_value(ctx.rewriter, op, _reshaped(op, op.shape))
        elif isinstance(op, tensor.Elementwise | tensor.Reduction):
            if isinstance(op, tensor.Reduction):
                sunk = _sunk_reduction(op)
            else:
                sunk = _sunk_elementwise(op) or _sunk_activation(op)
            if sunk is not None:
                replace_value(ctx.rewriter, op, reshaped_to(sunk, op.shape))
    if module.version != version:
        # Each user got views of its own. Merged, they can share one copy.
        eliminate_common_subexpressions(module, ctx)


def _sunk_reduction(op: tensor.Reduction) -> Op | None:
    found = _unmerged(op.value)
    if found is None:
        return None
    axes = [axis for merged in op.axes for axis in _axes_of(found.parts)[merged]]
    return op.copy(value=found.value, axes=axes, keepdims=True, type=None)


def _sunk_elementwise(op: tensor.Elementwise) -> Op | None:
    whole = (_unmerged(value) for value in op.operands if value.shape == op.shape)
    parts = next((found.parts for found in whole if found is not None), None)
    if parts is None:
        return None
    operands = {}
    for value in op.operands:
        sizes = (1,) * (len(parts) - len(value.shape)) + value.shape
        shape = tuple(
            size if merged > 1 else 1 for merged, part in zip(sizes, parts, strict=True) for size in part
        )
        own = _unmerged(value)
        if own is not None and own.value.shape == shape:
            operands[value] = own.value
        elif is_host_packed(value) or all(
            merged == 1 or len(part) == 1 for merged, part in zip(sizes, parts, strict=True)
        ):
            operands[value] = (
                value
                if value.tensor_type.size == 1 and len(value.shape) <= len(shape)
                else _reshaped(value, shape)
            )
        else:
            return None  # its axes would have to be split
    return op.copy(operands, type=TensorType(sum(parts, ()), op.tensor_type.dtype))


def _sunk_activation(op: tensor.Elementwise) -> Op | None:
    """It joins the bias before any reshape, as of a convolution along one axis."""
    view, *others = dict.fromkeys(op.operands)
    if others or not (isinstance(view, tensor.Reshape) and view.users == [op] and view.shape == op.shape):
        return None
    if is_pinned(view) or not (isinstance(view.value, tensor.Elementwise) and is_absorbable(view.value)):
        return None
    return op.copy({view: view.value}, type=TensorType(view.value.shape, op.tensor_type.dtype))


def _unmerged(value: Op) -> _Unmerged | None:
    """If it is a merging reshape of a computed value, perhaps transposed: the same with its axes apart."""
    view = value.value if isinstance(value, tensor.Transpose) else value
    if not isinstance(view, tensor.Reshape) or is_pinned(view) or is_pinned(value) or is_host_packed(view):
        return None
    parts = _common_parts(_source(view).shape, view.shape)
    if parts is None or all(len(part) == 1 for part in parts):
        return None
    fine = _reshaped(view, sum(parts, ()))
    if not isinstance(value, tensor.Transpose):
        return _Unmerged(fine, parts)
    perm = tuple(axis for merged in value.perm for axis in _axes_of(parts)[merged])
    return _Unmerged(tensor.Transpose(fine, perm), [parts[axis] for axis in value.perm])


def _common_parts(before: Shape, after: Shape) -> list[Shape] | None:
    """Each axis of `after`, cut wherever an axis of `before` ends. None if they do not divide."""
    ends = [1, *itertools.accumulate(after, operator.mul)]
    cuts = sorted({*ends, *itertools.accumulate(before, operator.mul)})
    if any(high % low for low, high in itertools.pairwise(cuts)):
        return None
    return [
        tuple(high // low for low, high in itertools.pairwise(cuts) if start <= low and high <= end) or (1,)
        for start, end in itertools.pairwise(ends)
    ]


def _axes_of(parts: list[Shape]) -> list[range]:
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(map(len, parts))])]


def _source(value: Op) -> Op:
    """What a chain of reshapes starts from."""
    while isinstance(value, tensor.Reshape) and not is_pinned(value):
        value = value.value
    return value


def _reshaped(value: Op, shape: Shape) -> Op:
    return reshaped_to(_source(value), shape)
