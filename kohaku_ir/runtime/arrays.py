"""What users give as arrays, in the shapes and dtypes that a module declares."""

from typing import Any

import numpy as np

from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError

Arrays = dict[str, np.ndarray]


def as_array(what: str, value: Any, expected: TensorType) -> np.ndarray:
    if hasattr(value, "filled") and np.ma.is_masked(value):
        raise KohakuError(f"{what} has masked elements; give them values with its method `filled`")
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":
        value = value.float()
    try:
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise KohakuError(f"{what} is not an array of numbers: {error}") from error
    if not np.can_cast(array.dtype, expected.dtype, "same_kind"):
        raise KohakuError(f"{what} has dtype {array.dtype}; give it as {expected.dtype}")
    if array.shape != expected.shape:
        raise KohakuError(
            f"{what} has shape {array.shape}, but the model was compiled for {expected.shape}; "
            "reshape it, or compile for its shape"
        )
    with np.errstate(over="ignore"):
        cast = array.astype(expected.dtype, copy=False)
    if cast is not array:
        lost = np.isinf(cast) & np.isfinite(array) if cast.dtype.kind == "f" else cast != array
        if lost.any():
            raise KohakuError(f"{what} holds {array[lost].flat[0]}, which {expected.dtype} cannot")
    return cast
