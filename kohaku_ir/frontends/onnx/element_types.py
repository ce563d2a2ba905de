"""ONNX's element types, by their numbers, and the dtypes that hold them."""

from typing import NamedTuple

FLOAT, UINT8, INT8, INT32, INT64, BOOL, UINT64 = 1, 2, 3, 6, 7, 9, 13

# Every float is computed as float32.
DTYPES = {1: "float32", 10: "float32", 11: "float32", 16: "float32", 6: "int32", 7: "int64", 9: "bool"}
# These are held exactly in wider types: integers of 2 to 64 bits, and floats of 4 to 8.
WIDENED_DTYPES = {
    **dict.fromkeys((2, 3, 4, 5, 21, 22, 25, 26), "int32"),
    **dict.fromkeys((12, 13), "int64"),
    **dict.fromkeys((17, 18, 19, 20, 23, 24, 27, 28), "float32"),
}
PLAIN_TYPES = {"float32": FLOAT, "int32": INT32, "int64": INT64, "bool": BOOL}

# Those of them that arithmetic and casts may give.
INTEGER_RANGES = {
    2: range(256),
    3: range(-128, 128),
    4: range(1 << 16),
    5: range(-32768, 32768),
    12: range(1 << 32),
    21: range(16),
    22: range(-8, 8),
    25: range(4),
    26: range(-2, 2),
}


class FloatFormat(NamedTuple):
    fraction_bits: int
    least_exponent: int
    """That of the smallest normal number."""
    greatest: float
    overflow: float
    """What a greater magnitude becomes unless the cast saturates."""


# Those that casts may give.
FLOAT_FORMATS = {
    17: FloatFormat(3, -6, 448, float("nan")),
    18: FloatFormat(3, -7, 240, float("nan")),
    19: FloatFormat(2, -14, 57344, float("inf")),
    20: FloatFormat(2, -15, 57344, float("nan")),
    23: FloatFormat(1, 0, 6, 6),
    27: FloatFormat(3, 0, 7.5, 7.5),
    28: FloatFormat(2, -2, 28, 28),
}
