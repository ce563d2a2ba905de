"""ONNX's RNN, GRU and LSTM.

One matrix product applies the input's weights to all time steps. The steps are then spelled out, alike, and
`roll-loops` makes a loop of them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kohaku_ir.dialects.tensor import Constant
from kohaku_ir.frontends.onnx.building import OnnxBuilder as B
from kohaku_ir.frontends.onnx.registry import CONVERTERS, register_converter
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError, unknown

Function = Callable[[Op], Op]
Step = Callable[..., list[Op]]
"""From a time step's share of the gates, and the states, to the next states. The first is the output."""

_DIRECTIONS = {"forward": (1,), "reverse": (-1,), "bidirectional": (1, -1)}
# With the parameters that each takes.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("Affine", "HardSigmoid", "ScaledTanh"), ("alpha", "beta")),
}
_NO_LONGER_OPS: dict[str, Callable[..., Op]] = {
    "Affine": lambda b, x, alpha=1.0, beta=0.0: b.add(b.mul(x, alpha), beta),
    "ScaledTanh": lambda b, x, alpha=1.0, beta=1.0: b.mul(b.tanh(b.mul(x, beta)), alpha),
}


class _Recurrence:
    """What the three ops share. Each list has an entry for each direction."""

    def __init__(
        self,
        b: B,
        weights: Sequence[Op | None],
        gates: int,
        default_activations: list[str],
        *,
        activations: list[str] | None = None,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
    ) -> None:
        if direction not in _DIRECTIONS:
            raise unknown("direction", direction, _DIRECTIONS)
        self.b, self.clip, self.is_batch_first, self.strides = b, clip, bool(layout), _DIRECTIONS[direction]
        w, r, bias = weights
        assert w is not None and r is not None
        count, self.size = len(self.strides), hidden_size or r.shape[-1]
        rows = (count, gates * self.size)
        bias = b.constant(np.zeros((count, 2 * rows[1]))) if bias is None else bias
        if (w.shape[:-1], r.shape, bias.shape) != (rows, (*rows, self.size), (count, 2 * rows[1])):
            raise KohakuError(
                f"weights of {w.shape}, {r.shape} and {bias.shape} are not those of {count} direction(s) "
                f"and a hidden size of {self.size}"
            )
        self.w, self.r = ([b.transpose(b.select(x, 0, at), 0, 1) for at in range(count)] for x in (w, r))
        self.biases = [b.split(b.select(bias, 0, at), [rows[1]] * 2) for at in range(count)]
        functions = _activations(
            b, activations or default_activations * count, activation_alpha, activation_beta
        )
        each = len(default_activations)
        if len(functions) < each * count:
            raise KohakuError(f"it needs {each * count} activations, not {len(functions)}")
        self.functions = [functions[at * each : (at + 1) * each] for at in range(count)]

    def clipped(self, x: Op) -> Op:
        return x if self.clip is None else self.b.clamp(x, -self.clip, self.clip)

    def run(
        self, x: Op, lengths: Op | None, initial: Sequence[Op | None], cell: Callable[[int], tuple[Op, Step]]
    ) -> list[Op]:
        """All outputs and the last states. `cell` gives a direction's bias for the input, and its step."""
        b = self.b
        if len(x.shape) != 3 or not x.shape[self.is_batch_first]:
            raise KohakuError(f"it takes an input of three dimensions and at least one step, not {x.shape}")
        x = b.transpose(x, 0, 1) if self.is_batch_first else x
        (count, batch, _), axis = x.shape, int(self.is_batch_first)
        outputs, lasts = [], []
        for at, stride in enumerate(self.strides):
            bias, step = cell(at)
            shares = b.add(b.matmul(x, self.w[at]), bias)
            zeros = b.constant(np.zeros((batch, self.size)))
            states = [zeros if given is None else b.select(given, axis, at) for given in initial]
            row = []
            for time in range(count)[::stride]:
                stepped = step(b.select(shares, 0, time), *states)
                row.append(stepped[0])
                states = stepped if lengths is None else _within(b, lengths, time, stepped, states)
            y = b.stack(row[::stride])
            if lengths is not None:
                y = b.where(b.lt(np.arange(count).reshape(-1, 1, 1), b.unsqueeze(lengths, 1)), y, 0)
            outputs.append(y)
            lasts.append(states)
        y = b.stack(outputs, 1)
        y = b.permute(y, (2, 0, 1, 3)) if self.is_batch_first else y
        return [y, *(b.stack(each, axis) for each in zip(*lasts, strict=True))]


