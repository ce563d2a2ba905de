"""The tiles that fall to each cluster of a partition."""

import math
from typing import NamedTuple

from kohaku_ir.passes.lowering.gemm.tiling import Tiling

_FEWEST_SAMPLED = 6
"""With fewer tiles, the first and the last would count too much."""


class Share(NamedTuple):
    cluster: int
    batch: list[range]
    rows: range
    columns: range
    fetchers: tuple[int, int]
    """The clusters that fetch its A and its B."""

    @property
    def tiles(self) -> int:
        return math.prod(map(len, (*self.batch, self.rows, self.columns)))


def shares_of(tiling: Tiling) -> dict[int, Share]:
    """By cluster. Where the tiles do not divide evenly, those left without any are left out."""
    outer, parts = tiling.mapping.outer, tiling.partition.parts
    longest = max(outer, default=1)
    shares = {}
    for cluster, part, a_from, b_from in tiling.partition.workers:
        images, rows, columns = map(_part_of, (longest, *tiling.tiles), part, parts)
        # Clusters divide the longest axis of the batch.
        batch = [images if axis == outer.index(longest) else range(size) for axis, size in enumerate(outer)]
        if images and rows and columns:
            shares[cluster] = Share(cluster, batch, rows, columns, (a_from, b_from))

    def fetcher(share: Share, wanted: int) -> int:
        """Clusters that share a fetch run in step, so they must have as many tiles."""
        other = shares.get(wanted)
        in_step = other and (len(other.rows), len(other.columns)) == (len(share.rows), len(share.columns))
        return wanted if in_step else share.cluster

    return {
        cluster: share._replace(
            fetchers=(fetcher(share, share.fetchers[0]), fetcher(share, share.fetchers[1]))
        )
        for cluster, share in shares.items()
    }


def sampled_shares(tiling: Tiling, part: float) -> dict[int, Share]:
    """About that part of each share, for a trial. The outer loops are cut first."""
    shares = shares_of(tiling)
    if part >= 1:
        return shares
    largest = max(shares.values(), key=lambda share: share.tiles)
    counts, axes = list(map(len, (*largest.batch, largest.rows, largest.columns))), len(largest.batch)
    wanted = max(_FEWEST_SAMPLED, part * largest.tiles)
    for axis in (*range(axes), *((-1, -2) if tiling.resident == "b" else (-2, -1))):
        counts[axis] = min(counts[axis], max(1, round(counts[axis] * wanted / math.prod(counts))))
    return {
        cluster: share._replace(
            batch=[each[:count] for each, count in zip(share.batch, counts, strict=False)],
            rows=share.rows[: counts[-2]],
            columns=share.columns[: counts[-1]],
        )
        for cluster, share in shares.items()
    }


def sampled_part(tiling: Tiling, part: float) -> float:
    """The part that `sampled_shares` really gives."""
    some, whole = (max(share.tiles for share in sampled_shares(tiling, each).values()) for each in (part, 1))
    return some / whole


def _part_of(count: int, part: int, parts: int) -> range:
    return range(part * count // parts, (part + 1) * count // parts)
