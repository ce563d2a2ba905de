"""The least and greatest sum that a cluster may give for each element of a contraction."""

import math

import numpy as np

from kohaku_ir.dialects import phase, tensor
from kohaku_ir.dialects.tensor.contraction import Conv2dWeightGrad
from kohaku_ir.layouts.convolution import Patches
from kohaku_ir.layouts.stacks import StackedPatches
from kohaku_ir.layouts.views import Wrapper
from kohaku_ir.machine import mxfp7
from kohaku_ir.passes.lowering.gemm.bodies import sum_of
from support.intervals import Interval

# FP22 has 15 significant bits. Its adder first cuts the smaller operand off at the larger one's 23rd bit.
FP22_UNIT = 2.0**-15 + 2.0**-21
DIGITS_UNIT = 1 / 31752
"""Of a bias as a K block, whose scale is a power of two."""


def sum_bounds(fusion, arrays):
    """From the values of a gemm's arguments. Its factors are quantised as the machine does it, which leaves
    only FP22's roundings: a block's exact sum is rounded once, and once more for each block that is added."""
    main, addends, bias, shift = sum_of(fusion)
    given = dict(zip(fusion.arguments, arrays, strict=True))
    terms = [_term(op, given, -1 if isinstance(main, tensor.Matmul) else 1) for op in (main, *addends)]
    digits = 0
    if bias is not None:
        terms.append((given[bias], abs(given[bias]), 1))
        digits = np.maximum(abs(given[bias]) * DIGITS_UNIT, 2.0**-21)
    total, magnitude, blocks = map(sum, zip(*terms, strict=True))
    bounds = Interval.point(total).widened(absolute=blocks * FP22_UNIT * magnitude + digits)
    if shift is None:
        return bounds
    return Interval(*(np.clip(end * 2.0**shift, -65504, 65504) for end in bounds))


def _term(op, given, axis):
    """Its exact value, the sum of the magnitudes that make it, and its K blocks.

    A value that is added as it is has its blocks along `axis`.
    """
    if op in given:
        rounded = _quantised(given[op], axis)
        return rounded, abs(rounded), _blocks(op.shape[axis])
    a, b = (given[factor] for factor in op.factors)
    if isinstance(op, tensor.Matmul):
        return _sums(np.matmul, _quantised(a, -1), _quantised(b, -2), _blocks(a.shape[-1]))
    if isinstance(op, Conv2dWeightGrad):
        return _weight_term(op, a, b)
    layout = _unwrapped(op.factors[0].tensor_type.layout)
    if isinstance(layout, StackedPatches):
        return _stacked_term(op, a, b, layout.stacks.rows)
    if isinstance(layout, Patches):
        patches, filters = _quantised(_patches(op, a), -1), _quantised(b.reshape(len(b), -1), -1)
        return _sums(lambda x, w: np.moveaxis(x @ w.T, -1, 1), patches, filters, _blocks(filters.shape[1]))
    jobs = op.jobs if isinstance(op, phase.Interleave) else ()
    conv = jobs[0] if jobs else op
    filters = _quantised_filters(b, conv.groups, 1 if isinstance(conv, tensor.Conv2d) else 0)
    # A group's channels may straddle one more block than they would fill.
    blocks = (_blocks(a.shape[1] // conv.groups) + (conv.groups > 1)) * math.prod(b.shape[2:])

    def contract(x, w):
        return op.compute(*(job.compute(x, w) for job in jobs)) if jobs else op.compute(x, w)

    return _sums(contract, _quantised(a, 1), filters, blocks)


def _weight_term(op, d, x):
    """Each position of the slots is a block. A pixel that several slots hold is rounded anew in each."""
    of_d, of_x = (_unwrapped(factor.tensor_type.layout) for factor in op.factors)
    rows, columns = of_d.ys.size, of_d.xs.size
    spacings = of_x.ys.spacing, of_x.xs.spacing
    ys, xs = (
        np.add.outer(dilation * np.arange(kernel), stride * np.arange(size)) // spacing
        for dilation, kernel, stride, size, spacing in zip(
            op.dilation, op.shape[2:], op.stride, (rows, columns), spacings, strict=True
        )
    )

    def in_slots(array, layout):
        planes = np.pad(array.swapaxes(0, 1).reshape(array.shape[1], -1), ((0, 0), (0, 1)))
        blocks = _quantised(planes[:, layout.pixels(array.shape)], -1)
        sizes = (layout.ys.size, layout.xs.size)[:: -1 if layout.by_columns else 1]
        blocks = blocks.reshape(op.groups, len(blocks) // op.groups, -1, *sizes, mxfp7.BLOCK)
        return blocks.swapaxes(3, 4) if layout.by_columns else blocks

    def contract(a, b):
        met = b[:, :, :, ys][:, :, :, :, :, xs]
        return np.einsum("gonyxs,gcniyjxs->gocij", a, met, optimize=True).reshape(op.shape)

    d, x = in_slots(d, of_d), in_slots(x, of_x)
    return _sums(contract, d, x, math.prod(d.shape[2:5]))


def turned(value, layout):
    """What clusters make of a value that they turn. The layout may leave out some pixels."""
    return _quantised(value, 1) * layout.unpack(layout.pack(np.ones(value.shape)), value.shape)


def _stacked_term(conv, x, w, rows):
    """The output rows of one stack share a patch, which holds every input row that any of them reads."""
    (stride, _), (dilation, _), outputs = conv.stride, conv.dilation, np.arange(conv.shape[2])
    taps = [[stride * place + dilation * t for t in range(w.shape[2])] for place in range(rows.height)]
    shared, places = sorted({row for own in taps for row in own}), (outputs + rows.lead) % rows.height
    patches = _quantised(_patches(conv, x, np.add.outer(stride * (outputs - places), shared)), -1)
    filters = np.zeros((rows.height, *w.shape[:2], len(shared), w.shape[3]))
    for place, own in enumerate(taps):
        filters[place][:, :, [shared.index(row) for row in own]] = w
    filters = _quantised(filters.reshape(rows.height, len(w), -1), -1)[places]
    return _sums(lambda a, b: np.einsum("nyxk,yok->noyx", a, b), patches, filters, _blocks(filters.shape[2]))


def _sums(contract, a, b, blocks):
    return contract(a, b), contract(abs(a), abs(b)), blocks


def selected(value, image):
    """What a selector makes of a stored value: MXFP7 in blocks of two words, whatever else those hold."""
    places = value.type.layout.places(value.shape)
    return np.where(places < 0, 0, _quantised(image, 0)[np.maximum(places, 0)])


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


def _unwrapped(layout):
    while isinstance(layout, Wrapper):
        layout = layout.inner
    return layout


def _patches(conv, x, rows=None):
    """[N, Ho, Wo, C * kh * kw]: what each output pixel reads. `rows` count from the start of the padding."""
    usual, columns = (
        np.add.outer(stride * np.arange(outputs), dilation * np.arange(kernel))
        for stride, outputs, dilation, kernel in zip(
            conv.stride, conv.shape[2:], conv.dilation, conv.w.shape[2:], strict=True
        )
    )
    ys, xs = (usual if rows is None else rows) - conv.padding[0], columns - conv.padding[1]
    inside = np.logical_and.outer((ys >= 0) & (ys < x.shape[2]), (xs >= 0) & (xs < x.shape[3]))
    patches = np.where(inside, x.take(ys, 2, mode="clip").take(xs, 4, mode="clip"), 0).transpose(
        0, 2, 4, 1, 3, 5
    )
    return patches.reshape(*patches.shape[:3], -1)
