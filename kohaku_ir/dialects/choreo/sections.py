"""Sections: shared bodies of engine programs, and the calls that bind them to tensors."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import attrs

from kohaku_ir.dialects.choreo.access import Trip
from kohaku_ir.dialects.choreo.control import Loop, Step
from kohaku_ir.dialects.choreo.edges import section_edges
from kohaku_ir.dialects.choreo.memory import Tensor
from kohaku_ir.dialects.choreo.repeats import Repeat, Slot, first_tensor
from kohaku_ir.dialects.choreo.resources import Declaration, Guard, Param
from kohaku_ir.dialects.choreo.steps import WriteTiles
from kohaku_ir.dialects.fusion_note import FusionNote
from kohaku_ir.ir.affine import Affine, Index, value_at
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.limits import limits


@op("choreo.engine")
class Engine(Declaration):
    """One sequential program at a site. All of a section's engines run at once, at any speeds."""

    has_body = True
    placement = ("kind",)
    site_fields = ("site",)

    site: str
    kind: Literal["read", "compute", "write", "host"]

    def unroll(self, counters: dict[Op, int], trips: Mapping[Trip, int] | None = None) -> Iterator[Step]:
        """Each op as it is executed, loops aside. Meanwhile `counters` holds the loops' counters.

        `trips` gives the rounds of each trip; by default the most.
        """
        stack: list[tuple[Loop | None, Iterator[Any]]] = [(None, iter(self.body))]
        while stack:
            loop, remaining = stack[-1]
            for step in remaining:
                if not isinstance(step, Loop):
                    yield step
                elif step.count:
                    counters[step] = 0
                    stack.append((step, iter(step.body)))
                    break
            else:
                stack.pop()
                if loop is not None and counters[loop] + 1 < loop.rounds(trips):
                    counters[loop] += 1
                    stack.append((loop, iter(loop.body)))


@op("choreo.section")
class Section(Op):
    """Declarations and engine programs. It does nothing until it is called."""

    has_body = True

    @property
    def params(self) -> list[Param]:
        return [inner for inner in self.body if isinstance(inner, Param)]

    @property
    def engines(self) -> list[Engine]:
        return [inner for inner in self.body if isinstance(inner, Engine)]

    @property
    def guards(self) -> list[Guard]:
        return [inner for inner in self.body if isinstance(inner, Guard)]

    @property
    def trips(self) -> list[Trip]:
        counts = (inner.count for inner in self.nested() if isinstance(inner, Loop))
        return list(dict.fromkeys(count for count in counts if isinstance(count, Trip)))

    def directions(self) -> list[tuple[bool, bool]]:
        """For each parameter, whether the section reads it and whether it writes it."""
        stores = [
            [isinstance(user, WriteTiles) and user.tensor is param for user in param.users]
            for param in self.params
        ]
        return [(not all(each), any(each)) for each in stores]

    @property
    def length(self) -> int:
        """The ops that a call runs, with trips at their longest."""
        times: dict[Op | None, int] = {}
        total = 0
        for inner in self.nested():
            if isinstance(inner, Loop):
                times[inner] = times.get(inner.parent, 1) * inner.rounds()
            elif isinstance(inner, Step):
                total += times.get(inner.parent, 1)
        return total

    def require_unrollable(self) -> None:
        """For whoever is about to follow every round: a proof takes loops that nothing could run."""
        length = self.length
        try:
            limits.require("section_steps", length, f"a section that runs {length:,} ops")
        except KohakuError as error:
            raise refuse(self, "too-large", str(error)) from None

    def graph_edges(self) -> Iterator[tuple[Op, Op, str]]:
        return section_edges((engine.site, engine.nested()) for engine in self.engines)

    def check(self) -> None:
        if self.parent is not None:
            raise KohakuError("sections stand at the top level")
        for inner in self.body:
            if not isinstance(inner, Declaration):
                raise KohakuError(f"a section holds declarations and engines, not {inner.name}")
        programs = [(engine.site, engine.kind) for engine in self.engines]
        if len(set(programs)) < len(programs):
            raise KohakuError("a site has at most one engine of each kind")


