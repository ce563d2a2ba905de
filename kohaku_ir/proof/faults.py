"""Diagnostics that name the engine, the op and the round."""

from collections.abc import Sequence
from typing import Protocol

from kohaku_ir.dialects.choreo.control import Step
from kohaku_ir.ir.diagnostics import Diagnostic, VerifyError
from kohaku_ir.ir.op import Op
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
    return f"{number} {noun}{'s' * (number != 1)}"


def remark(at: Execution, text: str) -> tuple[Op, str]:
    """Rounds count from 1, with one number for each loop: `round 2.5` is inside two."""
    rounds = ".".join(str(counter + 1) for counter in at.counters)
    where = engine_name(at.step.engine) + f", round {rounds}" * bool(rounds)
    return at.step, f"{where}: {text}" if text else where


def fault(code: str, message: str, *culprits: tuple[Execution, str], hint: str = "") -> VerifyError:
    return VerifyError([Diagnostic(code, message, tuple(remark(*culprit) for culprit in culprits), hint)])
