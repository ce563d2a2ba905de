"""Imports a Hugging Face model's own `forward`, with an attention that keeps a cache."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers

from kohaku_ir.decoding import cache  # noqa: F401
from kohaku_ir.frontends.torch import from_torch
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError

_IMPLEMENTATION = "kohaku_ir"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


@torch.library.custom_op("kohaku_ir::cached_attention", mutates_args=())
def _cached_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visible: torch.Tensor,
    position: torch.Tensor,
    last: torch.Tensor,
    layer: int,
    scale: float,
) -> torch.Tensor:
    raise KohakuError("this operator is only traced; its cache exists in the compiled program")


@_cached_attention.register_fake
def _(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *others: Any) -> torch.Tensor:
    return query.new_empty(*query.shape[:3], value.shape[3])


class _Chunk(torch.nn.Module):
    """Some tokens of each sequence. They take the cache's places from `position` on.

    A sequence starts at its place in `starts`, and the logits are those of the token numbered `last`.
    """

    def __init__(self, model: Any, max_length: int, capacity: int) -> None:
        super().__init__()
        self.wrapped = model
        self._max_length, self._capacity = max_length, capacity

    def forward(self, ids: Any, position: Any, starts: Any, last: Any) -> dict[str, Any]:
        places, slots = position + torch.arange(ids.shape[1]), torch.arange(self._capacity)
        visible = (slots <= places[:, None]) & (slots >= starts[:, None, None])
        layers = itertools.count()

        def attend(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
            for name in _UNSUPPORTED:
                if options.get(name) is not None:
                    raise KohakuError(f"an attention with {name} is not supported")
            window, scale = options.get("sliding_window"), options.get("scaling") or query.shape[3] ** -0.5
            seen = visible & (slots > places[:, None] - window) if window else visible
            return _cached_attention(query, key, value, seen, position, last, next(layers), scale).transpose(
                1, 2
            ), None

        with mock.patch.dict(transformers.AttentionInterface._global_mapping, {_IMPLEMENTATION: attend}):
            logits = self.wrapped(
                input_ids=ids,
                position_ids=(places - starts[:, None]).clamp(0, self._max_length - 1),
                use_cache=False,
                logits_to_keep=last if ids.shape[1] > 1 else 1,
                return_dict=True,
            ).logits[:, 0]
        if not next(layers):
            raise KohakuError("its attention does not go through transformers' AttentionInterface")
        return {"logits": logits, "tokens": logits.argmax(-1)}


def require_causal(model: Any, max_length: int) -> None:
    needed = {"input_ids", "position_ids", "logits_to_keep"}
    if not isinstance(model, transformers.PreTrainedModel) or needed - set(
        inspect.signature(model.forward).parameters
    ):
        raise KohakuError(
            "CausalLM takes a language model of transformers, such as a GPT2LMHeadModel or a "
            f"LlamaForCausalLM, not a {type(model).__name__}"
        )
    positions = getattr(model.config, "max_position_embeddings", max_length)
    if max_length > positions:
        raise KohakuError(f"max_length is {max_length}, and the model has only {positions} positions")


def trace(model: Any, batch: int, tokens: int, max_length: int, capacity: int) -> Module:
    examples = [torch.zeros(shape, dtype=torch.int64) for shape in ((batch, tokens), (), (batch,), (1,))]
    with _for_decoding(model):
        module = from_torch(_Chunk(model, max_length, capacity), tuple(examples))
    rewriter = Rewriter(module)
    for op in module.walk():
        rewriter.update(op, origin=op.origin.removeprefix("wrapped").removeprefix("."))
    return module


@contextlib.contextmanager
def _for_decoding(model: Any) -> Iterator[None]:
    modes, implementation = (
        {part: part.training for part in model.modules()},
        model.config._attn_implementation,
    )
    model.eval()
    model.config._attn_implementation = _IMPLEMENTATION
    try:
        yield
    finally:
        model.config._attn_implementation = implementation
        for part, mode in modes.items():
            part.training = mode
