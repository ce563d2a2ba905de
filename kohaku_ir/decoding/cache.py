"""One layer's attention over its cache of keys and values.

Values are summed along their positions, so positions share words, and to add one the cores must write all
the words that it touches. A step therefore attends to four heads as one, with four positions of each in a
word. A token then touches a quarter as many words, and a single query no longer leaves three of a cluster's
four rows empty. A prompt has many rows anyway, so it attends to a cache of its own, head by head.
"""

import numpy as np

from kohaku_ir.dialects.prefix_attention import PrefixAttention
from kohaku_ir.dialects.tensor import State
from kohaku_ir.dialects.windows import DynamicSlice, UpdateSlice
from kohaku_ir.frontends.importing import ImportBuilder
from kohaku_ir.frontends.torch.registry import register_converter
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.types import TensorType
from kohaku_ir.layouts.matrices import Lanes
from kohaku_ir.machine import mxfp7

_HEADS, _POSITIONS, _COLUMNS = 1, 2, 3
_GROUP = mxfp7.LANES
"""So many heads, and so many positions, share a word of a step's values."""


@register_converter("kohaku_ir.cached_attention")
def cached_attention(
    b: ImportBuilder,
    query: Op,
    key: Op,
    value: Op,
    visible: Op,
    position: Op,
    last: Op,
    layer: int,
    scale: float,
) -> Op:
    """Store the keys and values of some tokens from `position` on, and attend to all that is visible.

    `visible` is [batch, tokens, capacity]. The tokens after the one numbered `last` are padding.
    """
    (batch, heads, tokens, _), width, capacity = query.shape, value.shape[_COLUMNS], visible.shape[2]
    # The queries that share a head's keys are more rows of that head.
    rows = b.reshape(b.mul(query, scale), (batch, key.shape[_HEADS], -1, query.shape[_COLUMNS]))
    value = _padded(b, value, _COLUMNS, mxfp7.LANES)
    all_keys, all_values = _padded(b, key, _HEADS, _GROUP), _padded(b, value, _HEADS, _GROUP)
    keys = _stored(b, f"cache.{layer}.keys", all_keys, position, capacity)
    tail = _tail(b, f"cache.{layer}.tail", all_values)
    length = b.add(position, tokens)
    if tokens == 1:
        is_new = b.eq(b.remainder(position, _GROUP), np.arange(_GROUP)[:, None])
        b.assign(tail, words := b.where(is_new, all_values, tail))
        values = _stored(b, f"cache.{layer}.values", words, position, capacity)
        sums = _attend_by_groups(b, _padded(b, rows, _HEADS, _GROUP), keys, values, visible, length)
    else:
        values = _stored(b, f"cache.{layer}.values", all_values, position, capacity)
        word = b.floor_divide(b.add(position, last), _GROUP)
        b.assign(tail, b.emit(DynamicSlice(values, word, _POSITIONS, _GROUP, step=_GROUP)))
        keys = _stored(b, f"prompt.{layer}.keys", key, position, capacity)
        values = _stored(b, f"prompt.{layer}.values", value, position, capacity)
        seen = b.unsqueeze(b.tile(visible, (1, heads // key.shape[_HEADS], 1)), 1)
        sums = b.emit(PrefixAttention(rows, keys, values, seen, length))
    # The greatest weight is 1, unless the row is padding and sees nothing.
    means = b.elementwise(
        lambda part, total: part / total.max(0.5),
        b.slice(sums, _COLUMNS, 0, width),
        b.slice(sums, _COLUMNS, -1, None),
    )
    return b.slice(b.reshape(means, (batch, -1, tokens, width)), _HEADS, 0, heads)


def _padded(b: ImportBuilder, x: Op, axis: int, multiple: int) -> Op:
    missing = -x.shape[axis] % multiple
    return b.pad(x, (*(0, 0) * (len(x.shape) - 1 - axis), 0, missing)) if missing else x


def _tail(b: ImportBuilder, name: str, values: Op) -> Op:
    """The last word of each column of values once more. Those are far apart, and so slow to read back."""
    data = Data(_zeros(values, _GROUP))
    in_words = TensorType(data.array.shape, layout=Lanes(_HEADS, _POSITIONS))
    return b.emit(State(name, data=data, type=in_words))


def _zeros(like: Op, positions: int) -> np.ndarray:
    return np.zeros((*like.shape[:_POSITIONS], positions, like.shape[_COLUMNS]), np.float32)


def _stored(b: ImportBuilder, name: str, window: Op, position: Op, capacity: int) -> Op:
    """A new state, once the window that holds the position has been put in it."""
    state, step = b.state(name, _zeros(window, capacity)), window.shape[_POSITIONS]
    updated = b.emit(UpdateSlice(state, b.floor_divide(position, step), _POSITIONS, window, step=step))
    b.assign(state, updated)
    return updated


def _attend_by_groups(b: ImportBuilder, rows: Op, keys: Op, values: Op, visible: Op, length: Op) -> Op:
    """Each row sees only the places of its own head."""
    batch, heads, count, depth = rows.shape
    groups, capacity = heads // _GROUP, visible.shape[2]

    def by_turns(x: Op) -> Op:
        apart = b.reshape(x, (batch, groups, _GROUP, capacity // _GROUP, _GROUP, -1))
        return b.reshape(b.transpose(apart, 2, 3), (batch, groups, _GROUP * capacity, -1))

    is_own = np.eye(_GROUP, dtype=bool).repeat(count, 0)[:, None, :, None]
    seen = b.logical_and(b.reshape(visible, (batch, 1, -1, 1, _GROUP)), is_own)
    return b.emit(
        PrefixAttention(
            b.reshape(rows, (batch, groups, _GROUP * count, depth)),
            by_turns(keys),
            by_turns(values),
            b.reshape(seen, (batch, 1, _GROUP * count, _GROUP * capacity)),
            b.mul(b.floor_divide(b.add(length, _GROUP - 1), _GROUP), _GROUP * _GROUP),
        )
    )
