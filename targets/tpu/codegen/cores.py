"""Merges each vector core's engines into RUNs: the next batch's FILLs, one kernel, and its DRAINs."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import Dims, simplest, walk
from kohaku_ir.errors import KohakuError
from kohaku_ir.formula import LANES, Formula
from kohaku_ir.machine import WORD_BYTES, Machine
from kohaku_ir.targets.tpu.codegen.actions import (
    CONSTANTS,
    Action,
    Base,
    Compute,
    Drain,
    Load,
    Place,
    Store,
    Words,
)
from kohaku_ir.targets.tpu.codegen.kernels import FRAME_WORDS, Body, Walk, assemble
from kohaku_ir.targets.tpu.codegen.playback import inexpressible
from kohaku_ir.targets.tpu.codegen.stream import Flit, Stream, addressed
from kohaku_ir.targets.tpu.isa import core, vector

_STRIDES = core.DESC_DIM.fields["stride"].values
_UNIT = ((1, 0),) * core.DIMENSIONS


class _Transfer(NamedTuple):
    """One FILL or DRAIN."""

    is_fill: bool
    first: int
    base: Base
    start: int
    walk: Walk


@attrs.define
class _Run:
    site: str
    needed: list[_Transfer]
    ahead: list[_Transfer] = attrs.Factory(list)
    words: tuple[int, ...] = ()
    descriptors: Sequence[tuple[int, Walk]] = ()
    drains: list[_Transfer] = attrs.Factory(list)


class _Core:
    """What a core is known to hold, so that only changes are sent. A section assumes nothing."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.program: dict[int, int] = {}
        self.bodies: dict[tuple[int, ...], int] = {}
        self.walks: dict[int, Walk] = {}
        self.bases: dict[int, Flit] = {}
        self.constants: dict[tuple[tuple[float, ...], ...], int] = {}
        self.pages: dict[tuple[choreo.Fifo, int], dict[int, Words]] = {}
        """What the slots of buffers that only loads fill were last filled with, by first tile."""

    def preload(self, bodies: Iterable[tuple[int, ...]]) -> list[Flit]:
        """Load the first of these bodies, as many as fit together."""
        flits: list[Flit] = []
        for body in bodies:
            if body not in self.bodies:
                if self._top() + len(body) + 2 * FRAME_WORDS > self.machine.core_program_words:
                    break
                self._store(self._address_of(body), body, flits)
        return flits

    def run(
        self, before: Sequence[_Transfer | None], run: _Run | None, after: Sequence[_Transfer], reserved: int
    ) -> list[Flit]:
        """The flits of one RUN, those that other cores may share last. In `before`, None stands for a BAR.

        Transfers leave the first `reserved` descriptors alone if there are others.
        """
        own: list[Flit] = []
        shared: list[Flit] = []
        descriptors = run.descriptors if run else ()
        for number, (base, steps) in enumerate(descriptors):
            self._describe(number, core.set_base(number, base), steps, shared, shared)
        free = list(range(reserved, self.machine.core_descriptors)) or [0]

        def instruction(transfer: _Transfer | None) -> int:
            if transfer is None:
                return vector.BAR()
            number = next((n for n in free if self.walks.get(n) == _padded(transfer.walk)), None)
            number = next((n for n in free if n not in self.walks), free[-1]) if number is None else number
            free.remove(number)
            base = addressed(
                core.set_base(number, 0), core.DESC_BASE.fields["base"], transfer.base, transfer.start
            )
            self._describe(number, base, transfer.walk, own, shared)
            return (vector.FILL if transfer.is_fill else vector.DRAIN)(desc=number, first=transfer.first)

        head, body = list(map(instruction, before)), run.words if run else ()
        tail = [*map(instruction, after), vector.HALT()]
        loaded = body in self.bodies
        start = self._address_of(body) if body else len(head)
        changes = [(start, list(body))] * (not loaded) + [
            (start - len(head), head),
            (start + len(body), tail),
        ]
        for first, words in changes:
            self._store(first, words, shared)
        return [*own, *shared, core.RUN(pc=start - len(head))]

    def _store(self, first: int, words: Sequence[int], flits: list[Flit]) -> None:
        for pc, word in enumerate(words, first):
            if self.program.get(pc) != word:
                self.program[pc] = word
                flits.append(core.IMEM(pc=pc, word=word))

    def _top(self) -> int:
        ends = (start + len(body) + FRAME_WORDS for body, start in self.bodies.items())
        return max(ends, default=FRAME_WORDS + 1)

    def _address_of(self, body: tuple[int, ...]) -> int:
        if body not in self.bodies:
            top = self._top()
            if top + len(body) + 2 * FRAME_WORDS > self.machine.core_program_words:
                self.bodies, top = {}, FRAME_WORDS + 1
            self.bodies[body] = top + FRAME_WORDS
        return self.bodies[body]

    def _describe(
        self, number: int, base: Flit, steps: Walk, bases: list[Flit], dimensions: list[Flit]
    ) -> None:
        if self.bases.get(number) != base:
            self.bases[number] = base
            bases.append(base)
        old, self.walks[number] = self.walks.get(number), _padded(steps)
        for dimension, (bound, stride) in enumerate(self.walks[number]):
            if old is None or old[dimension] != (bound, stride):
                dimensions.append(core.set_dimension(number, dimension, stride, bound))


