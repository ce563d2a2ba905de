"""A cluster's arithmetic, a sub-tile at a time.

An entry in L1 holds `q` times its scale's mantissa as int16, ordered [pair of K][lane][2], so that a
dot product of two entries is the exact significand of 16 terms. The scales' exponents lie beside it.
An FP22 value is kept with its sign in bit 31, its exponent in bits 29:23 and its fraction in 22:9.
"""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from kohaku_ir import mxfp7
from kohaku_ir.targets.tpu.isa.cluster import TRUE_ANCHOR
from kohaku_ir.targets.tpu.sim.common import wrapped
from kohaku_ir.targets.tpu.sim.jit import check_signals, compiled
from kohaku_ir.targets.tpu.sim.simd import (
    F32,
    I16,
    I32,
    I64,
    Lanes,
    LanesType,
    greatest,
    lanewise,
    load,
    loader,
    maximum,
    minimum,
    pointer,
    store,
    where,
)
from kohaku_ir.targets.tpu.sim.state import Record

_SIGN, _MAGNITUDE, _EXPONENT, _FRACTION = -(1 << 31), 0x3FFFFFFF, 0x3F800000, 0x7FFFFF
_UNIT = 1 << 23
_SCALES = mxfp7.scale_table()
_FACTORS = mxfp7.factor_table().astype(np.float32).view(np.int32)
_load_entry, _load_four = loader(64), loader(4)


def _round_to_15_bits(bits: Lanes, sticky: Any = 0) -> Lanes:
    return (bits + 0xFF + ((bits >> 9) & 1 | sticky)) & ~0x1FF


