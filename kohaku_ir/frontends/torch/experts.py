"""Hugging Face's mixtures of experts, as masks over all experts.

Their own code sorts the tokens by expert, or loops over the chosen experts. Neither has fixed shapes.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch


@contextlib.contextmanager
def experts_as_masks(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for module in model.modules():
            is_a_bank = all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj"))
            if is_a_bank and not getattr(module, "has_post_expert_norm", False):
                patches.enter_context(mock.patch.object(module, "forward", functools.partial(_mixed, module)))
        yield


def _mixed(bank: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Two products serve all experts. Between them, those that a token did not choose get the weight zero."""
    name = "gate_up_proj" if bank.has_gate else "up_proj"
    up, down = getattr(bank, name), bank.down_proj
    up, down = (up.mT, down) if bank.is_transposed else (up, down.mT)
    tokens, experts = len(hidden_states), len(up)
    gates = top_k_weights.new_zeros(tokens, experts).scatter_add(1, top_k_index, top_k_weights)
    bias = getattr(bank, f"{name}_bias").flatten() if bank.has_bias else None
    inner = torch.nn.functional.linear(hidden_states, up.flatten(0, 1), bias).view(tokens, experts, -1)
    inner = bank._apply_gate(inner) if bank.has_gate else bank.act_fn(inner)
    gates = gates.to(inner.dtype)
    mixed = (inner * gates[..., None]).flatten(1) @ down.flatten(0, 1)
    return mixed + gates @ bank.down_proj_bias if bank.has_bias else mixed
