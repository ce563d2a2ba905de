"""A graph IR, pass manager and back ends for the KohakuTPU accelerator."""

from kohaku_ir.compiler import compile, default_pipeline
from kohaku_ir.errors import KohakuError, KohakuWarning
from kohaku_ir.executable import Executable, Result
from kohaku_ir.ir.diagnostics import VerifyError
from kohaku_ir.ir.module import Module
from kohaku_ir.ir.verifier import verify
from kohaku_ir.limits import limits
from kohaku_ir.loading import load
from kohaku_ir.machine import Machine
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.manager.registry import Need, Pass, register_pass
from kohaku_ir.text.parser import parse

__all__ = [
    "Executable",
    "KohakuError",
    "KohakuWarning",
    "Machine",
    "Module",
    "Need",
    "Pass",
    "Pipeline",
    "Result",
    "VerifyError",
    "compile",
    "default_pipeline",
    "limits",
    "load",
    "parse",
    "register_pass",
    "verify",
]
