"""The names that `import kohaku_ir` offers."""

from kohaku_ir import optim
from kohaku_ir.autodiff import grad
from kohaku_ir.decoding import CausalLM
from kohaku_ir.draw import to_dot
from kohaku_ir.frontends.builder import Builder
from kohaku_ir.frontends.choreography import Choreography
from kohaku_ir.frontends.loading import load
from kohaku_ir.frontends.torch import from_torch
from kohaku_ir.ir.diagnostics import VerifyError
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.records import record
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.ir.types import TensorType
from kohaku_ir.machine import Machine, register_machine
from kohaku_ir.machine.files import load_machine
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.patterns import Decline, RewritePass, match, rule
from kohaku_ir.manager.pipeline import FixedPoint, Pipeline
from kohaku_ir.manager.registry import Need, Pass, register_pass
from kohaku_ir.manager.running import Instrument, PassError
from kohaku_ir.manager.steering import candidates
from kohaku_ir.module import Module, parse
from kohaku_ir.repetition import NearRepeat, near_repeats, section_repeat_groups, section_shapes
from kohaku_ir.reporting.comparison import compare
from kohaku_ir.runtime.compiler import Target, compile, default_pipeline, load_executable, register_target
from kohaku_ir.runtime.executable import Executable, Result
from kohaku_ir.safety.certificate import Certificate
from kohaku_ir.safety.certify import certify
from kohaku_ir.safety.verification import verify, without_proofs
from kohaku_ir.support.errors import KohakuError, KohakuWarning
from kohaku_ir.support.limits import limits
from kohaku_ir.sweeps import Sweep, SweepPoint, sweep
from kohaku_ir.training import training_step

__all__ = [
    "Builder",
    "CausalLM",
    "Certificate",
    "Choreography",
    "Context",
    "Decline",
    "Executable",
    "FixedPoint",
    "Instrument",
    "KohakuError",
    "KohakuWarning",
    "Machine",
    "Module",
    "NearRepeat",
    "Need",
    "Op",
    "Pass",
    "PassError",
    "Pipeline",
    "Result",
    "RewritePass",
    "Rewriter",
    "Sweep",
    "SweepPoint",
    "Target",
    "TensorType",
    "VerifyError",
    "candidates",
    "certify",
    "compare",
    "compile",
    "default_pipeline",
    "from_torch",
    "grad",
    "limits",
    "load",
    "load_executable",
    "load_machine",
    "match",
    "near_repeats",
    "op",
    "operand",
    "optim",
    "parse",
    "record",
    "register_machine",
    "register_pass",
    "register_target",
    "rule",
    "section_repeat_groups",
    "section_shapes",
    "sweep",
    "to_dot",
    "training_step",
    "verify",
    "without_proofs",
]
