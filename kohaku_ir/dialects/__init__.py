"""The ops of each level: `tensor.*`, `phase.*`, `plan.*` and `choreo.*`, and the host's share in `host.*`."""

from kohaku_ir import layouts as _layouts  # noqa: F401  (types name them, so the parser must know them)
from kohaku_ir.dialects import choreo, columns, gating, host, phase, plan, relayout, tensor
from kohaku_ir.dialects import prefix_attention as _prefix_attention  # noqa: F401
from kohaku_ir.dialects import training as _training  # noqa: F401
from kohaku_ir.dialects import windows as _windows  # noqa: F401
from kohaku_ir.dialects.tensor import state as _state  # noqa: F401

__all__ = ["choreo", "columns", "gating", "host", "phase", "plan", "relayout", "tensor"]
