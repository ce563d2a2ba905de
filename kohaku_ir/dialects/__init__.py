"""The ops of each level: `tensor.*`, `phase.*`, `plan.*` and `choreo.*`, and the host's share in `host.*`."""

from kohaku_ir import layouts as _layouts  # noqa: F401  (types name them, so the parser must know them)
from kohaku_ir.dialects import (
    choreo,
    columns,
    folds,
    gating,
    host,
    phase,
    plan,
    prefix_attention,
    relayout,
    tensor,
    training,
    windows,
)
from kohaku_ir.dialects.tensor import state as _state  # noqa: F401

__all__ = [
    "choreo",
    "columns",
    "folds",
    "gating",
    "host",
    "phase",
    "plan",
    "prefix_attention",
    "relayout",
    "tensor",
    "training",
    "windows",
]
