"""Estimates the cycles of a weight gradient's tilings, and lists the most promising."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from kohaku_ir.machine import Machine
from kohaku_ir.passes.lowering.gemm.mappings import GemmMapping
from kohaku_ir.passes.lowering.gemm.partitions import Traffic, partitions_of, traffic_of
from kohaku_ir.passes.lowering.gemm.ranking import Ranked, tile_sizes
from kohaku_ir.passes.lowering.gemm.tiling import MOST_GROUPS, Tiling
from kohaku_ir.passes.lowering.gemm.weights.mappings import TURNED_GROUPS, SlotMapping
from kohaku_ir.passes.lowering.gemm.weights.tiling import SlotTiling, may_have_groups
from kohaku_ir.support.integers import ceil_div, round_up

_KEPT = 8
"""For each mapping."""
_WORD_GROUPS = 4
_HIDDEN_LATENCY = 3
"""A FILL's latency counts this many times less when another cluster keeps the port busy meanwhile."""
_EXPOSED = 0.1
"""The share of the other resources' time that the busiest does not hide."""


def ranked_slot_tilings(
    mappings: tuple[GemmMapping, ...], machine: Machine, pinned: Sequence[Tiling] | None = None
) -> list[Ranked]:
    """The best few of each mapping, or else those that are pinned."""
    if pinned is None:
        return [
            each
            for mapping in mappings
            if isinstance(mapping, SlotMapping)
            for each in _best(mapping, machine)
        ]
    return [
        Ranked(float(_Partitions([traffic_of(tiling.partition, machine)]).cycles(tiling, machine)[0]), tiling)
        for tiling in pinned
        if isinstance(tiling, SlotTiling)
    ]


@functools.lru_cache(maxsize=256)
def _best(mapping: SlotMapping, machine: Machine) -> list[Ranked]:
    # With two fetchers the host would have to await a cluster at every fetch.
    traffic = [each for each in partitions_of(machine) if not each.alternates]
    partitions, found = _Partitions(traffic), []
    for gm, groups in itertools.product(_sizes(mapping, 0, machine), _sizes(mapping, 1, machine)):
        tiling = SlotTiling(mapping, gm, groups * mapping.taps, 1, 0, "none", traffic[0].partition)
        if tiling.gn <= MOST_GROUPS and not tiling.capacity_fault(machine):
            tiling = _with_longest_fetches(tiling, machine)
            cycles = np.where(partitions.divide(tiling), partitions.cycles(tiling, machine), math.inf)
            best = int(cycles.argmin())
            found.append(Ranked(float(cycles[best]), tiling._replace(partition=traffic[best].partition)))
    return sorted(found, key=lambda each: each.cycles)[:_KEPT]


def _sizes(mapping: SlotMapping, side: int, machine: Machine) -> list[int]:
    """In groups of channels. A tile has whole words of input channels, as the weights that it meets have."""
    groups = mapping.slots[side].bundle_groups
    sizes = tile_sizes(groups, len(machine.clusters), _WORD_GROUPS if side else 1)
    padded = (round_up(size, unit) for size in (1, *sizes) for unit in (1, TURNED_GROUPS))
    return sorted({size for size in padded if size <= MOST_GROUPS and may_have_groups(mapping, side, size)})


def _with_longest_fetches(tiling: SlotTiling, machine: Machine) -> SlotTiling:
    columns = tiling.mapping.positions[2]
    longest = max(
        runs
        for runs in range(1, min(columns, MOST_GROUPS) + 1)
        if max(tiling.page_entries(side, runs) for side in (0, 1)) <= machine.bank_entries
    )
    return tiling._replace(fetched=ceil_div(columns, ceil_div(columns, longest)))


class _Partitions:
    """Arrays have an element for each partition. Those with two axes are by port or by axis first."""

    def __init__(self, traffic: Sequence[Traffic]) -> None:
        def column(name: str) -> np.ndarray:
            return np.array([getattr(each, name) for each in traffic]).T

        self.parts = np.array([each.partition.parts for each in traffic]).T
        self.fetches, self.flits = (
            [column(f"{side}_{name}") for side in "ab"] for name in ("fetches", "flits")
        )
        self.writers, self.fetchers, self.drifts = map(column, ("writers", "fetchers", "drifts"))

    def divide(self, tiling: SlotTiling) -> np.ndarray:
        """Whether every cluster has a tile, and those that share a fetch have as many."""
        counts = np.array([max(tiling.mapping.outer), *tiling.tiles])[:, None]
        in_step = (counts[1:] % self.parts[1:] == 0) | self.drifts
        return np.asarray((self.parts <= counts).all(0) & in_step.all(0))

    def cycles(self, tiling: SlotTiling, machine: Machine) -> np.ndarray:
        mapping, costs, words = tiling.mapping, machine.costs, tiling.gm * tiling.gn
        counts = np.array([max(mapping.outer), *tiling.tiles])[:, None]
        tiles = math.prod(mapping.outer) // max(mapping.outer) * np.ceil(counts / self.parts).prod(0)
        latency = np.where(self.fetchers > 1, costs.fill_latency / _HIDDEN_LATENCY, costs.fill_latency)
        by_port, flits = np.zeros(self.writers.shape), mapping.blocks * self.writers.sum(0)
        for side in (0, 1):
            entries, fills = _reads(tiling, side)
            each = entries * machine.entry_read_cycles(mapping.quantised[side]) + fills * latency
            by_port, flits = by_port + self.fetches[side] * each, flits + self.flits[side] * fills
        busy = np.broadcast_arrays(
            by_port.max(0), mapping.blocks * (words + costs.sweep_gap), flits * costs.new_flit
        )
        summing = (1 - _EXPOSED) * np.max(busy, 0) + _EXPOSED * np.sum(busy, 0)
        word = machine.burst_write_cycles(costs.burst_words) / costs.burst_words
        drain = self.writers.max(0) * words * word
        # The next tile starts while the queues still hold the end of this one.
        stall = self.writers.max(0) * max(0, words - costs.cluster_queue_words) * word
        between = np.maximum(summing + np.maximum(stall, _EXPOSED * drain), drain)
        return np.asarray(by_port.max(0) / mapping.blocks + summing + (tiles - 1) * between + drain)


def _reads(tiling: SlotTiling, side: int) -> tuple[int, int]:
    """The entries that one tile reads of an operand, and in about how many FILLs."""
    mapping, groups = tiling.mapping, tiling.channel_groups[side]
    images, rows, columns = mapping.positions
    whole, rest = divmod(columns, tiling.runs)
    row = whole * tiling.page_entries(side, tiling.runs) + (tiling.page_entries(side, rest) if rest else 0)
    run = groups
    if tiling.slots(side).groups == groups and side:
        run *= mapping.down if mapping.down > 1 and mapping.steps[0][1] == 1 else mapping.advance
    return images * rows * row, images * rows * ceil_div(row, run)
