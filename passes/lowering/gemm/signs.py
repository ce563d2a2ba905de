"""How an accumulator turns its sums into the mask of their signs.

It keeps 15 bits. Adding a number just below a tie rounds a sum to one of two values, by its sign alone, as
long as the sum is small. Each step repeats that on a grid 2^14 times as coarse, for larger sums. The last one
takes away what a positive sum has come to, which leaves 0 for those and saturates for the others.
"""

import numpy as np

_POWER = 11
"""As much of a step's size as an entry's own scale can give. A GEMM's shift gives the rest."""
STEP_NUMBERS = np.ldexp(np.array([24574, -24576], np.float32), _POWER)


def step_shifts(is_scaled_up: bool) -> list[list[int]]:
    """For each of `STEP_NUMBERS`, the shifts with which it is added.

    Four steps serve sums from 6e-6 to 2^24, far beyond what saturates and so is reported. A sum that is
    meant to saturate gets five, up to 2^47, which no FP16 operands reach.
    """
    powers = (-9, 5, 19, 33, 47) if is_scaled_up else (-18, -4, 10, 24)
    return [[power - _POWER for power in powers], [powers[-1] - _POWER]]
