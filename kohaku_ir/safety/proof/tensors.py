"""What a section needs from a tensor and leaves in it, and that its accesses to one word are ordered."""

import functools
from collections.abc import Mapping

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import under_any_lookup, walk
from kohaku_ir.safety.proof.engines import Event
from kohaku_ir.safety.proof.faults import Execution, fault, title
from kohaku_ir.safety.proof.programs import TensorAccess
from kohaku_ir.safety.proof.words import Reach, Words, words_of
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.limits import limits


class Effect:
    """All accesses to one tensor, counted from the base of the first parameter that is bound to it."""

    def __init__(self, reaches: list[Reach]) -> None:
        self.reads = [reach for reach in reaches if not reach.writes]
        self.writes = [reach for reach in reaches if reach.writes]
        self.first, self.last = min(r.first for r in reaches), max(r.last for r in reaches)
        self._needs: Words | None = None

    @functools.cached_property
    def defines(self) -> Words:
        return words_of(reach for reach in self.writes if reach.certain)

    @property
    def needs(self) -> Words:
        """The words that must hold data when the section starts."""
        if self._needs is None:
            self._needs = words_of(self.reads)
        return self._needs

    @property
    def is_contested(self) -> bool:
        """Whether a word that is written is touched a second time."""
        if not self.writes:
            return False
        written = self.defines if all(reach.certain for reach in self.writes) else words_of(self.writes)
        if written.size < sum(reach.visits for reach in self.writes):
            return True
        return bool(self.reads) and written.overlaps(self.needs)

    def order(self, transfers: list[TensorAccess], bases: Mapping[choreo.Param, int]) -> Words:
        """Check one run's transfers through these parameters, and return the words that it needs."""
        size = self.last - self.first + 1
        limits.require("proof_ranges", size, "a tensor in which a section touches words again")
        touched = [
            (transfer, touched_words(transfer.event) + (bases[step.tensor] - self.first), step)
            for transfer in transfers
            if isinstance(step := transfer.event.step, choreo.ReadTiles | choreo.WriteTiles)
            and step.tensor is not None
            and step.tensor in bases
        ]
        # Each access is checked against the write before it, and then each read against the write after it.
        writer = np.full(size, -1, np.int32)
        defined, needed = np.zeros(size, bool), np.zeros(size, bool)
        for number, (transfer, words, step) in enumerate(touched):
            for earlier in _distinct(writer[words]):
                _require_order(touched[earlier][0], transfer)
            if isinstance(step, choreo.WriteTiles):
                _require_once(transfer.event, step)
                writer[words] = number
                defined[words] |= step.pattern.lookup is None
            else:
                needed[words] |= ~defined[words]
        writer.fill(-1)
        for number in reversed(range(len(touched))):
            transfer, words, step = touched[number]
            if isinstance(step, choreo.WriteTiles):
                writer[words] = number
            else:
                for later in _distinct(writer[words]):
                    _require_order(transfer, touched[later][0])
        return Words.of(np.flatnonzero(needed) + self.first)

    def settle(self, needs: list[Words]) -> None:
        self._needs = Words.union(needs)


def touched_words(at: Execution) -> np.ndarray:
    """The words of one transfer, for every value that a lookup admits."""
    assert isinstance(at.step, choreo.ReadTiles | choreo.WriteTiles)
    pattern = at.step.pattern
    words, inside = pattern.addresses(dict(zip(at.step.loops, at.counters, strict=True)))
    words = words if inside is None else words[inside]
    if pattern.lookup is None:
        return words
    extent, stride = pattern.lookup.extent, pattern.lookup.stride
    limits.require("proof_ranges", extent * abs(stride), "a lookup into a written tensor")
    return under_any_lookup(words, extent, stride)


def _distinct(numbers: np.ndarray) -> list[int]:
    found = np.unique(numbers).tolist() if len(numbers) > 256 else sorted(set(numbers.tolist()))
    return [number for number in found if number >= 0]


@functools.lru_cache(maxsize=1024)
def _visits_twice(dims: tuple[tuple[int, int], ...]) -> bool:
    return len(np.unique(walk(dims))) < len(walk(dims))


def _require_once(at: Event, step: choreo.WriteTiles) -> None:
    if _visits_twice(step.pattern.dims):
        words, inside = step.pattern.addresses(dict(zip(step.loops, at.counters, strict=True)))
        words = words if inside is None else words[inside]
        if len(np.unique(words)) < len(words):
            raise fault(
                "race", f"one write stores two tiles in the same word of {title(step.tensor)}", (at, "")
            )


def _require_order(first: TensorAccess, second: TensorAccess) -> None:
    if not first.event.precedes(second.clock):
        raise _race(first.event, second.event)


def _race(first: Event, second: Event) -> KohakuError:
    verbs = ["writes" if isinstance(event.step, choreo.WriteTiles) else "reads" for event in (first, second)]
    hint = f"put a {verbs[0][:-1]}_barrier after the first"
    if first.thread is not second.thread:
        hint += ", and then a post that the second waits for"
    message = f"nothing orders two accesses to the same words of {title(second.step.tensor)}"  # type: ignore[attr-defined]
    return fault("race", message, (first, f"{verbs[0]} them"), (second, f"{verbs[1]} them"), hint=hint)
