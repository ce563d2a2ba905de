"""ATen's convolutions, pools, matrix products, normalisations and attention."""

from collections.abc import Callable, Sequence
from typing import Any

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor.pooling import pool_divisors
from kohaku_ir.frontends.builder.layers import convolutions, pool_windows
from kohaku_ir.frontends.builder.max_pools import (
    adaptive_max_pool,
    adaptive_max_pool_indices,
    max_pool,
    max_pool_indices,
    row_major_steps,
)
from kohaku_ir.frontends.importing import ImportBuilder as B
from kohaku_ir.frontends.torch.registry import register_aten
from kohaku_ir.ir.op import Op

Ints = Sequence[int]


def _convolution(
    b: B,
    x: Op,
    weight: Op,
    bias: Op | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Op:
    convolve, transpose = convolutions(b, x)
    if transposed:
        return transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return convolve(x, weight, bias, stride, padding, dilation, groups)


def _addmm(b: B, bias: Op, x: Op, y: Op, *, beta: float = 1, alpha: float = 1) -> Op:
    product = b.matmul(x, y) if alpha == 1 else b.mul(b.matmul(x, y), alpha)
    return product if beta == 0 else b.add(product, bias if beta == 1 else b.mul(bias, beta))


def _max_pool(rank: int) -> Callable[..., list[Op]]:
    def convert(
        b: B, x: Op, kernel: Ints, stride: Ints = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
    ) -> list[Op]:
        windows = pool_windows(x, rank, kernel, stride or None, padding, dilation, ceil)
        steps = (0,) * (len(x.shape) - rank) + row_major_steps(x.shape[-rank:])
        return [max_pool(b, x, windows), max_pool_indices(b, x, windows, steps)]

    return convert


def _adaptive_max_pool(b: B, x: Op, counts: Ints) -> list[Op]:
    return [adaptive_max_pool(b, x, tuple(counts)), adaptive_max_pool_indices(b, x, tuple(counts))]


def _avg_pool(rank: int) -> Callable[..., Op]:
    def convert(
        b: B,
        x: Op,
        kernel: Ints,
        stride: Ints = (),
        padding: Any = 0,
        ceil: bool = False,
        count_pad: bool = True,
        divisor: int | None = None,
    ) -> Op:
        windows = pool_windows(x, rank, kernel, stride or None, padding, 1, ceil)
        mean = b.emit(tensor.AvgPool(x, windows, count_pad))
        if divisor is None:
            return mean
        return b.mul(mean, pool_divisors(x.shape[-rank:], windows[-rank:], count_pad) / divisor)

    return convert


def _batch_norm(
    b: B, x: Op, weight: Op, bias: Op, mean: Op, variance: Op, momentum: float, eps: float
) -> list[Op]:
    return [b.batch_norm(x, mean, variance, weight, bias, eps=eps)]


def _batch_norm_without_statistics(
    b: B, x: Op, weight: Op, bias: Op, training: bool, momentum: float, eps: float
) -> list[Op]:
    """What an instance norm becomes."""
    by_channel = b.unsqueeze(b.transpose(x, 0, 1), 0)
    return [b.transpose(b.squeeze(b.group_norm(by_channel, x.shape[1], weight, bias, eps), 0), 0, 1)]


def _dropout(b: B, x: Op, p: float, train: bool | None) -> list[Op]:
    return [x if train is False else b.dropout(x, p)]


def _attention(
    b: B,
    query: Op,
    key: Op,
    value: Op,
    attn_mask: Op | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Op:
    if enable_gqa:
        key, value = b.repeat_heads(key, query.shape[-3]), b.repeat_heads(value, query.shape[-3])
    return b.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale
    )


register_aten(
    {
        "convolution": _convolution,
        "linear.default": B.linear,
        "matmul.default mm.default bmm.default": B.matmul,
        "addmm.default": _addmm,
        "max_pool2d_with_indices": _max_pool(2),
        "max_pool3d_with_indices": _max_pool(3),
        "avg_pool2d": _avg_pool(2),
        "avg_pool3d": _avg_pool(3),
        "_adaptive_avg_pool2d": B.adaptive_avg_pool2d,
        "_adaptive_avg_pool3d": B.adaptive_avg_pool3d,
        "adaptive_max_pool2d adaptive_max_pool3d": _adaptive_max_pool,
        "_native_batch_norm_legit_no_training": _batch_norm,
        "_native_batch_norm_legit.no_stats": _batch_norm_without_statistics,
        "native_layer_norm": lambda b, *args: [b.layer_norm(*args)],
        "rms_norm": B.rms_norm,
        "native_group_norm": lambda b, x, weight, bias, n, c, hw, groups, eps: [
            b.group_norm(x, groups, weight, bias, eps)
        ],
        "native_dropout": _dropout,
        "scaled_dot_product_attention": _attention,
    }
)
