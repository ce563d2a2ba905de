"""The tiles that fall to each cluster of a partition."""

from typing import NamedTuple

from kohaku_ir.passes.lowering.gemm.tiling import Tiling


class Share(NamedTuple):
    cluster: int
    batch: list[range]
    rows: range
    columns: range
    fetchers: tuple[int, int]
    """The clusters that fetch its A and its B."""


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


def _part_of(count: int, part: int, parts: int) -> range:
    return range(part * count // parts, (part + 1) * count // parts)
