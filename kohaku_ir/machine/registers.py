"""How the points of a kernel's space share a vector register."""

import functools
import itertools
import math

CHUNKS = 8
"""Words in a register."""


@functools.lru_cache(maxsize=4096)
def register_block(space: tuple[int, ...]) -> tuple[int, ...]:
    """The largest block of points that fits a register and tiles the space."""
    divisors = [[size for size in range(1, CHUNKS + 1) if count % size == 0] for count in space]
    blocks = (block for block in itertools.product(*divisors) if math.prod(block) <= CHUNKS)
    return max(blocks, key=math.prod)
