"""Diagnostics that name the engine, the op and the round."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import attrs

from kohaku_ir.dialects.choreo.control import Step
from kohaku_ir.ir.diagnostics import Diagnostic, VerifyError, refuse
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.text.printer import name_ops


class Execution(Protocol):
    """One time that an op runs: the op, and the counters of the loops around it."""

    @property
    def step(self) -> Step: ...
    @property
    def counters(self) -> Sequence[int]: ...


def title(op: Op) -> str:
    """A declaration as the text calls it, with the name that its author gave it."""
    module = op._place.module
    name = name_ops(module).get(op, op.name) if module is not None else op.name
    return f"{name} {op.origin!r}" if op.origin else name


def engine_name(engine: Op) -> str:
    site, kind = engine.attributes["site"], engine.attributes["kind"]
    return site if site == kind else f"{site}.{kind}"


def count_of(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def remark(at: Execution, text: str) -> tuple[Op, str]:
    """Rounds count from 1, with one number for each loop: `round 2.5` is inside two."""
    rounds = ".".join(str(counter + 1) for counter in at.counters)
    where = engine_name(at.step.engine) + (f", round {rounds}" if rounds else "")
    return at.step, f"{where}: {text}" if text else where


def fault(code: str, message: str, *culprits: tuple[Execution, str], hint: str = "") -> VerifyError:
    return VerifyError([Diagnostic(code, message, tuple(remark(*culprit) for culprit in culprits), hint)])


def qualified(error: VerifyError, when: str) -> VerifyError:
    """The error with the case in which it arises added to each message."""
    return VerifyError(attrs.evolve(each, message=f"{each.message}, {when}") for each in error.diagnostics)


@contextlib.contextmanager
def limits_blamed_on(section: Op) -> Iterator[None]:
    try:
        yield
    except VerifyError:
        raise
    except KohakuError as error:
        raise refuse(section, "too-large", str(error)) from None
