"""The default pipelines."""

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
    "sink-reshapes",
    "hoist-max-pools",
    "fuse-elementwise",
    "hoist-slices",
    "recompute-rows",
    "conv-grad-to-phases",
    "legalize",
    "outline-host",
    "form-fusions",
    "assign-layouts",
    "insert-relayouts",
    "scale-seeds",
    "choreograph",
    "order-dispatch",
    "canonicalize-sections",
    "roll-loops",
    "plan-memory",
)
"""The default pipeline of the targets that run choreography."""
