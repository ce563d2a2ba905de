"""The built-in passes, one job a file."""

from kohaku_ir.passes import (  # noqa: F401
    assign_layouts,
    canonicalize_sections,
    center_lm_head,
    choreograph,
    conv_grad_to_phases,
    eliminate_common_subexpressions,
    eliminate_dead_code,
    expose_values,
    fold_batch_norm,
    fold_constants,
    fuse_elementwise,
    hoist_max_pools,
    hoist_slices,
    legalize,
    order_dispatch,
    plan_memory,
    recognize_gelu,
    recompute_rows,
    roll_loops,
    simplify,
)

TENSOR_PASSES = (
    "eliminate-dead-code",
    "simplify",
    "fold-constants",
    "simplify",
    "eliminate-common-subexpressions",
    "fold-batch-norm",
    "recognize-gelu",
    "center-lm-head",
    "fuse-elementwise",
)
"""What the default pipeline of an optimising target starts with."""

CHOREOGRAPHY_PASSES = (
    *TENSOR_PASSES,
    "hoist-max-pools",
    "fuse-elementwise",
    "hoist-slices",
    "recompute-rows",
    "conv-grad-to-phases",
    "legalize",
    "assign-layouts",
    "choreograph",
    "order-dispatch",
    "canonicalize-sections",
    "roll-loops",
    "plan-memory",
)
"""The default pipeline of the targets that run choreography."""
