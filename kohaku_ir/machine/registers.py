"""How the points of a kernel's space share a vector register."""

import functools
import itertools
import math

CHUNKS = 8
"""Words in a register."""
_WORTH_A_CUT = 0.85

Cuts = tuple[range, ...]


@functools.lru_cache(maxsize=4096)
def register_block(space: tuple[int, ...]) -> tuple[int, ...]:
    """The largest block of points that fits a register and tiles the space."""
    divisors = [[size for size in range(1, CHUNKS + 1) if count % size == 0] for count in space]
    blocks = (block for block in itertools.product(*divisors) if math.prod(block) <= CHUNKS)
    return max(blocks, key=math.prod)


@functools.lru_cache(maxsize=4096)
def register_cuts(counts: tuple[int, ...]) -> tuple[Cuts, ...]:
    """For each loop of a nest, its parts. Each part costs a program, so a cut must save many registers."""
    alone = sum(count > 1 for count in counts) == 1 or math.prod(register_block(counts)) <= CHUNKS // 2
    options = [tuple(even_cuts(count, alone) for count in counts)]
    for at, unit in itertools.product(range(len(counts)), (2, 4, CHUNKS)):
        if counts[at] > unit and counts[at] % unit:
            options.append(
                tuple(_cut(count, unit) if k == at else (range(count),) for k, count in enumerate(counts))
            )
    best = min(options, key=registers_for)
    return best if registers_for(best) <= _WORTH_A_CUT * registers_for(options[0]) else options[0]


def registers_for(cuts: tuple[Cuts, ...]) -> int:
    spaces = [tuple(map(len, ranges)) for ranges in itertools.product(*cuts)]
    return sum(math.prod(space) // math.prod(register_block(space)) for space in spaces)


def even_cuts(count: int, alone: bool = False) -> Cuts:
    """For one loop. A short one is left whole if another can help to fill a register."""
    is_short = count <= (CHUNKS if alone else 2 * CHUNKS)
    if is_short or any(count % size == 0 for size in range(CHUNKS // 2, CHUNKS + 1)):
        return (range(count),)
    return _cut(count, CHUNKS)


def _cut(count: int, unit: int) -> Cuts:
    return range(count - count % unit), range(count - count % unit, count)
