"""Makes equal sections one."""

import functools

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.canonical import form_digest, form_of
from kohaku_ir.ir.op import Op, flatten
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module


@register_pass("canonicalize-sections")
def canonicalize_sections(module: Module, ctx: Context) -> None:
    """Merge equal sections, and number each one's buffers, semaphores and groups by first use."""
    merge_sections(module, ctx.rewriter)
    for section in _sections(module):
        _renumber(section, ctx.rewriter)


def merge_sections(module: Module, rewriter: Rewriter) -> None:
    """Have all calls of one canonical form use the first section that has it."""
    form = functools.cache(form_of)
    firsts: dict[str, choreo.Section] = {}
    for section in _sections(module):
        first = firsts.setdefault(form_digest(section), section)
        if first is section or form(first).lines != (own := form_of(section)).lines:
            continue
        twins = dict(zip(form(first).params, own.params, strict=True))
        numbers = {param: number for number, param in enumerate(section.params)}
        order = [numbers[twins[param]] for param in first.params]
        for call in section.users:
            assert isinstance(call, choreo.Call)
            rewriter.update(
                call,
                section=first,
                tensors=[call.tensors[number] for number in order],
                bases=call.bases and [call.bases[number] for number in order],
            )
        rewriter.erase(section)


def _sections(module: Module) -> list[choreo.Section]:
    return [op for op in module.body if isinstance(op, choreo.Section)]


def _renumber(section: choreo.Section, rewriter: Rewriter) -> None:
    """Parameters are the section's signature and keep their order. A declaration follows those it names."""
    engines = section.engines
    ranks: dict[Op, int] = {}
    for op in section.body:
        if not isinstance(op, choreo.Engine | choreo.Param):
            ranks[op] = 1 + max((ranks.get(used, 0) for used in op.operands), default=0)
    named = list(dict.fromkeys(used for op in flatten(engines) for used in op.operands if used in ranks))
    for op in named:
        named += [used for used in op.operands if used in ranks and used not in named]
    declarations = [*section.params, *sorted(dict.fromkeys([*named, *ranks]), key=ranks.__getitem__)]
    if declarations + engines != list(section.body):
        for op in declarations:
            rewriter.move(op, before=next(iter(engines), None), into=section)
