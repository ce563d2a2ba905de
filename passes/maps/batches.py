"""Chooses how many cells one run of a core takes, and which core takes which."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from kohaku_ir.formula import Formula
from kohaku_ir.machine import WORD_BYTES, Machine
from kohaku_ir.passes.maps.boxes import MASK_WORDS, Box, Loop, Task, program_room, program_words
from kohaku_ir.passes.maps.pages import Footprint
from kohaku_ir.registers import CHUNKS, register_block

LONGEST_STRIDE = 131071 // WORD_BYTES
_MOST_CELLS = 64
_MOST_TRIED = 200
_RUN_CYCLES = 250
_WALK_CYCLES = 100
_PROGRAM_WORD_CYCLES = 26
_LANE_DRAIN_CYCLES = 74


class Batching(NamedTuple):
    """A box, and the cells along each of its loops that make one batch."""

    box: Box
    batch: tuple[int, ...]
    footprints: dict[int, Footprint]
    """By tensor: the sources that it reads, and the result, which is last."""
    cycles: float

    @property
    def counts(self) -> list[int]:
        return [loop.count // size for loop, size in zip(self.box.loops, self.batch, strict=True)]


def evenly_divisible(task: Task, reduced: Sequence[int]) -> Iterator[Task]:
    """Splits off the end of each loop whose count would leave registers mostly empty."""
    alone = sum(loop.count > 1 for loop in task.box.loops) == 1
    cuts = [_cuts(loop.count, alone) for loop in task.box.loops]
    for chosen in itertools.product(*cuts):
        steps = []
        for box in task.accumulate:
            kept = iter(chosen)
            own = [_cuts(loop.count) if loop.axis in reduced else [next(kept)] for loop in box.loops]
            steps += [_restricted(box, ranges) for ranges in itertools.product(*own)]
        yield Task(_restricted(task.box, chosen), tuple(steps))


def _cuts(count: int, alone: bool = False) -> list[range]:
    """A short loop is left whole if another one can help to fill a register."""
    if count <= (CHUNKS if alone else 2 * CHUNKS) or any(
        count % size == 0 for size in range(CHUNKS // 2, CHUNKS + 1)
    ):
        return [range(count)]
    return [range(count - count % CHUNKS), range(count - count % CHUNKS, count)]


def _restricted(box: Box, ranges: Sequence[range]) -> Box:
    start = tuple(
        first + sum(part.start * loop.strides[k] for loop, part in zip(box.loops, ranges, strict=True))
        for k, first in enumerate(box.start)
    )
    loops = tuple(loop._replace(count=len(part)) for loop, part in zip(box.loops, ranges, strict=True))
    return box._replace(start=start, loops=loops)


def _lane_cycles(formula: Formula, chunks: int) -> int:
    """For one register of cells."""
    costs = {"const": 0, "arg": 5 + 4 * chunks, "lanes": 5 + 4 * chunks, "rotate": 5 + 3 * chunks}
    rotations = sum(step.kind == "rotate" for step in formula.steps)
    stalls = 1 + min(rotations, 1 + rotations // 6)
    work = sum(costs.get(step.kind, 10 + chunks) for step in formula.steps)
    return work + (5 + 3 * chunks) * len(formula.results) + _LANE_DRAIN_CYCLES * stalls


class Batcher:
    """Batches the boxes of one job so that the largest page of every tensor fits a core at once."""

    def __init__(
        self, machine: Machine, boxes: Sequence[Box], cores: int, held: dict[int, int], single: int | None
    ) -> None:
        """`held` gives the words of tensors already in L1. Tensor `single` is read a cell at a time."""
        self._machine, self._cores, self._held, self._single = machine, cores, held, single
        self.pages: dict[int, int] = {}
        self._programs: set[Hashable] = set()
        for box in boxes:
            self._claim(self._footprints(box), (1,) * len(box.loops))
        self._room = machine.core_l1_words - MASK_WORDS - sum(held.values())
        self.depth = 2 if 2 * sum(self.pages.values()) <= self._room else 1
        self.fits = sum(self.pages.values()) <= self._room

    def batch(
        self, box: Box, fixed: dict[int, int] | None = None, most_points: int | None = None
    ) -> Batching:
        """The loops in `fixed` have their batch decided; the others are then unrolled in the formula."""
        footprints = self._footprints(box)
        sizes = [
            [fixed[k]] if fixed and k in fixed else self._sizes(loop) for k, loop in enumerate(box.loops)
        ]

        def cycles(batch: tuple[int, ...]) -> float:
            if most_points is not None and math.prod(batch) > most_points:
                return math.inf
            return self._cycles(box, footprints, batch, None if fixed is None else [batch[k] for k in fixed])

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
                    if batch not in known and math.prod(batch) <= 4 * _MOST_CELLS:
                        known[batch] = cycles(batch)
                        best = batch if known[batch] < known[best] else best
            if best == previous:
                break
        self._claim(footprints, best)
        self._programs.add(_program_of(box, best))
        return Batching(box, best, footprints, known[best])

    def _sizes(self, loop: Loop) -> list[int]:
        if self._single is not None and loop.strides[self._single]:
            return [1]
        return [size for size in range(1, min(loop.count, _MOST_CELLS) + 1) if loop.count % size == 0]

    def _footprints(self, box: Box) -> dict[int, Footprint]:
        words: dict[int, list[tuple[int, ...]]] = {}
        for source, word in box.loads:
            if source not in self._held:
                words.setdefault(source, []).append(word)
        footprints = {
            source: Footprint(some, box.loops, source, overlap=True) for source, some in sorted(words.items())
        }
        if box.stores:
            footprints[len(box.start) - 1] = Footprint(box.stores, box.loops, -1, overlap=False)
        return footprints

    def _claim(self, footprints: dict[int, Footprint], batch: Sequence[int]) -> None:
        for tensor, footprint in footprints.items():
            self.pages[tensor] = max(self.pages.get(tensor, 0), footprint.cost(batch, LONGEST_STRIDE)[0])

    def _cycles(
        self, box: Box, footprints: dict[int, Footprint], batch: tuple[int, ...], space: list[int] | None
    ) -> float:
        machine = self._machine
        chunks = math.prod(register_block(batch) if space is None else space)
        passes = math.prod(batch) // chunks
        length = passes * program_words(box.formula)
        # Boxes that take turns, for each tile or each sum, should be in the core together.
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
        written = costs.get(len(box.start) - 1, (0, 0))[0]
        read = sum(size * _reloaded(box, batch, tensor) for tensor, (size, _) in costs.items()) - written
        sharing = -(-len(machine.cores) // len({machine.port_of(core) for core in machine.cores}))
        port = sharing * (read * machine.core_read_cycles + written * machine.burst_write_cycles(1))
        lanes = passes * _lane_cycles(box.formula, chunks)
        each = (
            max(port, lanes)
            + min(port, lanes) / 5
            + _RUN_CYCLES
            + _WALK_CYCLES * sum(w for _, w in costs.values())
        )
        batches = math.prod(loop.count for loop in box.loops) // math.prod(batch)
        loading = 0 if _program_of(box, batch) in self._programs else _PROGRAM_WORD_CYCLES * length
        return (-(-batches // self._cores) + 0.3) * each + loading


def _program_of(box: Box, batch: Sequence[int]) -> Hashable:
    """Equal for batches that the same program serves."""
    return box.formula, tuple(
        (loop.axis, size) for loop, size in zip(box.loops, batch, strict=True) if size > 1
    )


def _reloaded(box: Box, batch: Sequence[int], tensor: int) -> float:
    """The share of batches that move the tensor's page. One that stays the same is not read again."""
    same = 1
    for loop, size in reversed(list(zip(box.loops, batch, strict=True))):
        if loop.strides[tensor] and loop.count > size:
            break
        same *= loop.count // size
    return 1 if tensor == len(box.start) - 1 else min(1, 2 / same)


def shares(counts: Sequence[int], cores: int) -> list[list[range]]:
    """A loop nest cut into at most `cores` nests, the largest as small as can be."""
    splits = (
        parts
        for parts in itertools.product(*(range(1, min(count, cores) + 1) for count in counts))
        if math.prod(parts) <= cores
    )
    best = min(
        splits,
        key=lambda parts: math.prod(-(-count // part) for count, part in zip(counts, parts, strict=True)),
    )
    cuts = [
        [range(k * count // part, (k + 1) * count // part) for k in range(part)]
        for count, part in zip(counts, best, strict=True)
    ]
    return [list(ranges) for ranges in itertools.product(*cuts)]
