"""Pools and their gradients: one numpy pass for each tap, over views, in the operand's memory order."""

import itertools
from collections.abc import Sequence

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor import Shape, Window, pool_divisors
from kohaku_ir.targets.cpu.memory import Blank, Strides, ceil_div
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
        best, winners = filled(np.nan), filled(-1)
        for number, pooled, met in taps:
            wins = (x[met] > best[pooled]) | (winners[pooled] < 0)
            best[pooled] = np.where(wins, x[met], best[pooled])
            # Numbers rise, so a maximum does the work of a much slower masked store.
            np.maximum(winners[pooled], wins * np.float32(number + 1) - 1, out=winners[pooled])
        return winners

    def mean(x: np.ndarray) -> np.ndarray:
        result = blank()
        total = np.zeros_like(result, np.float64)
        for _, pooled, met in taps:
            total[pooled] += x[met]
        return np.divide(total, divisors, out=result)

    def scatter(d: np.ndarray, winners: np.ndarray | None = None) -> np.ndarray:
        dx = filled(0)
        shares = np.divide(d, divisors, out=np.empty_like(d)) if winners is None else d
        for number, pooled, met in taps:
            dx[met] += (
                shares[pooled] if winners is None else np.where(winners[pooled] == number, d[pooled], 0)
            )
        return dx

    if isinstance(op, tensor.AvgPool | tensor.AvgPoolGrad):
        divisors = pool_divisors(shape, op.windows, op.count_pad).astype(np.float32)
    forward = {tensor.MaxPool: maximum, tensor.MaxPoolArgmax: argmax, tensor.AvgPool: mean}
    return Step(np.errstate(all="ignore")(scatter if gradient else forward[type(op)]), order)
