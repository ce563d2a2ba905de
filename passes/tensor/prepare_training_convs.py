"""Gives weight gradients' operands, and weights that the machine computes, forms that clusters read well."""

import itertools
import math

import numpy as np

from kohaku_ir.dialects import phase, tensor
from kohaku_ir.dialects.tensor.contraction import Conv2dWeightGrad
from kohaku_ir.dialects.tensor.editing import replace_value, unplanned
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.slots import SLOTS, Segments
from kohaku_ir.machine.mxfp7 import BLOCK, LANES
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_host_packed
from kohaku_ir.passes.lowering.gemm.mappings import regular_kernel
from kohaku_ir.passes.lowering.gemm.problems import convolution_of
from kohaku_ir.passes.lowering.gemm.weights.mappings import segments_of
from kohaku_ir.support.integers import ceil_div

_WORTH_CUTTING = 0.7
"""A cut must leave at most this share of the words that the cores write."""


@register_pass("prepare-training-convs")
def prepare_training_convs(module: Module, ctx: Context) -> None:
    """Rewrite weight gradients, and convolutions whose weights are computed, for the fast schedules.

    Small groups are bundled, and a first layer's kernel is padded. At `precision="fast"`, computed operands
    that must be transposed get a `phase.turn`. Otherwise a small batch is cut into more images.
    """
    is_fast = ctx.precision == "fast"
    for gradient in list(unplanned(module, Conv2dWeightGrad)):
        if bundled := _bundled(gradient):
            replace_value(ctx.rewriter, gradient, bundled)
    for op in list(unplanned(module, tensor.TensorOp)):
        better = None
        if not all(value.tensor_type.size for value in (op, *op.operands)):
            continue
        if isinstance(op, Conv2dWeightGrad) and not all(map(is_host_packed, op.operands)):
            better = op.copy(d=_turned(op.d), x=_turned(op.x)) if is_fast else _cut(op)
        elif (
            isinstance(op, tensor.Conv2dInputGrad) and is_fast and op.groups == 1 and not is_host_packed(op.w)
        ):
            better = op.copy(w=_turned(op.w))
        elif isinstance(op, tensor.Conv2d):
            better = _with_regular_kernel(op)
        if better is not None:
            replace_value(ctx.rewriter, op, better)


def _turned(value: Op) -> Op:
    return value if is_host_packed(value) or isinstance(value, phase.Turn) else phase.Turn(value)


def _bundled(op: Conv2dWeightGrad) -> Op | None:
    """Several groups as one, which fills whole entries. Each group's weights are on the diagonal of that."""
    (outputs, width, *kernel), groups = op.shape, op.groups
    each = outputs // groups

    def suffices(count: int) -> bool:
        sizes = count * each, count * width
        return groups % count == 0 and max(sizes) >= BLOCK and not any(size % LANES for size in sizes)

    count = next(filter(suffices, range(1, groups)), groups)
    if count == 1 or not op.tensor_type.size:
        return None
    wide = op.copy(weight_shape=(outputs, count * width, *kernel), groups=groups // count, type=None)
    own = np.eye(count)[np.arange(outputs) // each % count].reshape(outputs, count, 1, 1, 1)
    picked = tensor.Mul(tensor.Reshape(wide, (outputs, count, width, *kernel)), tensor.constant(own))
    return tensor.ReduceSum(picked, (1,), False)


def _cut(op: Conv2dWeightGrad) -> Op | None:
    """The same sum over more and smaller images, if those fill the 32 slots of an entry better."""
    unfolding, images = convolution_of(op).unfolding, op.x.shape[0]
    assert unfolding is not None

    def segments(counts: tuple[int, ...]) -> list[list[Segments]]:
        axes = list(zip(unfolding, counts, strict=True))
        return [[segments_of((1, 1, 1, 0, a[4]), n) for a, n in axes], [segments_of(a, n) for a, n in axes]]

    def words(counts: tuple[int, ...]) -> int:
        sides = zip(op.operands, segments(counts), strict=True)
        planes = sum(value.shape[1] * ys.size * xs.size for value, (ys, xs) in sides)
        return ceil_div(images * math.prod(counts), SLOTS) * planes

    options = itertools.product((1, 2, 4, 8, 16, 32), repeat=2)
    counts = min((each for each in options if math.prod(each) <= SLOTS), key=words)
    if words(counts) > _WORTH_CUTTING * words((1, 1)):
        return None
    of_d, of_x = segments(counts)
    return op.copy(
        d=_as_images(op.d, *of_d),
        x=_as_images(op.x, *of_x),
        stride=[stride // axis.spacing for stride, axis in zip(op.stride, of_x, strict=True)],
        padding=(0, 0, 0, 0),
        dilation=[max(1, dilation // axis.spacing) for dilation, axis in zip(op.dilation, of_x, strict=True)],
    )


def _as_images(value: Op, ys: Segments, xs: Segments) -> Op:
    images, channels = value.shape[:2]
    parts = tensor.Reshape(phase.Cut(value, ys, xs), (images, channels, ys.count, ys.size, xs.count, xs.size))
    shape = images * ys.count * xs.count, channels, ys.size, xs.size
    return tensor.Reshape(tensor.Transpose(parts, (0, 2, 4, 1, 3, 5)), shape)


def _with_regular_kernel(op: tensor.Conv2d) -> Op | None:
    """The host can unfold an input with few channels, once the kernel is one that the cores can write."""
    channels, *kernel = op.w.shape[1:]
    regular = regular_kernel(tuple(kernel))
    is_thinner = ceil_div(channels * math.prod(regular), BLOCK) <= math.prod(kernel) / 2
    if is_host_packed(op.w) or not is_host_packed(op.x) or op.groups > 1 or not is_thinner:
        return None
    down, across = (new - old for new, old in zip(regular, kernel, strict=True))
    top, left, bottom, right = op.padding
    padding = top, left, bottom + down * op.dilation[0], right + across * op.dilation[1]
    padded = tensor.Pad(op.w, (0,) * 4, (0, 0, down, across), (0,) * 4)
    return op.copy(w=padded, padding=padding) if down or across else None
