"""`CausalLM`: two programs, for a prompt and for one token, around one cache."""

import importlib.util
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kohaku_ir.decoding.prompts import Prompts, left_padded, token_ids
from kohaku_ir.dialects.prefix_attention import KEY_BLOCK
from kohaku_ir.frontends.builder.core import whole
from kohaku_ir.manager.registry import PassLike
from kohaku_ir.manager.running import Instrument
from kohaku_ir.runtime.compiler import compile_together
from kohaku_ir.runtime.executable import Progress, Result
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.integers import round_up

_CHUNK = KEY_BLOCK
"""A prompt is run so many tokens at a time."""


class CausalLM:
    """Decodes with a Hugging Face causal language model, such as a GPT-2 or a Llama.

    Further options are those of `compile`. Its methods take turns if several threads call them.
    """

    def __init__(
        self,
        model: Any,
        max_length: int = 256,
        batch: int = 1,
        *,
        target: str = "tpu",
        pipeline: Iterable[PassLike] | None = None,
        instruments: Sequence[Instrument] = (),
        **options: Any,
    ) -> None:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise KohakuError(
                "CausalLM needs torch and transformers; run `pip install 'kohaku_ir[examples]'`"
            )
        from kohaku_ir.decoding.tracing import require_causal, trace

        self.max_length, self.batch = whole(max_length, "max_length"), whole(batch, "batch")
        if min(self.max_length, self.batch) < 1:
            raise KohakuError(f"max_length and batch must be 1 or more, not {max_length} and {batch}")
        require_causal(model, self.max_length)
        self._vocabulary = model.get_input_embeddings().num_embeddings
        capacity = round_up(self.max_length, _CHUNK)
        modules = [trace(model, self.batch, tokens, self.max_length, capacity) for tokens in (1, _CHUNK)]
        self._step, self._prefill = compile_together(modules, target, pipeline, instruments, options)
        self._cache = self._step.state
        self._starts, self._length = np.zeros(self.batch, np.int64), 0

    @property
    def length(self) -> int:
        """The places of the cache that are filled. A shorter prompt takes as many as the longest."""
        return self._length

    def prefill(self, ids: Any, attention_mask: Any = None, *, progress: Progress | None = None) -> Result:
        """Start anew from a prompt for each sequence: an array [batch, length], or lists of any lengths.

        The mask is 0 where an array is padded. The result has the last "logits", and the greedy "tokens".
        """
        prompts = left_padded(ids, attention_mask, self.batch, self._vocabulary)
        self._require_room(prompts.ids.shape[1], "the prompt")
        return self._start(prompts, progress)

    def step(self, ids: Any) -> Result:
        """Add one token to each sequence. The result is like that of `prefill`."""
        with self._cache._all_or_nothing():
            result = self._step.run(self._step_inputs(ids))
            self._length += 1
        return result

    def generate(
        self,
        ids: Any,
        max_new_tokens: int = 20,
        *,
        attention_mask: Any = None,
        eos_token_id: int | None = None,
        progress: Progress | None = None,
    ) -> np.ndarray:
        """The prompts, padded on the left, and after them the greedy tokens.

        With `eos_token_id`, a sequence repeats that token once it has given it, until all have.
        """
        prompts = left_padded(ids, attention_mask, self.batch, self._vocabulary)
        if whole(max_new_tokens, "max_new_tokens") < 0:
            raise KohakuError(f"max_new_tokens cannot be {max_new_tokens}")
        # The last token is not run, so it needs no place.
        self._require_room(prompts.ids.shape[1] + max_new_tokens - 1, "the prompt with its continuation")
        columns, ended = [prompts.ids], np.zeros(self.batch, bool)
        with self._cache._lock:
            while len(columns) <= max_new_tokens and not ended.all():
                result = self.step(columns[-1][:, 0]) if columns[1:] else self._start(prompts, None)
                tokens = np.where(ended, eos_token_id or 0, result["tokens"])
                ended |= tokens == eos_token_id
                columns.append(tokens[:, None])
                if progress is not None:
                    progress(len(columns) - 1, max_new_tokens)
        return np.concatenate(columns, 1)

    def reset(self) -> None:
        """Empty the cache."""
        with self._cache._lock:
            self._step.reset()
            self._starts, self._length = np.zeros(self.batch, np.int64), 0

    def export(self, path: str | os.PathLike[str], ids: Any) -> None:
        """Write the files that reproduce `step(ids)` on the hardware. The cache stays as it is."""
        with self._cache._lock:
            self._step.export(path, self._step_inputs(ids))

    def _start(self, prompts: Prompts, progress: Progress | None) -> Result:
        length = prompts.ids.shape[1]
        padded = np.pad(prompts.ids, ((0, 0), (0, -length % _CHUNK)), "edge")

        def chunks() -> Iterator[dict[str, Any]]:
            for position in range(0, length, _CHUNK):
                end = min(position + _CHUNK, length)
                ids, last = padded[:, position : position + _CHUNK], [end - position - 1]
                yield {"ids": ids, "position": position, "starts": prompts.starts, "last": last}
                if progress is not None:
                    progress(end, length)

        with self._cache._all_or_nothing():
            # What an earlier sequence left would be masked, but would share the scales of MXFP7 blocks.
            self._prefill.reset()
            result = self._prefill._run_in_turn(chunks())
            self._starts, self._length = prompts.starts, length
        return result

    def _step_inputs(self, ids: Any) -> dict[str, Any]:
        tokens = token_ids(ids, self._vocabulary)
        if tokens.shape not in ((self.batch,), (self.batch, 1)) and (tokens.shape, self.batch) != ((), 1):
            raise KohakuError(
                f"a step takes one token for each of {self.batch} sequences, not {tokens.shape}"
            )
        self._require_room(self._length + 1, "this step")
        return {"ids": tokens.reshape(-1, 1), "position": self._length, "starts": self._starts, "last": [0]}

    def _require_room(self, length: int, what: str) -> None:
        if length > self.max_length:
            raise KohakuError(
                f"{what} needs {length} places, and max_length is {self.max_length}; the cache is as it was"
            )
