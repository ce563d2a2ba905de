"""A lowered module as templates, and the rounds that come of binding them call by call."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.tensor import TensorOp
from kohaku_ir.errors import KohakuError
from kohaku_ir.host import contents
from kohaku_ir.ir.diagnostics import describe, refuse
from kohaku_ir.ir.module import Module
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.base import to_fp16, up
from kohaku_ir.machine import WORD_BYTES, Machine
from kohaku_ir.passes.plan_memory import ALIGNMENT, require_room
from kohaku_ir.targets.tpu.codegen.actions import CONSTANTS, SCRATCH, Base
from kohaku_ir.targets.tpu.codegen.rounds import POLL, Round, rounds_of
from kohaku_ir.targets.tpu.codegen.stream import Flit, fence, scratch_words
from kohaku_ir.targets.tpu.codegen.template import Template, template_of
from kohaku_ir.targets.tpu.isa import mover

Values = Mapping[Op, np.ndarray]
"""What the host knows before the run. Without data, trips run their most and lookups find 0."""


class Stage(NamedTuple):
    """A call, and its rounds. They end with a fence if a later call might read what it wrote."""

    call: choreo.Call
    rounds: list[Round]
    constants: int


class Program:
    def __init__(self, module: Module, machine: Machine) -> None:
        self.machine = machine
        self._calls = [op for op in module.body if isinstance(op, choreo.Call)]
        self.scratch = up(max(map(_end_of, module.body), default=0), ALIGNMENT)
        self.constants: list[tuple[float, ...]] = []
        self._templates: dict[tuple[Any, ...], tuple[Template, int]] = {}
        self.stages({})

    @property
    def constants_address(self) -> int:
        return self.scratch + scratch_words(self.machine)

    def constant_bytes(self) -> bytes:
        return to_fp16(np.array(self.constants)).tobytes()

    def stages(self, values: Values) -> list[Stage]:
        stages = []
        for call in self._calls:
            template, constants = self._template(call, values)
            needs_fence = template.unfenced and call is not self._calls[-1]
            fenced = rounds_of([fence(template.unfenced, self.machine)], self.machine) if needs_fence else []
            stages.append(Stage(call, template.rounds + fenced, self.constants_address + constants))
        return stages

    def rounds(self, stages: Sequence[Stage], values: Values) -> Iterator[dict[str, list[Any]]]:
        """The rounds as the driver takes them, made one at a time."""
        commands = 0
        for stage in stages:
            addresses = _Addresses(stage.call, values, {SCRATCH: self.scratch, CONSTANTS: stage.constants})
            for flits, steps in stage.rounds:
                bound: list[list[Any]] = []
                for step in steps:
                    commands += step is POLL
                    if step[0] == "wr":
                        bound.append(["wr", step[1], f"{addresses.fill_in(step[2]):x}"])
                    else:
                        bound.append(mover.poll_step(commands) if step is POLL else list(step))
                yield {
                    "flits": [f if isinstance(f, int) else addresses.fill_in(f) for f in flits],
                    "steps": bound,
                }

    def check_lookups(self, stages: Sequence[Stage], values: Values) -> None:
        """Refuse an index that is out of range before anything runs."""
        for _ in self.rounds(
            [stage for stage in stages if any(t.is_index for t in stage.call.tensors)], values
        ):
            pass

    def _template(self, call: choreo.Call, values: Values) -> tuple[Template, int]:
        firsts = [call.tensors.index(tensor) for tensor in call.tensors]
        bases = [base for _, base in call.bindings]
        aliases = tuple((first, base - bases[first]) for first, base in zip(firsts, bases, strict=True))
        trips = _trips(call, values)
        key = (call.section, aliases, tuple(trips.values()))
        if key not in self._templates:
            template = template_of(call.section, aliases, trips, self.machine)
            self._templates[key] = template, len(self.constants)
            self.constants += template.constants
            require_room(call, (self.constants_address + len(self.constants)) * WORD_BYTES, self.machine)
        return self._templates[key]


def _end_of(op: Op) -> int:
    if isinstance(op, choreo.Tensor) and not op.is_index:
        if op.address is None:
            raise refuse(op, "unplaced", "this tensor has no address", "run plan-memory")
        return op.address + op.words
    on_host = isinstance(op, TensorOp) and all(
        isinstance(user, TensorOp | choreo.Tensor) for user in op.users
    )
    if not (on_host or op.name.startswith("choreo.")):
        raise refuse(
            op, "not-lowered", "the TPU runs choreography only", "run assign-layouts and choreograph"
        )
    return 0


def _trips(call: choreo.Call, values: Values) -> dict[choreo.Trip, int]:
    trips = {}
    for trip in call.section.trips if any(tensor.is_index for tensor in call.tensors) else ():
        tensor, base = call.bindings[call.section.params.index(trip.source)]
        known = tensor.source is None or tensor.source in values
        value = int(contents(tensor, values).flat[base + trip.element]) if known else trip.most
        if not trip.least <= value <= trip.most:
            raise KohakuError(
                f"{_name(tensor)} gives a loop the count {value}, outside {trip.least} to {trip.most}"
            )
        trips[trip] = trip.rounds(value)
    return trips


def _name(tensor: choreo.Tensor) -> str:
    return f"input {tensor.source.key!r}" if isinstance(tensor.source, choreo.Input) else describe(tensor)


class _Addresses:
    def __init__(self, call: choreo.Call, values: Values, own: dict[Base, int]) -> None:
        self._bindings, self._values = call.bindings, values
        self._words = own | {Base(k): (t.address or 0) + base for k, (t, base) in enumerate(self._bindings)}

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
        if tensor.source is not None and tensor.source not in self._values:
            return 0
        index = int(contents(tensor, self._values).flat[first + element])
        if not -extent <= index < extent:
            raise KohakuError(f"{_name(tensor)} holds the index {index}, outside a table of {extent} entries")
        return index % extent * stride
