"""One layer's attention over its cache of keys and values."""

import numpy as np

from kohaku_ir.dialects.prefix_attention import PrefixAttention
from kohaku_ir.dialects.windows import DynamicSlice, UpdateSlice
from kohaku_ir.formula import LANES
from kohaku_ir.frontends.importing import ImportBuilder
from kohaku_ir.frontends.torch.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.machine import mxfp7

_POSITIONS = 2


@register_converter("kohaku_ir.cached_attention")
def cached_attention(
    b: ImportBuilder,
    query: Op,
    key: Op,
    value: Op,
    visible: Op,
    position: Op,
    layer: int,
    scale: float,
) -> Op:
    """Store the keys and values of some tokens from `position` on, and attend to all that is visible.

    All three are [batch, heads, tokens, columns], and `visible` is [batch, tokens, capacity].
    """
    batch, heads, tokens, width = value.shape
    group, capacity = query.shape[1] // heads, visible.shape[2]
    padded = b.pad(value, (0, -width % mxfp7.LANES)) if width % mxfp7.LANES else value
    keys, values = (
        b.state(f"cache.{layer}.{name}", np.zeros((batch, heads, capacity, new.shape[3]), np.float32))
        for name, new in (("keys", key), ("values", padded))
    )
    all_keys = _stored(b, keys, key, position)
    all_values = _stored(b, values, _as_whole_words(b, values, padded, position), position)
    # The heads of a group are more rows against the keys that they share.
    rows = b.reshape(b.mul(query, scale), (batch, heads, group * tokens, -1))
    seen = b.reshape(b.tile(visible, (1, group, 1)), (batch, 1, group * tokens, capacity))
    sums = b.emit(PrefixAttention(rows, all_keys, all_values, seen, b.add(position, tokens)))
    # The greatest weight is 1, unless the row is padding and sees nothing.
    means = b.elementwise(
        lambda part, total: part / total.max(0.5), b.slice(sums, 3, 0, width), b.slice(sums, 3, -1, None)
    )
    return b.reshape(means, (batch, heads * group, tokens, width))


def _stored(b: ImportBuilder, cache: Op, window: Op, position: Op) -> Op:
    step = window.shape[_POSITIONS]
    updated = b.emit(UpdateSlice(cache, b.floor_divide(position, step), _POSITIONS, window, step=step))
    b.assign(cache, updated)
    return updated


def _as_whole_words(b: ImportBuilder, cache: Op, value: Op, position: Op) -> Op:
    """Values are summed along their positions, so 16 of those share a word. A new one joins the others."""
    if value.shape[_POSITIONS] > 1:
        return value
    neighbours = b.emit(DynamicSlice(cache, b.floor_divide(position, LANES), _POSITIONS, LANES, step=LANES))
    return b.where(b.eq(b.remainder(position, LANES), np.arange(LANES)[:, None]), value, neighbours)
