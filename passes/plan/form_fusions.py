"""Decides which ops run as one."""

from kohaku_ir.dialects import host, phase, plan, tensor
from kohaku_ir.dialects.plan.editing import dissolve
from kohaku_ir.dialects.relayout import Relayout
from kohaku_ir.dialects.tensor.discrete import Discrete
from kohaku_ir.dialects.tensor.editing import is_pinned
from kohaku_ir.dialects.tensor.pooling import Windowed
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Need, register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import host_values, is_view
from kohaku_ir.passes.plan.store_masks import is_stored_mask

PHASES = Need(
    "convolution gradients as phases",
    lambda op: not isinstance(op, tensor.Conv2dInputGrad),
    "conv-grad-to-phases",
)


@register_pass("form-fusions", needs=[PHASES])
def form_fusions(module: Module, ctx: Context) -> None:
    """Wrap each op that the machine runs in a `plan.fusion`. A value whose layout is pinned is always stored.

    A gradient's phases join. A reduction takes in the elementwise op before it, and a reduction, pool, slice,
    pad or lookup takes in the one after it. A pool's winners, and a stored mask, are a second result of the
    fusion that they come from.
    """
    for fusion in [op for op in module.body if isinstance(op, plan.Fusion)]:
        _surface_pins(fusion, ctx.rewriter)
    for interleave in [op for op in module.body if isinstance(op, phase.Interleave)]:
        _own_jobs(interleave, ctx.rewriter)
    on_host = ctx.analysis(host_values)
    members: dict[Op, list[Op]] = {}
    """By the op that gives its first result, the ops of each fusion so far."""
    for op in module.body:
        if needs_fusion(op) and op not in on_host:
            _require_floats(op)
            members[op] = [*(member for taken in _taken_in(op, members) for member in members.pop(taken)), op]
    _join_further_results(members, list(module.body), ctx.rewriter)
    for first, ops in members.items():
        plan.fuse(ctx.rewriter, ops, list(dict.fromkeys([first, ops[-1]])))


def needs_fusion(op: Op) -> bool:
    """Whether it computes something, and is not yet part of the plan."""
    planned = isinstance(op, tensor.Constant | plan.Result | host.Unscale) or op.has_body
    return isinstance(op, tensor.TensorOp) and op.parent is None and not planned and not is_view(op)


def _require_floats(op: Op) -> None:
    if op.tensor_type.dtype not in ("float32", "bool"):
        raise refuse(op, "unsupported", "the machine cannot compute integers", "keep this value in float32")
    if isinstance(op, Discrete):
        raise refuse(op, "unsupported", "the machine cannot compute integers, and so no whole quotient")


def _taken_in(op: Op, members: dict[Op, list[Op]]) -> list[Op]:
    """The operands that are computed within the op's fusion."""
    private = [
        v for v in dict.fromkeys(op.operands) if v in members and v.user_count == 1 and not is_pinned(v)
    ]
    if isinstance(op, phase.Interleave):
        return private
    if isinstance(op, tensor.Reduction):
        return [
            value for value in private if isinstance(value, tensor.Elementwise) and len(members[value]) == 1
        ]
    if isinstance(op, tensor.Elementwise):
        return [value for value in private if value.shape == op.shape and _takes_an_epilogue(value)][:1]
    return []


def _join_further_results(members: dict[Op, list[Op]], order: list[Op], rewriter: Rewriter) -> None:
    places = {op: place for place, op in enumerate(order)}
    end_of = {op: last for last, ops in members.items() for op in ops}
    joined: set[Op] = set()
    for last, further in list(members.items()):
        main = end_of.get(_sibling(further[0]) or last, last)
        if main is last or main in joined or last in joined or is_pinned(last) or main.shape != last.shape:
            continue
        ops = members[main]
        known = {*ops, *further, *(value for op in ops for value in op.operands)}
        is_plain = all(isinstance(op, tensor.Elementwise | tensor.MaxPool) for op in ops)
        is_in_time = all(places[user] > places[main] for user in last.users)
        if is_plain and is_in_time and all(known.issuperset(op.operands) for op in further):
            for op in reversed(further):
                rewriter.move(op, after=main)
                places[op] = places[main]
            ops += members.pop(last)
            joined |= {main, last}


def _sibling(op: Op) -> Op | None:
    """The op in whose fusion this one costs next to nothing."""
    if isinstance(op, tensor.MaxPoolArgmax):
        pools = [user for user in op.value.users if isinstance(user, tensor.MaxPool)]
        return next((pool for pool in pools if pool.windows == op.windows), None)
    return op.operands[0] if is_stored_mask(op) else None


def _takes_an_epilogue(op: Op) -> bool:
    """A concatenation does not: alone, it is usually left to the mover."""
    moves_one = isinstance(op, tensor.Movement) and len(op.operands) == 1 and not isinstance(op, Relayout)
    return moves_one or isinstance(op, tensor.Reduction | tensor.Gather | Windowed)


def _own_jobs(interleave: phase.Interleave, rewriter: Rewriter) -> None:
    """A gradient computes all its phases itself, even one that is also stored."""
    for job in interleave.jobs:
        if job.user_count > 1 or is_pinned(job):
            rewriter.replace_operand(interleave, job, job.copy(type=None))


def _surface_pins(fusion: plan.Fusion, rewriter: Rewriter) -> None:
    """A layout pinned on the last op of a body goes to the fusion. One on any other op splits it."""
    pinned = [op for op in fusion.ops if is_pinned(op)]
    if not pinned or fusion.type is None:
        return
    if pinned == [fusion.root]:
        rewriter.update(fusion, type=fusion.root.type)
        rewriter.update(fusion.root, type=fusion.root.tensor_type.with_layout(None))
    else:
        if not is_pinned(fusion.root):
            rewriter.update(fusion.root, type=fusion.type)
        dissolve(rewriter, fusion)
