"""The rules by which a step changes each parameter."""

import math
import numbers
from typing import Any, NamedTuple

import attrs
import numpy as np

from kohaku_ir.dialects.tensor.state import State
from kohaku_ir.formula import Term
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.training.writer import Writer


class Step(NamedTuple):
    """The numbers that all parameters share."""

    lr: Op
    """Zero if the step is skipped."""
    scale: Op
    """What the gradients have been multiplied by, or zero if the step is skipped."""
    number: Op
    """Of this step among those that are not skipped, from 1."""


def _require_within(name: str, value: Any, limit: float) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < limit:
        allowed = "0 or more" if limit == math.inf else f"at least 0 and below {limit:g}"
        raise KohakuError(f"{name} must be a number that is {allowed}, not {value!r:.80}")


def _not_negative(optimizer: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    _require_within(field.name, value, math.inf)


def _two_rates(optimizer: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise KohakuError(f"betas must be two numbers, not {value!r:.80}")
    for beta in value:
        _require_within("each of betas", beta, 1)


@attrs.frozen
class Optimizer:
    lr: float = attrs.field(default=1e-3, validator=_not_negative)
    """The first value of the state "optimizer.lr"."""

    def _update(self, w: Writer, parameter: State, gradient: Op, step: Step) -> None:
        raise NotImplementedError


@attrs.frozen
class SGD(Optimizer):
    momentum: float = attrs.field(default=0, validator=_not_negative)
    dampening: float = attrs.field(default=0, validator=_not_negative)
    weight_decay: float = attrs.field(default=0, validator=_not_negative)
    nesterov: bool = False

    def __attrs_post_init__(self) -> None:
        if self.nesterov and (not self.momentum or self.dampening):
            raise KohakuError("nesterov needs a momentum, and no dampening")

    def _update(self, w: Writer, parameter: State, gradient: Op, step: Step) -> None:
        slope = _Slope(parameter, gradient, step, self.weight_decay)

        def plain(lr: Term, scale: Term, *others: Term) -> Term:
            return scale.select(-lr * slope(scale, *others), 0)

        def next_velocity(velocity: Term, number: Term, scale: Term, *others: Term) -> Term:
            share = number.equals(1).select(1, 1 - self.dampening) if self.dampening else 1
            return scale.select(velocity * self.momentum + slope(scale, *others) * share, velocity)

        def looking_ahead(lr: Term, before: Term, after: Term) -> Term:
            # The slope is what the velocity has gained. A kernel has no room for more operands.
            return -lr * (after + (after - before) * self.momentum)

        if not self.momentum:
            w.increase(parameter, plain, step.lr, *slope.operands)
            return
        buffer = w.state(f"{parameter.key}.momentum_buffer", np.zeros(parameter.shape), "root")
        velocity = w.assign(buffer, next_velocity, step.number, *slope.operands)
        if self.nesterov:
            w.increase(parameter, looking_ahead, step.lr, buffer, velocity)
        else:
            w.increase(parameter, lambda lr, velocity: -lr * velocity, step.lr, velocity)


@attrs.frozen
class Adam(Optimizer):
    betas: tuple[float, float] = attrs.field(default=(0.9, 0.999), validator=_two_rates)
    eps: float = attrs.field(default=1e-8, validator=_not_negative)
    weight_decay: float = attrs.field(default=0, validator=_not_negative)

    @property
    def _decays(self) -> tuple[float, float]:
        """What goes into the gradient, and what shrinks the weight directly."""
        return self.weight_decay, 0

    def _update(self, w: Writer, parameter: State, gradient: Op, step: Step) -> None:
        (beta1, beta2), (coupled, direct) = self.betas, self._decays
        slope, zeros = _Slope(parameter, gradient, step, coupled), np.zeros(parameter.shape)

        def next_mean(mean: Term, scale: Term, *others: Term) -> Term:
            return scale.select(mean + (slope(scale, *others) - mean) * (1 - beta1), mean)

        def next_square(square: Term, scale: Term, *others: Term) -> Term:
            return scale.select(square + (slope(scale, *others) ** 2 - square) * (1 - beta2), square)

        def direction(number: Term, mean: Term, square: Term) -> Term:
            deviation = (square / _corrected(beta2, number)).sqrt()
            return mean.select(mean / (_corrected(beta1, number) * (deviation + self.eps)), 0)

        mean = w.assign(w.state(f"{parameter.key}.exp_avg", zeros, "root"), next_mean, *slope.operands)
        squares = w.state(f"{parameter.key}.exp_avg_sq", zeros, "fourth_root")
        square = w.assign(squares, next_square, *slope.operands)
        # It is near 1, so FP16 holds it. A kernel has no room for the operands of both formulas.
        unit = w.formula(direction, step.number, mean, square)
        if direct:
            w.increase(
                parameter, lambda lr, unit, weight: -lr * (unit + weight * direct), step.lr, unit, parameter
            )
        else:
            w.increase(parameter, lambda lr, unit: -lr * unit, step.lr, unit)


@attrs.frozen
class AdamW(Adam):
    weight_decay: float = attrs.field(default=1e-2, validator=_not_negative)

    @property
    def _decays(self) -> tuple[float, float]:
        return 0, self.weight_decay


class _Slope:
    """A parameter's gradient without its scale and with its weight decay, as a formula of `operands`."""

    def __init__(self, parameter: State, gradient: Op, step: Step, decay: float) -> None:
        self.operands = [step.scale, gradient, parameter] if decay else [step.scale, gradient]
        self._decay = decay

    def __call__(self, scale: Term, gradient: Term, *weight: Term) -> Term:
        return gradient / scale + weight[0] * self._decay if self._decay else gradient / scale


def _corrected(beta: float, number: Term) -> Term | float:
    """1 - beta ** number, without the cancellation."""
    return -Term("expm1", number * math.log(beta)) if beta else 1
