"""How the machine holds a state for which one FP16 number has too few bits, or too narrow a range."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

Encoding = Literal["plain", "compensated", "root", "fourth_root"]
Part = Literal["whole", "high", "low"]
"""What an op holds of a state: its value, or one of the FP16 numbers that stand for that."""

LOW_SCALE = 2048.0
"""The low part is what rounding left over, times this, so that it is as large as the high part."""

LOW_SUFFIX = " (low)"
"""The key of a state's low part is the state's name and this."""


class Scheme(NamedTuple):
    """The value's square root is taken `roots` times, keeping its sign, and multiplied by `gain`."""

    roots: int
    gain: float
    parts: tuple[Part, ...]


SCHEMES: dict[Encoding, Scheme] = {
    "plain": Scheme(0, 1, ("high",)),
    "compensated": Scheme(0, 1, ("high", "low")),
    "root": Scheme(1, 64, ("high",)),
    "fourth_root": Scheme(2, 16, ("high", "low")),
}


def state_name(key: str, part: Part) -> str:
    return key.removesuffix(LOW_SUFFIX) if part == "low" else key


def encoded(array: np.ndarray, encoding: Encoding, part: Part) -> np.ndarray:
    if part == "whole":
        return array
    roots, gain, _ = SCHEMES[encoding]
    exact = np.copysign(np.abs(array.astype(np.float64)) ** 0.5**roots * gain, array)
    if part == "high":
        return np.asarray(exact, np.float32)
    return np.asarray((exact - exact.astype(np.float16)) * LOW_SCALE, np.float32)


def decoded(parts: Sequence[np.ndarray], encoding: Encoding) -> np.ndarray:
    roots, gain, _ = SCHEMES[encoding]
    total = parts[0].astype(np.float64)
    if len(parts) > 1:
        total = total + parts[1].astype(np.float64) / LOW_SCALE
    return np.asarray(np.copysign((total / gain) ** 2**roots, total), np.float32)
