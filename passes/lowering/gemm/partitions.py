"""The ways in which clusters can divide a contraction and share the fetching of its operands."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kohaku_ir.ir.records import record
from kohaku_ir.machine import Machine

MOST_SHARERS = 4
_MOST_GRIDS = 2000


class Worker(NamedTuple):
    """A cluster, its part of the batch, rows and columns, and the clusters that fetch its operands."""

    cluster: int
    part: tuple[int, ...]
    a_from: int
    b_from: int


@record
class ClusterPartition:
    """How clusters divide a contraction. All but `parts` list the parts, in row-major order."""

    parts: tuple[int, int, int]
    """How many parts the batch, the rows and the columns are each cut into."""
    clusters: tuple[int, ...]
    a_from: tuple[int, ...]
    """The cluster that fetches the part's operand A. One FILL can serve several."""
    b_from: tuple[int, ...]

    @staticmethod
    def of(workers: Sequence[Worker]) -> "ClusterPartition":
        clusters, parts, a_from, b_from = zip(*sorted(workers, key=lambda worker: worker.part), strict=True)
        batch, rows, columns = parts[-1]
        return ClusterPartition((batch + 1, rows + 1, columns + 1), clusters, a_from, b_from)

    @property
    def workers(self) -> list[Worker]:
        parts = itertools.product(*map(range, self.parts))
        return sorted(map(Worker, self.clusters, parts, self.a_from, self.b_from))


class Traffic(NamedTuple):
    """What the cost model needs to know about a partition. Counts are by port."""

    partition: ClusterPartition
    a_fetches: tuple[int, ...]
    b_fetches: tuple[int, ...]
    writers: tuple[int, ...]
    fetchers: tuple[int, ...]
    alternates: bool
    """Some cluster has its A and its B from different fetchers, so the host must await it in between."""
    a_flits: int
    b_flits: int
    drifts: tuple[bool, bool]
    """For rows and for columns: no fetch serves two parts, so they need not have as many tiles."""


@functools.lru_cache(maxsize=32)
def partitions_of(machine: Machine) -> list[Traffic]:
    """One partition for each distinct pattern of load."""
    found: dict[tuple[object, ...], Traffic] = {}
    for workers in itertools.chain(_by_rows(machine), _grids(machine)):
        if most_sharers(workers) <= MOST_SHARERS:
            traffic = traffic_of(ClusterPartition.of(workers), machine)
            found.setdefault((traffic.partition.parts, *traffic[1:]), traffic)
    return list(found.values())


def _in_node_order(machine: Machine) -> list[int]:
    """A shared fetch is led by the member that comes first in this order."""
    return sorted(range(len(machine.clusters)), key=lambda cluster: machine.clusters[cluster][::-1])


def _rows(machine: Machine) -> list[list[int]]:
    """The clusters of each port that has any."""
    port = {cluster: machine.port_of(machine.clusters[cluster]) for cluster in _in_node_order(machine)}
    return [row for at in machine.ports if (row := [cluster for cluster in port if port[cluster] == at])]


def _by_rows(machine: Machine) -> Iterator[tuple[Worker, ...]]:
    rows = _rows(machine)
    port = {cluster: number for number, row in enumerate(rows) for cluster in row}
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
    rows = _rows(machine)
    # Further clusters of a long row would only crowd out the grids that use other ports.
    near = {cluster for row in rows for cluster in row[: 2 if len(rows) > 1 else 4]}
    order = [cluster for cluster in _in_node_order(machine) if cluster in near]
    for grid in itertools.islice(itertools.permutations(order, 4), _MOST_GRIDS):
        cells = dict(zip(grid, itertools.product((0,), (0, 1), (0, 1)), strict=True))
        a, b = ({cluster: cells[cluster][side] for cluster in order if cluster in cells} for side in (1, 2))
        yield tuple(Worker(c, cells[c], _first(a, c), _first(b, c)) for c in a)


def _fetches(workers: Sequence[Worker]) -> list[dict[tuple[int, int], set[int]]]:
    """For each side, the clusters that share each fetch, by its fetcher and its part."""
    sides: list[dict[tuple[int, int], set[int]]] = [{}, {}]
    for worker in workers:
        for side, fetcher in enumerate((worker.a_from, worker.b_from)):
            sides[side].setdefault((fetcher, worker.part[1 + side]), {fetcher}).add(worker.cluster)
    return sides


def most_sharers(workers: Sequence[Worker]) -> int:
    return max(len(sharers) for side in _fetches(workers) for sharers in side.values())


def traffic_of(partition: ClusterPartition, machine: Machine) -> Traffic:
    def by_port(clusters: Sequence[int]) -> tuple[int, ...]:
        ports = [machine.port_of(machine.clusters[cluster]) for cluster in clusters]
        return tuple(map(ports.count, machine.ports))

    def stay_apart(axis: int) -> bool:
        part = {worker.cluster: worker.part[axis] for worker in partition.workers}
        return all(part[each.cluster] == part[each.a_from] == part[each.b_from] for each in partition.workers)

    sides = _fetches(partition.workers)
    a, b = ([fetcher for fetcher, _ in side] for side in sides)
    a_flits, b_flits = (sum(map(len, side.values())) for side in sides)
    return Traffic(
        partition,
        by_port(a),
        by_port(b),
        by_port(partition.clusters),
        by_port(sorted({*a, *b})),
        partition.a_from != partition.b_from,
        a_flits,
        b_flits,
        (stay_apart(1), stay_apart(2)),
    )
