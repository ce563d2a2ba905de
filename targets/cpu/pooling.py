"""Pools and their gradients: one numpy pass for each tap, over views, in the operand's memory order."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor import Shape, Window
from kohaku_ir.dialects.tensor.pooling import pool_divisors
from kohaku_ir.support.integers import ceil_div
from kohaku_ir.targets.cpu.memory import Blank, Strides
from kohaku_ir.targets.cpu.steps import Step, like

PoolOp = tensor.MaxPool | tensor.MaxPoolArgmax | tensor.AvgPool | tensor.MaxPoolGrad | tensor.AvgPoolGrad
Region = tuple[slice, ...]


def _taps(shape: Shape, windows: Sequence[Window]) -> list[tuple[int, Region, Region]]:
    """Each tap's row-major number, the windows in which it meets an element, and those elements."""
    axes = []
    for extent, window in zip(shape, windows, strict=True):
        taps, step = [], window.stride
        for tap in range(window.size):
            offset = tap * window.dilation - window.pad[0]
            low, high = max(0, ceil_div(-offset, step)), ceil_div(extent - offset, step)
            high = max(low, min(high, window.count(extent)))
            taps.append((slice(low, high), slice(low * step + offset, high * step + offset, step)))
        axes.append(taps)
    return [
        (number, tuple(pooled for pooled, _ in tap), tuple(met for _, met in tap))
        for number, tap in enumerate(itertools.product(*axes))
    ]


def pool_step(op: PoolOp, strides: Sequence[Strides]) -> Step:
    gradient = isinstance(op, tensor.MaxPoolGrad | tensor.AvgPoolGrad)
    shape = op.shape if gradient else op.operands[0].shape
    taps, order = _taps(shape, op.windows), like(op.shape, strides[0])
    blank = Blank(op.shape, order)

    def filled(value: float) -> np.ndarray:
        array = blank()
        array.fill(value)
        return array

    def maximum(x: np.ndarray) -> np.ndarray:
        best = filled(-np.inf)
        for _, pooled, met in taps:
            np.maximum(best[pooled], x[met], out=best[pooled])
        return best

    def argmax(x: np.ndarray) -> np.ndarray:
        best, winners = blank(), blank()
        for number, pooled, met in reversed(taps):
            best[pooled], winners[pooled] = x[met], number
        for number, pooled, met in taps:
            # Maxima do the work of masked stores, which are far slower. A NaN wins only by coming first.
            wins = x[met] > best[pooled]
            np.maximum(winners[pooled], wins * np.float32(number), out=winners[pooled])
            np.maximum(best[pooled], np.fmax(best[pooled], x[met]), out=best[pooled])
        return winners

    def mean(x: np.ndarray) -> np.ndarray:
        result = blank()
        total = np.zeros_like(result, np.float64)
        for _, pooled, met in taps:
            total[pooled] += x[met]
        return np.divide(total, divisors, out=result)

    def maximum_gradient(d: np.ndarray, winners: np.ndarray) -> np.ndarray:
        dx, bits = filled(0), d.view(np.int32)
        for number, pooled, met in taps:
            # As integers, since an infinite gradient times zero is not zero.
            dx[met] += (bits[pooled] * (winners[pooled] == number)).view(np.float32)
        return dx

    def mean_gradient(d: np.ndarray) -> np.ndarray:
        dx, shares = filled(0), np.divide(d, divisors, out=np.empty_like(d))
        for _, pooled, met in taps:
            dx[met] += shares[pooled]
        return dx

    if isinstance(op, tensor.AvgPool | tensor.AvgPoolGrad):
        divisors = pool_divisors(shape, op.windows, op.count_pad).astype(np.float32)
    runs: dict[type, Callable[..., np.ndarray]] = {
        tensor.MaxPool: maximum,
        tensor.MaxPoolArgmax: argmax,
        tensor.MaxPoolGrad: maximum_gradient,
        tensor.AvgPool: mean,
        tensor.AvgPoolGrad: mean_gradient,
    }

    def run(*arrays: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return runs[type(op)](*arrays)

    return Step(run, order)
