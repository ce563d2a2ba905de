"""All that the host does to data: it packs inputs and constants before a run and unpacks outputs after."""

import math
from collections.abc import Mapping

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.tensor import TensorOp
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts import LayoutError
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError

MASKED = -16000.0
"""What an additive softmax mask such as -3.4e38 becomes. A sum of several still fits FP16, and a row's
maximum is stored closely enough for the sum of its exponentials to fit even if all of the row is masked."""
MINUS_INFINITY = -16384.0
"""What minus infinity becomes, since attention tells it from a finite mask."""
GRADIENT_PEAK = 256.0
_MASK_BELOW = -1e8
_LEAST_NORMAL, _ROUNDS_TO_ZERO = 2.0**-14, 2.0**-25
HEAVY_FLUSHING = 0.01
"""The share of an array's nonzero elements that may become zero without a warning."""


def is_masked(array: np.ndarray) -> np.ndarray:
    """Where an array holds what can only be meant as minus infinity."""
    return np.asarray(array < _MASK_BELOW)


def clamped_masks(array: np.ndarray) -> np.ndarray:
    return np.where(is_masked(array), np.where(np.isinf(array), MINUS_INFINITY, MASKED), array)


def known_values(module: Module, inputs: Mapping[str, np.ndarray]) -> dict[Op, np.ndarray]:
    """The inputs, and the addresses and masks that follow from the integer ones."""
    values: dict[Op, np.ndarray] = {}
    for op in module.body:
        if isinstance(op, choreo.Input):
            values[op] = inputs[op.key]
        elif isinstance(op, TensorOp):
            try:
                values[op] = op.compute(*(values[used] for used in op.operands))
            except KohakuError as error:
                raise KohakuError(f"{describe(op)}: {error}") from error
    return values


def contents(tensor: choreo.Tensor, values: Mapping[Op, np.ndarray]) -> np.ndarray:
    """The array that an input or a constant holds."""
    return values[tensor.source] if tensor.source is not None else tensor.data.array  # type: ignore[union-attr]


def gradient_scale(module: Module, inputs: Mapping[str, np.ndarray]) -> float:
    """The power of two that brings the peak of the gradient inputs near `GRADIENT_PEAK`."""
    peak = gradient_peak(module, inputs)
    return 2.0 ** math.floor(math.log2(GRADIENT_PEAK / peak)) if 0 < peak < math.inf else 1.0


def gradient_peak(module: Module, inputs: Mapping[str, np.ndarray]) -> float:
    seeds = [inputs[op.key] for op in module.body if isinstance(op, choreo.Input) and op.gradient]
    return max((float(np.abs(seed).max(initial=0)) for seed in seeds), default=0.0)


def pack(tensor: choreo.Tensor, values: Mapping[Op, np.ndarray], scale: float = 1.0) -> bytes:
    """The bytes of an input or a constant. Gradient inputs are multiplied by `scale`."""
    array, name = _scaled(tensor, values, scale), _name(tensor)
    if tensor.masks and not is_seed(tensor) and array.min(initial=0) < _MASK_BELOW:
        array = clamped_masks(array)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise KohakuError(
            f"{name} holds {array[~np.isfinite(array)].flat[0]}, which the machine would take for a number; "
            "replace it, for instance with numpy.nan_to_num"
        )
    try:
        return tensor.layout.pack(array)
    except LayoutError as error:
        raise KohakuError(f"{name} does not fit the machine: {error}; scale it down") from error


def loss(tensor: choreo.Tensor, values: Mapping[Op, np.ndarray], scale: float) -> str | None:
    """What packing loses of an array's small values, if that may matter."""
    array = _scaled(tensor, values, scale)
    if array.dtype.kind != "f":
        return None
    peak = max(array.max(initial=0), -array.min(initial=0))
    if 0 < peak < _LEAST_NORMAL:
        return f"no element of {_name(tensor)} is above {peak:.2g}"
    # Trained weights have dead rows, and a seed has been scaled as far as it can be.
    if tensor.role == "input" and not is_seed(tensor):
        flushed = np.count_nonzero(array[np.abs(array) <= _ROUNDS_TO_ZERO])
        if flushed > HEAVY_FLUSHING * np.count_nonzero(array):
            return f"{flushed:,} elements of {_name(tensor)} became zero"
    return None


def is_seed(tensor: choreo.Tensor) -> bool:
    """Whether the host scales it."""
    return isinstance(tensor.source, choreo.Input) and tensor.source.gradient


def _scaled(tensor: choreo.Tensor, values: Mapping[Op, np.ndarray], scale: float) -> np.ndarray:
    array = contents(tensor, values)
    return array.astype(np.float64) * scale if is_seed(tensor) else array


def _name(tensor: choreo.Tensor) -> str:
    source = tensor.source
    return (
        f"input {source.key!r}" if isinstance(source, choreo.Input) else f"the constant of {describe(tensor)}"
    )


def unpack(output: choreo.Output, raw: bytes, scale: float = 1.0) -> np.ndarray:
    """An output from the bytes of its tensor, with the scale undone if it is a gradient."""
    layout = output.tensor_type.layout
    assert layout is not None
    array = layout.unpack(raw, output.shape)
    with np.errstate(over="ignore"):
        array = array.astype(np.float64) / scale if output.gradient else array
        return np.array(array, output.tensor_type.dtype, order="C")
