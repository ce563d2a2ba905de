"""Makes whatever a user's pass has pinned into constraints that the search can meet."""

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.plan.editing import dissolve
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.machine import Machine
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_host_packed, is_read_by_host, is_view
from kohaku_ir.passes.analysis.layouts import as_stored, has_every_element, is_regular, is_writable, unviewed
from kohaku_ir.passes.lowering.copy import relayout_of
from kohaku_ir.passes.lowering.interface import Setting
from kohaku_ir.passes.lowering.kinds import KINDS
from kohaku_ir.passes.lowering.vector.bodies import is_relayout
from kohaku_ir.passes.lowering.vector.results import can_also_write
from kohaku_ir.passes.plan.recording import set_layout


def loosen_groups(module: Module, rewriter: Rewriter) -> None:
    """Take groups apart. Their fusions keep their schedules, so the search can find the streams again."""
    for group in [op for op in module.body if isinstance(op, plan.Group)]:
        for stream in [op for op in dissolve(rewriter, group) if isinstance(op, plan.Stream)]:
            producer, (consumer,) = stream.value, stream.users
            assert isinstance(consumer, plan.Fusion)
            rewriter.replace(stream, producer)
            for op in (producer, *producer.arguments, *consumer.arguments):
                set_layout(rewriter, op, None)


def isolate_pins(module: Module, rewriter: Rewriter, machine: Machine) -> None:
    """Put a copy before a pinned layout that its op cannot write, and after one that others cannot read."""
    for op in list(module.body):
        layout = op.type.layout if op.type else None
        maker = op.of if isinstance(op, plan.Result) else op
        if layout is None or (isinstance(maker, plan.Fusion) and maker.is_planned):
            continue
        if not _can_write(op, layout, machine):
            if not has_every_element(layout, op.shape):
                raise refuse(
                    op,
                    "unsupported",
                    f"the machine cannot write the layout {layout.key}; only the host packs it",
                )
            set_layout(rewriter, op, None)
            op = rewriter.replace(op, relayout_of(op, layout))
        readers = [user for user in op.users if _needs_regular_operands(user)]
        if readers and not is_regular(*as_stored(layout, op.shape)):
            copy = rewriter.insert(relayout_of(op, None), after=op)
            for reader in readers:
                rewriter.replace_operand(reader, op, copy)


def _can_write(op: Op, layout: Layout, machine: Machine) -> bool:
    if isinstance(op, plan.Result) and isinstance(op.of, plan.Fusion):
        if op.index:
            return can_also_write(op.of, layout)
        op = op.of
    if isinstance(op, plan.Fusion):
        setting = Setting(((),) * len(op.inputs), (), op.schedule, layout)
        return bool(KINDS[op.kind].candidates(op, setting, machine))
    if is_view(op):
        value, needed = op.operands[0], unviewed(op, layout)
        return is_host_packed(value) or value.tensor_type.layout == needed or is_writable(needed, value.shape)
    return True


def _needs_regular_operands(op: Op) -> bool:
    if isinstance(op, plan.Fusion):
        return not op.is_planned and not is_relayout(op) and op.kind != "gemm"
    return is_view(op) and op.tensor_type.layout is None and not is_read_by_host(op)