def _within(b: B, lengths: Op, time: int, stepped: list[Op], states: list[Op]) -> list[Op]:
    """A sequence that does not reach this time keeps its states."""
    is_live = b.unsqueeze(b.gt(lengths, time), 1)
    if isinstance(is_live, Constant) and is_live.data.array.all():
        return stepped
    return [b.where(is_live, new, old) for new, old in zip(stepped, states, strict=True)]


def _activations(b: B, names: list[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Function]:
    """Each takes the next of the parameters that it has, while they last."""
    spellings = {name.lower(): name for name in _ACTIVATIONS}
    remaining = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[Function] = []
    for given in names:
        if given.lower() not in spellings:
            raise unknown("activation", given, _ACTIVATIONS)
        name = spellings[given.lower()]
        parameters = {key: remaining[key].pop(0) for key in _ACTIVATIONS[name] if remaining[key]}
        functions.append(functools.partial(_NO_LONGER_OPS.get(name) or CONVERTERS["", name], b, **parameters))
    return functions


@register_converter("RNN")
def _rnn(
    b: B,
    x: Op,
    w: Op,
    r: Op,
    bias: Op | None = None,
    lengths: Op | None = None,
    h: Op | None = None,
    **options: Any,
) -> list[Op]:
    net = _Recurrence(b, (w, r, bias), 1, ["Tanh"], **options)

    def cell(at: int) -> tuple[Op, Step]:
        (f,) = net.functions[at]
        return b.add(*net.biases[at]), lambda share, h: [f(net.clipped(b.add(share, b.matmul(h, net.r[at]))))]

    return net.run(x, lengths, [h], cell)


@register_converter("GRU")
def _gru(
    b: B,
    x: Op,
    w: Op,
    r: Op,
    bias: Op | None = None,
    lengths: Op | None = None,
    h: Op | None = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> list[Op]:
    net = _Recurrence(b, (w, r, bias), 3, ["Sigmoid", "Tanh"], **options)
    parts = [2 * net.size, net.size]

    def cell(at: int) -> tuple[Op, Step]:
        (f, g), (input_bias, own_bias) = net.functions[at], net.biases[at]
        gate_weights, new_weights = b.split(net.r[at], parts, 1)
        gate_bias, new_bias = b.split(own_bias, parts)

        def step(share: Op, h: Op) -> list[Op]:
            gate_share, new_share = b.split(share, parts, 1)
            update, reset = b.split(f(net.clipped(b.add(gate_share, b.matmul(h, gate_weights)))), net.size, 1)
            if linear_before_reset:
                recalled = b.mul(reset, b.add(b.matmul(h, new_weights), new_bias))
            else:
                recalled = b.matmul(b.mul(reset, h), new_weights)
            new = g(net.clipped(b.add(new_share, recalled)))
            return [b.add(new, b.mul(update, b.sub(h, new)))]

        outside = b.pad(gate_bias, (0, net.size)) if linear_before_reset else own_bias
        return b.add(input_bias, outside), step

    return net.run(x, lengths, [h], cell)


@register_converter("LSTM")
def _lstm(b: B, *inputs: Op | None, **options: Any) -> list[Op]:
    return lstm(b, b.matmul, *inputs, **options)


def lstm(
    b: B,
    recur: Callable[[Op, Op], Op],
    x: Any,
    w: Op | None,
    r: Op | None,
    bias: Op | None = None,
    lengths: Op | None = None,
    h: Op | None = None,
    c: Op | None = None,
    peepholes: Op | None = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> list[Op]:
    """`recur` multiplies the last output by its weights."""
    net = _Recurrence(b, (w, r, bias), 4, ["Sigmoid", "Tanh", "Tanh"], **options)

    def cell(at: int) -> tuple[Op, Step]:
        f, g, squash = net.functions[at]
        peeps = [] if peepholes is None else b.split(b.select(peepholes, 0, at), [net.size] * 3)

        def gate(sums: list[Op], number: int, c: Op) -> Op:
            return f(net.clipped(b.add(sums[number], b.mul(peeps[number], c)) if peeps else sums[number]))

        def step(share: Op, h: Op, c: Op) -> list[Op]:
            # In the order input, output, forget, cell.
            sums = b.split(b.add(share, recur(h, net.r[at])), net.size, 1)
            entering = gate(sums, 0, c)
            staying = b.sub(1, entering) if input_forget else gate(sums, 2, c)
            c = b.add(b.mul(staying, c), b.mul(entering, g(net.clipped(sums[3]))))
            return [b.mul(gate(sums, 1, c), squash(c)), c]

        return b.add(*net.biases[at]), step

    return net.run(x, lengths, [h, c], cell)
