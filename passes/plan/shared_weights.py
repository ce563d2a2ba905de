"""Lets a second program use the weights and the states that a first has in memory."""

from collections.abc import Callable, Hashable

from kohaku_ir.dialects import choreo, plan, tensor
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.matrices import Entry
from kohaku_ir.layouts.views import innermost
from kohaku_ir.machine import Machine
from kohaku_ir.manager.context import Context
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_view
from kohaku_ir.passes.analysis.layouts import viewed
from kohaku_ir.passes.lowering.gemm.mappings import without_crossings
from kohaku_ir.passes.lowering.gemm.ranking import ranked, tile_sizes
from kohaku_ir.passes.lowering.gemm.schedule import GemmSchedule, free_mappings


def reading_weights_like(first: Module) -> Callable[[Module, Context], None]:
    """A pass that pins each state's layout in `first`, and schedules under which weights have theirs."""
    constants = (op for op in first.walk(choreo.Tensor) if op.role == "constant" and op.words)
    layouts = {op.data: op.layout for op in constants if op.layout.dtype == "mxfp7"}
    states = {op.key: op.type for op in first.walk(choreo.Tensor) if op.role == "state"}

    def share_weights(module: Module, ctx: Context) -> None:
        for state in module.walk(tensor.State):
            ctx.rewriter.update(state, type=states.get(state.key, state.type))
        schedules: dict[Hashable, GemmSchedule | None] = {}
        for fusion in module.walk(plan.Fusion):
            is_open = fusion.kind == "gemm" and fusion.schedule is None
            layout = _layout_of(fusion.inputs[1], layouts) if is_open else None
            if layout is not None:
                key = fusion.signature(planned=False), layout
                if key not in schedules:
                    schedules[key] = _fastest_with(layout, fusion, ctx.machine)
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


def _fastest_with(layout: Layout, fusion: plan.Fusion, machine: Machine) -> GemmSchedule | None:
    entries = innermost(layout)
    if not isinstance(entries, Entry):
        return None
    suitable = []
    for mapping in without_crossings(free_mappings(fusion)):
        heights = mapping.row_tiles or tile_sizes(mapping.rows, len(machine.clusters))
        options = ranked(mapping, machine, [(height, entries.groups) for height in heights])
        suitable += [each for each in options if each.tiling.places.argument_layouts[1] == layout]
    return GemmSchedule.of(min(suitable, key=lambda each: each.cycles).tiling) if suitable else None
