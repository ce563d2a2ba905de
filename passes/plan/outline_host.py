"""Gathers what the host computes before a run into one op."""

from kohaku_ir.dialects import host, plan, tensor
from kohaku_ir.dialects.plan.editing import dissolve, fill
from kohaku_ir.dialects.tensor.editing import is_pinned, replace_value
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import host_values, is_host_source


@register_pass("outline-host")
def outline_host(module: Module, ctx: Context) -> None:
    """Put the addresses, counts and masks that follow from integer inputs into a `host.prologue`."""
    if not _loose(module, ctx):
        return
    for prologue in module.walk(host.Prologue):
        dissolve(ctx.rewriter, prologue)
    members = _loose(module, ctx)
    inside = set(members)
    results = [op for op in members if is_pinned(op) or not op.users or not inside.issuperset(op.users)]
    used = dict.fromkeys(value for op in members for value in op.operands if value not in inside)
    inputs = [op for op in module.body if op in used and isinstance(op, tensor.Input)]
    constants = [op for op in used if isinstance(op, tensor.Constant)]
    prologue = host.Prologue(tuple(inputs), type=results[0].type if len(results) == 1 else None)
    fill(prologue, [*constants, *members], results)
    _insert_first(module, ctx.rewriter, prologue)
    for inner in prologue.ops:
        ctx.rewriter.update(inner, type=inner.tensor_type.with_layout(None))
    for index, op in reversed(list(enumerate(results))):
        result: Op = prologue
        if len(results) > 1:
            result = ctx.rewriter.insert(
                plan.Result(prologue, index, type=op.type, origin=op.origin), after=prologue
            )
        replace_value(ctx.rewriter, op, result)


def _loose(module: Module, ctx: Context) -> list[Op]:
    """The host's ops that are in no prologue yet."""
    return [op for op in ctx.analysis(host_values) if not is_host_source(op)]


def _insert_first(module: Module, rewriter: Rewriter, prologue: host.Prologue) -> None:
    """At the top, after its inputs. They move up with all inputs before them, which keeps their order."""
    ops = list(module.body)
    start = next(at for at, op in enumerate(ops) if not isinstance(op, tensor.Input))
    first, end = ops[start], max(map(ops.index, prologue.inputs), default=0)
    for op in ops[start : end + 1]:
        if isinstance(op, tensor.Input):
            rewriter.move(op, before=first)
    rewriter.insert(prologue, before=first)
    rewriter.update(prologue, origin="")
