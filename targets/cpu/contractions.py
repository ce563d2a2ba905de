"""States convolutions, their gradients and matrix products as problems for kernels, and makes steps."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kohaku_ir.dialects.phase import AxisPhase, Interleave, Job, axis_phases
from kohaku_ir.dialects.tensor import Constant, Conv2d, Conv2dInputGrad, Matmul, Shape, TensorOp
from kohaku_ir.dialects.tensor.contraction import Conv2dWeightGrad
from kohaku_ir.ir.op import Op
from kohaku_ir.targets.cpu import costs, forms
from kohaku_ir.targets.cpu.channels import Channels
from kohaku_ir.targets.cpu.correlation import Axis, Correlation, ImageStrides, WeightStrides, plain_axis
from kohaku_ir.targets.cpu.memory import CHANNELS_LAST, LINE, Blank, Strides, dense
from kohaku_ir.targets.cpu.steps import Setting, Step, arranged
from kohaku_ir.targets.cpu.taps import WeightGradient, Window
from kohaku_ir.targets.cpu.weights import Packer

Convolution = Conv2d | Conv2dInputGrad | Job | Interleave


def runs_as_one(op: Interleave) -> bool:
    """Whether the jobs are all the pairs of some row and column phases of one gradient.

    Those of `conv-grad-to-phases` are. They then share their tiles and store at the final addresses.
    """
    sources = {(job.d, job.w, job.groups) for job in op.jobs}
    rows, columns = {job.y for job in op.jobs}, {job.x for job in op.jobs}
    return len(sources) == 1 and len(rows) * len(columns) == len(op.jobs)


def convolution_step(
    op: Convolution, strides: Sequence[Strides], wanted: Strides | None, setting: Setting
) -> Step:
    """`wanted` are the strides to give the result; without them it gets those that cost least."""
    first = op.jobs[0] if isinstance(op, Interleave) else op
    (source, w), groups = first.operands, first.groups
    depth, channels = source.shape[1] // groups, op.shape[1] // groups
    y, x = (_axis(op, at, source.shape[at], w.shape[at]) for at in (2, 3))
    outer, inner, *kernel = strides[1]
    if isinstance(op, Conv2d):
        weights = WeightStrides(outer * channels, inner, outer, *kernel)
    else:
        weights = WeightStrides(outer * depth, outer, inner, *kernel)
    # A kernel that packs its own weights does not look for infinities, and never multiplies padding;
    # but a forward convolution is defined to.
    packs_each_run = not isinstance(w, Constant) and not (isinstance(op, Conv2d) and any(op.padding))
    options = []
    for order in [wanted] if wanted else [dense(op.shape, CHANNELS_LAST), dense(op.shape)]:
        layouts = (_grouped(strides[0], depth), weights, _grouped(order, channels))
        problem = Correlation(op.shape[0], groups, depth, channels, y, x, *layouts).flattened()
        form, cycles = forms.cheapest(setting.host, problem, packs_each_run)
        if order != dense(op.shape, CHANNELS_LAST) and op.shape[1] >= LINE:
            # The next op may transpose it.
            cycles += op.tensor_type.size * costs.copied_float(LINE, LINE, False)
        options.append((cycles, form, order))
    _, form, order = min(options, key=lambda option: option[0])

    def meaning(*arrays: np.ndarray) -> np.ndarray:
        return op.compute(
            *([job.compute(*arrays) for job in op.jobs] if isinstance(op, Interleave) else arrays)
        )

    return _step(op, w, form, order, meaning, setting)


def _grouped(strides: Strides, channels: int) -> ImageStrides:
    image, channel, y, x = strides
    return ImageStrides(image, channel * channels, channel, y, x)


def _axis(op: Convolution, at: int, source: int, kernel: int) -> Axis:
    extent, i = op.shape[at], at - 2
    if isinstance(op, Conv2d):
        taps = tuple((t, t * op.dilation[i] - op.padding[i]) for t in range(kernel))
        return Axis(source, extent, kernel, (taps,), reach=op.stride[i])
    if isinstance(op, Job):
        return Axis(source, extent, kernel, ((op.y, op.x)[i].taps,))
    phases: list[AxisPhase]
    if isinstance(op, Interleave):
        phases = [(job.y, job.x)[i] for job in op.jobs]
    else:
        phases = axis_phases(extent, kernel, op.stride[i], op.padding[i], op.dilation[i])
    by_first, step = {phase.first: phase.taps for phase in phases}, min(op.stride[i], extent)
    return Axis(source, extent, kernel, tuple(by_first.get(first, ()) for first in range(step)), step)


def weight_gradient_step(
    op: Conv2dWeightGrad, strides: Sequence[Strides], wanted: Strides | None, setting: Setting
) -> Step:
    order, source, first, windows = wanted or dense(op.shape), list(strides[1]), 0, []
    for at in (2, 3):
        geometry = op.stride[at - 2], op.dilation[at - 2], op.padding[at - 2]
        window = Window(op.x.shape[at], op.d.shape[at], op.shape[at], *geometry)
        # A contiguous run is copied faster whole than in part.
        if source[at] != 1:
            window, start, spacing = window.thinned()
            first, source[at] = first + start * source[at], spacing * source[at]
        windows.append(window)
    sizes = op.x.shape[0], op.groups, op.shape[0] // op.groups, op.shape[1]
    problem = WeightGradient(*sizes, windows[0], windows[1], strides[0], tuple(source), order, first)
    kernel, blank = (
        forms.weight_gradient_kernel(setting.host, problem, setting.threads),
        Blank(op.shape, order),
    )

    def run(d: np.ndarray, x: np.ndarray) -> np.ndarray:
        result = blank()
        kernel(d, x, result)
        return result

    return Step(run, order)


def matmul_step(op: Matmul, strides: Sequence[Strides], setting: Setting) -> Step:
    """Rows are pixels. The batch is more rows or images where all share `b`, and otherwise groups."""
    batch, (rows, depth), columns = op.shape[:-2], op.a.shape[-2:], op.shape[-1]
    count, shared = math.prod(batch), not any(strides[1][:-2])
    (a_next, a_row, a_depth), copy_a = _matrices(op.a, strides[0], batch)
    (b_next, b_depth, b_column), copy_b = _matrices(op.b, strides[1], batch)
    if shared and (rows == 1 or a_next == rows * a_row):
        count, rows, a_row = 1, count * rows, a_next if rows == 1 else a_row
    source = ImageStrides(a_next, a_next, a_depth, 0, a_row)
    target = ImageStrides(rows * columns, rows * columns, 1, 0, columns)
    images, groups = (count, 1) if shared else (1, count)
    weights = WeightStrides(b_next, b_depth, b_column, 0, 0)
    problem = Correlation(
        images, groups, depth, columns, plain_axis(1), plain_axis(rows), source, weights, target
    )
    form, _ = forms.cheapest(setting.host, problem, not isinstance(op.b, Constant))
    step = _step(op, op.b, form, dense(op.shape), op.compute, setting, copy_b)
    return step._replace(run=lambda a, b: step.run(copy_a(a), b))


def _matrices(
    value: Op, strides: Strides, batch: Shape
) -> tuple[Strides, Callable[[np.ndarray], np.ndarray]]:
    """The strides of [matrix, row, column], and what makes an operand have them: a copy, or nothing."""
    spread = (0,) * (len(batch) + 2 - len(strides)) + strides
    step = next((stride for stride, size in zip(spread[-3::-1], batch[::-1], strict=True) if size > 1), 0)
    if spread[:-2] == tuple(step * stride for stride in dense(batch)):
        return (step, *spread[-2:]), np.asarray
    shape = (*batch, *value.shape[-2:])
    return dense((math.prod(batch), *shape[-2:])), lambda array: np.array(
        np.broadcast_to(array, shape), order="C"
    )


def _step(
    op: TensorOp,
    w: Op,
    form: forms.Form,
    order: Strides,
    meaning: Callable[..., np.ndarray],
    setting: Setting,
    prepare: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Step:
    kernel, blank, copy = forms.kernel_of(form, setting.threads), Blank(op.shape, order), arranged(op, order)
    key, constants = (w, form.packing), setting.packed_constants
    pack: Callable[[np.ndarray], np.ndarray | None] = np.asarray
    if key not in constants and not (isinstance(form, Channels) and form.packs_weights):
        pack = Packer(form.packing, setting.threads)
        if isinstance(w, Constant):
            constants[key] = pack(prepare(w.data.array))
    constant, ready = key in constants, constants.get(key)

    def run(source: np.ndarray, weights: np.ndarray) -> np.ndarray:
        packed = ready if constant else pack(prepare(weights))
        if packed is None:
            # Kernels may multiply padding by a weight, which is harmless only if that is finite.
            with np.errstate(all="ignore"):
                return copy.run(meaning(source, weights))
        result = blank()
        kernel(source, packed, result)
        return result

    return Step(run, order)
