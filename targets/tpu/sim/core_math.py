"""A vector core's E8M15 arithmetic. A value is kept as the float32 whose top 24 bits it is."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from kohaku_ir.targets.tpu.isa import vector
from kohaku_ir.targets.tpu.sim import state as st
from kohaku_ir.targets.tpu.sim.jit import compiled
from kohaku_ir.targets.tpu.sim.simd import F32, F64, I32, I64, Lanes, lanewise, load, minimum, store, where
from kohaku_ir.targets.tpu.sim.state import Record

SIGN, MAGNITUDE, INFINITY, NAN, ONE = -(1 << 31), 0x7FFFFFFF, 0x7F800000, 0x7FC00000, 0x3F800000
ZERO_ROW, ONE_ROW = st.CONSTANTS, st.CONSTANTS + 1
_LEAST = 1 << 23
MOV, NEG, ABS, ADD, SUB, MUL, FMA, FNMA, MAX, MIN, SEL, CMPLT, CMPGT, CMPEQ, EXP2, LOG2, INV, RSQRT = sorted(
    form.code for form in vector.ALU_OPERANDS
)


def _flushed(x: Lanes) -> Lanes:
    return where((x & INFINITY) == 0, x & SIGN, x)


def _double(x: Lanes) -> Lanes:
    return x.view(F32).to(F64)


def _size(x: Lanes) -> Lanes:
    return (x.view(I64) & (1 << 63) - 1).view(F64)


@lanewise
def _fma(a: Lanes, b: Lanes, c: Lanes, flip_a: Lanes, flip_c: Lanes) -> Lanes:
    """The addend is cut off at the product's last bit; after that a double holds the sum exactly."""
    a, b, c = _flushed(a ^ flip_a), _flushed(b), _flushed(c ^ flip_c)
    product, addend = _double(a) * _double(b), _double(c)
    last_bit = _double(a & INFINITY) * _double(b & INFINITY) * 2.0**-30
    scaled = addend * (-last_bit.view(I64) + (2046 << 52)).view(F64)
    kept = scaled.whole_part()
    sticky = ((kept != scaled) | (addend == 0.0)).to(I64)
    total = (product + kept * last_bit).view(I64)
    rounded = ((total + ((1 << 36) - 1) + ((total >> 37) & 1 | sticky)) & -(1 << 37)).view(F64)
    rounded = where(_size(rounded) < 2.0**-126, rounded * 0.0, rounded)
    finite = where((product == 0.0) | (_size(scaled) >= 2.0**48), addend, rounded)
    special = product + addend
    result = where(_size(special) < math.inf, finite, special).to(F32).view(I32)
    return where((result & MAGNITUDE) > INFINITY, NAN, result)


@lanewise
def _mov(x: Lanes, keep: Lanes, flip: Lanes) -> Lanes:
    size = x & MAGNITUDE
    return where(size > INFINITY, NAN, where(size < _LEAST, 0, x & keep ^ flip))


