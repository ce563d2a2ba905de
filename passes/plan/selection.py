"""Picks one choice for each node of a graph so that a sum of cost tables is least.

It eliminates nodes one by one, those with the fewest neighbours first. That is dynamic programming along
chains and around residual diamonds. It is exact unless a node has so many neighbours that its table is huge.
"""

import functools
import heapq
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LARGEST_TABLE = 100_000
_ROUNDING = 1e-9
_MOST_AXES = 32  # as in numpy 1


class Factor(NamedTuple):
    """A cost for each combination of choices of some nodes. A node may stand in `nodes` twice."""

    nodes: tuple[int, ...]
    costs: np.ndarray


class _Step(NamedTuple):
    """The elimination of one node. Factors are numbered in order: those given, then those that steps make."""

    node: int
    neighbours: tuple[int, ...]
    factors: tuple[int, ...]
    is_exact: bool


class Outcome(NamedTuple):
    taken: list[Factor]
    made: list[Factor]
    best: np.ndarray
    """The node's choice: for each choice of its neighbours, if the step is exact."""


def cheapest(
    sizes: Sequence[int], factors: Sequence[Factor], earlier: dict[int, Outcome] | None = None
) -> list[int]:
    """The choice for each node, where node `n` has `sizes[n]`. Of equal choices it takes the first.

    `earlier` keeps each node's outcome between calls, so only what a new factor reaches is done again.
    """
    steps = _steps(tuple(sizes), tuple(factor.nodes for factor in factors))
    outcomes, numbered = {} if earlier is None else earlier, list(factors)
    for step in steps:
        taken, old = [numbered[number] for number in step.factors], outcomes.get(step.node)
        if old is None or any(map(operator.is_not, taken, old.taken)):
            new = _eliminate(step, taken, sizes)
            is_same = old and all(
                np.array_equal(a.costs, b.costs) for a, b in zip(old.made, new.made, strict=True)
            )
            outcomes[step.node] = new._replace(made=old.made) if old and is_same else new
        numbered += outcomes[step.node].made
    picks = [0] * len(sizes)
    for node, neighbours, _, is_exact in reversed(steps):
        picks[node] = int(outcomes[node].best[tuple(picks[other] for other in neighbours if is_exact)])
    return picks if all(step.is_exact for step in steps) else _improved(picks, sizes, factors)


@functools.lru_cache(maxsize=8)
def _steps(sizes: tuple[int, ...], scopes: tuple[tuple[int, ...], ...]) -> list[_Step]:
    """They depend only on which nodes each factor has."""
    import networkx as nx  # Listing the passes should not wait for it.

    graph: nx.Graph = nx.empty_graph(len(sizes))
    waiting: list[dict[int, tuple[int, ...]]] = [{} for _ in sizes]
    numbers = itertools.count()

    def add(scope: tuple[int, ...]) -> None:
        number = next(numbers)
        graph.add_edges_from(itertools.combinations(dict.fromkeys(scope), 2))
        for node in scope:
            waiting[node][number] = scope

    for scope in scopes:
        add(scope)
    queue = [(graph.degree(node), node) for node in graph]
    heapq.heapify(queue)
    steps = []
    while queue:
        degree, node = heapq.heappop(queue)
        if node not in graph or degree != graph.degree(node):
            continue
        neighbours, own = tuple(sorted(graph[node])), dict(waiting[node])
        graph.remove_node(node)
        for other in neighbours:
            waiting[other] = {number: scope for number, scope in waiting[other].items() if number not in own}
        size = math.prod(sizes[each] for each in (node, *neighbours))
        is_exact = size <= _LARGEST_TABLE and len(neighbours) < _MOST_AXES
        steps.append(_Step(node, neighbours, tuple(own), is_exact))
        for scope in [neighbours] if is_exact else own.values():
            add(tuple(each for each in scope if each != node))
        for other in neighbours:
            heapq.heappush(queue, (graph.degree(other), other))
    return steps


def _eliminate(step: _Step, factors: list[Factor], sizes: Sequence[int]) -> Outcome:
    if step.is_exact:
        table = _sum(factors, (step.node, *step.neighbours), sizes)
        return Outcome(factors, [Factor(step.neighbours, table.min(0))], table.argmin(0))
    choice = _hopeful_choice(step.node, factors, sizes)
    return Outcome(factors, [_given(factor, step.node, choice) for factor in factors], np.array(choice))


def _improved(picks: list[int], sizes: Sequence[int], factors: Sequence[Factor]) -> list[int]:
    """Change one choice at a time, for as long as that helps."""
    around: list[list[Factor]] = [[] for _ in sizes]
    for factor in factors:
        for node in set(factor.nodes):
            around[node].append(factor)
    is_settled = [size == 1 for size in sizes]
    while not all(is_settled):
        for node, own in enumerate(around):
            if is_settled[node]:
                continue
            options = np.arange(sizes[node])
            costs = np.zeros(sizes[node])
            for nodes, table in own:
                along = options if nodes.count(node) > 1 else slice(None)
                costs += table[tuple([along if each == node else picks[each] for each in nodes])]
            best, now = int(costs.argmin()), costs[picks[node]]
            if costs[best] < now - _ROUNDING * abs(now):
                picks[node] = best
                for other in (each for factor in own for each in factor.nodes):
                    is_settled[other] = False
            is_settled[node] = True
    return picks


def _sum(factors: Sequence[Factor], nodes: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
    """One table with an axis for each of the nodes."""
    table = np.zeros([sizes[node] for node in nodes])
    for factor in factors:
        axes = [nodes.index(node) for node in factor.nodes]
        # This puts the axes in order, and takes the diagonal where a node stands twice.
        ordered = np.einsum(factor.costs, axes, sorted(set(axes)))
        table += ordered.reshape([size if axis in axes else 1 for axis, size in enumerate(table.shape)])
    return table


def _given(factor: Factor, node: int, choice: int) -> Factor:
    index = tuple(choice if each == node else slice(None) for each in factor.nodes)
    return Factor(tuple(each for each in factor.nodes if each != node), np.asarray(factor.costs[index]))


def _hopeful_choice(node: int, factors: Sequence[Factor], sizes: Sequence[int]) -> int:
    """The best if each neighbour could then do what suits this node."""
    least = [Factor((node,) * f.nodes.count(node), _least_over_others(f, node)) for f in factors]
    return int(_sum(least, (node,), sizes).argmin())


def _least_over_others(factor: Factor, node: int) -> np.ndarray:
    return np.asarray(factor.costs.min(tuple(axis for axis, each in enumerate(factor.nodes) if each != node)))
