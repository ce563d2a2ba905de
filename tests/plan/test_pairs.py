"""No layout that suits a contraction is a cliff for the op after it. `benchmarks/pairs.py` tries all."""

import pytest
from support.pairs import PAIRS, cost_and_bound

# Neither list of ops has a multiple of 7, so this meets every contraction and every follower.
SHARE = PAIRS[::7]


@pytest.mark.parametrize(("contraction", "follower"), SHARE)
def test_a_pair_costs_little_more_than_its_parts(contraction, follower):
    cycles, bound = cost_and_bound(contraction, follower)
    assert cycles <= bound
