"""`verify`: a module's form, and then the proof of its choreography."""

import contextlib
import contextvars
from collections.abc import Iterator

from kohaku_ir.dialects import plan
from kohaku_ir.ir.diagnostics import VerifyError, refuse
from kohaku_ir.ir.verifier import check_form
from kohaku_ir.machine import Machine, resolve_machine
from kohaku_ir.module import Module
from kohaku_ir.safety.proof.calls import prove
from kohaku_ir.support.errors import KohakuError

_proving = contextvars.ContextVar("proving", default=True)


@contextlib.contextmanager
def without_proofs() -> Iterator[None]:
    """Inside, `verify` and `compile` check only that a module is well formed, not that it is safe."""
    token = _proving.set(False)
    try:
        yield
    finally:
        _proving.reset(token)


def verify(module: Module, machine: Machine | str | None = None) -> None:
    """Raise `VerifyError` for the first fault in the module. With a machine, its capacities count too."""
    check_form(module)
    hardware = None if machine is None else resolve_machine(machine)
    if _proving.get() and module._proved != (module.version, hardware):
        if hardware is not None:
            _check_plan_limits(module, hardware)
        prove(module, hardware)
        module._proved = (module.version, hardware)


def _check_plan_limits(module: Module, machine: Machine) -> None:
    for top in module.body:
        for op in top.ops if isinstance(top, plan.Group) else [top]:
            try:
                if isinstance(op, plan.Stream):
                    op.check_limits(machine)
                elif isinstance(op, plan.Fusion) and op.schedule is not None:
                    op.schedule.check_limits(op, machine)
            except VerifyError:
                raise
            except KohakuError as error:
                raise refuse(op, "capacity", str(error)) from error
