"""ONNX's convolutions, pools, matrix products and normalisations."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor.pooling import pool_divisors
from kohaku_ir.frontends.builder.core import axis_of
from kohaku_ir.frontends.builder.layers import convolutions, pool_windows
from kohaku_ir.frontends.builder.max_pools import max_pool, max_pool_indices, row_major_steps
from kohaku_ir.frontends.onnx.building import OnnxBuilder as B
from kohaku_ir.frontends.onnx.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.integers import ceil_div

Ints = Sequence[int] | None

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")

register_converter("MatMul")(lambda b, x, y: b.matmul(x, y))
register_converter("GlobalAveragePool")(lambda b, x: b.mean(x, range(2, len(x.shape)), True))
register_converter("GlobalMaxPool")(lambda b, x: b.amax(x, range(2, len(x.shape)), True))


class _Sliding:
    """The attributes of a kernel that slides over x, with their defaults filled in."""

    def __init__(
        self, x: Op, kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
    ) -> None:
        self.plane, self.auto_pad = x.shape[2:], auto_pad or "NOTSET"
        rank = len(self.plane)
        self.strides, self.dilations = strides or [1] * rank, dilations or [1] * rank
        self.pads = pads or [0] * 2 * rank
        if [len(kernel), len(self.strides), len(self.dilations), len(self.pads) / 2] != [rank] * 4:
            raise KohakuError(
                f"its kernel, strides, dilations and pads do not fit the {rank} spatial axes of {x.shape}"
            )
        if self.auto_pad not in _AUTO_PADS:
            raise unknown("auto_pad", auto_pad, _AUTO_PADS)
        if self.auto_pad != "NOTSET" and any(self.pads):
            raise KohakuError("it has both pads and auto_pad")
        if min(*self.strides, *self.dilations) < 1 or min(self.pads) < 0:
            raise KohakuError("strides and dilations must be positive, and pads not negative")
        self.spans = [
            (size - 1) * dilation + 1 for size, dilation in zip(kernel, self.dilations, strict=True)
        ]
        self.is_same = self.auto_pad.startswith("SAME")

    def split(self, totals: Sequence[int]) -> list[int]:
        """Pads that add up to the totals; an odd one goes last under SAME_UPPER, and otherwise first."""
        halves, rests = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return halves + rests if self.auto_pad == "SAME_UPPER" else rests + halves

    def forward_pads(self) -> Sequence[int]:
        axes = zip(self.plane, self.strides, self.spans, strict=True)
        totals = [max((ceil_div(size, stride) - 1) * stride + span - size, 0) for size, stride, span in axes]
        return self.split(totals) if self.is_same else self.pads


def _kernel(w: Op, kernel_shape: Ints) -> Sequence[int]:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise KohakuError(f"kernel_shape {kernel_shape} is not that of the weights {w.shape}")
    return w.shape[2:]


@register_converter("Conv")
def conv(
    b: B,
    x: Op,
    w: Op,
    bias: Op | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Op:
    s = _Sliding(x, _kernel(w, kernel_shape), strides, dilations, pads, auto_pad)
    convolve, _ = convolutions(b, x)
    return convolve(x, w, bias, s.strides, s.forward_pads(), s.dilations, group)


@register_converter("ConvTranspose")
def _conv_transpose(
    b: B,
    x: Op,
    w: Op,
    bias: Op | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Op:
    s = _Sliding(x, _kernel(w, kernel_shape), strides, dilations, pads, auto_pad)
    rank = len(s.plane)
    extra, padding = output_padding or [0] * rank, s.pads
    if output_shape or s.is_same:
        wanted = (
            output_shape[-rank:] if output_shape else [n * k for n, k in zip(s.plane, s.strides, strict=True)]
        )
        axes = zip(s.plane, s.strides, s.spans, extra, wanted, strict=True)
        totals = [(size - 1) * stride + span + more - goal for size, stride, span, more, goal in axes]
        # An output larger than the kernel reaches grows at its end.
        padding = s.split([max(total, 0) for total in totals])
        extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
    _, transpose = convolutions(b, x)
    return transpose(x, w, bias, s.strides, padding, extra, group, s.dilations)


def _windows(x: Op, kernel: Sequence[int], ceil_mode: int, *sliding: Any) -> tuple[tensor.Window, ...]:
    s = _Sliding(x, kernel, *sliding)
    # Under auto_pad the specification fixes the output's size whatever the rounding.
    ceil = bool(ceil_mode) and s.auto_pad == "NOTSET"
    return pool_windows(x, len(kernel), kernel, s.strides, s.forward_pads(), s.dilations, ceil)


@register_converter("MaxPool")
def _max_pool(
    b: B,
    x: Op,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    storage_order: int = 0,
) -> list[Op]:
    windows = _windows(x, kernel_shape, ceil_mode, strides, dilations, pads, auto_pad)
    if b.output_count < 2:
        return [max_pool(b, x, windows)]
    steps = row_major_steps(x.shape)
    if storage_order:
        steps = steps[:2] + row_major_steps(x.shape[:1:-1])[::-1]
    return [max_pool(b, x, windows), max_pool_indices(b, x, windows, steps)]


@register_converter("AveragePool")
def average_pool(
    b: B,
    x: Op,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    count_include_pad: int = 0,
) -> Op:
    windows = _windows(x, kernel_shape, ceil_mode, strides, dilations, pads, auto_pad)
    for window, extent in zip(windows, x.shape, strict=True):
        if count_include_pad and window.dilation > 1 and window.divisors(extent, True)[-1] < window.size:
            raise KohakuError(
                "runtimes disagree on what a dilated window counts beyond the pads; set ceil_mode=0"
            )
    return b.emit(tensor.AvgPool(x, windows, bool(count_include_pad)))


def _norm_of(b: B, x: Op, p: int, add_up: Callable[[Op], Op]) -> Op:
    return add_up(b.abs(x)) if p == 1 else b.root_of_sum(add_up(b.pow(x if p == 2 else b.abs(x), p)), 1 / p)


def _window_sums(b: B, x: Op, windows: Sequence[tensor.Window]) -> Op:
    means = b.emit(tensor.AvgPool(x, tuple(windows), True))
    pooled = [window != tensor.Window() for window in windows]
    return b.mul(
        means,
        pool_divisors(
            tuple(n if p else 1 for n, p in zip(x.shape, pooled, strict=True)), tuple(windows), True
        ),
    )


@register_converter("LpPool")
def _lp_pool(
    b: B,
    x: Op,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    p: int = 2,
) -> Op:
    windows = _windows(x, kernel_shape, ceil_mode, strides, dilations, pads, auto_pad)
    return _norm_of(b, x, p, lambda powers: _window_sums(b, powers, windows))


@register_converter("GlobalLpPool")
def _global_lp_pool(b: B, x: Op, *, p: int = 2) -> Op:
    return _norm_of(b, x, p, lambda powers: b.sum(powers, range(2, len(x.shape)), True))


@register_converter("LpNormalization")
def _lp_normalization(b: B, x: Op, *, axis: int = -1, p: int = 2) -> Op:
    norm = _norm_of(b, x, p, lambda powers: b.sum(powers, axis, True))
    return b.div(x, b.where(b.eq(norm, 0), 1, norm))


@register_converter("LRN")
def _local_response_norm(
    b: B, x: Op, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Op:
    windows = [tensor.Window()] * len(x.shape)
    windows[1] = tensor.Window(size, 1, ((size - 1) // 2, size // 2))
    # Scaled first, since FP16 holds no square beyond that of 255.
    mean_squares = b.emit(tensor.AvgPool(b.mul(b.mul(x, alpha), x), tuple(windows), True))
    return b.mul(x, b.pow(b.add(mean_squares, bias), -beta))


@register_converter("Gemm")
def gemm(
    b: B,
    x: Op,
    y: Op,
    c: Op | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Op:
    if (len(x.shape) != 2 and b.opset < 29) or len(y.shape) != 2:
        raise KohakuError(f"it takes two matrices, not {x.shape} and {y.shape}")
    x = b.transpose(x, -2, -1) if transA and len(x.shape) > 1 else x
    product = b.matmul(x, b.transpose(y, 0, 1) if transB else y)
    product = product if alpha == 1 else b.mul(product, alpha)
    return product if c is None or beta == 0 else b.add(product, c if beta == 1 else b.mul(c, beta))


@register_converter("BatchNormalization")
def _batch_norm(
    b: B,
    x: Op,
    scale: Op,
    bias: Op,
    mean: Op,
    variance: Op,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Op:
    # Before opset 14, further outputs are what selects training. Momentum matters only then.
    if training_mode or (b.opset < 14 and b.output_count > 1) or not spatial:
        raise KohakuError(
            "only inference with one statistic for each channel is supported; export in eval mode"
        )
    channels = b.unsqueeze(x, 1) if len(x.shape) == 1 else x
    return b.reshape(b.batch_norm(channels, mean, variance, scale, bias, eps=epsilon), x.shape)


@register_converter("InstanceNormalization")
def _instance_norm(b: B, x: Op, scale: Op, bias: Op, *, epsilon: float = 1e-5) -> Op:
    return b.group_norm(x, x.shape[1], scale, bias, epsilon)


# stash_type asks for at least some precision in between, which every target gives as it can.
@register_converter("GroupNormalization")
def _group_norm(
    b: B, x: Op, scale: Op, bias: Op, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Op:
    if b.opset < 21 and scale.shape == (num_groups,):
        # That form has a scale and a bias for each group, not each channel.
        groups = np.arange(num_groups).repeat(x.shape[1] // num_groups)
        scale, bias = b.index_select(scale, 0, groups), b.index_select(bias, 0, groups)
    return b.group_norm(x, num_groups, scale, bias, epsilon)


@register_converter("LayerNormalization")
def _layer_norm(
    b: B,
    x: Op,
    scale: Op,
    bias: Op | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Op]:
    axes = range(axis_of(axis, len(x.shape)), len(x.shape))
    y, mean = b.layer_norm(x, x.shape[axes[0] :], scale, bias, epsilon), b.mean(x, axes, True)
    return [y, mean, b.rsqrt(b.add(b.mean(b.pow(b.sub(x, mean), 2), axes, True), epsilon))]


@register_converter("RMSNormalization")
def _rms_norm(b: B, x: Op, scale: Op, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Op:
    return b.rms_norm(x, x.shape[axis_of(axis, len(x.shape)) :], scale, epsilon)
