"""What an op becomes once the memory order of its operands is known, and the ops that numpy runs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor import Shape, TensorOp, dtype_of
from kohaku_ir.ir.op import Op
from kohaku_ir.targets.cpu.host import Host
from kohaku_ir.targets.cpu.memory import Blank, Strides, dense, order_of, strides_of


class Step(NamedTuple):
    run: Callable[..., np.ndarray]
    strides: Strides
    """Those of every array that `run` gives."""
    fresh: bool = True
    """False if that array may share its memory with another."""


@attrs.frozen
class Setting:
    """What the steps of one executable share."""

    host: Host
    threads: int
    packed_constants: dict = attrs.Factory(dict)


def arranged(value: Op, strides: Strides) -> Step:
    """A copy of the value with these strides."""
    blank = Blank(value.shape, strides, dtype_of(value))

    def run(array: np.ndarray) -> np.ndarray:
        result = blank()
        np.copyto(result, array, "unsafe")
        return result

    return Step(run, strides)


def like(shape: Shape, strides: Strides) -> Strides:
    """Dense strides for `shape`, with the axes in the same order as under `strides`."""
    return dense(shape, order_of(strides))


def stand_in(value: Op, strides: Strides) -> np.ndarray:
    """An array that has the value's shape and these strides. Its elements must not be touched."""
    element = np.empty(1, dtype_of(value))
    return np.lib.stride_tricks.as_strided(element, value.shape, [s * element.itemsize for s in strides])


def numpy_step(op: TensorOp, strides: Sequence[Strides]) -> Step:
    """A view where the op only moves elements and a view can do that, and otherwise its own meaning."""
    if isinstance(op, tensor.Transpose | tensor.Slice | tensor.BroadcastTo) or (
        isinstance(op, tensor.Reshape) and _reshapes_in_place(op, strides[0])
    ):
        return Step(op.evaluate, strides_of(op.evaluate(stand_in(op.operands[0], strides[0]))), False)
    # These lose nothing in the operands' own dtype. Any other op is worked out in float64.
    exact = isinstance(op, tensor.Reshape | tensor.Pad | tensor.Concat | tensor.Gather | tensor.ReduceMax)
    meaning = op.evaluate if exact else op.compute
    keeps_order = isinstance(op, tensor.Concat | tensor.Pad)
    copy = arranged(op, like(op.shape, strides[0]) if keeps_order else dense(op.shape))
    dtype = np.dtype(dtype_of(op))

    def run(*arrays: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            result = np.asarray(meaning(*arrays))
            ready = result.dtype == dtype and result.flags.aligned and strides_of(result) == copy.strides
            return result if ready else copy.run(result)

    return Step(run, copy.strides, False)


def _reshapes_in_place(op: tensor.Reshape, strides: Strides) -> bool:
    before, after = ([size for size in shape if size != 1] for shape in (op.value.shape, op.shape))
    return before == after or strides == dense(op.value.shape)
