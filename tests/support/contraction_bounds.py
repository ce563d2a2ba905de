"""The least and greatest sum that a cluster may give for each element of a contraction."""

import math

import numpy as np

from kohaku_ir.dialects import phase, tensor
from kohaku_ir.layouts.convolution import Patches
from kohaku_ir.layouts.views import Wrapper
from kohaku_ir.machine import mxfp7
from support.intervals import Interval

# FP22 has 15 significant bits. Its adder first cuts the smaller operand off at the larger one's 23rd bit.
FP22_UNIT = 2.0**-15 + 2.0**-21


def contraction_bounds(fusion, a, b):
    """From FP16 factors. They are quantised as the machine does it, which leaves only FP22's roundings."""
    op = fusion.root
    if isinstance(op, tensor.Matmul):
        return _sums(np.matmul, _quantised(a, -1), _quantised(b, -2), _blocks(a.shape[-1]))
    if _is_unfolded(fusion.arguments[0].tensor_type.layout):
        patches, filters = _quantised(_patches(op, a), -1), _quantised(b.reshape(len(b), -1), -1)
        bounds = _sums(np.matmul, patches, filters.T, _blocks(filters.shape[1]))
        return Interval(*(np.moveaxis(end, -1, 1) for end in bounds))
    conv = op.jobs[0] if isinstance(op, phase.Interleave) else op
    filters = _quantised_filters(b, conv.groups, 1 if isinstance(conv, tensor.Conv2d) else 0)
    # A group's channels may straddle one more block than they would fill.
    blocks = (_blocks(a.shape[1] // conv.groups) + (conv.groups > 1)) * math.prod(b.shape[2:])
    return _sums(fusion.compute, _quantised(a, 1), filters, blocks)


def _sums(contract, a, b, blocks):
    """A block's exact sum is rounded once, and once more for each block that is added to it."""
    return Interval.point(contract(a, b)).widened(absolute=blocks * FP22_UNIT * contract(abs(a), abs(b)))


def _blocks(depth):
    return math.ceil(depth / mxfp7.BLOCK)


def _quantised(array, axis):
    rows = np.moveaxis(array, axis, -1)
    depth = rows.shape[-1]
    padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -depth % mxfp7.BLOCK)])
    blocks = padded.reshape(-1, mxfp7.BLOCK)
    values = mxfp7.dequantise(*mxfp7.quantise(blocks.astype(np.float16))).astype(np.float64)
    # The host packs with this quantiser too, so it is held to the format: 63 steps, each up to 1/8 too long.
    step = np.maximum(abs(blocks).max(1, keepdims=True) / 63 * 1.14, 2.0**-19)
    assert (abs(values - blocks) <= 0.51 * step).all(), "MXFP7 is off by more than half a step"
    return np.moveaxis(values.reshape(padded.shape)[..., :depth], -1, axis)


def _quantised_filters(w, groups, axis):
    """Blocks go by the channels of the whole convolution, as if its weights were block-diagonal."""
    each = np.arange(groups)
    grouped = w.reshape(groups, -1, *w.shape[1:])
    dense = np.zeros((*grouped.shape[:2], groups, *w.shape[1:]))
    dense[each, :, each] = grouped
    rounded = _quantised(dense.reshape(len(w), -1, *w.shape[2:]), axis).reshape(dense.shape)
    return rounded[each, :, each].reshape(w.shape)


def _is_unfolded(layout):
    while isinstance(layout, Wrapper):
        layout = layout.inner
    return isinstance(layout, Patches)


def _patches(conv, x):
    """[N, Ho, Wo, C * kh * kw]: what each output pixel reads."""
    top, left, bottom, right = conv.padding
    padded = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right)))
    rows, columns = (
        np.add.outer(stride * np.arange(outputs), dilation * np.arange(kernel))
        for stride, outputs, dilation, kernel in zip(
            conv.stride, conv.shape[2:], conv.dilation, conv.w.shape[2:], strict=True
        )
    )
    patches = padded[:, :, rows][..., columns].transpose(0, 2, 4, 1, 3, 5)
    return patches.reshape(*patches.shape[:3], -1)
