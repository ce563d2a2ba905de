"""Token ids as users give them."""

from typing import Any, NamedTuple

import numpy as np

from kohaku_ir.support.errors import KohakuError


class Prompts(NamedTuple):
    ids: np.ndarray
    """[batch, length]. All prompts end in the last column."""
    starts: np.ndarray


def left_padded(ids: Any, mask: Any, batch: int, vocabulary: int) -> Prompts:
    """A prompt's padding is its own tokens where the mask is 0, or else zeros."""
    if not hasattr(ids, "__len__") or getattr(ids, "ndim", 2) != 2 or len(ids) != batch:
        raise KohakuError(
            f"give a prompt for each of the {batch} sequences, as an array [batch, length] or as lists"
        )
    rows = [token_ids(row, vocabulary) for row in ids]
    if any(row.ndim != 1 for row in rows):
        raise KohakuError("each prompt is a list of token ids; put a single prompt in a list of its own")
    masks = (
        [np.ones(len(row), bool) for row in rows] if mask is None else [np.asarray(row) != 0 for row in mask]
    )
    if [each.shape for each in masks] != [row.shape for row in rows]:
        raise KohakuError("the attention mask must have the shape of the ids")
    lengths = np.array([each.sum() for each in masks])
    if not lengths.all():
        raise KohakuError(f"the prompt of sequence {lengths.argmin()} has no token")
    width = lengths.max()
    padded = [
        np.concatenate([np.zeros(width, np.int64), row[~kept], row[kept]])[-width:]
        for row, kept in zip(rows, masks, strict=True)
    ]
    return Prompts(np.stack(padded), width - lengths)


def token_ids(ids: Any, vocabulary: int) -> np.ndarray:
    try:
        array = np.asarray(ids)
    except (ValueError, TypeError, RuntimeError) as error:
        raise KohakuError(f"token ids must be an array of integers: {error}") from None
    if array.size and array.dtype.kind not in "iu":
        raise KohakuError(f"token ids are integers, not {ids!r:.80}")
    array = array.astype(np.int64)
    outside = array[(array < 0) | (array >= vocabulary)]
    if outside.size:
        raise KohakuError(f"the token {outside[0]} is outside the vocabulary of {vocabulary}")
    return array
