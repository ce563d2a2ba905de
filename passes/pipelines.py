"""The default pipelines."""

_CLEANING = ("drop-gradient-marks", "eliminate-dead-code", "simplify", "fold-constants", "simplify")
_FOLDING = ("eliminate-common-subexpressions", "fold-batch-norm", "recognize-gelu", "center-lm-head")

TENSOR_PASSES = (*_CLEANING, *_FOLDING, "fuse-elementwise")
"""What every optimising target runs."""

CHOREOGRAPHY_PASSES = (
    "encode-states",
    *_CLEANING,
    "lower-indexing",
    "lower-integers",
    "multiply-by-reciprocals",
    *_FOLDING,
    "hoist-slices",
    "center-rows",
    "fold-norms",
    "pair-halves",
    "share-keys",
    "fuse-elementwise",
    "sink-reshapes",
    "hoist-max-pools",
    "split-softmax",
    "fuse-elementwise{max_operands=6}",
    "hoist-slices",
    "join-products",
    "recompute-rows",
    "prepare-training-convs",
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
    "hoist-bases",
    "canonicalize-sections",
    "roll-loops",
    "plan-memory",
)
"""The default pipeline of the targets that run choreography."""
