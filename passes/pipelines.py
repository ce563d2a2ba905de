"""The default pipelines."""

_CLEANING = ("drop-gradient-marks", "eliminate-dead-code", "simplify", "fold-constants", "simplify")
_JOINING = (
    "eliminate-common-subexpressions",
    "fold-batch-norm",
    "recognize-gelu",
    "center-lm-head",
    "fuse-elementwise",
)

TENSOR_PASSES = (*_CLEANING, *_JOINING)
"""What every optimising target runs."""

CHOREOGRAPHY_PASSES = (
    *_CLEANING,
    "multiply-by-reciprocals",
    *_JOINING,
    "sink-reshapes",
    "hoist-max-pools",
    "fuse-elementwise",
    "hoist-slices",
    "recompute-rows",
    "conv-grad-to-phases",
    "legalize",
    "extend-sums",
    "store-masks",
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
