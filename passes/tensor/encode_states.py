"""Spells out the encodings of states, so that all that the machine stores is FP16."""

from collections.abc import Callable, Sequence

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.dialects.encodings import LOW_SCALE, LOW_SUFFIX, SCHEMES, Scheme
from kohaku_ir.dialects.tensor.editing import replace_value
from kohaku_ir.dialects.tensor.state import Assign, State, assign
from kohaku_ir.dialects.training import InRange
from kohaku_ir.formula import Formula, Term, argument
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module

_IN_RANGE = 2.0**15
"""Half of where FP16 saturates, since a value on the way to the one that is measured may be larger."""
_TINY = 1e-36
_FRACTION_BITS, _LEAST_POWER = 10, -24
_MARGIN = 1 / 64
"""More than the error of a logarithm, so that a step is never too fine."""


@register_pass("encode-states")
def encode_states(module: Module, ctx: Context) -> None:
    """Split each state that needs more bits or more range than FP16 has into parts that FP16 holds.

    One fusion decodes what a state's next value needs, computes it and encodes it, so it is never rounded.
    """
    for test in module.walk(InRange):
        replace_value(ctx.rewriter, test, _formula(lambda value: abs(value) < _IN_RANGE, test.value))
    wide = [op for op in module.walk(State) if op.encoding != "plain" and op.part == "whole"]
    encoder = _Encoder(ctx.rewriter)
    for state in wide:
        encoder.split(state)
    for op in module.walk(Assign):
        if op.state in wide:
            encoder.update(op)
    encoder.finish()


class _Encoder:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._split: dict[State, list[State]] = {}
        self._parts: dict[Op, tuple[Scheme, Sequence[Op]]] = {}
        """Of each state, and of each next value."""

    def split(self, state: State) -> None:
        scheme = SCHEMES[state.encoding]
        parts = [
            state.copy(part=part, key=state.key + LOW_SUFFIX if part == "low" else state.key)
            for part in scheme.parts
        ]
        self._split[state] = [self._rewriter.insert(part, before=state) for part in parts]
        self._parts[state] = scheme, parts

    def update(self, op: Assign) -> None:
        scheme, old = self._parts[op.state]
        members: list[Op] = []

        def computed(function: Callable[..., Term], *operands: Op) -> Op:
            members.append(self._rewriter.insert(_formula(function, *operands), before=op))
            return members[-1]

        def inlined(value: Op) -> Op:
            """A copy of the op within the fusion. Only of the state itself does it read a low part."""
            if value in self._parts:
                own, parts = self._parts[value]
                return computed(_decoder(own), *(parts if value is op.state and own.roots else parts[:1]))
            return value

        def with_operands(value: Op) -> Op:
            if not isinstance(value, tensor.Elementwise) or value in self._parts:
                return inlined(value)
            formula, used = value.formula, _used_arguments(value.formula)
            operands = [inlined(value.operands[at]) for at in used]
            return computed(lambda *terms: _applied(formula, dict(zip(used, terms, strict=True))), *operands)

        value = op.value
        if not scheme.roots and isinstance(value, tensor.Add) and value.a is op.state:
            rest = computed(
                lambda low, change: low * (1 / LOW_SCALE) + change, old[1], with_operands(value.b)
            )
            high = computed(lambda high, rest: _nearest_half(high + rest), old[0], rest)
            new = [high, computed(lambda was, now, rest: (was - now + rest) * LOW_SCALE, old[0], high, rest)]
        else:
            new = [root := computed(_encoder(scheme), with_operands(value))]
            if len(old) > 1:
                high = computed(_nearest_half, root)
                new = [high, computed(lambda root, high: (root - high) * LOW_SCALE, root, high)]
        for result in new:
            self._rewriter.update(result, type=op.state.type)
        ends = [assign(part, result) for part, result in zip(self._split[op.state], new, strict=True)]
        for end in ends:
            self._rewriter.insert(end, before=op)
        plan.fuse(self._rewriter, members, new)
        self._rewriter.erase(op)
        if not isinstance(value, tensor.Input):
            self._parts.setdefault(value, (scheme, [end.value for end in ends]))

    def finish(self) -> None:
        """Whatever else reads a state gets it in FP16."""
        for state, parts in self._split.items():
            scheme = SCHEMES[state.encoding]
            self._rewriter.replace(state, _formula(_decoder(scheme), *parts) if scheme.roots else parts[0])


def _formula(function: Callable[..., Term], *operands: Op) -> tensor.Fused:
    return tensor.Fused(operands, Formula.of(function(*map(argument, range(len(operands))))))


def _used_arguments(formula: Formula) -> list[int]:
    return sorted({int(step.numbers[0]) for step in formula.steps if step.kind == "arg"})


def _applied(formula: Formula, terms: dict[int, Term]) -> Term:
    return formula.apply(*(terms.get(at, argument(0)) for at in range(formula.arity)))[0]


def _nearest_half(x: Term) -> Term:
    """A number that FP16 holds exactly, and within one of its steps of x."""
    step = ((abs(x).log2() - _FRACTION_BITS + _MARGIN).floor().max(_LEAST_POWER)).exp2()
    return (x / step).round() * step


def _encoder(scheme: Scheme) -> Callable[[Term], Term]:
    def encode(x: Term) -> Term:
        for _ in range(scheme.roots):
            x = x * abs(x).max(_TINY).rsqrt()
        return x * scheme.gain if scheme.roots else x

    return encode


def _decoder(scheme: Scheme) -> Callable[..., Term]:
    def decode(high: Term, low: Term | None = None) -> Term:
        x = high if low is None else high + low * (1 / LOW_SCALE)
        x = x * (1 / scheme.gain) if scheme.roots else x
        for _ in range(scheme.roots):
            x = x * abs(x)
        return x

    return decode
