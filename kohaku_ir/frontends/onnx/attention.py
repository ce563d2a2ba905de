"""ONNX's Attention."""

import math

import numpy as np

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.frontends.builder.layers import masked_softmax
from kohaku_ir.frontends.onnx.building import OnnxBuilder
from kohaku_ir.frontends.onnx.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError


@register_converter("Attention")
def _attention(
    b: OnnxBuilder,
    query: Op,
    key: Op,
    value: Op,
    mask: Op | None = None,
    past_key: Op | None = None,
    past_value: Op | None = None,
    lengths: Op | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int = 1,
) -> list[Op]:
    is_flat = len(query.shape) == 3
    if is_flat:
        query, key, value = (
            b.transpose(b.reshape(x, (*x.shape[:2], heads, -1)), 1, 2)
            for x, heads in ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
        )
    if (past_key is None) != (past_value is None) or (past_key is not None and lengths is not None):
        raise KohakuError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    if past_key is not None:
        key, value = b.cat([past_key, key], 2), b.cat([past_value, value], 2)
    (_, heads, queries, depth), keys = query.shape, key.shape[2]
    product = b.matmul(query, b.transpose(b.repeat_heads(key, heads), 2, 3))
    raw = b.mul(product, depth**-0.5 if scale is None else scale)
    scores = b.mul(b.tanh(b.div(raw, softcap)), softcap) if softcap > 0 else raw

    start = b.constant(0 if past_key is None else past_key.shape[2])
    allowed = b.constant(np.ones(keys, bool))
    if lengths is not None:
        lengths = b.reshape(lengths, (-1, 1, 1, 1))
        start, allowed = b.sub(lengths, queries), b.lt(np.arange(keys), lengths)
    ahead = b.sub(np.arange(keys) - np.arange(queries)[:, None], start)
    if is_causal or right_window_size >= 0:
        allowed = b.logical_and(allowed, b.le(ahead, 0 if is_causal else right_window_size))
    if left_window_size >= 0:
        allowed = b.logical_and(allowed, b.ge(ahead, -left_window_size))
    if mask is not None:
        mask = b.where(mask, 0.0, -math.inf) if dtype_of(mask) == "bool" else b.cast(mask, float)
        mask = b.pad(mask, (0, max(keys - mask.shape[-1], 0)), value=-math.inf)
    bias = b.where(allowed, 0.0 if mask is None else mask, -math.inf)

    weights, has_keys = masked_softmax(b, scores, bias)
    y = b.where(has_keys, b.matmul(weights, b.repeat_heads(value, heads)), 0)
    stages = [raw, scores, b.add(scores, bias), b.where(has_keys, weights, 0)]
    return [b.flatten(b.transpose(y, 1, 2), 2) if is_flat else y, key, value, stages[qk_matmul_output_mode]]
