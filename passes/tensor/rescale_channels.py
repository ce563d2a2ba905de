"""Evens out the channels of a product's input against its weights, so that MXFP7 loses less of both.

The 32 elements of a block share a scale, so one outlying channel coarsens the others. The idea is from
SmoothQuant (Xiao and others, 2023).
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kohaku_ir.dialects import tensor as t
from kohaku_ir.dialects.tensor.editing import is_absorbable, is_pinned, replace_value, unplanned
from kohaku_ir.dialects.tensor.evaluation import exact_values
from kohaku_ir.dialects.tensor.patterns import match_normalization
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.manager.context import Context
from kohaku_ir.module import Module
from kohaku_ir.passes.tensor.affine import is_row, peeled, weights_of
from kohaku_ir.runtime.executable import Arrays, check_inputs
from kohaku_ir.support.errors import KohakuError

_MOST_SCALE = 16
"""Either way, so that what is stored stays well within FP16."""
_LEAST_SIZE, _LEAST_WEIGHT = 0.1, 0.01
"""Beside the mean. A channel that the samples hardly use may be used by other inputs."""


def rescale_channels(samples: Iterable[Mapping[str, Any]]) -> Callable[[Module, Context], None]:
    """A pass that learns the channels' sizes from these inputs. It belongs after `center-lm-head`."""
    given = [samples] if isinstance(samples, Mapping) else list(samples)
    if not given:
        raise KohakuError("rescale_channels needs at least one sample, a dict of the model's inputs")

    def rescale_channels(module: Module, ctx: Context) -> None:
        values = [op for op in unplanned(module, t.Elementwise) if _can_rescale(op)]
        sizes = _channel_sizes(module, values, [check_inputs(module, sample) for sample in given])
        # Last first: a gate's scales change the weights that an earlier norm is balanced against.
        for value in reversed(values):
            _rescale(value, _balance(sizes[value], value), ctx.rewriter)

    return rescale_channels


def _is_projection(value: Op, user: Op) -> bool:
    return weights_of(user) is not None and user.operands[0] is value


def _can_rescale(value: Op) -> bool:
    """Whether it is a norm or a gate, and its users all multiply it by constants that take the inverse."""
    others = [user for user in value.users if not _is_projection(value, user)]
    if is_pinned(value) or len(others) == len(value.users) or not value.tensor_type.size:
        return False
    is_norm = match_normalization(peeled(peeled(value, t.Add, 0)[0], t.Mul, 1)[0]) is not None
    takes_inverse = all(isinstance(user, t.Mul) and is_row(user.b, value.shape[-1]) for user in others)
    return takes_inverse and (is_norm or _gated_product(value) is not None)


def _gated_product(value: Op) -> Op | None:
    factors = value.operands if isinstance(value, t.Mul) else ()
    whole = (factor for factor in factors if factor.shape == value.shape and is_absorbable(factor))
    return next((factor for factor in whole if weights_of(factor) is not None), None)


def _channel_sizes(module: Module, values: Sequence[Op], samples: list[Arrays]) -> dict[Op, np.ndarray]:
    """Root mean squares. Each row counts alike, since a few can be a thousand times as large as the rest."""
    squares = {value: np.zeros(value.shape[-1]) for value in values}
    for sample in samples:
        for op, array in exact_values(module, sample):
            if op in squares:
                rows = np.square(array.reshape(-1, op.shape[-1]))
                squares[op] += (rows / (rows.mean(1, keepdims=True) + np.finfo(float).tiny)).mean(0)
    if not all(np.isfinite(each).all() for each in squares.values()):
        raise KohakuError("a sample for rescale_channels gives values that are not finite")
    return {value: np.sqrt(each) for value, each in squares.items()}


def _balance(sizes: np.ndarray, value: Op) -> np.ndarray:
    """The scales under which each channel is as large among the channels as its weights are among theirs."""
    matrices = [weights for user in value.users if (weights := weights_of(user)) is not None]
    squares = [np.square(each, dtype=np.float64).mean(1) for each in matrices]
    if not (sizes.any() and all(each.any() and np.isfinite(each).all() for each in squares)):
        return np.ones(len(sizes))
    needs = np.sqrt(sum(each / each.mean() for each in squares))
    ratios = np.sqrt(
        np.maximum(needs, needs.mean() * _LEAST_WEIGHT) / np.maximum(sizes, sizes.mean() * _LEAST_SIZE)
    )
    return np.asarray(np.clip(ratios / np.median(ratios), 1 / _MOST_SCALE, _MOST_SCALE))


def _rescale(value: Op, scales: np.ndarray, rewriter: Rewriter) -> None:
    for user in value.users:
        _multiply_constant(user, 1 / scales[:, None] if isinstance(user, t.Matmul) else 1 / scales, rewriter)
    if (product := _gated_product(value)) is not None:
        _multiply_constant(product, scales, rewriter)
        return
    unbiased, bias = peeled(value, t.Add, 0)
    plain, gain = peeled(unbiased, t.Mul, 1)
    scaled = t.Mul(plain, t.constant(gain * scales))
    replace_value(rewriter, value, scaled if unbiased is value else t.Add(scaled, t.constant(bias * scales)))


def _multiply_constant(op: Op, factors: np.ndarray, rewriter: Rewriter) -> None:
    """Its second operand."""
    constant = op.operands[1]
    assert isinstance(constant, t.Constant)
    rewriter.replace_operand(op, constant, t.constant(constant.data.array * factors))
    if not constant.user_count:
        rewriter.erase(constant)
