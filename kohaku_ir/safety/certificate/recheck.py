"""Checks that a certificate has every run that a module needs, replays them, and follows every word."""

import itertools
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.dialects.choreo.steps import PageStep
from kohaku_ir.ir.layout import LayoutError
from kohaku_ir.module import Module
from kohaku_ir.safety.certificate.marks import require
from kohaku_ir.safety.certificate.replay import Access, Replay


class Footprint(NamedTuple):
    """Words counted from the base of the leading parameter."""

    leader: int
    touched: np.ndarray
    needed: np.ndarray
    defined: np.ndarray
    writes: bool


def recheck(module: Module, orders: list[list[Any]], proofs: list[dict[str, Any]]) -> None:
    numbers = {section: number for number, section in enumerate(module.walk(choreo.Section))}
    unused = {repr([proof["section"], proof["sharing"], proof["trips"]]): proof for proof in proofs}
    require(len(unused) == len(proofs), "it lists a run twice")
    footprints: dict[str, list[Footprint]] = {}
    steps = []
    for _, section, bindings, *_ in invocations(module):
        sharing = _sharing(section, bindings)
        key = repr([numbers[section], sharing])
        if key not in footprints:
            section.require_unrollable()
            footprints[key] = []
            for counts in itertools.product(*(_counts(section, trip) for trip in section.trips)):
                proof = unused.pop(repr([numbers[section], sharing, list(counts)]), None)
                require(proof is not None, f"it lacks a run of section {numbers[section]}")
                footprints[key] += _replay(section, counts, sharing, orders, proof or {})
        tests = [(bindings[section.params.index(guard.source)], guard) for guard in section.guards]
        steps.append((tests, [(*bindings[footprint.leader], footprint) for footprint in footprints[key]]))
    require(not unused, "it lists a run that the module does not make")
    # The host refuses a value that any guard does not admit, so one guard's cases cover those of a selector.
    admitted = {selector: range(guard.cases) for tests, _ in steps for selector, guard in tests}
    for values in itertools.product(*admitted.values()):
        cases, memory = dict(zip(admitted, values, strict=True)), _Memory(list(module.walk(choreo.Tensor)))
        for tests, touched in steps:
            if all(cases[selector] == guard.case for selector, guard in tests):
                memory.follow(touched)
        for output in module.walk(choreo.Output):
            memory.unpack(output)


def _sharing(section: choreo.Section, bindings: list[tuple[choreo.Tensor, int]]) -> list[list[int]]:
    tensors = [tensor for tensor, _ in bindings]
    stores = {op.tensor for op in section.nested() if isinstance(op, choreo.WriteTiles)}
    written = {tensor for param, tensor in zip(section.params, tensors, strict=True) if param in stores}
    leaders = [tensors.index(tensor) if tensor in written else at for at, tensor in enumerate(tensors)]
    return [[leader, base - bindings[leader][1]] for leader, (_, base) in zip(leaders, bindings, strict=True)]


def _counts(section: choreo.Section, trip: choreo.Trip) -> list[int]:
    """From the least count through the slack of the buffers in its loops, and the greatest."""
    moved: Counter[tuple[choreo.Fifo, type, bool]] = Counter()
    for op in section.nested():
        if isinstance(op, PageStep):
            counts = [loop.count for loop in op.loops]
            pages = op.pages
            for count in counts:
                pages *= count if isinstance(count, int) else count == trip
            moved[op.buffer, type(op), trip in counts] += pages
    slack = 2
    for buffer in dict.fromkeys(buffer for (buffer, _, inside), pages in moved.items() if inside and pages):
        kinds = choreo.Reserve, choreo.Push, choreo.Pop
        require(len({moved[buffer, kind, True] for kind in kinds}) == 1, "a trip's rounds do not balance")
        slack += buffer.depth + moved[buffer, choreo.Push, False] + moved[buffer, choreo.Pop, False] + 1
    least, most = trip.rounds(trip.least), trip.rounds(trip.most)
    return [*range(least, min(most, least + slack)), most]


