"""A cluster's sweep and its FP22 arithmetic, a sub-tile at a time.

An FP22 value is kept as the bits of the float32 that equals it. `entries` has the form of the operands.
"""

from typing import Any

from numba.core import types
from numba.extending import intrinsic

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

_SIGN, _MAGNITUDE, _EXPONENT = -(1 << 31), 0x7FFFFFFF, 0x7F800000
_REBIAS = 127 - 63
_LEAST, _TOP_BINADE, _GREATEST = (1 + _REBIAS) << 23, (127 + _REBIAS) << 23, ((128 + _REBIAS) << 23) - 0x200
_load_entry, _load_four = loader(64), loader(4)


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


def _rounded(dot: Lanes) -> Lanes:
    """An integer of up to 25 bits as a float of 15, ties to even."""
    # Float32 has only 24 bits, so fold a 25th into its neighbour. Veltkamp's split then rounds.
    last = dot & (maximum(dot, -dot) >> 24)
    exact = ((dot ^ last) | (last << 1)).to(F32)
    spread = exact * 513.0
    return spread - (spread - exact)


def _scale(a_exponents: Lanes, b_exponents: Lanes, offset: Any) -> Lanes:
    rows = a_exponents.pick([lane // 4 for lane in range(16)]) + offset
    return rows + b_exponents.pick([lane % 4 for lane in range(16)])


@lanewise
def _true_term(dot: Lanes, a_exponents: Lanes, b_exponents: Lanes) -> Lanes:
    scale = _scale(a_exponents, b_exponents, (127 - 6 - TRUE_ANCHOR) << 23)
    return (_rounded(dot) * scale.view(F32)).view(I32)


@lanewise
def _term(dot: Lanes, a_exponents: Lanes, b_exponents: Lanes, anchor: Lanes) -> tuple[Lanes, Lanes]:
    """The terms for any anchor, and 1 where the exponent wrapped."""
    bits = _rounded(dot).view(I32)
    exponent = ((bits >> 23) & 255) + (_scale(a_exponents, b_exponents, 0) >> 23) - anchor - (6 + _REBIAS)
    term = bits & ~_EXPONENT | (((exponent & 127) + _REBIAS) << 23)
    wraps = (dot != 0) & ((exponent < 1) | (exponent > 127))
    return where((dot != 0) & ((exponent & 127) != 0), term, 0), wraps.to(I32)


@lanewise
def _sum(a: Lanes, b: Lanes) -> Lanes:
    """The FP22 sum without its limits. Lost bits round it up even in a subtraction."""
    # Scale the larger operand to a 23-bit integer, and cut the smaller off there.
    exponent = maximum(maximum(a & _EXPONENT, b & _EXPONENT), _LEAST)
    up = (exponent.like((2 * 127 + 22 << 23) - (1 << 32)) - exponent).view(F32)
    x, y = a.view(F32) * up, b.view(F32) * up
    whole_x, whole_y = x.whole_part(), y.whole_part()
    lost = ((whole_x != x) | (whole_y != y)).to(I32)
    total = (whole_x + whole_y).view(I32)
    rounded = (total + 0xFF + ((total >> 9) & 1 | lost)) & ~0x1FF
    return (rounded.view(F32) * (exponent - (22 << 23)).view(F32)).view(I32)


@lanewise
def add(a: Lanes, b: Lanes) -> Lanes:
    total = _sum.inline(a, b)
    size = total & _MAGNITUDE
    saturates = (size >= _TOP_BINADE) & (a != 0) & (b != 0)
    return where(size < _LEAST, 0, where(saturates, total & _SIGN | _GREATEST, total))


@lanewise
def to_fp16(value: Lanes) -> tuple[Lanes, Lanes]:
    """The FP16 bits, and 1 where they saturated."""
    size = value & _MAGNITUDE
    half = ((size + 0xFFF + ((size >> 13) & 1)) >> 13) - (112 << 10)
    return where(half < 0x400, 0, minimum(half, 0x7BFF)) | ((value >> 16) & 0x8000), (half > 0x7BFF).to(I32)


@compiled
def from_fp22(bits: int) -> int:
    """The value whose hardware form is the low 22 bits."""
    exponent = bits >> 14 & 127
    return (bits >> 21 & 1) * _SIGN | (exponent + _REBIAS) << 23 | (bits & 0x3FFF) << 9 if exponent else 0


@compiled
def _add_true_terms(s: Record, u: Record, a_exponents: Any, tile: int, count: int, fresh: bool) -> None:
    for h in range(count):
        term = _true_term(load(s.dots, 16 * h), a_exponents, _load_four(u.exponents, 4 * s.columns[h]))
        store(s.dots, 16 * h, term)
    for h in range(count):
        term, at = load(s.dots, 16 * h), 16 * (tile + h)
        store(u.accumulator, at, term if fresh else _sum(load(u.accumulator, at), term))


@compiled
def _add_any_terms(s: Record, u: Record, a_exponents: Any, tile: int, f: Record, fresh: bool) -> bool:
    any_wrap = False
    for h in range(f.gn):
        b_exponents, at = _load_four(u.exponents, 4 * s.columns[h]), 16 * wrapped(tile + h, s.acc_subtiles)
        term, wraps = _term(load(s.dots, 16 * h), a_exponents, b_exponents, f.anchor)
        store(u.accumulator, at, term if fresh else add(load(u.accumulator, at), term))
        any_wrap |= greatest(wraps) != 0
    return any_wrap


@compiled
def sweep(s: Record, u: Record, f: Record, a_bank: int, b_bank: int) -> bool:
    """Run a GEMM whose banks start at those entries. True if a term's exponent wrapped."""
    # Sums of true products stay far from FP22's limits. Other values lie only below sub-tile `u.extreme`.
    gn, wraps = f.gn, False
    if f.anchor != TRUE_ANCHOR or f.gm * gn > s.acc_subtiles:
        u.extreme = max(u.extreme, f.gm * gn)
    elif not f.acc and f.gm * gn >= u.extreme:
        u.extreme = 0
    for block in range(f.nk):
        check_signals()
        fresh = block == 0 and not f.acc
        for h in range(gn):
            s.columns[h] = b_bank + wrapped(f.boff + h * f.nk + block, s.bank_entries)
        for g in range(f.gm):
            row = a_bank + wrapped(f.aoff + g * f.nk + block, s.bank_entries)
            a, a_exponents = _load_entry(u.entries, 64 * row), _load_four(u.exponents, 4 * row)
            # Short loops, one for each stage, keep more sub-tiles in flight than one long loop would.
            for h in range(gn):
                store(s.dots, 16 * h, _dot(a, u.entries, 64 * s.columns[h]))
            if g * gn < u.extreme:
                wraps |= _add_any_terms(s, u, a_exponents, g * gn, f, fresh)
            else:
                _add_true_terms(s, u, a_exponents, g * gn, gn, fresh)
    return wraps
