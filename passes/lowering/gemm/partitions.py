"""The ways in which clusters can divide a contraction and share the fetching of its operands."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.schedule import Worker

MOST_SHARERS = 4
_MOST_GRIDS = 2000


class ClusterPartition(NamedTuple):
    """Workers, and what the cost model needs to know about them. Counts are by port."""

    workers: tuple[Worker, ...]
    parts: tuple[int, ...]
    a_fetches: tuple[int, ...]
    b_fetches: tuple[int, ...]
    writers: tuple[int, ...]
    fetchers: tuple[int, ...]
    alternates: bool
    """Some cluster has its A and its B from different fetchers, so the host must await it in between."""
    a_flits: int
    b_flits: int


@functools.lru_cache(maxsize=32)
def partitions_of(machine: Machine) -> list[ClusterPartition]:
    """One partition for each distinct pattern of load."""
    found: dict[tuple[object, ...], ClusterPartition] = {}
    for workers in itertools.chain(_by_rows(machine), _grids(machine)):
        partition = _describe(workers, machine)
        if partition is not None:
            found.setdefault(partition[1:], partition)
    return list(found.values())


def _in_node_order(machine: Machine) -> list[int]:
    """A shared fetch is led by the member that comes first in this order."""
    return sorted(range(len(machine.clusters)), key=lambda cluster: machine.clusters[cluster][::-1])


def _by_rows(machine: Machine) -> Iterator[tuple[Worker, ...]]:
    order = _in_node_order(machine)
    port = {cluster: machine.port_of(machine.clusters[cluster]) for cluster in order}
    rows = [row for at in machine.ports if (row := [cluster for cluster in order if port[cluster] == at])]
    widths = sorted({1, 2, 4, max(map(len, rows))})
    chosen = [rows[:count] for count in range(1, len(rows) + 1)] + [
        rows[start:] for start in range(1, len(rows))
    ]
    for some_rows, width in itertools.product(chosen, widths):
        clusters = [cluster for row in some_rows for cluster in row[:width]]
        for parts in _divisions(len(clusters)):
            for by_columns in (False, True):
                cells = sorted(
                    itertools.product(*map(range, parts)),
                    key=lambda c: (c[0], c[2], c[1]) if by_columns else c,
                )
                part = dict(zip(clusters, cells, strict=True))
                # A worker's fetcher is the first cluster that agrees with it in one of these.
                circles: list[list[Mapping[int, object]]] = [
                    [
                        {c: c for c in clusters},
                        {c: (port[c], part[c][0], part[c][side]) for c in clusters},
                        {c: (port[c], part[c][0]) for c in clusters},
                        {c: (part[c][0], part[c][side]) for c in clusters},
                    ]
                    for side in (1, 2)
                ]
                for a, b in itertools.product(*circles):
                    yield tuple(Worker(c, part[c], _first(a, c), _first(b, c)) for c in clusters)


def _first(circle: Mapping[int, object], cluster: int) -> int:
    return next(other for other, mark in circle.items() if mark == circle[cluster])


def _divisions(count: int) -> list[tuple[int, ...]]:
    return [
        parts
        for parts in itertools.product(range(1, count + 1), repeat=3)
        if parts[0] * parts[1] * parts[2] == count
    ]


def _grids(machine: Machine) -> Iterator[tuple[Worker, ...]]:
    """Two by two workers in any places, each sharing A along its row of the grid and B along its column."""
    order = _in_node_order(machine)
    for grid in itertools.islice(itertools.permutations(order, 4), _MOST_GRIDS):
        cells = dict(zip(grid, itertools.product((0,), (0, 1), (0, 1)), strict=True))
        a, b = ({cluster: cells[cluster][side] for cluster in order if cluster in cells} for side in (1, 2))
        yield tuple(Worker(c, cells[c], _first(a, c), _first(b, c)) for c in a)


def _describe(workers: Sequence[Worker], machine: Machine) -> ClusterPartition | None:
    def by_port(clusters: Sequence[int]) -> tuple[int, ...]:
        counts = Counter(machine.port_of(machine.clusters[cluster]) for cluster in clusters)
        return tuple(counts[port] for port in machine.ports)

    sides: list[dict[tuple[int, int], set[int]]] = [{}, {}]
    for worker in workers:
        for side, fetcher in enumerate((worker.a_from, worker.b_from)):
            sides[side].setdefault((fetcher, worker.part[1 + side]), {fetcher}).add(worker.cluster)
    if any(len(sharers) > MOST_SHARERS for side in sides for sharers in side.values()):
        return None
    a, b = ([fetcher for fetcher, _ in side] for side in sides)
    a_flits, b_flits = (sum(map(len, side.values())) for side in sides)
    return ClusterPartition(
        tuple(workers),
        tuple(1 + max(worker.part[axis] for worker in workers) for axis in range(3)),
        by_port(a),
        by_port(b),
        by_port([worker.cluster for worker in workers]),
        by_port(sorted({*a, *b})),
        any(worker.a_from != worker.b_from for worker in workers),
        a_flits,
        b_flits,
    )
