"""The proof of one section, which is kept for every section of the same text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.canonical import digest
from kohaku_ir.dialects.choreo.control import extremes
from kohaku_ir.ir.diagnostics import VerifyError
from kohaku_ir.safety.proof.faults import limits_blamed_on, qualified
from kohaku_ir.safety.proof.programs import Programs
from kohaku_ir.safety.proof.protocol import check_protocol, uses_in
from kohaku_ir.safety.proof.runner import Order, run
from kohaku_ir.safety.proof.tensors import Effect
from kohaku_ir.safety.proof.trips import counts_to_prove
from kohaku_ir.safety.proof.words import Reach, reach_of

Sharing = tuple[tuple[int, int], ...]
"""For each parameter, the first that is bound to the same written tensor, and its base from that one's."""

_BODIES_KEPT = 1024


class Element(NamedTuple):
    """Elements of an integer input that an op reads."""

    step: int
    param: int
    first: int
    last: int


class ProvedRun(NamedTuple):
    programs: Programs
    order: Order


class Body:
    """What is known of a section whatever it is bound to. It names ops by number, so copies share it."""

    def __init__(self, section: choreo.Section) -> None:
        uses = uses_in(section)
        check_protocol(uses)
        numbers = {op: number for number, op in enumerate(section.nested())}
        params = {param: number for number, param in enumerate(section.params)}
        self.reaches: list[list[Reach]] = [[] for _ in params]
        self.elements: list[Element] = []
        self.acquires: dict[str, tuple[int, int]] = {}
        """By site, the most tiles and the op that takes them."""
        for step, engine, loops in uses:
            number = numbers[step]
            if isinstance(step, choreo.ReadTiles | choreo.WriteTiles) and step.tensor is not None:
                reach = reach_of(step, number, loops)
                self.reaches[params[step.tensor]] += [reach] if reach else []
                if (lookup := step.pattern.lookup) is not None:
                    self.elements.append(Element(number, params[lookup.source], *extremes(lookup.element)))
            elif isinstance(step, choreo.AcquireAcc):
                self.acquires[engine.site] = max(self.acquires.get(engine.site, (0, 0)), (step.tiles, number))
        for op, number in numbers.items():
            if isinstance(op, choreo.Loop) and isinstance(trip := op.count, choreo.Trip):
                self.elements.append(Element(number, params[trip.source], trip.element, trip.element))
        stored = {op.tensor for op in numbers if isinstance(op, choreo.WriteTiles)}
        self.written = [param in stored for param in params]
        self.proved: dict[Sharing, dict[int, Effect]] = {}

    def sharing(self, bindings: Sequence[tuple[object, int]]) -> Sharing:
        written = {tensor for (tensor, _), writes in zip(bindings, self.written, strict=True) if writes}
        leaders: dict[object, int] = {}
        sharing = []
        for number, (tensor, base) in enumerate(bindings):
            leader = leaders.setdefault(tensor, number) if tensor in written else number
            sharing.append((leader, base - bindings[leader][1]))
        return tuple(sharing)

    def effects(self, section: choreo.Section, sharing: Sharing) -> dict[int, Effect]:
        """Prove the section, unless that is done. The effects are keyed by leading parameter."""
        if sharing not in self.proved:
            for _ in self.runs(section, sharing):
                pass
        return self.proved[sharing]

    def runs(self, section: choreo.Section, sharing: Sharing) -> Iterator[ProvedRun]:
        """One for each combination of trip counts that has to be proved."""
        params, uses = section.params, uses_in(section)
        merged: dict[int, list[Reach]] = {}
        for reaches, (leader, base) in zip(self.reaches, sharing, strict=True):
            for reach in reaches:
                merged.setdefault(leader, []).append(reach.shifted(base))
        effects = {leader: Effect(reaches) for leader, reaches in merged.items()}
        contested = {
            leader: {param: base for param, (own, base) in zip(params, sharing, strict=True) if own == leader}
            for leader, effect in effects.items()
            if effect.is_contested
        }
        needs: dict[int, list] = {leader: [] for leader in contested}
        for trips in counts_to_prove(section.trips if self.elements else [], uses):
            programs = Programs(uses, trips, {param for bases in contested.values() for param in bases})
            try:
                order = run(programs)
                for leader, bases in contested.items():
                    needs[leader].append(effects[leader].order(programs.transfers, bases))
            except VerifyError as error:
                raise _with_counts(error, list(trips.values())) from None
            yield ProvedRun(programs, order)
        for leader, words in needs.items():
            effects[leader].settle(words)
        self.proved[sharing] = effects


_BODIES: dict[str, Body] = {}


def body_of(section: choreo.Section) -> Body:
    key = digest(section)
    with limits_blamed_on(section):
        body = _BODIES.pop(key, None) or Body(section)
    _BODIES[key] = body
    if len(_BODIES) > _BODIES_KEPT:
        del _BODIES[next(iter(_BODIES))]
    return body


def forget_proofs() -> None:
    _BODIES.clear()


def _with_counts(error: VerifyError, counts: list[int]) -> VerifyError:
    if not counts:
        return error
    when = f"when the run-time loops make {' and '.join(map(str, counts))} rounds"
    return qualified(error, when)
