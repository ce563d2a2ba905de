"""The decompositions under which AOTAutograd traces a forward pass jointly with its backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions

from kohaku_ir.frontends.torch import backward  # noqa: F401
from kohaku_ir.frontends.torch.decompositions import decomposition_table
from kohaku_ir.frontends.torch.registry import register_converter

aten = torch.ops.aten

# Their backward operators read further results, which the converters do not give.
_SAVING = (
    *(aten.native_layer_norm, aten.native_group_norm, aten.log_sigmoid_forward),
    *(aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training),
)

# Dynamo passes a Python float that changes as a tensor of float64. The importer casts every result anyway.
register_converter("prims.convert_element_type")(lambda b, x, dtype: x)


def joint_decompositions(has_backward: bool) -> dict[Any, Callable[..., Any]]:
    saving = get_decompositions([*_SAVING, aten.native_batch_norm_backward]) if has_backward else {}
    return {**decomposition_table().materialize(), **saving, **_OWN}


def _dropout(x: Any, p: float, train: bool | None) -> tuple[Any, Any]:
    """With the draw that eager mode makes, so that one seed gives a contiguous x the same mask in both."""
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = aten.bernoulli.p(x.new_empty(x.shape, dtype=torch.bool), 1 - p)
    return torch.where(kept, x * (1 / (1 - p) if p < 1 else 0), 0), kept


# It takes no indices. The machine finds a pool's winners again, so that the forward pass need not give them.
torch.library.define(
    "kohaku_ir::max_pool_backward", "(Tensor d, Tensor x, int rank, int[] geometry, bool ceil) -> Tensor"
)
torch.library.register_fake("kohaku_ir::max_pool_backward", lambda d, x, *rest: torch.empty_like(x))


def _max_pool_backward(rank: int) -> Callable[..., Any]:
    def sliding(d: Any, x: Any, kernel: Sequence[int], stride: Sequence[int], *rest: Any) -> Any:
        padding, dilation, ceil, _ = rest
        each = ([*sizes] * (rank // len(sizes)) for sizes in (kernel, stride or kernel, padding, dilation))
        return torch.ops.kohaku_ir.max_pool_backward(d, x, rank, [n for sizes in each for n in sizes], ceil)

    return sliding


def _adaptive_max_pool_backward(rank: int) -> Callable[..., Any]:
    return lambda d, x, indices: torch.ops.kohaku_ir.max_pool_backward(d, x, rank, [], False)


_OWN = {
    aten.native_dropout.default: _dropout,
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward(2),
    aten.max_pool3d_with_indices_backward.default: _max_pool_backward(3),
    aten.adaptive_max_pool2d_backward.default: _adaptive_max_pool_backward(2),
    aten.adaptive_max_pool3d_backward.default: _adaptive_max_pool_backward(3),
}
