"""What the verifier reports."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable

import attrs

from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError, KohakuWarning

_FRAMEWORK = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


def caller_location() -> str:
    """`file:line` of the user's Python that is calling into this package."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_FRAMEWORK):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"


def warn_caller(message: str) -> None:
    """A warning that cites the user's Python, however deep in this package it arises."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_FRAMEWORK):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, KohakuWarning, stacklevel=level)


def describe(op: Op) -> str:
    """Where an op is, in the user's terms: its line, its name and the layer it came from."""
    holder: Op | None = op
    while holder is not None and not holder.origin:
        holder = holder.parent
    origin = "" if holder is None else f" in {holder.origin!r}"
    return (f"{op.location}: " if op.location else "") + op.name + origin


@attrs.frozen
class Diagnostic:
    code: str
    """A stable name for the kind of fault."""
    message: str
    ops: tuple[tuple[Op, str], ...] = ()
    """The ops at fault, each with a remark."""
    hint: str = ""

    def __str__(self) -> str:
        lines = [f"error[{self.code}]: {self.message}"]
        lines += [f"  {describe(op)}" + (f": {remark}" if remark else "") for op, remark in self.ops]
        return "\n".join(lines + ([f"  help: {self.hint}"] if self.hint else []))


class VerifyError(KohakuError):
    """A module is not well formed. `after_pass` names the pass that made it so, if one did."""

    def __init__(self, diagnostics: Iterable[Diagnostic], after_pass: str | None = None) -> None:
        self.diagnostics = tuple(diagnostics)
        self.after_pass = after_pass
        super().__init__(self.diagnostics, after_pass)

    @property
    def ops(self) -> list[Op]:
        """The ops at fault, as `kir.to_dot(module, mark=error.ops)` takes them."""
        return [op for diagnostic in self.diagnostics for op, _ in diagnostic.ops]

    def __str__(self) -> str:
        lines = [str(diagnostic) for diagnostic in self.diagnostics]
        if self.after_pass is not None:
            lines.append(f"  note: the module verified before pass {self.after_pass!r} and not after it")
        return "\n".join(lines)


def refuse(op: Op, code: str, message: str, hint: str = "") -> VerifyError:
    """The error for one fault in one op."""
    return VerifyError([Diagnostic(code, message, ((op, ""),), hint)])
