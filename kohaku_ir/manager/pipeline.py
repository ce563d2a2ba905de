"""An immutable list of passes, which prints as a string that parses back."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from kohaku_ir.machine import Machine, resolve_machine
from kohaku_ir.manager.context import Context, CostModel, checked_precision
from kohaku_ir.manager.registry import Pass, PassLike, make_pass, registered_passes
from kohaku_ir.manager.running import Instrument, PassError, run_pass
from kohaku_ir.module import Module
from kohaku_ir.safety.verification import verify
from kohaku_ir.support.errors import unknown
from kohaku_ir.support.limits import limits
from kohaku_ir.text.tokens import END, Tokens
from kohaku_ir.text.values import ValueReader, construct, look_up, separator

_ROUNDS = 20


def _as_passes(steps: "PassLike | Iterable[PassLike | Pipeline]") -> tuple[Pass, ...]:
    passes: list[Pass] = []
    for step in steps if isinstance(steps, Iterable) and not isinstance(steps, str) else [steps]:
        if isinstance(step, str):
            passes += _read_passes(Tokens(step.replace("\n", " "), "<pipeline>"), END, 0)
        else:
            passes += step if isinstance(step, Pipeline) else [make_pass(step)]
    return tuple(passes)


@attrs.frozen
class Pipeline:
    """Passes in order. The editing methods return a new pipeline.

    A step is a pass, a function, another pipeline, or text such as `a, b{depth=2}, fixpoint(c, d)`.
    """

    passes: tuple[Pass, ...] = attrs.field(default=(), converter=_as_passes)

    @property
    def names(self) -> list[str]:
        """The names of the passes in order, those inside fixed points too."""
        groups = (Pipeline(s.passes).names if isinstance(s, FixedPoint) else [s.name] for s in self.passes)
        return [name for group in groups for name in group]

    def insert_before(self, name: str, *steps: PassLike) -> "Pipeline":
        at = self._positions(name)[0]
        return Pipeline([*self.passes[:at], *steps, *self.passes[at:]])

    def insert_after(self, name: str, *steps: PassLike) -> "Pipeline":
        at = self._positions(name)[0] + 1
        return Pipeline([*self.passes[:at], *steps, *self.passes[at:]])

    def without(self, *names: str) -> "Pipeline":
        dropped = {at for name in names for at in self._positions(name)}
        return Pipeline(step for at, step in enumerate(self.passes) if at not in dropped)

    def until(self, name: str) -> "Pipeline":
        """The passes up to and including the first of that name."""
        return Pipeline(self.passes[: self._positions(name)[0] + 1])

    def run(
        self,
        module: Module,
        machine: Machine | str = "6+4",
        *,
        instruments: Sequence[Instrument] = (),
        cost_model: CostModel | None = None,
        precision: str = "high",
    ) -> Module:
        """A copy of the module after all the passes, verified after each."""
        verify(module, machine)
        module = module.copy()
        ctx = Context(module, resolve_machine(machine), instruments, cost_model, checked_precision(precision))
        for instrument in instruments:
            instrument.start(module, ctx.machine)
        for step in self.passes:
            _run_step(step, module, ctx)
        return module

    def _positions(self, name: str) -> list[int]:
        positions = [at for at, step in enumerate(self.passes) if step.name == name]
        if not positions:
            raise unknown("pass in this pipeline:", name, {step.name for step in self.passes})
        return positions

    def __iter__(self) -> Iterator[Pass]:
        return iter(self.passes)

    def __str__(self) -> str:
        return ", ".join(map(str, self.passes))


class FixedPoint(Pass):
    """Runs its passes again and again until they leave the module as it was."""

    name = "fixpoint"
    passes: tuple[Pass, ...] = attrs.field(converter=_as_passes)
    limit: int = _ROUNDS

    def run(self, module: Module, ctx: Context) -> None:
        text = str(module)
        for _ in range(self.limit):
            version = module.version
            for step in self.passes:
                _run_step(step, module, ctx)
            previous, text = text, text if module.version == version else str(module)
            if text == previous:
                return
        raise PassError(
            f"{self} reached no fixed point in {self.limit} rounds; raise its limit, or mend a pass"
        )

    def __str__(self) -> str:
        options = f"{{limit={self.limit}}}" if self.limit != _ROUNDS else ""
        return f"{self.name}{options}({Pipeline(self.passes)})"


def _run_step(step: Pass, module: Module, ctx: Context) -> None:
    # Instruments and errors speak of the passes inside a fixed point, not of the loop around them.
    if isinstance(step, FixedPoint):
        step.run(module, ctx)
    else:
        run_pass(step, module, ctx)


def _read_passes(tokens: Tokens, closing: str, depth: int) -> list[Pass]:
    limits.require("nesting", depth, "the depth of this pipeline")
    known = registered_passes() | {FixedPoint.name: FixedPoint}
    reader = ValueReader({}, bare_strings=True)
    passes = []
    while not tokens.accept(closing):
        start = tokens.at
        tokens.take("a pass")
        cls = look_up(known, "pass", tokens, start)
        options: dict[str, Any] = {}
        if tokens.accept("{"):
            while not tokens.accept("}"):
                reader.field(tokens, cls, options)
                tokens.accept(",")
        if cls is FixedPoint:
            tokens.expect("(")
            options["passes"] = _read_passes(tokens, ")", depth + 1)
        passes.append(construct(cls, options, tokens, start))
        separator(tokens, closing)
    return passes
