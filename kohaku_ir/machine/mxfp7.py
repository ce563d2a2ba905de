"""MXFP7, the operand format of KohakuTPU's clusters, bit for bit, on whole arrays.

A block is 32 seven-bit integers `q` and one scale byte; an element is `q * scale_value(scale)`.
An entry is four blocks, its lanes, packed into 128 bytes in an order that depends on the operand side.
"""

import functools
from typing import Literal

import numpy as np

from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.integers import ceil_div

BLOCK = 32
LANES = 4
ENTRY_BYTES = 128
Side = Literal["a", "b"]

_ZERO_BLOCK_SCALE = 0xA0
# The hardware divides by the scale's mantissa, 8 to 15, by multiplying with these.
_RECIPROCALS = (4096, 3641, 3277, 2979, 2731, 2520, 2341, 2185)
_CHUNK_BLOCKS = 2048
_MAGNITUDE = 0x7FFF


def _split(magnitude: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Significand and exponent of FP16 magnitudes. Infinities and NaNs count as numbers."""
    field, fraction = magnitude >> 10, magnitude & 1023
    return np.where(field == 0, fraction, fraction + 1024), np.maximum(field, 1)


@functools.cache
def scale_table() -> np.ndarray:
    """The scale byte of a block, indexed by the low 15 bits of its peak."""
    significand, exponent = _split(np.arange(_MAGNITUDE + 1))
    shift = 11 - np.frexp(significand)[1]
    ceiling = ceil_div(significand << shift, 126)
    power = np.maximum(exponent - shift - 21 + (ceiling >= 16), -20)
    mantissa = np.where(ceiling >= 16, ceiling - 8, ceiling)
    table = (8 * (power + 20) + mantissa - 8).astype(np.uint8)
    table[0] = _ZERO_BLOCK_SCALE
    table.flags.writeable = False
    return table


@functools.cache
def factor_table() -> np.ndarray:
    """By scale byte, `f` such that `|q| = min(63, (floor(|x| * f) + 1) // 2)`, in exact arithmetic."""
    scales = np.arange(256)
    table = np.ldexp(np.array(_RECIPROCALS, np.float64)[scales & 7], 9 - (scales >> 3))
    table.flags.writeable = False
    return table


@functools.cache
def _magnitude_table() -> np.ndarray:
    significand, exponent = _split(np.arange(_MAGNITUDE + 1))
    return np.ldexp(significand.astype(np.float32), exponent - 25)


def quantise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Float16 `[..., 32]` to `q`, int8 `[..., 32]`, and `scale`, uint8 `[...]`, as the machine does it."""
    if values.dtype != np.float16 or values.shape[-1:] != (BLOCK,):
        raise KohakuError(f"quantise takes float16 [..., {BLOCK}], not {values.dtype} {list(values.shape)}")
    blocks = np.ascontiguousarray(values).view(np.int16).reshape(-1, BLOCK)
    q = np.empty(blocks.shape, np.int8)
    scale = np.empty(len(blocks), np.uint8)
    # An 11-bit significand times a 12-bit reciprocal is exact in float32.
    factors = factor_table().astype(np.float32)
    for start in range(0, len(blocks), _CHUNK_BLOCKS):
        chunk = slice(start, start + _CHUNK_BLOCKS)
        magnitude = blocks[chunk] & _MAGNITUDE
        scale[chunk] = scale_table().take(magnitude.T.copy().max(axis=0))
        doubled = _magnitude_table().take(magnitude)
        doubled *= factors.take(scale[chunk])[:, None]
        rounded = np.minimum((doubled.astype(np.int16) + 1) >> 1, 63)
        sign = blocks[chunk] >> 15
        q[chunk] = (rounded ^ sign) - sign
    return q.reshape(values.shape), scale.reshape(values.shape[:-1])


def scale_value(scale: np.ndarray) -> np.ndarray:
    """The float32 numbers that scale bytes stand for."""
    scale = np.asarray(scale).astype(np.int32)
    return np.ldexp((8 + (scale & 7)).astype(np.float32), (scale >> 3) - 23)


def dequantise(q: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The exact values of blocks, as float32 `[..., 32]`."""
    return q * scale_value(scale)[..., None]


def _slot_axes(side: Side) -> tuple[int, ...]:
    """The transposition from (entry, lane, word, k in word) to the order of slots in memory."""
    if side not in ("a", "b"):
        raise unknown("operand side", side, ("a", "b"))
    return (0, 2, 1, 3) if side == "a" else (0, 2, 3, 1)


# Each step halves the number of runs in a 64-bit integer: (mask of the lower runs, gap above them).
_SQUEEZES = ((0x007F007F007F007F, 1), (0x00003FFF00003FFF, 2), (0x000000000FFFFFFF, 4))


def pack_entries(q: np.ndarray, scale: np.ndarray, side: Side) -> np.ndarray:
    """`q [..., 4, 32]` and `scale [..., 4]` to the uint8 `[..., 128]` that a pre-quantised FILL reads."""
    if q.shape[-2:] != (LANES, BLOCK) or scale.shape != q.shape[:-1]:
        raise KohakuError(f"entries need q [..., 4, 32] and scale [..., 4], not {q.shape} and {scale.shape}")
    slots = q.astype(np.int8, copy=False).reshape(-1, LANES, 4, 8).transpose(_slot_axes(side))
    scales = scale.reshape(-1, 1, LANES)
    words = np.empty((len(slots), 4, 32), np.uint8)
    words[..., :LANES] = scales[..., ::-1]
    for start in range(0, len(slots), _CHUNK_BLOCKS):
        chunk = slice(start, start + _CHUNK_BLOCKS)
        # Eight slots fill seven bytes, the first slot highest.
        groups = np.ascontiguousarray(slots[chunk]).reshape(-1, 4, 32).view(">u8").astype("<u8")
        for mask, gap in _SQUEEZES:
            groups = (groups & mask) | ((groups >> 8 * gap & mask) << 7 * gap)
        packed = np.ascontiguousarray(groups[..., ::-1], "<u8").view(np.uint8).reshape(-1, 4, 4, 8)
        words[chunk, :, LANES:] = packed[..., :7].reshape(-1, 4, 28)
    return words.reshape(*q.shape[:-2], ENTRY_BYTES)


def unpack_entries(entries: np.ndarray, side: Side) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `pack_entries`. Like a cluster, it reads the scales of the first word only."""
    if entries.dtype != np.uint8 or entries.shape[-1:] != (ENTRY_BYTES,):
        raise KohakuError(f"entries are uint8 [..., 128], not {entries.dtype} {list(entries.shape)}")
    words = entries.reshape(-1, 4, 32)
    padded = np.zeros((len(words), 4, 4, 8), np.uint8)
    padded[..., :7] = words[..., LANES:].reshape(-1, 4, 4, 7)[:, :, ::-1]
    groups = padded.view("<u8")
    for mask, gap in reversed(_SQUEEZES):
        groups = (groups & mask) | ((groups >> 7 * gap & mask) << 8 * gap)
    slots = (groups << 1).astype(">u8").view(np.int8) >> 1
    q = np.empty((len(words), LANES, 4, 8), np.int8)
    in_slot_order = q.transpose(_slot_axes(side))
    in_slot_order[...] = slots.reshape(in_slot_order.shape)
    scale = words[:, 0, LANES - 1 :: -1].copy()
    return q.reshape(*entries.shape[:-1], LANES, BLOCK), scale.reshape(*entries.shape[:-1], LANES)
