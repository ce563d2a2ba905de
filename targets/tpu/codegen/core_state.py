"""What a vector core is known to hold, so that only changes are sent to it. A section assumes nothing."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kohaku_ir.dialects.choreo.access import Dims, simplest, walk
from kohaku_ir.machine import WORD_BYTES, Machine
from kohaku_ir.targets.tpu.codegen.actions import Base
from kohaku_ir.targets.tpu.codegen.kernels import FRAME_WORDS, Walk
from kohaku_ir.targets.tpu.codegen.stream import Flit, addressed
from kohaku_ir.targets.tpu.isa import core, vector

_STRIDES = core.DESC_DIM.fields["stride"].values
_UNIT = ((1, 0),) * core.DIMENSIONS
_remembered = functools.lru_cache(maxsize=1 << 14)
_set_base, _set_dimension = _remembered(core.set_base), _remembered(core.set_dimension)
_imem, _run, _fill, _drain = map(_remembered, (core.IMEM, core.RUN, vector.FILL, vector.DRAIN))

Descriptors = Sequence[tuple[int, Walk]]
"""The first word of L1 and the walk for descriptors 0, 1, ..."""


class CoreTransfer(NamedTuple):
    """One FILL or DRAIN."""

    is_fill: bool
    first: int
    base: Base
    start: int
    walk: Walk

    @property
    def words(self) -> int:
        return math.prod(count for count, _ in self.walk)


@functools.lru_cache(maxsize=4096)
def walks_of(dims: Dims, most: int) -> list[tuple[int, int, Walk]]:
    """A pattern as walks that a descriptor can make: each one's offset in L1, first word and byte steps."""
    outer, size = list(simplest(dims)), 1
    inner: list[tuple[int, int]] = []
    parts = [(0, 1, 0)]
    while outer and len(inner) < core.DIMENSIONS and outer[-1][1] * WORD_BYTES in _STRIDES:
        count, stride = outer.pop()
        if size * count > most:
            each = most // size
            parts = [(first, min(each, count - first), stride) for first in range(0, count, each)]
            break
        inner.append((count, stride * WORD_BYTES))
        size *= count
    walks, offset = [], 0
    for start in walk(tuple(outer)).tolist():
        for first, count, stride in parts:
            steps = (*inner, *([(count, stride * WORD_BYTES)] if count > 1 else []))
            walks.append((offset, start + first * stride, steps))
            offset += count * size
    return walks


class CoreState:
    """Bodies stay where they are loaded. A RUN's transfers are patched in just before its body."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._program: dict[int, int] = {}
        self._bodies: dict[tuple[int, ...], int] = {}
        self._walks: dict[int, Walk] = {}
        self._bases: dict[int, Flit] = {}

    def preload(self, bodies: Iterable[tuple[int, ...]]) -> list[Flit]:
        """Load the first of these bodies, as many as fit together."""
        flits: list[Flit] = []
        for body in bodies:
            if body not in self._bodies and not self._has_room(body):
                break
            self._load(body, flits)
        return flits

    def run(
        self,
        transfers: Sequence[CoreTransfer | None],
        body: tuple[int, ...],
        descriptors: Descriptors,
        kept: int,
    ) -> list[Flit]:
        """The flits of one RUN, those that other cores may share last. A transfer of None is a BAR.

        Transfers leave the first `kept` descriptors alone if there are others.
        """
        own: list[Flit] = []
        shared: list[Flit] = []
        for number, (first, steps) in enumerate(descriptors):
            self._describe(number, _set_base(number, first), steps, shared, shared)
        free = list(range(kept, self._machine.core_descriptors)) or [0]
        head = []
        for transfer in transfers:
            if transfer is None:
                head.append(vector.BAR())
                continue
            steps = _padded(transfer.walk)
            number = min(free, key=lambda n: (self._walks.get(n) != steps, n in self._walks, -n))
            free.remove(number)
            field = core.DESC_BASE.fields["base"]
            base = addressed(_set_base(number, 0), field, transfer.base, transfer.start)
            self._describe(number, base, steps, own, shared)
            head.append((_fill if transfer.is_fill else _drain)(desc=number, first=transfer.first))
        start = self._load(body, shared) - len(head)
        self._store(start, head, shared)
        return [*own, *shared, _run(pc=start)]

    def _load(self, body: tuple[int, ...], flits: list[Flit]) -> int:
        if body not in self._bodies:
            if not self._has_room(body):
                self._bodies = {}
            self._bodies[body] = self._top() + FRAME_WORDS
            self._store(self._bodies[body], (*body, vector.HALT()), flits)
        return self._bodies[body]

    def _top(self) -> int:
        return max((start + len(body) + 1 for body, start in self._bodies.items()), default=0)

    def _has_room(self, body: tuple[int, ...]) -> bool:
        """Room is also left for the empty body, which RUNs of transfers alone have."""
        frames = 1 + (bool(body) and () not in self._bodies)
        return self._top() + len(body) + frames * (FRAME_WORDS + 1) <= self._machine.core_program_words

    def _store(self, first: int, words: Sequence[int], flits: list[Flit]) -> None:
        for pc, word in enumerate(words, first):
            if self._program.get(pc) != word:
                self._program[pc] = word
                flits.append(_imem(pc=pc, word=word))

    def _describe(self, number: int, base: Flit, steps: Walk, bases: list[Flit], dims: list[Flit]) -> None:
        if self._bases.get(number) != base:
            self._bases[number] = base
            bases.append(base)
        old, self._walks[number] = self._walks.get(number), _padded(steps)
        for dimension, (bound, stride) in enumerate(self._walks[number]):
            if old is None or old[dimension] != (bound, stride):
                dims.append(_set_dimension(number, dimension, stride, bound))


def _padded(steps: Walk) -> Walk:
    return steps + _UNIT[len(steps) :]