def _scaled(dot: Lanes, a_exponents: Lanes, b_exponents: Lanes, anchor: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded size of a product as float32 bits, and what to add to its exponent."""
    size = maximum(dot, -dot)
    # Float32 has 24 bits, and the product may have 25: fold the last into its neighbour.
    last = size & (size >> 24)
    rows = a_exponents.pick([lane // 4 for lane in range(16)]) - anchor - 70
    scale = rows + b_exponents.pick([lane % 4 for lane in range(16)])
    return _round_to_15_bits(((size ^ last) | (last << 1)).to(F32).view(I32)), scale


@lanewise
def _true_term(dot: Lanes, a_exponents: Lanes, b_exponents: Lanes) -> Lanes:
    """With the anchor of a true product the exponent is always in range."""
    rounded, scale = _scaled(dot, a_exponents, b_exponents, dot.like(TRUE_ANCHOR))
    return where(dot == 0, 0, (rounded + (scale << 23)) | (dot & _SIGN))


@lanewise
def _term(dot: Lanes, a_exponents: Lanes, b_exponents: Lanes, anchor: Lanes) -> tuple[Lanes, Lanes]:
    """The FP22 terms, and 1 where the exponent wrapped."""
    rounded, scale = _scaled(dot, a_exponents, b_exponents, anchor)
    exponent = (rounded >> 23) + scale
    bits = (rounded + (scale << 23)) & _MAGNITUDE
    term = where((dot != 0) & (bits >= _UNIT), bits | (dot & _SIGN), 0)
    return term, ((dot != 0) & ((exponent < 1) | (exponent > 127))).to(I32)


@lanewise
def add(a: Lanes, b: Lanes) -> Lanes:
    """The FP22 sum, which rounds up on lost bits even in a subtraction."""
    size_a, size_b = a & _MAGNITUDE, b & _MAGNITUDE
    big, small = maximum(size_a, size_b), minimum(size_a, size_b)
    distance = minimum((big >> 23) - (small >> 23), 31)
    whole = (small & _FRACTION | _UNIT) >> 1
    aligned = whole >> distance
    lost = ((aligned << distance) != whole).to(I32)
    opposed = (a ^ b) >> 31
    total = ((big & _FRACTION | _UNIT) >> 1) + ((aligned ^ opposed) - opposed)
    # A total of zero comes out below the least exponent too.
    size = _round_to_15_bits(total.to(F32).view(I32), lost) - (149 << 23) + (big & _EXPONENT)
    sign = where(size_a > size_b, a, b) & _SIGN
    result = where(size < _UNIT, 0, where(size >= _EXPONENT, _MAGNITUDE & ~0x1FF, size) | sign)
    return where(small == 0, a | b, result)


@lanewise
def to_fp16(value: Lanes) -> tuple[Lanes, Lanes]:
    """The FP16 bits, and 1 where they saturated."""
    size = value & _MAGNITUDE
    half = ((size + 0xFFF + ((size >> 13) & 1)) >> 13) - (48 << 10)
    return where(half < 0x400, 0, minimum(half, 0x7BFF)) | ((value >> 16) & 0x8000), (half > 0x7BFF).to(I32)


@intrinsic
def _dot(typing: Any, a: Any, entries: Any, start: Any) -> Any:
    """Entry `a` times the one at `entries[start:]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = []
        for pair in range(16):
            at = pointer(context, builder, entries, args[1], builder.add(args[2], I64(4 * pair)), 4)
            left = Lanes(builder, args[0]).pick([4 * pair + lane // 4 for lane in range(16)])
            right = Lanes(builder, builder.load(at, align=4)).pick([lane % 4 for lane in range(16)])
            products = left.view(I16, 32).to(I32) * right.view(I16, 32).to(I32)
            # LLVM knows this shape as one instruction, such as x86's pmaddwd.
            parts.append(products.pick(range(0, 32, 2)) + products.pick(range(1, 32, 2)))
        return sum(parts[1:], parts[0]).value

    return LanesType(16)(a, entries, types.int64), generate


@compiled
def _row_of_terms(s: Record, u: Record, f: Record, row: int, b_bank: int) -> bool:
    """Multiply an A entry by the B entries at `s.columns`. True if an exponent wrapped."""
    # Short loops, one for each stage, keep more sub-tiles in flight than one long loop would.
    a, a_exponents = _load_entry(u.entries, 64 * row), _load_four(u.exponents, 4 * row)
    terms, count, any_wrap = s.terms, f.gn, False
    for h in range(count):
        store(terms, 16 * h, _dot(a, u.entries, 64 * (b_bank + s.columns[h])))
    if f.anchor == TRUE_ANCHOR:
        for h in range(count):
            b_exponents = _load_four(u.exponents, 4 * (b_bank + s.columns[h]))
            store(terms, 16 * h, _true_term(load(terms, 16 * h), a_exponents, b_exponents))
        return False
    for h in range(count):
        b_exponents = _load_four(u.exponents, 4 * (b_bank + s.columns[h]))
        term, wraps = _term(load(terms, 16 * h), a_exponents, b_exponents, f.anchor)
        store(terms, 16 * h, term)
        any_wrap |= greatest(wraps) != 0
    return any_wrap


@compiled
def sweep(s: Record, u: Record, f: Record, a_bank: int, b_bank: int) -> bool:
    """Run a GEMM whose banks start at those entries. True if a term's exponent wrapped."""
    wraps, tiles = False, s.acc_subtiles
    for block in range(f.nk):
        check_signals()
        for h in range(f.gn):
            s.columns[h] = wrapped(f.boff + h * f.nk + block, s.bank_entries)
        tile, fresh = 0, block == 0 and not f.acc
        for g in range(f.gm):
            row = a_bank + wrapped(f.aoff + g * f.nk + block, s.bank_entries)
            wraps |= _row_of_terms(s, u, f, row, b_bank)
            for h in range(f.gn):
                term = load(s.terms, 16 * h)
                store(u.accumulator, 16 * tile, term if fresh else add(load(u.accumulator, 16 * tile), term))
                tile = tile + 1 if tile + 1 < tiles else 0
    return wraps


@lanewise
def _larger_size(a: Lanes, b: Lanes) -> Lanes:
    return maximum(a & 0x7FFF, b & 0x7FFF)


@lanewise
def _quantised(half: Lanes, factor: Lanes, mantissa: Lanes) -> Lanes:
    size = half & 0x7FFF
    value = where(size < 0x400, size.to(F32) * 2.0**-24, ((size << 13) + (112 << 23)).view(F32))
    q = minimum(((value * factor.view(F32)).to(I32) + 1) >> 1, 63) * mantissa
    return where(half > 0x7FFF, -q, q)


@intrinsic
def _interleaved(typing: Any, halves: Any) -> Any:
    """128 int16 in the order [lane][K] as an entry."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = Lanes(builder, args[0]).to(I16).view(I32, 64)
        return pairs.pick([16 * lane + pair for pair in range(16) for lane in range(4)]).value

    return LanesType(64)(halves), generate


_load_halves = loader(128)


@compiled
def load_entry(s: Record, u: Record, entry: int, source: Any, start: int, packed_side: int) -> None:
    """Put into L1 the entry at `source[start:]`: FP16 if `packed_side` is negative, else pre-quantised."""
    values = s.halves
    for lane in range(4):
        if packed_side < 0:
            low, high = load(source, start + 32 * lane), load(source, start + 32 * lane + 16)
            scale = np.int64(_SCALES[greatest(_larger_size(low, high))])
            store(values, 32 * lane, _quantised(low, _FACTORS[scale], 8 + (scale & 7)))
            store(values, 32 * lane + 16, _quantised(high, _FACTORS[scale], 8 + (scale & 7)))
        else:
            scale = np.int64(source[start + 1 - (lane >> 1)]) >> (0 if lane & 1 else 8) & 255
            for k in range(32):
                slot = 4 * (k & 7) + lane if packed_side else 8 * lane + (k & 7)
                top = 255 - 7 * slot
                at = start + 16 * (k >> 3) + (top >> 4)
                window = np.int64(source[at]) << 16 | np.int64(source[at - 1])
                values[32 * lane + k] = (window << (47 - (top & 15)) >> 57) * (8 + (scale & 7))
        u.exponents[4 * entry + lane] = scale >> 3
    store(u.entries, 64 * entry, _interleaved(_load_halves(values, 0)))
