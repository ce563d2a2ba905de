"""One layer's attention over its cache of keys and values.

Values are summed along their positions, so 16 positions share a word, and to add one the cores must write
all the words that it touches. A step's cache therefore takes four heads by turns, as one head of four times
the length: a token then touches a quarter as many words, and a single query no longer leaves three of a
cluster's four rows empty. A prompt has many rows anyway, so it attends to a cache of its own without that.
"""

from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects.prefix_attention import PrefixAttention
from kohaku_ir.dialects.windows import DynamicSlice, UpdateSlice
from kohaku_ir.formula import LANES
from kohaku_ir.frontends.importing import ImportBuilder
from kohaku_ir.frontends.torch.registry import register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.machine import mxfp7

_HEADS, _SLOTS = 1, 2


class _Tokens(NamedTuple):
    """Each is [batch, heads, tokens, columns]."""

    query: Op
    key: Op
    value: Op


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
    heads, tokens, width = value.shape[1:]
    value = b.pad(value, (0, -width % mxfp7.LANES)) if width % mxfp7.LANES else value
    new = _Tokens(b.mul(query, scale), key, value)
    cache = _Cache(b, f"cache.{layer}", new, visible.shape[2], mxfp7.LANES if heads > 2 else heads)
    tail = b.state(f"cache.{layer}.tail", np.zeros(cache.shape(LANES, value), np.float32))
    per_word = LANES // cache.turns
    if tokens == 1:
        by_position = (*tail.shape[:_SLOTS], per_word, cache.turns, -1)
        is_new = b.eq(b.remainder(position, per_word), np.arange(per_word)[:, None, None])
        words = b.where(is_new, b.unsqueeze(cache.slots(value), _SLOTS), b.reshape(tail, by_position))
        b.assign(tail, words := b.reshape(words, tail.shape))
        sums = cache.attend(*cache.store(position, words), visible, position)
    else:
        _, values = cache.store(position, cache.slots(value))
        word = b.floor_divide(b.add(position, last), per_word)
        b.assign(tail, b.emit(DynamicSlice(values, word, _SLOTS, LANES, step=LANES)))
        own = _Cache(b, f"prompt.{layer}", new, visible.shape[2], 1)
        sums = own.attend(*own.store(position, value), visible, position)
    # The greatest weight is 1, unless the row is padding and sees nothing.
    means = b.elementwise(
        lambda part, total: part / total.max(0.5), b.slice(sums, 3, 0, width), b.slice(sums, 3, -1, None)
    )
    means = b.reshape(means, (query.shape[0], -1, tokens, width))
    return b.slice(means, _HEADS, 0, query.shape[_HEADS])


class _Cache:
    """Slot `position * turns + k` holds the head `k` of each group of so many heads."""

    def __init__(self, b: ImportBuilder, name: str, new: _Tokens, capacity: int, turns: int) -> None:
        self._b, self._new, self.turns = b, new, turns
        self._keys, self._values = (
            b.state(f"{name}.{what}", np.zeros(self.shape(capacity * turns, like), np.float32))
            for what, like in (("keys", new.key), ("values", new.value))
        )

    def shape(self, slots: int, like: Op) -> tuple[int, ...]:
        return like.shape[0], -(-like.shape[_HEADS] // self.turns), slots, like.shape[3]

    def slots(self, x: Op) -> Op:
        """New keys or values in the order of the slots."""
        batch, groups, count, columns = self.shape(x.shape[2] * self.turns, x)
        by_turn = self._b.reshape(self._whole_groups(x), (batch, groups, self.turns, -1, columns))
        return self._b.reshape(self._b.transpose(by_turn, 2, 3), (batch, groups, count, columns))

    def store(self, position: Op, values: Op) -> tuple[Op, Op]:
        """Put in the new keys, and the slots of values that hold that position."""
        b, updated = self._b, []
        for state, window in ((self._keys, self.slots(self._new.key)), (self._values, values)):
            step = window.shape[_SLOTS]
            offset = b.floor_divide(position, step // self.turns)
            updated.append(b.emit(UpdateSlice(state, offset, _SLOTS, window, step=step)))
            b.assign(state, updated[-1])
        return updated[0], updated[1]

    def attend(self, keys: Op, values: Op, visible: Op, position: Op) -> Op:
        """The queries of a group's heads are its rows, and each sees only the slots of its own head."""
        b, (query, key, _) = self._b, self._new
        batch, tokens, capacity = visible.shape
        sharing = query.shape[_HEADS] // key.shape[_HEADS]
        by_key = b.reshape(query, (batch, key.shape[_HEADS], sharing * tokens, -1))
        rows = b.reshape(self._whole_groups(by_key), self.shape(self.turns * sharing * tokens, key))
        is_own = np.eye(self.turns, dtype=bool)[:, None, None, None, :].repeat(sharing, 1)
        seen = b.logical_and(b.reshape(visible, (batch, 1, 1, tokens, capacity, 1)), is_own)
        seen = b.reshape(seen, (batch, 1, rows.shape[2], capacity * self.turns))
        return b.emit(PrefixAttention(rows, keys, values, seen, b.mul(b.add(position, tokens), self.turns)))

    def _whole_groups(self, x: Op) -> Op:
        missing = -x.shape[_HEADS] % self.turns
        return self._b.pad(x, (0, 0, 0, 0, 0, missing)) if missing else x
