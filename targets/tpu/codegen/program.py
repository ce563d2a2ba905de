"""A lowered module as routines, and the rounds that come of binding them call by call."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import span
from kohaku_ir.dialects.choreo.control import extremes
from kohaku_ir.dialects.choreo.memory import Assign, is_choreography
from kohaku_ir.dialects.choreo.sections import Invocation
from kohaku_ir.dialects.tensor import TensorOp
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import to_fp16
from kohaku_ir.ir.op import Op
from kohaku_ir.machine import WORD_BYTES, Coord, Machine
from kohaku_ir.module import Module
from kohaku_ir.passes.choreo.plan_memory import ALIGNMENT, require_room
from kohaku_ir.runtime.arguments import Values, calls_to_run, looked_up, trip_rounds
from kohaku_ir.support.integers import round_up
from kohaku_ir.targets.tpu.codegen.actions import CONSTANTS, SCRATCH, Base
from kohaku_ir.targets.tpu.codegen.code import Code, Routine, Use
from kohaku_ir.targets.tpu.codegen.fences import needed_fences
from kohaku_ir.targets.tpu.codegen.rounds import COUNT, POLL, SENT, Round, rounds_of
from kohaku_ir.targets.tpu.codegen.stream import Flit, fence, scratch_words
from kohaku_ir.targets.tpu.codegen.template import template_of
from kohaku_ir.targets.tpu.isa import agent, mover

_GENERATING = threading.Lock()


class Stage(NamedTuple):
    """A run of a section, and its rounds. They end with a fence if a later call might read what it wrote."""

    invocation: Invocation
    rounds: list[Round]
    constants: int


class Program:
    def __init__(self, module: Module, machine: Machine, code: Code | None = None) -> None:
        """Generates what `code` lacks. That of another case or count of a trip is made when it is met."""
        self.machine, self._module = machine, module
        scratch = round_up(max(map(_end_of, module.body), default=0), ALIGNMENT)
        self.code = code or Code(scratch, scratch + scratch_words(machine))
        self._trips = {op: op.trips for op in module.body if isinstance(op, choreo.Section)}
        self._saturating = {section: _saturating_words(section) for section in self._trips}
        self._varies = any(trips or section.guards for section, trips in self._trips.items())
        self._longest = self._stages({})

    def stages(self, values: Values) -> list[Stage]:
        return self._stages(values) if values and self._varies else self._longest

    def _stages(self, values: Values) -> list[Stage]:
        calls = calls_to_run(self._module, values)
        routines = [self._routine(call, values) for call in calls]
        # Equal stages share one list of rounds, by which an estimate knows them.
        unfenced = {id(routine): routine.rounds[: routine.unfenced] for routine in routines}
        return [
            Stage(
                call,
                routine.rounds if fenced else unfenced[id(routine)],
                self.code.constants_address + routine.constants,
            )
            for call, routine, fenced in zip(calls, routines, needed_fences(calls, routines), strict=True)
        ]

    def rounds(self, stages: Sequence[Stage], values: Values) -> Iterator[dict[str, list[Any]]]:
        """The rounds as the driver takes them, made one at a time."""
        counts = _Counts()
        for stage in stages:
            own = {SCRATCH: self.code.scratch, CONSTANTS: stage.constants}
            addresses = _Addresses(stage.invocation, values, own)
            uncounted = addresses.byte_ranges(self._saturating[stage.invocation.section])
            for flits, steps in stage.rounds:
                yield {
                    "flits": [f if isinstance(f, int) else addresses.fill_in(f) for f in flits],
                    "steps": [_bound(step, addresses, counts) for step in steps],
                    "uncounted": uncounted,
                }

    @property
    def needs_reset(self) -> bool:
        """Whether it polls counts, which only a reset clears."""
        rounds = (each for routine in self.code.routines.values() for each in routine.rounds)
        return any(step == POLL or step[0] == COUNT for each in rounds for step in each.steps)

    def check_lookups(self, stages: Sequence[Stage], values: Values) -> None:
        """Refuse an index that is out of range before anything runs."""
        indexed = [stage for stage in stages if any(t.is_index for t, _ in stage.invocation.bindings)]
        for _ in self.rounds(indexed, values):
            pass

    def _routine(self, call: Invocation, values: Values) -> Routine:
        firsts: dict[choreo.Tensor, int] = {}
        leaders = [firsts.setdefault(tensor, number) for number, (tensor, _) in enumerate(call.bindings)]
        aliases = tuple(
            (k, base - call.bindings[k][1]) for k, (_, base) in zip(leaders, call.bindings, strict=True)
        )
        trips = {trip: trip_rounds(trip, call, values) for trip in self._trips[call.section]}
        use, code, machine = Use(call.section, aliases, tuple(trips.values())), self.code, self.machine
        with _GENERATING:
            if use not in code.routines:
                template = template_of(call.section, aliases, trips, machine)
                fenced = rounds_of([fence(template.unfenced, machine)], machine) if template.unfenced else []
                first = len(code.constants) // WORD_BYTES
                code.constants += (
                    to_fp16(np.array(template.constants)).tobytes() if template.constants else b""
                )
                require_room(call.call, code.constants_address * WORD_BYTES + len(code.constants), machine)
                code.routines[use] = Routine(template.rounds + fenced, len(template.rounds), first)
        return code.routines[use]


def _end_of(op: Op) -> int:
    if isinstance(op, choreo.Tensor) and not op.is_index:
        if op.address is None:
            raise refuse(op, "unplaced", "this tensor has no address", "run plan-memory")
        return op.address + op.words
    on_host = isinstance(op, TensorOp) and all(
        isinstance(user, TensorOp | choreo.Tensor | Assign) for user in op.users
    )
    if not (on_host or is_choreography(op)):
        raise refuse(
            op, "not-lowered", "the TPU runs choreography only", "run assign-layouts and choreograph"
        )
    return 0


def _saturating_words(section: choreo.Section) -> list[tuple[Base, range]]:
    """Where the section writes what is meant to saturate."""
    found = []
    for op in section.nested():
        if isinstance(op, choreo.WriteTiles) and op.saturates:
            (first, last), (low, high) = extremes(op.pattern.base), span(op.pattern.dims)
            found.append((Base(section.params.index(op.tensor)), range(first + low, last + high + 1)))
    return found


@attrs.define
class _Counts:
    """Since reset."""

    commands: int = 0
    completions: Counter[Coord] = attrs.Factory(Counter)


def _bound(step: tuple[Any, ...], addresses: "_Addresses", counts: _Counts) -> list[Any]:
    if step[0] in ("await", COUNT):
        unit = step[1], step[2]
        counts.completions[unit] += step[3]
        return list(step) if step[0] == "await" else agent.count_step(unit, counts.completions[unit])
    if step == POLL:
        counts.commands += 1
        return mover.poll_step(counts.commands)
    if step[0] == "wr":
        return ["wr", step[1], f"{addresses.fill_in(step[2]):x}"]
    return agent.sent_step() if step == SENT else list(step)


class _Addresses:
    def __init__(self, call: Invocation, values: Values, own: dict[Base, int]) -> None:
        self._bindings, self._values = call.bindings, values
        self._words = own | {Base(k): (t.address or 0) + base for k, (t, base) in enumerate(self._bindings)}

    def byte_ranges(self, words: Iterable[tuple[Base, range]]) -> list[tuple[int, int]]:
        return [
            ((self._words[base] + some.start) * WORD_BYTES, (self._words[base] + some.stop) * WORD_BYTES)
            for base, some in words
        ]

    def fill_in(self, flit: Flit) -> int:
        if isinstance(flit, int):
            return flit
        value, low, base, word = flit
        if base not in self._words:
            self._words[base] = self._words[Base(base.param)] + self._looked_up(base)
        return value | (self._words[base] + word) * WORD_BYTES << low

    def _looked_up(self, base: Base) -> int:
        assert base.indirection is not None
        param, element, stride, extent = base.indirection
        tensor, first = self._bindings[param]
        return looked_up(tensor, first + element, extent, self._values) * stride
