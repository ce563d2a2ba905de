"""Running one pass: its needs are checked before it, the module after it, and instruments watch."""

from kohaku_ir.ir.diagnostics import VerifyError, describe
from kohaku_ir.ir.op import Op
from kohaku_ir.machine import Machine
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Pass
from kohaku_ir.module import Module
from kohaku_ir.safety.verification import verify
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.tracebacks import own_line, user_line


class PassError(KohakuError):
    """A pass could not run, or raised. What it raised is the `__cause__`."""


class Instrument:
    """Watches a pipeline run. Override any of the hooks; none may edit the module."""

    def start(self, module: Module, machine: Machine) -> None:
        """Called once a run, with the module as it came in."""

    def before(self, step: Pass, module: Module) -> None:
        """Called before each pass."""

    def after(self, step: Pass, module: Module) -> None:
        """Called after each pass, once the module has verified."""

    def failed(self, step: Pass, error: KohakuError) -> None:
        """Called when a pass, the verifier or an instrument has refused. The error is then raised."""


def run_pass(step: Pass, module: Module, ctx: Context) -> None:
    for instrument in ctx.instruments:
        instrument.before(step, module)
    try:
        _check_needs(step, module)
        _apply(step, module, ctx)
        # The last instrument is the innermost, so that a timer there sees only the pass.
        for instrument in reversed(ctx.instruments):
            instrument.after(step, module)
    except KohakuError as error:
        for instrument in ctx.instruments:
            instrument.failed(step, error)
        raise


def _check_needs(step: Pass, module: Module) -> None:
    for need in step.needs:
        for op in module.walk():
            if not need.holds_for(op):
                raise PassError(
                    f"pass {step.name!r} needs {need.description}, but found {describe(op)}; "
                    f"run {need.provided_by!r} before it"
                )


def _apply(step: Pass, module: Module, ctx: Context) -> None:
    try:
        returned: object = step.run(module, ctx)  # type: ignore[func-returns-value]
    except VerifyError as error:
        if place := user_line(error, type(step).__module__):
            error.add_note(f"note: raised at {place}")
        raise
    except Exception as error:
        raise PassError(f"pass {step.name!r} failed: {_cited(error, step)}") from error
    if isinstance(returned, Module | Op) and returned is not module:
        raise PassError(
            f"pass {step.name!r} returned {returned!r}; a pass edits through ctx.rewriter instead"
        )
    try:
        verify(module, ctx.machine)
    except VerifyError as error:
        raise VerifyError(error.diagnostics, after_pass=step.name) from None


def _cited(error: Exception, step: Pass) -> str:
    """With the line of the user's pass from which it came, however deep in a library it was raised."""
    place = user_line(error, type(step).__module__)
    if isinstance(error, KohakuError):
        return f"{error} (at {place})" if place else str(error)
    return f"{type(error).__name__}: {error} (at {place or own_line(error)})"
