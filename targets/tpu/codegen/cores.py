"""Merges each vector core's engines into RUNs: the last batch's DRAINs, the next one's FILLs, a kernel.

In that order the port has work while the lanes do, and from the first cycle of a round.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from kohaku_ir.dialects import choreo
from kohaku_ir.formula import LANES, Formula
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.tpu.codegen.actions import (
    CONSTANTS,
    Action,
    Compute,
    Drain,
    Load,
    Place,
    Store,
    Words,
    inexpressible,
)
from kohaku_ir.targets.tpu.codegen.core_state import CoreState, CoreTransfer, Descriptors, walks_of
from kohaku_ir.targets.tpu.codegen.kernels import Body, assemble
from kohaku_ir.targets.tpu.codegen.stream import Stream

Constants = tuple[tuple[float, ...], ...]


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
        self._pooled: dict[Constants, int] = {}
        self._cores: defaultdict[str, CoreState] = defaultdict(lambda: CoreState(self._machine))
        self._resident: defaultdict[str, dict[Constants, int]] = defaultdict(dict)
        self._pages: defaultdict[tuple[choreo.Fifo, int], dict[int, Words]] = defaultdict(dict)
        """What each slot was last loaded with, by first tile."""
        self._pending: defaultdict[str, list[Load]] = defaultdict(list)
        self._arriving: set[str] = set()
        self._running: dict[str, set[tuple[choreo.Fifo, int]]] = {}
        """By core, the pages that its kernels have read since the host awaited its last tile."""
        self._touched_otherwise = {shared for b in starts if b.alias is not None for shared in (b, b.alias)}
        """Buffers of which a core does more than have its kernels read them."""
        self._stores: defaultdict[str, list[tuple[choreo.Fifo, CoreTransfer]]] = defaultdict(list)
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
        self._overwritten = set(self._touched_otherwise)
        """Buffers whose slots may change behind a load's back."""
        for action in actions:
            if isinstance(action, Compute) and isinstance(action.op.function, choreo.Kernel):
                self._first_uses[action.site][action.op] = None
                self._overwritten.update(action.op.outs)
                self._touched_otherwise.update(action.op.outs)
            elif isinstance(action, Load | Store):
                self._touched_otherwise.add(action.op.buffer)
            elif isinstance(action, Drain) and isinstance(action.to, Place):
                self._overwritten.add(action.to.buffer)

    def load(self, load: Load) -> None:
        if not self._is_held(load):
            self._pending[load.op.buffer.site].append(load)

    def _is_held(self, load: Load) -> bool:
        """Whether its slot has these words already, as that of a bias has after the first batches."""
        (buffer, tile), words = load.places[0], load.words
        if buffer in self._overwritten or words is None or self._stream.aliases.is_written(words):
            self._overwritten.add(buffer)
            return False
        held = self._pages[buffer, tile // buffer.page_tiles]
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
        landing = drain.to.buffer
        stored = [buffer.alias or buffer for buffer, _ in self._stores[landing.site]]
        if self._waits(landing.site, [drain.to]) or (landing.alias or landing) in stored:
            self._run(landing.site, self._take(landing.site, [drain.to]))
        # A tile may land during a RUN that was kicked for the one before it, and that reads other pages.
        read = self._running.pop(landing.site, None)
        page = landing, drain.to.tile // landing.page_tiles
        if read is None or page in read or landing in self._touched_otherwise:
            self._stream.wait_for(landing.site)
        self._arriving.add(landing.site)

    def compute(self, action: Compute) -> None:
        site, kernel = action.site, action.op.function
        assert isinstance(kernel, choreo.Kernel)
        if action.fresh and kernel.formula.arity > len(kernel.loads):
            self._run(site, body=self._body(action.op, zeroing=True).parts[0])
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
        self._run(site, needed, self._take(site, None), body.parts[0], descriptors)
        for words in body.parts[1:]:
            self._run(site, body=words, descriptors=descriptors)
        if site in self._running:
            self._running[site].update((buffer, tile // buffer.page_tiles) for buffer, tile in action.ins)

    def store(self, action: Store) -> None:
        buffer = action.source.buffer
        if self._waits(buffer.site, [action.source]):
            self._run(buffer.site, self._take(buffer.site, [action.source]))
        self._stream.before_write(buffer.site, action.words)
        transfers = self._transfers(action.op, False, self._word(action.source), action.words)
        self._stores[buffer.site] += [(buffer, transfer) for transfer in transfers]

    def fetch_all_of(self, tensor: int) -> None:
        """Send the loads of a tensor that is about to be overwritten."""
        for site, loads in self._pending.items():
            if any(load.words and self._stream.aliases.tensor_of(load.words) == tensor for load in loads):
                self._run(site, self._take(site, None))

    def flush(self) -> None:
        """Send the stores that are waiting for a RUN."""
        for site in list(self._stores):
            self._run(site)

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

    def _take(self, site: str, places: Sequence[Place] | None) -> list[CoreTransfer]:
        pending = self._pending[site]
        count = len(pending) if places is None else self._waits(site, places)
        transfers: list[CoreTransfer] = []
        for load in pending[:count]:
            self._stream.before_read(site, load.words)
            words = load.words or Words(CONSTANTS, self._pool(((0.0,) * LANES,)), ((load.tiles, 0),))
            transfers += self._transfers(load.op, True, self._word(load.places[0]), words)
        del pending[:count]
        return transfers

    def _pool(self, constants: Constants) -> int:
        if constants not in self._pooled:
            self._pooled[constants] = len(self.constants)
            self.constants += constants
        return self._pooled[constants]

    def _constants(self, action: Compute, body: Body, needed: list[CoreTransfer]) -> int:
        """Where the body's constants are in L1. If they are not there yet, their FILL joins `needed`."""
        held, count = self._resident[action.site], len(body.constants)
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
    ) -> list[CoreTransfer]:
        if words.bounds:
            raise inexpressible(op, "only the mover keeps within bounds")
        return [
            CoreTransfer(is_fill, first + offset, words.base, words.start + start, steps)
            for offset, start, steps in walks_of(words.dims, self._machine.walk_words)
        ]

    def _run(
        self,
        site: str,
        needed: Sequence[CoreTransfer] = (),
        ahead: Sequence[CoreTransfer] = (),
        body: tuple[int, ...] = (),
        descriptors: Descriptors = (),
    ) -> None:
        stores = [transfer for _, transfer in self._stores.pop(site, ())]
        transfers = [*stores, *needed, *_longest_last(ahead)]
        if not (transfers or body):
            return
        if site in self._arriving:
            self._arriving.remove(site)
            self._stream.wait_for(site)
            self._running[site] = set()
        # What has no descriptor in the RUN itself gets RUNs of its own before it.
        state, kept = self._cores[site], len(descriptors)
        room = self._machine.core_descriptors - kept
        early = max(0, len(transfers) - room)
        for first in range(0, early, max(room, 1)):
            some = transfers[first : min(first + max(room, 1), early)]
            self._stream.send({site: state.run(some, (), (), kept)})
        head: list[CoreTransfer | None] = list(transfers[early:])
        if body and needed and early < len(stores) + len(needed):
            head.insert(len(stores) + len(needed) - early, None)
        self._stream.send({site: state.run(head, body, descriptors, kept)})


def _longest_last(fills: Sequence[CoreTransfer]) -> Sequence[CoreTransfer]:
    """A FILL waits for the one before it, so the longest should be left running, unless the order matters."""
    by_place = sorted(fills, key=lambda fill: fill.first)
    if any(low.first + low.words > high.first for low, high in itertools.pairwise(by_place)):
        return fills
    return sorted(fills, key=lambda fill: fill.words)
