"""Lets a second program read the weights that a first has put in memory."""

from collections.abc import Callable

from kohaku_ir.dialects import choreo, plan, tensor
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_view
from kohaku_ir.passes.analysis.layouts import viewed
from kohaku_ir.passes.lowering.gemm.kind import Gemm


def reading_weights_like(first: Module) -> Callable[[Module, Context], None]:
    """A pass that gives each gemm a schedule under which its weights have their layout in `first`."""
    layouts = {
        op.data: op.layout
        for op in first.walk(choreo.Tensor)
        if op.role == "constant" and op.words and op.layout.dtype == "mxfp7"
    }

    def share_weights(module: Module, ctx: Context) -> None:
        schedules: dict[object, plan.Schedule | None] = {}
        for fusion in module.walk(plan.Fusion):
            if fusion.kind != "gemm" or fusion.schedule is not None:
                continue
            wanted = tuple(_layout_of(value, layouts) for value in fusion.inputs[:2])
            key = fusion.signature(planned=False), wanted
            if key not in schedules and any(wanted):

                def suits(candidate: Candidate, wanted: tuple[Layout | None, ...] = wanted) -> bool:
                    return all(
                        each in (None, own)
                        for each, own in zip(wanted, candidate.operand_layouts, strict=False)
                    )

                found = Gemm().candidates_by_tile(fusion, ctx.machine, suits)
                schedules[key] = found[0].schedule if found else None
            if schedules.get(key) is not None:
                ctx.rewriter.update(fusion, schedule=schedules[key])

    return share_weights


def _layout_of(value: Op, layouts: dict[Data | None, Layout]) -> Layout | None:
    views = []
    while is_view(value):
        views.append(value)
        value = value.operands[0]
    layout = layouts.get(value.data) if isinstance(value, tensor.Constant) else None
    for view in reversed(views):
        layout = layout and viewed(view, layout)
    return layout
