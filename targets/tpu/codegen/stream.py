"""The host's program before it is cut into rounds, with the awaits and fences that memory accesses need."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.machine import Coord, Machine
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.tpu.codegen.actions import SCRATCH, Base, Tick, Words
from kohaku_ir.targets.tpu.codegen.aliases import Aliases
from kohaku_ir.targets.tpu.codegen.placement import units_of
from kohaku_ir.targets.tpu.isa import Field, cluster


class Relocated(NamedTuple):
    """A flit or register value whose address field, from bit `low` up, is still to be filled in."""

    value: int
    low: int
    base: Base
    word: int


Flit = int | Relocated


def addressed(value: int, field: Field, base: Base, word: int) -> Relocated:
    return Relocated(value, field.low, base, word)


class Send(NamedTuple):
    """Flits for some units, which must all be in one round, and the acknowledgements that they cause."""

    flits: Mapping[Coord, Sequence[Flit]]
    acknowledged: tuple[Coord, int] | None = None


class Await(NamedTuple):
    unit: Coord


class Command(NamedTuple):
    """Writes to the mover's registers, by offset. The last one starts it."""

    writes: Sequence[tuple[int, Flit]]


class AwaitMover(NamedTuple):
    pass


Item = Send | Await | Command | AwaitMover | Tick


def scratch_words(machine: Machine) -> int:
    """A fence's worth for each port, then a word for each cluster and two for the mover."""
    return len(machine.ports) * machine.cluster_fence_words + len(machine.clusters) + 2


def fence(ports: Collection[Coord], machine: Machine) -> Send:
    """Once this completes, all that had left any unit through these ports is in memory."""
    flits = {}
    for number, port in enumerate(machine.ports):
        if port in ports:
            unit = next((at for at in machine.clusters if machine.port_of(at) == port), None)
            if unit is None:
                raise KohakuError(f"the port {port} of {machine.name!r} has no cluster to fence its writes")
            words, most = machine.cluster_fence_words, machine.acc_subtiles
            fillers = {at: cluster.DRAIN(n=min(most, words - at)) for at in range(0, words, most)}
            flits[unit] = [
                addressed(filler, cluster.DRAIN.fields["addr"], SCRATCH, number * words + at)
                for at, filler in fillers.items()
            ]
    return Send(flits)


class _Marks:
    """A number for each word of a tensor, at first zero."""

    def __init__(self) -> None:
        self._first, self._marks = 0, np.zeros(0, np.int64)

    def at(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not len(words):
            return self._marks, words
        before, after = self._first - int(words.min()), int(words.max()) + 1 - self._first - len(self._marks)
        if before > 0 or after > 0:
            before, after = max(before, 0), max(after, len(self._marks)) if after > 0 else 0
            self._first, self._marks = self._first - before, np.pad(self._marks, (before, after))
        return self._marks, words - self._first


class Stream:
    def __init__(self, machine: Machine, aliases: Aliases) -> None:
        self.machine, self.units, self.aliases = machine, units_of(machine), aliases
        self.items: list[Item] = []
        self.settle: Callable[[], None] = lambda: None
        """Sends whatever has been held back, before a fence."""
        self._writers: list[str] = [""]
        self._landed = 0
        """Writes up to this number are known to be in memory."""
        self._last_write: defaultdict[int, _Marks] = defaultdict(_Marks)
        self._readers: defaultdict[int, dict[str, None]] = defaultdict(dict)
        self._busy: set[str] = set()

    def send(self, flits: Mapping[str, Sequence[Flit]], acknowledged: tuple[str, int] | None = None) -> None:
        acks = acknowledged and (self.units[acknowledged[0]], acknowledged[1])
        self.items.append(Send({self.units[site]: some for site, some in flits.items()}, acks))
        self._busy.update(flits, acknowledged[:1] if acknowledged else ())

    def command(self, writes: Sequence[tuple[int, Flit]]) -> None:
        self.wait_for(choreo.MOVER)
        self.items.append(Command(writes))
        self._busy.add(choreo.MOVER)

    def wait_for(self, site: str) -> None:
        if site in self._busy:
            self._busy.remove(site)
            self.items.append(AwaitMover() if site == choreo.MOVER else Await(self.units[site]))

    def before_read(self, site: str, words: Words | None) -> None:
        if words is not None and self.aliases.is_written(words):
            marks, at = self._marks(words)
            if marks[at].max(initial=0) > self._landed:
                self._fence()
            self._readers[self.aliases.tensor_of(words)][site] = None

    def before_write(self, site: str, words: Words) -> None:
        for reader in self._readers[self.aliases.tensor_of(words)]:
            if reader != site:
                self.wait_for(reader)
        marks, at = self._marks(words)
        earlier = marks[at]
        if earlier.max(initial=0) > self._landed and any(
            self._writers[k] != site for k in earlier[earlier > self._landed]
        ):
            self._fence()
        marks[at] = len(self._writers)
        self._writers.append(site)

    def unfenced_ports(self) -> list[Coord]:
        sites = set(self._writers[self._landed + 1 :]) - {choreo.MOVER}
        return sorted({self.machine.port_of(self.units[site]) for site in sites})

    def _marks(self, words: Words) -> tuple[np.ndarray, np.ndarray]:
        return self._last_write[self.aliases.tensor_of(words)].at(self.aliases.offsets(words))

    def _fence(self) -> None:
        self.settle()
        for site in dict.fromkeys(self._writers[self._landed + 1 :]):
            self.wait_for(site)
        filler = fence(self.unfenced_ports(), self.machine)
        self.items += [filler, *map(Await, filler.flits)] if filler.flits else []
        self._landed = len(self._writers) - 1
