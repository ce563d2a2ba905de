"""An immutable list of passes, and running it."""

from collections.abc import Iterable, Iterator

import attrs

from kohaku_ir.errors import KohakuError, unknown
from kohaku_ir.ir.diagnostics import VerifyError, describe
from kohaku_ir.ir.module import Module
from kohaku_ir.ir.verifier import verify
from kohaku_ir.machine import Machine, resolve_machine
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Pass, PassLike, make_pass


class PassError(KohakuError):
    """A pass could not run, or raised. What it raised is the `__cause__`."""


def _as_passes(steps: Iterable[PassLike]) -> tuple[Pass, ...]:
    return tuple(map(make_pass, [steps] if isinstance(steps, str) else steps))


@attrs.frozen
class Pipeline:
    """Passes in order. The editing methods return a new pipeline."""

    passes: tuple[Pass, ...] = attrs.field(default=(), converter=_as_passes)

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

    def run(self, module: Module, machine: Machine | str = "6+4") -> Module:
        """A copy of the module after all the passes, verified after each."""
        verify(module)
        module = module.copy()
        ctx = Context(module, resolve_machine(machine))
        for step in self.passes:
            _run_pass(step, module, ctx)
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


def _run_pass(step: Pass, module: Module, ctx: Context) -> None:
    for need in step.needs:
        for op in module.walk():
            if not need.holds_for(op):
                raise PassError(
                    f"pass {step.name!r} needs {need.description}, but found {describe(op)}; "
                    f"run {need.provided_by!r} before it"
                )
    try:
        step.run(module, ctx)
    except VerifyError:
        raise
    except Exception as error:
        kind = "" if isinstance(error, KohakuError) else f"{type(error).__name__}: "
        raise PassError(f"pass {step.name!r} failed: {kind}{error}") from error
    try:
        verify(module)
    except VerifyError as error:
        raise VerifyError(error.diagnostics, after_pass=step.name) from None