def _padded(steps: Walk) -> Walk:
    return steps + _UNIT[len(steps) :]


class Cores:
    def __init__(
        self,
        stream: Stream,
        actions: Sequence[Action],
        starts: Mapping[choreo.Fifo, int],
        depths: Mapping[choreo.Fifo, int],
    ) -> None:
        self._stream, self._machine, self._starts = stream, stream.machine, starts
        self.constants: list[tuple[float, ...]] = []
        """The words that the section expects at the base `CONSTANTS`."""
        self._pooled: dict[tuple[tuple[float, ...], ...], int] = {}
        self._cores: defaultdict[str, _Core] = defaultdict(lambda: _Core(self._machine))
        self._pending: defaultdict[str, list[Load]] = defaultdict(list)
        self._arriving: set[str] = set()
        self._open: _Run | None = None
        self._free: defaultdict[str, int] = defaultdict(int)
        """The first word of each core's L1 that no buffer takes."""
        for buffer, start in starts.items():
            if buffer.space == "local":
                self._free[buffer.site] = max(
                    self._free[buffer.site], start + depths[buffer] * buffer.page_tiles
                )
        kernels = (action.op.function for action in actions if isinstance(action, Compute))
        self._pinned = max((k.accumulators for k in kernels if isinstance(k, choreo.Kernel)), default=0)
        self._bodies: dict[tuple[choreo.Compute, bool], Body] = {}
        self._first_uses: defaultdict[str, dict[choreo.Compute, None]] = defaultdict(dict)
        self._overwritten = {shared for b in starts if b.alias is not None for shared in (b, b.alias)}
        """Buffers whose slots may change behind a load's back."""
        for action in actions:
            if isinstance(action, Compute) and isinstance(action.op.function, choreo.Kernel):
                self._first_uses[action.site][action.op] = None
                self._overwritten.update(action.op.outs)
            elif isinstance(action, Drain) and isinstance(action.to, Place):
                self._overwritten.add(action.to.buffer)

    def load(self, load: Load) -> None:
        if not self._is_held(load):
            self._pending[load.op.buffer.site].append(load)

    def _is_held(self, load: Load) -> bool:
        """Whether its slot has these words already, as that of a bias has after the first batches."""
        (buffer, tile), words = load.places[0], load.words
        if (
            buffer in self._overwritten
            or words is None
            or self._stream.tensor_of(words) in self._stream.written
        ):
            self._overwritten.add(buffer)
            return False
        held = self._cores[buffer.site].pages.setdefault((buffer, tile // buffer.page_tiles), {})
        if held.get(tile) == words:
            return True
        for first, other in list(held.items()):
            if first < tile + load.tiles and tile < first + math.prod(count for count, _ in other.dims):
                del held[first]
        held[tile] = words
        return False

    def preload(self) -> None:
        """Send the programs that will be needed first, to all cores together so that they share slots."""
        for site, ops in self._first_uses.items():
            flits = self._cores[site].preload(self._body(op, zeroing=False).parts[0] for op in ops)
            if flits:
                self._stream.send({site: flits})

    def expect(self, drain: Drain) -> None:
        """A cluster is about to send to a core, perhaps over what the core has yet to load."""
        assert isinstance(drain.to, Place)
        self._fetch(drain.to.buffer.site, [drain.to])
        self._arriving.add(drain.to.buffer.site)

    def compute(self, action: Compute) -> None:
        self.flush()
        site, kernel = action.site, action.op.function
        assert isinstance(kernel, choreo.Kernel)
        if action.fresh and kernel.formula.arity > len(kernel.loads):
            self._emit(_Run(site, [], words=self._body(action.op, zeroing=True).parts[0]))
        body = self._body(action.op, zeroing=False)
        needed = self._take(site, [*action.ins, *action.outs])
        views = {"in": action.ins, "out": action.outs}
        descriptors = [
            (
                self._constants(action, body, needed)
                if kind == "constants"
                else self._word(views[kind][view]),
                steps,
            )
            for kind, view, steps in body.descriptors
        ]
        self._open = _Run(site, needed, self._take(site, None), body.parts[0], descriptors)
        for words in body.parts[1:]:
            self.flush()
            self._open = _Run(site, [], [], words, descriptors)

    def store(self, action: Store) -> None:
        site = action.source.buffer.site
        # The words that it overwrites may be those that a FILL of the open run is still reading.
        in_place = self._stream.tensor_of(action.words) in self._stream.read
        if self._open is None or self._open.site != site or in_place or self._waits(site, [action.source]):
            self.flush()
            self._open = _Run(site, self._take(site, [action.source]))
        run = self._open
        self._stream.before_write(site, action.words)
        self._open = self._open or _Run(run.site, [])
        self._open.drains += self._transfers(action.op, False, self._word(action.source), action.words)

    def fetch_all_of(self, tensor: int) -> None:
        """Send the loads of a tensor that is about to be overwritten."""
        for site, loads in self._pending.items():
            if any(load.words is not None and self._stream.tensor_of(load.words) == tensor for load in loads):
                self._fetch(site, None)

    def flush(self) -> None:
        run, self._open = self._open, None
        if run is not None:
            self._emit(run)

    def _fetch(self, site: str, places: Sequence[Place] | None) -> None:
        self.flush()
        self._emit(_Run(site, self._take(site, places)))

    def _word(self, place: Place) -> int:
        return self._starts[place.buffer] + place.tile

    def _body(self, op: choreo.Compute, zeroing: bool) -> Body:
        if (op, zeroing) not in self._bodies:
            kernel = op.function
            assert isinstance(kernel, choreo.Kernel)
            if zeroing:
                kernel = choreo.Kernel(
                    Formula.of(*[0] * kernel.accumulators), kernel.space, (), (), kernel.accumulators
                )
            try:
                self._bodies[op, zeroing] = assemble(kernel, self._pinned, self._machine)
            except KohakuError as error:
                raise inexpressible(op, str(error), "split the kernel") from error
        return self._bodies[op, zeroing]

    def _waits(self, site: str, places: Sequence[Place]) -> int:
        """How many of the site's pending loads must be done before these pages are touched."""
        pages = [(self._word(p) - p.tile % p.buffer.page_tiles, p.buffer.page_tiles) for p in places]
        for count, load in reversed(list(enumerate(self._pending[site], 1))):
            first = self._word(load.places[0])
            if any(start < first + load.tiles and first < start + size for start, size in pages):
                return count
        return 0

    def _take(self, site: str, places: Sequence[Place] | None) -> list[_Transfer]:
        pending = self._pending[site]
        count = len(pending) if places is None else self._waits(site, places)
        transfers: list[_Transfer] = []
        for load in pending[:count]:
            self._stream.before_read(site, load.words)
            words = load.words or Words(CONSTANTS, self._pool(((0.0,) * LANES,)), ((load.tiles, 0),))
            transfers += self._transfers(load.op, True, self._word(load.places[0]), words)
        del pending[:count]
        return transfers

    def _pool(self, constants: tuple[tuple[float, ...], ...]) -> int:
        if constants not in self._pooled:
            self._pooled[constants] = len(self.constants)
            self.constants += constants
        return self._pooled[constants]

    def _constants(self, action: Compute, body: Body, needed: list[_Transfer]) -> int:
        """Where the body's constants are in L1. If they are not there yet, their FILL joins `needed`."""
        held, count = self._cores[action.site].constants, len(body.constants)
        if body.constants not in held:
            first = max(
                (start + len(other) for other, start in held.items()), default=self._free[action.site]
            )
            if first + count > self._machine.core_l1_words:
                held.clear()
                first = self._free[action.site]
            if first + count > self._machine.core_l1_words:
                raise inexpressible(
                    action.op, f"the buffers leave no room in L1 for its {count} constant words"
                )
            held[body.constants] = first
            needed += self._transfers(
                action.op, True, first, Words(CONSTANTS, self._pool(body.constants), ((count, 1),))
            )
        return held[body.constants]

    def _transfers(
        self,
        op: choreo.Compute | choreo.ReadTiles | choreo.WriteTiles,
        is_fill: bool,
        first: int,
        words: Words,
    ) -> list[_Transfer]:
        if words.bounds:
            raise inexpressible(op, "only the mover keeps within bounds")
        return [
            _Transfer(is_fill, first + offset, words.base, words.start + start, steps)
            for offset, start, steps in _walks(words.dims, self._machine.walk_words)
        ]

    def _emit(self, run: _Run) -> None:
        state, stream = self._cores[run.site], self._stream
        if not (run.needed or run.ahead or run.words or run.drains):
            return
        if run.site in self._arriving:
            self._arriving.remove(run.site)
            stream.wait_for(run.site)
        # What has no descriptor in the RUN itself gets RUNs of its own, before or after.
        room = self._machine.core_descriptors - len(run.descriptors)
        drains, late = run.drains[:room], run.drains[room:]
        fills = [*run.needed, *sorted(run.ahead, key=lambda transfer: math.prod(n for n, _ in transfer.walk))]
        split = max(0, len(fills) - (room - len(drains)))
        before: list[_Transfer | None] = list(fills[split:])
        if split < len(run.needed):
            before.insert(len(run.needed) - split, None)
        for some in _in_groups(fills[:split], max(room, 1)):
            stream.send({run.site: state.run(some, None, (), len(run.descriptors))})
        stream.send({run.site: state.run(before, run, drains, len(run.descriptors))})
        for some in _in_groups(late, max(room, 1)):
            stream.send({run.site: state.run((), None, some, len(run.descriptors))})


def _in_groups(transfers: list[_Transfer], size: int) -> Iterator[list[_Transfer]]:
    return (transfers[at : at + size] for at in range(0, len(transfers), size))


@functools.lru_cache(maxsize=4096)
def _walks(dims: Dims, most: int) -> list[tuple[int, int, Walk]]:
    """A pattern as walks that a descriptor can make: the offset in L1, the first word, and the steps in bytes."""
    outer, inner, size = list(simplest(dims)), [], 1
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
            walks.append(
                (offset, start + first * stride, (*inner, *[(count, stride * WORD_BYTES)] * (count > 1)))
            )
            offset += count * size
    return walks
