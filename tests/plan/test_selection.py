"""The solver of the search, against trying every combination."""

import itertools

import numpy as np
import pytest

from kohaku_ir.passes.plan import selection
from kohaku_ir.passes.plan.selection import Factor, cheapest


def problem(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, rng.integers(1, 8)).tolist()
    scopes = [tuple(rng.integers(len(sizes), size=rng.integers(1, 4)).tolist()) for _ in range(10)]
    return sizes, [Factor(nodes, rng.random([sizes[node] for node in nodes])) for nodes in scopes]


def total(factors, picks):
    return sum(costs[tuple(picks[node] for node in nodes)] for nodes, costs in factors)


@pytest.mark.parametrize("seed", range(40))
def test_it_finds_the_least_cost(seed):
    sizes, factors = problem(seed)
    least = min(total(factors, picks) for picks in itertools.product(*map(range, sizes)))
    assert total(factors, cheapest(sizes, factors)) == pytest.approx(least)


def test_a_dense_graph_gets_a_better_selection_than_chance(monkeypatch):
    monkeypatch.setattr(selection, "_LARGEST_TABLE", 4)
    found = average = 0
    for sizes, factors in map(problem, range(20)):
        found += total(factors, cheapest(sizes, factors))
        average += sum(factor.costs.mean() for factor in factors)
    assert found < 0.85 * average


def test_a_long_chain_needs_no_recursion():
    unlike = np.eye(2)
    factors = [Factor((0,), np.array([1.0, 0.0])), *(Factor((k, k + 1), unlike) for k in range(2999))]
    assert cheapest([2] * 3000, factors) == [1, 0] * 1500