@op("choreo.call")
class Call(Op):
    """Run a section, once all before it have ended. Its patterns count from `bases`, by default 0."""

    section: Section = operand()
    tensors: tuple[Tensor | Slot, ...] = operand(converter=tuple)
    bases: tuple[Index, ...] = operand(default=(), converter=tuple)
    macs: int | None = None
    """The multiply-accumulates that the model needs of it, for reports. By default, all that it makes."""
    origins: tuple[str, ...] = attrs.field(default=(), converter=tuple, kw_only=True)
    """In a repeat, the layer that each iteration came from, listed like a table."""
    fusions: tuple[tuple[FusionNote, ...], ...] = attrs.field(default=(), converter=tuple, kw_only=True)
    """What it was lowered from, for reports: one entry, or one for each iteration if they differ."""

    @property
    def since(self) -> int:  # type: ignore[override]
        return 2 if self.fusions else 1

    def check(self) -> None:
        repeat, params = self.parent, self.section.params
        if not isinstance(repeat, Repeat | None):
            raise KohakuError("a call stands at the top level or in a repeat")
        if self.origins and (repeat is None or not repeat.fits(len(self.origins), repeat.count)):
            raise refuse(self, "repeat", f"{len(self.origins)} origins are not one for each iteration")
        counters = {loop for base in self.bases if isinstance(base, Affine) for loop, _ in base.terms}
        while repeat is not None:
            counters.discard(repeat)
            repeat = repeat.enclosing(Repeat)
        if counters:
            raise KohakuError("it uses a counter that belongs to no repeat around it")
        if len(self.tensors) != len(params) or len(self.bases) not in (0, len(params)):
            raise KohakuError(f"its section takes {len(params)} tensors, and as many bases or none")
        for number, (param, tensor) in enumerate(zip(params, map(first_tensor, self.tensors), strict=True)):
            dtype = "index" if tensor.is_index else tensor.layout.dtype
            if dtype != param.dtype:
                raise KohakuError(f"parameter {number} is {param.dtype}, but its tensor is {dtype}")


class Invocation(NamedTuple):
    """One run of a section, with a tensor and a base for each parameter."""

    call: Call
    section: Section
    bindings: list[tuple[Tensor, int]]
    origin: str = ""
    iteration: tuple[int, ...] = ()
    """The counter of each repeat around the call, the outermost first."""
    fusions: tuple[FusionNote, ...] = ()


def invocations(module: BaseModule) -> Iterator[Invocation]:
    """Every run of a section, in order. Repeats are unrolled as they are reached."""
    counters: dict[Op, int] = {}
    numbers: dict[Op | None, int] = {None: 0}
    """Each repeat's iteration as its tables count."""
    stack: list[tuple[Repeat | None, Iterator[Op]]] = [(None, iter(module.body))]
    while stack:
        repeat, remaining = stack[-1]
        for each in remaining:
            if isinstance(each, Repeat):
                counters[each], numbers[each] = 0, numbers[repeat] * each.count
                stack.append((each, iter(each.body)))
                break
            if isinstance(each, Call):
                tensors = [t.at(numbers[t.parent]) if isinstance(t, Slot) else t for t in each.tensors]
                bases = [value_at(base, counters) for base in each.bases] or [0] * len(tensors)
                origin = each.origins[numbers[repeat] % len(each.origins)] if each.origins else each.origin
                bindings = list(zip(tensors, bases, strict=True))
                fusions = each.fusions[numbers[repeat] % len(each.fusions)] if each.fusions else ()
                yield Invocation(each, each.section, bindings, origin, tuple(counters.values()), fusions)
        else:
            stack.pop()
            if repeat is not None and (counter := counters.pop(repeat) + 1) < repeat.count:
                counters[repeat], numbers[repeat] = counter, numbers[repeat] + 1
                stack.append((repeat, iter(repeat.body)))
