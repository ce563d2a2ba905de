"""Makes equal sections one."""

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.canonical import Form, form_of
from kohaku_ir.ir.module import Module
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass


@register_pass("canonicalize-sections")
def canonicalize_sections(module: Module, ctx: Context) -> None:
    """Number each section's buffers, semaphores and groups by first use, and merge equal sections."""
    firsts: dict[tuple[str, ...], tuple[choreo.Section, Form]] = {}
    for section in [op for op in module.body if isinstance(op, choreo.Section)]:
        form = form_of(section)
        first, first_form = firsts.setdefault(form.lines, (section, form))
        if first is section:
            _renumber(section, form, ctx.rewriter)
            continue
        twins = dict(zip(first_form.params, form.params, strict=True))
        own = {param: number for number, param in enumerate(section.params)}
        order = [own[twins[param]] for param in first.params]
        for call in section.users:
            assert isinstance(call, choreo.Call)
            ctx.rewriter.update(
                call,
                section=first,
                tensors=[call.tensors[number] for number in order],
                bases=call.bases and [call.bases[number] for number in order],
            )
        ctx.rewriter.erase(section)


def _renumber(section: choreo.Section, form: Form, rewriter: Rewriter) -> None:
    """Parameters are the section's signature and keep their order. A declaration follows those it names."""
    ranks: dict[Op, int] = {}
    for op in section.body:
        if not isinstance(op, choreo.Engine | choreo.Param):
            ranks[op] = 1 + max((ranks.get(used, 0) for used in op.operands), default=0)
    resources = sorted((op for op in form.ops if op in ranks), key=ranks.__getitem__)
    declarations, engines = [*section.params, *resources], section.engines
    if declarations + engines != list(section.body):
        for op in declarations:
            rewriter.move(op, before=next(iter(engines), None), into=section)
