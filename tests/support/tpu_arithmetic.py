"""The machine's arithmetic as docs/machine.md states it, one value at a time in Python integers."""

RECIPROCALS = (4096, 3641, 3277, 2979, 2731, 2520, 2341, 2185)


def _split(half):
    field, fraction = half >> 10 & 31, half & 1023
    return (fraction, 1) if field == 0 else (1024 + fraction, field)


def quantise(halves):
    """32 FP16 bit patterns to the integers and the scale byte."""
    peak = max(half & 0x7FFF for half in halves)
    if peak == 0:
        return [0] * 32, 0xA0
    p, exponent = _split(peak)
    while p < 1024:
        p, exponent = 2 * p, exponent - 1
    c = -(-p // 126)
    m, x = (c, exponent - 21) if c < 16 else (c - 8, exponent - 20)
    x = max(x, -20)
    q = []
    for half in halves:
        s, e = _split(half)
        size = min(63, ((s * RECIPROCALS[m - 8] >> 36 + x - e) + 1) // 2)
        q.append(-size if half >> 15 else size)
    return q, 8 * (x + 20) + m - 8


def _top_bits(total, width, sticky=False):
    """The top `width` bits, rounded, and the bit length after any carry."""
    length = total.bit_length()
    if length <= width:
        return total << width - length, length
    kept, dropped = divmod(total, 1 << length - width)
    half = 1 << length - width - 1
    kept += dropped > half or (dropped == half and bool(sticky or kept & 1))
    return (kept >> 1, length + 1) if kept >> width else (kept, length)


def term(a, b, anchor):
    (qa, scale_a), (qb, scale_b) = a, b
    dot = sum(x * y for x, y in zip(qa, qb, strict=True))
    if dot == 0:
        return 0
    kept, length = _top_bits(abs(dot) * (8 + scale_a % 8) * (8 + scale_b % 8), 15)
    exponent = (length - 1 + scale_a // 8 + scale_b // 8 - anchor - 6 + 63) % 128
    return (dot < 0) << 21 | exponent << 14 | kept - 2**14 if exponent else 0


def add22(a, b):
    if a == 0 or b == 0:
        return a | b
    small, big = sorted((a, b), key=lambda value: value & 0x1FFFFF)
    e_big, e_small = big >> 14 & 127, small >> 14 & 127
    aligned, lost = divmod((2**14 + small % 2**14) * 256, 1 << e_big - e_small)
    total = (2**14 + big % 2**14) * 256 + (aligned if big >> 21 == small >> 21 else -aligned)
    if total == 0:
        return 0
    kept, length = _top_bits(total, 15, lost)
    exponent = e_big + length - 23
    if exponent <= 0:
        return 0
    return big & 1 << 21 | (0x1FFFFF if exponent >= 127 else exponent << 14 | kept - 2**14)


def drain(value):
    if value == 0:
        return 0
    kept, length = _top_bits(2**14 + value % 2**14, 11)
    exponent = (value >> 14 & 127) + length - 15 - 48
    return value >> 21 << 15 | (
        0 if exponent <= 0 else 0x7BFF if exponent >= 31 else exponent << 10 | kept - 1024
    )


SIGN, INFINITY, NAN, ONE = 1 << 23, 255 << 15, 0x7FC000, 0x3F8000


def _pack(sign, total, base, sticky):
    kept, length = _top_bits(total, 16, sticky)
    exponent = length - 1 + base
    return sign | (0 if exponent <= 0 else INFINITY if exponent >= 255 else exponent << 15 | kept - 32768)


def fma(a, b, c):
    """On E8M15 bit patterns."""
    (ea, ga), (eb, gb), (ec, gc) = ((x >> 15 & 255, 32768 + x % 32768) for x in (a, b, c))
    sign, sign_c, infinite = (a ^ b) & SIGN, c & SIGN, 255 in (ea, eb)
    if any(x % SIGN > INFINITY for x in (a, b, c)):
        return NAN
    if infinite:
        return NAN if 0 in (ea, eb) or (ec == 255 and sign != sign_c) else sign | INFINITY
    if ec == 255 or 0 in (ea, eb):
        return c if ec else sign_c
    if ec == 0:
        return _pack(sign, ga * gb, ea + eb - 157, True)
    shift = ea + eb - ec - 110
    if shift < 0:
        return c
    addend, sticky = divmod(gc << 32, 1 << min(shift, 48))
    total = addend + (ga * gb if sign == sign_c else -ga * gb)
    return _pack(sign_c if total > 0 else sign, abs(total), ea + eb - 157, sticky) if total else 0


def less(a, b):
    if a % SIGN > INFINITY or b % SIGN > INFINITY:
        return False
    return (-(a % SIGN) if a & SIGN else a) < (-(b % SIGN) if b & SIGN else b)


ALU = {
    "MOV": lambda a, b, c: fma(a, ONE, 0),
    "NEG": lambda a, b, c: fma(a ^ SIGN, ONE, 0),
    "ABS": lambda a, b, c: fma(a % SIGN, ONE, 0),
    "ADD": lambda a, b, c: fma(a, ONE, c),
    "SUB": lambda a, b, c: fma(a, ONE, c ^ SIGN),
    "MUL": lambda a, b, c: fma(a, b, 0),
    "FMA": fma,
    "FNMA": lambda a, b, c: fma(a ^ SIGN, b, c),
    "MAX": lambda a, b, c: fma(b if less(a, b) else a, ONE, 0),
    "MIN": lambda a, b, c: fma(b if less(b, a) else a, ONE, 0),
    "SEL": lambda a, b, c: fma(a if c % SIGN else b, ONE, 0),
}
