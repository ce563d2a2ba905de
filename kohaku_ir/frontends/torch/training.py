"""ATen's operators that only a model in training mode has, and its losses over integer labels."""

import math

import numpy as np

from kohaku_ir.frontends.importing import ImportBuilder as B
from kohaku_ir.frontends.torch.registry import register_aten
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError

_NONE, _MEAN = 0, 1


def _batch_norm(
    b: B, x: Op, weight: Op, bias: Op, mean: Op, variance: Op, training: bool, momentum: float, eps: float
) -> list[Op]:
    """The result, the batch's mean and reciprocal deviation, and the next running statistics."""
    if not training:
        return [b.batch_norm(x, mean, variance, weight, bias, eps=eps), mean, variance, mean, variance]
    axes, channels = [0, *range(2, len(x.shape))], x.shape[1:2]
    count = math.prod(x.shape[axis] for axis in axes)
    if count < 2:
        raise KohakuError(
            f"batch norm in training mode needs more than one value for each channel, not {x.shape}"
        )
    centre = b.mean(x, axes, True)
    centred = b.sub(x, centre)
    inverse = b.rsqrt(b.add(b.mean(b.mul(centred, centred), axes, True), eps))
    y = b.mul(centred, inverse)
    y = y if weight is None else b.mul(y, b.reshape(weight, centre.shape))
    y = y if bias is None else b.add(y, b.reshape(bias, centre.shape))
    centre, inverse = (b.reshape(b.detach(each), channels) for each in (centre, inverse))
    # From the deviation, since FP16 could not hold every variance that this normalises by.
    next_variance = b.elementwise(
        lambda old, inverse: old + ((inverse**-2 - eps).max(0) * (count / (count - 1)) - old) * momentum,
        variance,
        inverse,
    )
    return [
        y,
        centre,
        inverse,
        b.elementwise(lambda old, new: old + (new - old) * momentum, mean, centre),
        next_variance,
    ]


def _negative_log_likelihood(
    b: B, x: Op, target: Op, weight: Op | None, reduction: int, ignore_index: int
) -> list[Op]:
    axis = min(1, len(x.shape) - 1)
    classes = np.arange(x.shape[axis])
    counts = b.ne(target, ignore_index)
    # Looking each label up refuses one that is out of range. A negative one must not count from the end.
    label = b.index_select(classes, 0, b.where(counts, b.where(b.lt(target, 0), len(classes), target), 0))
    label = b.unsqueeze(b.where(counts, b.reshape(label, target.shape), -1), axis)
    by_class = (-1, *(1,) * (len(x.shape) - 1 - axis))
    is_label = b.eq(label, classes.reshape(by_class))
    losses = b.neg(b.sum(b.where(is_label, x, 0), axis))
    shares = b.cast(counts, float)
    if weight is not None:
        shares = b.sum(b.where(is_label, b.reshape(weight, by_class), 0), axis)
        losses = b.mul(losses, shares)
    total = b.sum(shares)
    if reduction == _MEAN:
        # As means, since FP16 could not hold the sums of a large batch.
        return [b.div(b.mean(losses), b.mean(shares)), total]
    return [losses if reduction == _NONE else b.sum(losses), total]


register_aten(
    {
        "_native_batch_norm_legit_functional": _batch_norm,
        "nll_loss_forward nll_loss2d_forward": _negative_log_likelihood,
        "bernoulli.p": lambda b, x, p: b._random_mask(x.shape, p),
    }
)
