"""Chooses how many groups one run of a core takes, and which core takes which."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from kohaku_ir.formula import Formula
from kohaku_ir.machine import WORD_BYTES, Machine
from kohaku_ir.machine.hardware import FITTED_CORES
from kohaku_ir.machine.registers import even_cuts, register_block, register_cuts
from kohaku_ir.passes.lowering.vector.nests import (
    MASK_WORDS,
    LoopNest,
    NestLoop,
    Task,
    program_room,
    program_words,
)
from kohaku_ir.passes.lowering.vector.pages import Footprint
from kohaku_ir.support.integers import ceil_div

LONGEST_STRIDE = 131071 // WORD_BYTES
_MOST_GROUPS = 64
_MOST_TRIED = 200
_LOADS_TOGETHER = 4
_footprint = functools.lru_cache(maxsize=1024)(Footprint)
"""The trials of one fusion share most of theirs, and a footprint remembers its pages."""


class Batching(NamedTuple):
    """A nest, and the groups along each of its loops that make one batch."""

    nest: LoopNest
    batch: tuple[int, ...]
    footprints: dict[int, Footprint]
    """By tensor: those that it reads or writes in memory."""
    cycles: float

    @property
    def counts(self) -> list[int]:
        return [loop.count // size for loop, size in zip(self.nest.loops, self.batch, strict=True)]


def evenly_divisible(task: Task, reduced: Sequence[int]) -> Iterator[Task]:
    """Splits off the end of each loop whose count would leave registers mostly empty."""
    for chosen in itertools.product(*register_cuts(tuple(loop.count for loop in task.nest.loops))):
        steps = []
        for nest in task.accumulate:
            kept = iter(chosen)
            own = [even_cuts(loop.count) if loop.axis in reduced else [next(kept)] for loop in nest.loops]
            steps += [_restricted(nest, ranges) for ranges in itertools.product(*own)]
        yield Task(_restricted(task.nest, chosen), tuple(steps))


def _restricted(nest: LoopNest, ranges: Sequence[range]) -> LoopNest:
    start = tuple(
        first + sum(part.start * loop.strides[k] for loop, part in zip(nest.loops, ranges, strict=True))
        for k, first in enumerate(nest.start)
    )
    loops = tuple(loop._replace(count=len(part)) for loop, part in zip(nest.loops, ranges, strict=True))
    return nest._replace(start=start, loops=loops)


@functools.lru_cache(maxsize=4096)
def lane_cycles(formula: Formula, chunks: int, machine: Machine) -> int:
    """For one register of groups."""
    costs = {"const": 0, "arg": 5 + 4 * chunks, "lanes": 5 + 4 * chunks, "rotate": 5 + 3 * chunks}
    rotations = sum(step.kind == "rotate" for step in formula.steps)
    stalls = 1 + min(rotations, 1 + rotations // 6)
    work = sum(costs.get(step.kind, 10 + chunks) for step in formula.steps)
    return work + (5 + 3 * chunks) * len(formula.results) + machine.costs.lane_drain * stalls


class Batcher:
    """Batches the nests of one vector op so that the largest page of every tensor fits a core at once."""

    def __init__(
        self,
        machine: Machine,
        nests: Sequence[LoopNest],
        cores: int,
        held: dict[int, int],
        single: int | None,
    ) -> None:
        """`held` gives the words of tensors already in L1. Tensor `single` is read a group at a time."""
        self._machine, self._cores, self._held, self._single = machine, cores, held, single
        self.pages: dict[int, int] = {}
        self._programs: set[Hashable] = set()
        for nest in nests:
            self._claim(self._footprints(nest), (1,) * len(nest.loops))
        self._room = machine.core_l1_words - MASK_WORDS - sum(held.values())
        self.depth = 2 if 2 * sum(self.pages.values()) <= self._room else 1
        self.fits = sum(self.pages.values()) <= self._room

    def batch(
        self, nest: LoopNest, fixed: dict[int, int] | None = None, most_points: int | None = None
    ) -> Batching:
        """The loops in `fixed` have their batch decided; the others are then unrolled in the formula."""
        footprints = self._footprints(nest)
        sizes = [
            [fixed[k]] if fixed and k in fixed else self._sizes(loop) for k, loop in enumerate(nest.loops)
        ]

        def cycles(batch: tuple[int, ...]) -> float:
            if most_points is not None and math.prod(batch) > most_points:
                return math.inf
            return self._cycles(nest, footprints, batch, None if fixed is None else [batch[k] for k in fixed])

        # Few batches are all tried. Among many, it descends two loops at a time.
        few = math.prod(map(len, sizes)) <= _MOST_TRIED
        known = {
            batch: cycles(batch) for batch in itertools.islice(itertools.product(*sizes), None if few else 1)
        }
        best = min(known, key=known.__getitem__)
        while not few:
            previous = best
            for pair in itertools.combinations_with_replacement(range(len(sizes)), 2):
                for first, second in itertools.product(sizes[pair[0]], sizes[pair[1]]):
                    batch = tuple(
                        first if k == pair[0] else second if k == pair[1] else size
                        for k, size in enumerate(best)
                    )
                    if batch not in known and math.prod(batch) <= 4 * _MOST_GROUPS:
                        known[batch] = cycles(batch)
                        best = batch if known[batch] < known[best] else best
            if best == previous:
                break
        self._claim(footprints, best)
        self._programs.add(_program_of(nest, best))
        return Batching(nest, best, footprints, known[best])

    def _sizes(self, loop: NestLoop) -> list[int]:
        if self._single is not None and loop.strides[self._single]:
            return [1]
        return [size for size in range(1, min(loop.count, _MOST_GROUPS) + 1) if loop.count % size == 0]

    def _footprints(self, nest: LoopNest) -> dict[int, Footprint]:
        words: dict[int, list[tuple[int, ...]]] = {}
        written = nest.written
        for tensor, word in (*nest.loads, *nest.stores):
            if tensor not in self._held:
                words.setdefault(tensor, []).append(word)
        return {
            tensor: _footprint(
                tuple(some),
                tuple((loop.axis, loop.strides[tensor]) for loop in nest.loops),
                tensor not in written,
            )
            for tensor, some in sorted(words.items())
        }

    def _claim(self, footprints: dict[int, Footprint], batch: Sequence[int]) -> None:
        for tensor, footprint in footprints.items():
            self.pages[tensor] = max(self.pages.get(tensor, 0), footprint.cost(batch, LONGEST_STRIDE)[0])

    def _cycles(
        self,
        nest: LoopNest,
        footprints: dict[int, Footprint],
        batch: tuple[int, ...],
        space: list[int] | None,
    ) -> float:
        machine = self._machine
        chunks = math.prod(register_block(batch) if space is None else space)
        passes = math.prod(batch) // chunks
        length = passes * program_words(nest.formula)
        # Nests that take turns, for each tile or each sum, should be in the core together.
        if passes > 1 and length > program_room(machine) * (0.5 if self._held or space else 0.9):
            return math.inf
        # The kernel's constants take one more.
        descriptors = len(self._held) + sum(footprint.shapes for footprint in footprints.values())
        if chunks > 1 and descriptors >= machine.core_descriptors:
            return math.inf
        costs = {tensor: footprint.cost(batch, LONGEST_STRIDE) for tensor, footprint in footprints.items()}
        words = sum(max(size, costs.get(tensor, (0, 0))[0]) for tensor, size in self.pages.items())
        if self.depth * words > self._room:
            return math.inf
        moving, written = 0.0, nest.written
        for tensor, (size, _) in costs.items():
            read, write = machine.core_word_cycles(
                footprints[tensor].run(batch) if machine.core_burst_words > 1 else 1
            )
            moving += size * (write if tensor in written else read * _reloaded(nest, batch, tensor))
        port = ceil_div(len(machine.cores), machine.core_ports) * moving
        lanes = passes * lane_cycles(nest.formula, chunks, machine)
        if not nest.stores:
            # A sum stays in its register, and its loads come several at a time.
            lanes -= (passes - ceil_div(passes, _LOADS_TOGETHER)) * machine.costs.lane_drain + passes * (
                5 + 3 * chunks
            )
        each = (
            max(port, lanes)
            + min(port, lanes) / 5
            + machine.costs.core_run
            + machine.costs.core_walk * sum(w for _, w in costs.values())
        )
        batches = nest.groups // math.prod(batch)
        # The one host sends the program to each core in turn.
        word = machine.costs.program_word * max(1, self._cores / FITTED_CORES)
        loading = 0 if _program_of(nest, batch) in self._programs else word * length
        return (ceil_div(batches, self._cores) + 0.3) * each + loading


def _program_of(nest: LoopNest, batch: Sequence[int]) -> Hashable:
    """Equal for batches that the same program serves."""
    return nest.formula, tuple(
        (loop.axis, size) for loop, size in zip(nest.loops, batch, strict=True) if size > 1
    )


def _reloaded(nest: LoopNest, batch: Sequence[int], tensor: int) -> float:
    """The share of batches that move the tensor's page. One that stays the same is not read again."""
    same = 1
    for loop, size in reversed(list(zip(nest.loops, batch, strict=True))):
        if loop.strides[tensor] and loop.count > size:
            break
        same *= loop.count // size
    return min(1, 2 / same)


def shares(counts: Sequence[int], cores: int) -> list[list[range]]:
    """A loop nest cut into at most `cores` nests, the largest as small as can be."""
    splits = (
        parts
        for parts in itertools.product(*(range(1, min(count, cores) + 1) for count in counts))
        if math.prod(parts) <= cores
    )
    best = min(
        splits,
        key=lambda parts: math.prod(ceil_div(count, part) for count, part in zip(counts, parts, strict=True)),
    )
    cuts = [
        [range(k * count // part, (k + 1) * count // part) for k in range(part)]
        for count, part in zip(counts, best, strict=True)
    ]
    return [list(ranges) for ranges in itertools.product(*cuts)]