def _replay(
    section: choreo.Section,
    counts: tuple[int, ...],
    sharing: list[list[int]],
    orders: list[list[Any]],
    proof: dict[str, Any],
) -> list[Footprint]:
    replay = Replay(section, dict(zip(section.trips, counts, strict=True)))
    require(proof["order"] >= 0, "a run has no order")
    replay.run(orders[proof["order"]])
    buffers = [[len(buffer.pushes), buffer.peak] for buffer in replay.buffers.values()]
    require(buffers == proof["buffers"], "its totals and peaks of buffers are wrong")
    values = [cell.value for cell in replay.cells.values()]
    require(values == proof["semaphores"], "its totals of semaphores are wrong")
    places = dict(zip(section.params, sharing, strict=True))
    by_leader: dict[int, list[Access]] = {}
    for access in replay.accesses:
        leader, base = places[access.param]
        by_leader.setdefault(leader, []).append(access._replace(words=access.words + base))
    return [_footprint(leader, accesses) for leader, accesses in by_leader.items()]


def _footprint(leader: int, accesses: list[Access]) -> Footprint:
    first = min(int(access.words.min()) for access in accesses)
    size = max(int(access.words.max()) for access in accesses) - first + 1
    writes = any(access.writes for access in accesses)
    needed, defined = np.zeros(size, bool), np.zeros(size, bool)
    latest: dict[int | None, np.ndarray] = {}
    """For each word its last write, under None, and its last read by each engine."""
    for number, access in enumerate(accesses):
        words = access.words - first
        for reader, numbers in latest.items():
            for earlier in np.unique(numbers[words]) if access.writes or reader is None else ():
                require(earlier < 0 or accesses[earlier].mark.before(access.clock), "accesses to a word race")
        if writes:
            own = None if access.writes else access.mark.engine
            if own not in latest:
                latest[own] = np.full(size, -1, np.int32)
            latest[own][words] = number
        if access.writes:
            defined[words] |= access.certain
        else:
            needed[words] |= ~defined[words]
    ends = np.array([first, first + size - 1])
    return Footprint(leader, ends, np.flatnonzero(needed) + first, np.flatnonzero(defined) + first, writes)


class _Memory:
    def __init__(self, tensors: list[choreo.Tensor]) -> None:
        self.defined = {tensor: np.full(tensor.words, tensor.role != "activation") for tensor in tensors}
        self.placed = [tensor for tensor in tensors if tensor.address is not None and tensor.words]
        self.starts = np.array([tensor.address for tensor in self.placed])
        self.stops = self.starts + [tensor.words for tensor in self.placed]
        for tensor in self.placed:
            for other in self._overlapping(tensor) if tensor.role != "activation" else ():
                require(other.role == "activation", "two tensors start in the same memory")

    def _overlapping(self, tensor: choreo.Tensor) -> list[choreo.Tensor]:
        if tensor.address is None:
            return []
        found = np.flatnonzero((self.starts < tensor.address + tensor.words) & (self.stops > tensor.address))
        return [self.placed[at] for at in found if self.placed[at] is not tensor]

    def follow(self, footprints: list[tuple[choreo.Tensor, int, Footprint]]) -> None:
        used = {tensor for tensor, _, _ in footprints}
        for tensor, base, footprint in footprints:
            first, last = footprint.touched + base
            require(first >= 0 and last < tensor.words, "an access is outside its tensor")
            require(self.defined[tensor][footprint.needed + base].all(), "a word is read that holds no data")
        for tensor, base, footprint in footprints:
            if footprint.writes:
                require(tensor.role in ("activation", "state"), "an input or a constant is written")
                self.defined[tensor][footprint.defined + base] = True
                for other in self._overlapping(tensor):
                    lasting = other.role in ("constant", "state")
                    require(other not in used and not lasting, "a tensor in use is overwritten by another")
                    self.defined[other][:] = False

    def unpack(self, output: choreo.Output) -> None:
        layout, defined = output.tensor_type.layout, self.defined[output.tensor]
        if layout is not None and not defined.all():
            try:
                places = layout.places(output.shape)
            except LayoutError:
                places = np.arange(layout.elements(output.shape))
            require(defined[places[places >= 0] // 16].all(), f"the output {output.key!r} is not all written")
