"""Picks one choice for each node of a graph so that a sum of cost tables is least.

It eliminates nodes one by one, those with the fewest neighbours first. That is dynamic programming along
chains and around residual diamonds. It is exact unless a node has so many neighbours that its table is huge.
"""

import heapq
import itertools
import math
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


def cheapest(sizes: Sequence[int], factors: Sequence[Factor]) -> list[int]:
    """The choice for each node, where node `n` has `sizes[n]`. Of equal choices it takes the first."""
    import networkx as nx  # Listing the passes should not wait for it.

    graph: nx.Graph = nx.empty_graph(len(sizes))
    waiting: list[dict[int, Factor]] = [{} for _ in sizes]
    numbers = itertools.count()

    def add(factor: Factor) -> None:
        number = next(numbers)
        graph.add_edges_from(itertools.combinations(dict.fromkeys(factor.nodes), 2))
        for node in factor.nodes:
            waiting[node][number] = factor

    for factor in factors:
        add(factor)
    queue = [(graph.degree(node), node) for node in graph]
    heapq.heapify(queue)
    eliminated: list[tuple[int, tuple[int, ...], np.ndarray]] = []
    is_exact = True
    while queue:
        degree, node = heapq.heappop(queue)
        if node not in graph or degree != graph.degree(node):
            continue
        neighbours, own = tuple(sorted(graph[node])), dict(waiting[node])
        graph.remove_node(node)
        for other in neighbours:
            waiting[other] = {
                number: factor for number, factor in waiting[other].items() if number not in own
            }
        size = math.prod(sizes[each] for each in (node, *neighbours))
        if size <= _LARGEST_TABLE and len(neighbours) < _MOST_AXES:
            table = _sum(list(own.values()), (node, *neighbours), sizes)
            eliminated.append((node, neighbours, table.argmin(0)))
            add(Factor(neighbours, table.min(0)))
        else:
            choice, is_exact = _hopeful_choice(node, list(own.values()), sizes), False
            eliminated.append((node, (), np.array(choice)))
            for factor in own.values():
                add(_given(factor, node, choice))
        for other in neighbours:
            heapq.heappush(queue, (graph.degree(other), other))
    picks = [0] * len(sizes)
    for node, neighbours, best in reversed(eliminated):
        picks[node] = int(best[tuple(picks[other] for other in neighbours)])
    return picks if is_exact else _improved(picks, sizes, factors)


def _improved(picks: list[int], sizes: Sequence[int], factors: Sequence[Factor]) -> list[int]:
    """Change one choice at a time, for as long as that helps."""
    around: list[list[Factor]] = [[] for _ in sizes]
    for factor in factors:
        for node in set(factor.nodes):
            around[node].append(factor)
    changed = True
    while changed:
        changed = False
        for node, own in enumerate(around):
            options = np.arange(sizes[node])
            costs = np.zeros(sizes[node])
            for factor in own:
                costs += factor.costs[
                    tuple(options if each == node else picks[each] for each in factor.nodes)
                ]
            if costs.min() < costs[picks[node]] - _ROUNDING * abs(costs[picks[node]]):
                picks[node], changed = int(costs.argmin()), True
    return picks


def _sum(factors: Sequence[Factor], nodes: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
    """One table with an axis for each of the nodes."""
    indices = dict(zip(nodes, np.ix_(*(np.arange(sizes[node]) for node in nodes)), strict=True))
    table = np.zeros([sizes[node] for node in nodes])
    for factor in factors:
        table += factor.costs[tuple(indices[node] for node in factor.nodes)]
    return table


def _given(factor: Factor, node: int, choice: int) -> Factor:
    index = tuple(choice if each == node else slice(None) for each in factor.nodes)
    return Factor(tuple(each for each in factor.nodes if each != node), np.asarray(factor.costs[index]))


def _hopeful_choice(node: int, factors: Sequence[Factor], sizes: Sequence[int]) -> int:
    """The best if each neighbour could then do what suits this node."""
    return min(
        range(sizes[node]), key=lambda choice: sum(_given(f, node, choice).costs.min() for f in factors)
    )
