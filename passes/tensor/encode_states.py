"""Spells out the encodings of states, so that all that the machine stores is FP16."""

import functools
import itertools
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


@register_pass("encode-states")
def encode_states(module: Module, ctx: Context) -> None:
    """Split each state that needs more bits or more range than FP16 has into parts that FP16 holds.

    One fusion decodes what a state's next value needs, computes it and encodes it, so it is never rounded.
    """
    for test in module.walk(InRange):
        replace_value(ctx.rewriter, test, _formula(lambda value: abs(value) < _IN_RANGE, test.value))
    wide = [op for op in module.walk(State) if op.encoding != "plain" and op.part == "whole"]
    parts = {state: _split(state, ctx.rewriter) for state in wide}
    for op in module.walk(Assign):
        if op.state in parts:
            _encode_next_value(module, op, parts[op.state], ctx.rewriter)
    for state in wide:
        ctx.rewriter.erase(state)


def _split(state: State, rewriter: Rewriter) -> list[State]:
    """Only its own next value needs all its bits, so other readers get the high part alone."""
    scheme, end = SCHEMES[state.encoding], state.assignment
    keys = {"high": state.key, "low": state.key + LOW_SUFFIX}
    parts = [rewriter.insert(state.copy(part=part, key=keys[part]), before=state) for part in scheme.parts]
    for user in state.users:
        is_own = end is not None and user is end.value
        if user is end:
            if end.value is state:
                rewriter.erase(end)
        elif not (is_own and _is_increment(user, state)):
            _read_parts(user, state, scheme, parts if is_own else parts[:1], rewriter)
    return parts


def _is_increment(value: Op, state: State) -> bool:
    return state.encoding == "compensated" and isinstance(value, tensor.Add) and value.a is state


def _read_parts(user: Op, value: Op, scheme: Scheme, parts: Sequence[Op], rewriter: Rewriter) -> None:
    """A formula decodes them itself, since what they stand for may not fit FP16."""
    if not scheme.roots:
        rewriter.replace_operand(user, value, parts[0])
    elif isinstance(user, tensor.Elementwise):
        others = [each for each in dict.fromkeys(user.operands) if each is not value]
        terms = dict(zip((*others, *parts), map(argument, itertools.count()), strict=False))
        terms[value] = _decoded(scheme, *(terms[part] for part in parts))
        formula = Formula.of(*user.formula.apply(*(terms[each] for each in user.operands)))
        rewriter.replace(user, tensor.Fused((*others, *parts), formula, type=user.type))
    else:
        rewriter.replace_operand(user, value, _formula(functools.partial(_decoded, scheme), *parts))


def _encode_next_value(module: Module, op: Assign, parts: Sequence[State], rewriter: Rewriter) -> None:
    scheme, value = SCHEMES[op.state.encoding], op.value
    members: list[Op] = []

    def computed(function: Callable[..., Term], *operands: Op) -> Op:
        members.append(rewriter.insert(_formula(function, *operands), before=op))
        return members[-1]

    def unrounded(value: Op) -> Op:
        if isinstance(value, tensor.Elementwise):
            members.append(rewriter.insert(value.copy(), before=op))
            return members[-1]
        return value

    is_increment = _is_increment(value, op.state)
    if is_increment:
        was, low = parts
        rest = computed(lambda low, change: low * (1 / LOW_SCALE) + change, low, unrounded(value.operands[1]))
        high = computed(lambda was, rest: _nearest_half(was + rest), was, rest)
        new = [high, computed(lambda was, now, rest: (was - now + rest) * LOW_SCALE, was, high, rest)]
    else:
        new = [root := computed(functools.partial(_encoded, scheme), unrounded(value))]
        if len(parts) > 1:
            high = computed(_nearest_half, root)
            new = [high, computed(lambda root, high: (root - high) * LOW_SCALE, root, high)]
    ends = [rewriter.insert(assign(part, result), before=op) for part, result in zip(parts, new, strict=True)]
    plan.fuse(rewriter, members, new)
    rewriter.erase(op)
    if is_increment:
        rewriter.replace_operand(value, op.state, parts[0])
    elif isinstance(value, tensor.Elementwise):
        # Those that stand before the fusion cannot read what it stores.
        later = set(itertools.dropwhile(lambda each: each is not ends[-1], module.body))
        for user in [user for user in value.users if user in later]:
            _read_parts(user, value, scheme, [ends[0].value], rewriter)


def _formula(function: Callable[..., Term], *operands: Op) -> tensor.Fused:
    return tensor.Fused(operands, Formula.of(function(*map(argument, range(len(operands))))))


def _nearest_half(x: Term) -> Term:
    return Term("half", x)


def _encoded(scheme: Scheme, x: Term) -> Term:
    for _ in range(scheme.roots):
        x = x * abs(x).max(_TINY).rsqrt()
    return x * scheme.gain


def _decoded(scheme: Scheme, high: Term, low: Term | None = None) -> Term:
    x = (high if low is None else high + low * (1 / LOW_SCALE)) * (1 / scheme.gain)
    for _ in range(scheme.roots):
        x = x * abs(x)
    return x
