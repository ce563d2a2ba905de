"""Bringing entries into a cluster's L1: the quantiser, and the unpacking of pre-quantised ones.

An entry in L1 holds `q` times its scale's mantissa as int16, ordered [pair of K][lane][2], so that a
dot product of two entries is the exact significand of 16 terms. The scales' exponents lie beside it,
in the place of a float32's exponent.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.extending import intrinsic

from kohaku_ir.machine import mxfp7
from kohaku_ir.targets.tpu.sim.jit import compiled
from kohaku_ir.targets.tpu.sim.simd import (
    F32,
    I16,
    I32,
    Lanes,
    LanesType,
    greatest,
    lanewise,
    load,
    loader,
    maximum,
    minimum,
    store,
    where,
)
from kohaku_ir.targets.tpu.sim.state import Record

FP16 = -1
"""The `side` of an entry that is not pre-quantised."""
_SCALES = mxfp7.scale_table()
_FACTORS = mxfp7.factor_table().astype(np.float32).view(np.int32)
_load_halves = loader(128)


@lanewise
def _larger_size(a: Lanes, b: Lanes) -> Lanes:
    return maximum(a & 0x7FFF, b & 0x7FFF)


@lanewise
def _quantised(half: Lanes, factor: Lanes, mantissa: Lanes) -> Lanes:
    size = half & 0x7FFF
    value = where(size < 0x400, size.to(F32) * 2.0**-24, ((size << 13) + (112 << 23)).view(F32))
    q = minimum(((value * factor.view(F32)).to(I32) + 1) >> 1, 63) * mantissa
    return where(half > 0x7FFF, -q, q)


def _bit_fields(word: Lanes, tops: Sequence[int], width: int) -> Lanes:
    """In each lane the signed field of a 256-bit word whose highest bit is that of `tops`."""
    window = word.pick([top // 16 for top in tops]) << 16 | word.pick([max(top // 16 - 1, 0) for top in tops])
    return window << [15 - top % 16 for top in tops] >> 32 - width


def _unpacker(lane_step: int, k_step: int) -> Any:
    """Element (lane, k) of a word is in slot `lane * lane_step + k * k_step`."""
    order = [(lane, 2 * pair + odd) for pair in range(4) for lane in range(4) for odd in range(2)]

    def unpack(word: Lanes, first_word: Lanes) -> tuple[Lanes, Lanes]:
        mantissas = (_bit_fields(first_word, [31 - 8 * lane for lane, _ in order[:16]], 8) & 7) + 8
        tops = [255 - 7 * (lane * lane_step + k * k_step) for lane, k in order]
        return _bit_fields(word, tops[:16], 7) * mantissas, _bit_fields(word, tops[16:], 7) * mantissas

    return lanewise(unpack)


def _pairer(order: Sequence[int]) -> Any:
    """Takes 128 int16 to 64 pairs in that order."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return Lanes(builder, args[0]).to(I16).view(I32, 64).pick(order).value

    return intrinsic(lambda typing, halves: (LanesType(64)(halves), generate))


_unpack_a, _unpack_b = _unpacker(8, 1), _unpacker(1, 4)
_paired, _interleaved = _pairer(range(64)), _pairer([16 * (i % 4) + i // 4 for i in range(64)])


@compiled
def load_entry(s: Record, u: Record, entry: int, source: Any, start: int, side: int) -> None:
    """Put into L1 the entry at `source[start:]`, which is FP16 or is packed for `side`."""
    values = s.halves
    if side == FP16:
        for lane in range(4):
            low, high = load(source, start + 32 * lane), load(source, start + 32 * lane + 16)
            scale = np.int64(_SCALES[greatest(_larger_size(low, high))])
            store(values, 32 * lane, _quantised(low, _FACTORS[scale], 8 + (scale & 7)))
            store(values, 32 * lane + 16, _quantised(high, _FACTORS[scale], 8 + (scale & 7)))
            u.exponents[4 * entry + lane] = scale >> 3 << 23
        store(u.entries, 64 * entry, _interleaved(_load_halves(values, 0)))
        return
    first_word, scales = load(source, start), np.int64(source[start]) | np.int64(source[start + 1]) << 16
    for i in range(4):
        word = load(source, start + 16 * i)
        low, high = _unpack_b(word, first_word) if side else _unpack_a(word, first_word)
        store(values, 32 * i, low)
        store(values, 32 * i + 16, high)
        u.exponents[4 * entry + i] = (scales >> 27 - 8 * i & 31) << 23
    store(u.entries, 64 * entry, _paired(_load_halves(values, 0)))
