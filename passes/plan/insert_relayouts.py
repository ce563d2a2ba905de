"""Adds a copy wherever a value is not in the layout that its reader needs."""

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.plan.editing import dissolve, outside
from kohaku_ir.dialects.plan.regions import Region
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.origins import part_of
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Need, register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_host_packed, is_host_source, is_view
from kohaku_ir.passes.analysis.layouts import has_every_element, has_offsets, unviewed
from kohaku_ir.passes.lowering.copy import relayout_candidate, relayout_of
from kohaku_ir.passes.plan.form_fusions import needs_fusion
from kohaku_ir.passes.plan.recording import group, record_choice


def _has_layout(op: Op) -> bool:
    in_memory = op.parent is None and (
        isinstance(op, plan.Fusion | plan.Result) or needs_fusion(op) or is_view(op)
    )
    return not in_memory or op.type is None or op.type.layout is not None or is_host_packed(op)


LAYOUTS = Need("a layout for every value", _has_layout, "assign-layouts")


@register_pass("insert-relayouts", needs=[LAYOUTS])
def insert_relayouts(module: Module, ctx: Context) -> None:
    """Copy each value into the other layouts in which it is read. The host packs its own values in each."""
    copies: dict[tuple[Op, Layout], Op] = {}
    for op in list(module.body):
        if isinstance(op, plan.Group):
            if any(_mismatches(fusion) for fusion in op.fusions):
                members = dissolve(ctx.rewriter, op)
                for member in members:
                    _feed(member, copies, ctx.rewriter)
                group(ctx.rewriter, members)
        else:
            _feed(op, copies, ctx.rewriter)


def _mismatches(op: Op) -> dict[int, Layout]:
    """The layouts that it needs and is not given, by operand."""
    needed: list[Layout | None] = []
    if isinstance(op, plan.Fusion):
        needed = [argument.tensor_type.layout for argument in op.arguments]
    elif is_view(op) and op.tensor_type.layout is not None:
        needed = [unviewed(op, op.tensor_type.layout)]
    given = [outside(value) for value in op.operands[: len(needed)]]
    return {
        number: layout
        for number, (value, layout) in enumerate(zip(given, needed, strict=True))
        if layout is not None and layout != value.tensor_type.layout and not is_packed_anew(value, layout)
    }


def is_packed_anew(value: Op, layout: Layout) -> bool:
    """A pinned input or constant is packed a second time if the machine could not make that layout."""
    source = value
    while is_view(source):
        source = source.operands[0]
    return is_host_packed(value) or (is_host_source(source) and not has_every_element(layout, value.shape))


def _feed(op: Op, copies: dict[tuple[Op, Layout], Op], rewriter: Rewriter) -> None:
    for number, layout in _mismatches(op).items():
        value = op.operands[number]
        if (value, layout) not in copies:
            copies[value, layout] = _copy(value, layout, op, rewriter)
        if isinstance(op, Region):
            rewriter.update(op, inputs=(*op.inputs[:number], copies[value, layout], *op.inputs[number + 1 :]))
        else:
            rewriter.replace_operand(op, value, copies[value, layout])


def _copy(value: Op, layout: Layout, reader: Op, rewriter: Rewriter) -> plan.Fusion:
    source = value.tensor_type.layout
    if source is None or not has_offsets(source, value.shape) or not has_every_element(layout, value.shape):
        given = source.key if source else "none"
        raise refuse(
            reader,
            "unsupported",
            f"it needs {value!r} in the layout {layout.key}, and the machine cannot copy that from {given}",
        )
    copy = rewriter.insert(relayout_of(value, layout), after=value)
    if not value.origin or part_of(value.origin) != part_of(reader.origin):
        # What only the backward pass or the update needs does not count as the forward pass's.
        rewriter.update(copy, origin=reader.origin)
    record_choice(rewriter, copy, relayout_candidate(value, source, layout))
    return copy
