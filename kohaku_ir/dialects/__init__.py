"""The ops of each level: `tensor.*`, `phase.*`, and `choreo.*` with its `host.*` inputs and outputs."""

from kohaku_ir import layouts as _layouts  # noqa: F401  (types name them, so the parser must know them)
from kohaku_ir.dialects import choreo, phase, relayout, tensor

__all__ = ["choreo", "phase", "relayout", "tensor"]