def _ordered(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Integers in the order of the values, and where neither is a NaN."""
    size_a, size_b = a & MAGNITUDE, b & MAGNITUDE
    numbers = (size_a <= INFINITY) & (size_b <= INFINITY)
    return where(a < 0, -size_a, size_a), where(b < 0, -size_b, size_b), numbers


@lanewise
def _less(a: Lanes, b: Lanes) -> Lanes:
    left, right, numbers = _ordered(a, b)
    return where((left < right) & numbers, a.like(ONE), 0)


@lanewise
def _equal(a: Lanes, b: Lanes) -> Lanes:
    left, right, numbers = _ordered(a, b)
    return where((left == right) & numbers, a.like(ONE), 0)


@lanewise
def _select(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return _mov.inline(where((c & MAGNITUDE) != 0, a, b), -1, 0)


@lanewise
def from_fp16(half: Lanes) -> Lanes:
    size = half & 0x7FFF
    normal = where(size >= 0x7C00, (size << 13) | INFINITY, (size << 13) + (112 << 23))
    return where(size < 0x400, (size.to(F32) * 2.0**-24).view(I32), normal) | ((half << 16) & SIGN)


@lanewise
def to_fp16(x: Lanes) -> tuple[Lanes, Lanes]:
    """The FP16 bits, and 1 where a finite value saturated."""
    size = x & MAGNITUDE
    normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13
    # Adding 0.5 rounds to a multiple of 2^-24.
    subnormal = (size.view(F32) + 0.5).view(I32) - 0x3F000000
    finite = where(size < 113 << 23, subnormal, minimum(normal, 0x7BFF))
    special = where(size > INFINITY, (size >> 13) & 0x1FF | 0x7E00, 0x7C00)
    half = where(size < INFINITY, finite, special) | ((x >> 16) & 0x8000)
    return half, ((size < INFINITY) & (normal > 0x7BFF)).to(I32)


@compiled
def from_fp32(bits: Any) -> int:
    size = bits & MAGNITUDE
    if size > INFINITY:
        return (bits | NAN) & ~0xFF
    return bits & SIGN | (0 if size < _LEAST else (size + 0x7F + (size >> 8 & 1)) & ~0xFF)


def _segments(function: Callable[[float], float]) -> list[list[int]]:
    """For each of 32 segments, the fixed-point quadratic through its three Chebyshev nodes."""
    reach = math.sqrt(3) / 4
    rows = []
    for segment in range(32):
        low, middle, high = (function((segment + x) / 32) for x in (0.5 - reach, 0.5, 0.5 + reach))
        slope, curve = (high - low) / (2 * reach), (high + low - 2 * middle) / (2 * reach * reach)
        coefficients = (middle - slope / 2 + curve / 4, slope - curve, curve)
        rows.append([round(q * 2**bits) for q, bits in zip(coefficients, (20, 24, 28), strict=True)])
    return rows


_QUADRATICS = np.array(
    [
        _segments(lambda t: 2**t - 1),
        _segments(lambda t: math.log2(1 + t)),
        _segments(lambda t: 1 / (1 + t)),
        _segments(lambda t: 1 / math.sqrt(1 + t)),
        _segments(lambda t: 1 / math.sqrt(2 * (1 + t))),
    ]
)


@compiled
def _poly(table: int, argument: int) -> int:
    if argument == 0 and table < 4:
        return 0 if table < 2 else 1 << 20
    segment, u = argument >> 12, argument & 4095
    slope = _QUADRATICS[table, segment, 1] + ((_QUADRATICS[table, segment, 2] * u + 32768) >> 16)
    return _QUADRATICS[table, segment, 0] + ((slope * u + 32768) >> 16)


@compiled
def _pack(total: int, base: int) -> int:
    top = 63 - leading_zeros(total)
    wide = total << (40 - top)
    bits = ((top + base - 1) << 15) + ((wide + (1 << 24) - 1 + (wide >> 25 & 1)) >> 25)
    return 0 if bits < 1 << 15 else min(bits << 8, INFINITY)


@compiled
def _function(op: int, x: int) -> int:
    size, sign = x & MAGNITUDE, x & SIGN
    exponent, fraction = size >> 23, size >> 8 & 0x7FFF
    if size > INFINITY:
        return NAN
    if op == EXP2:
        if exponent > 134:
            return 0 if sign else INFINITY
        fixed = ((((32768 + fraction) << 10) >> min(134 - exponent, 26)) + 1) >> 1
        fixed = (-fixed if sign else fixed) << 39 >> 39
        return _pack((1 << 20) + _poly(0, fixed & 0x1FFFF), (fixed >> 17) + 107)
    if op == INV:
        if exponent == 0 or exponent == 255:
            return sign | (0 if exponent else INFINITY)
        return sign | _pack(_poly(2, 4 * fraction), 234 - exponent)
    if exponent == 0:
        return SIGN | INFINITY if op == LOG2 else INFINITY
    if sign:
        return NAN
    if exponent == 255:
        return INFINITY if op == LOG2 else 0
    if op == RSQRT:
        return _pack(_poly(3 + ((exponent - 127) & 1), 4 * fraction), 107 - ((exponent - 127) >> 1))
    total = ((exponent - 127) << 20) + _poly(1, 4 * fraction)
    return 0 if total == 0 else (SIGN if total < 0 else 0) | _pack(abs(total), 107)


@compiled
def alu(u: Record, op: int, out: int, a: int, b: int, c: int, count: int) -> None:
    """Apply an opcode to rows of `u.lanes`, in whole chunks. A compare gives 1.0 or +0."""
    r = u.lanes
    if op in (ADD, SUB):
        b = ONE_ROW
    elif op == MUL:
        c = ZERO_ROW
    elif op == CMPGT:
        a, b = b, a
    out, a, b, c = 128 * out, 128 * a, 128 * b, 128 * c
    if op <= ABS:
        keep, flip = MAGNITUDE if op == ABS else -1, SIGN if op == NEG else 0
        for i in range(0, count, 16):
            store(r, out + i, _mov(load(r, a + i), keep, flip))
    elif op <= FNMA:
        flip_a, flip_c = SIGN if op == FNMA else 0, SIGN if op == SUB else 0
        for i in range(0, count, 16):
            store(r, out + i, _fma(load(r, a + i), load(r, b + i), load(r, c + i), flip_a, flip_c))
    elif op <= MIN:
        low, high = (a, b) if op == MAX else (b, a)
        for i in range(0, count, 16):
            take_b = _less(load(r, low + i), load(r, high + i))
            store(r, out + i, _select(load(r, b + i), load(r, a + i), take_b))
    elif op == SEL:
        for i in range(0, count, 16):
            store(r, out + i, _select(load(r, a + i), load(r, b + i), load(r, c + i)))
    elif op <= CMPGT:
        for i in range(0, count, 16):
            store(r, out + i, _less(load(r, a + i), load(r, b + i)))
    elif op == CMPEQ:
        for i in range(0, count, 16):
            store(r, out + i, _equal(load(r, a + i), load(r, b + i)))
    else:
        for i in range(count):
            r[out + i] = _function(op, r[a + i])


@compiled
def _join_level(u: Record, op: int, count: int) -> None:
    r = u.lanes
    for i in range(count):
        r[128 * st.LEFT + i], r[128 * st.RIGHT + i] = (
            r[128 * st.RESULT + 2 * i],
            r[128 * st.RESULT + 2 * i + 1],
        )
    alu(u, op, st.RESULT, st.LEFT, st.RIGHT, st.RIGHT, count)


@compiled
def reduce(u: Record, kind: int, groups: int) -> int:
    """Join the leaves in the RESULT row, in the order of the hardware's tree."""
    op = MAX if kind == vector.RED_MAX else MIN if kind == vector.RED_MIN else ADD
    identity = SIGN | INFINITY if op == MAX else INFINITY if op == MIN else 0
    count = u.length
    while count > groups:
        count //= 2
        _join_level(u, op, count)
    for i in range(16):
        u.lanes[128 * st.RIGHT + i] = identity
    alu(u, op, st.RESULT, st.RESULT, st.RIGHT, st.RIGHT, groups)
    for i in range(groups, 16):
        u.lanes[128 * st.RESULT + i] = identity
    for level in range(4):
        _join_level(u, op, 8 >> level)
    return u.lanes[128 * st.RESULT]
