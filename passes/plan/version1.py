"""Reads modules that were laid out in version 1 of the text, which kept fusions and schedules in layouts."""

from typing import ClassVar

import attrs

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.dialects.plan.regions import Region
from kohaku_ir.dialects.relayout import Relayout
from kohaku_ir.formula.functions import FUNCTIONS
from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.records import record
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.ir.verifier import check_form
from kohaku_ir.layouts.matrices import Lanes
from kohaku_ir.layouts.views import Reshaped
from kohaku_ir.machine import resolve_machine
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.module import Module, register_upgrade
from kohaku_ir.passes.analysis.host_values import derived_from_integers, is_view
from kohaku_ir.passes.analysis.layouts import lane_axes
from kohaku_ir.passes.lowering.gemm.partitions import ClusterPartition, Worker
from kohaku_ir.passes.lowering.gemm.schedule import GemmSchedule, tiling_of
from kohaku_ir.passes.lowering.gemm.streaming import streamed_tile
from kohaku_ir.passes.lowering.gemm.tiling import BLOCK_DEPTH, GROUP_ROWS, Resident
from kohaku_ir.passes.lowering.interface import chosen
from kohaku_ir.passes.lowering.vector.bodies import anchor_op, feeding
from kohaku_ir.passes.lowering.vector.schedule import CopySchedule, VectorSchedule
from kohaku_ir.passes.plan.assign_layouts import AssignLayouts
from kohaku_ir.passes.plan.recording import join_by_stream, record_choice, set_layout
from kohaku_ir.support.errors import KohakuError


@record
class _Worker:
    stored_name: ClassVar[str] = "Worker"

    cluster: int
    part: tuple[int, int, int]
    a_from: int
    b_from: int


@record
class _Schedule:
    stored_name: ClassVar[str] = "Schedule"

    form: str
    gm: int
    gn: int
    nk: int
    reach: int
    resident: Resident
    workers: tuple[_Worker, ...]
    direct: bool = False


@record
class _Inline(Layout):
    """The value is computed inside the fusion of its user."""

    stored_name: ClassVar[str] = "Inline"

    def elements(self, shape: Shape) -> int:
        return 0


@record
class _Scheduled(Layout):
    """A contraction's layout, its schedule, and the layouts of its operands."""

    stored_name: ClassVar[str] = "Scheduled"

    inner: Layout
    schedule: _Schedule
    a: Layout
    b: Layout

    def elements(self, shape: Shape) -> int:
        return self.inner.elements(shape)


@register_upgrade
def upgrade(module: Module) -> None:
    """Version 1 gave a layout to every value, even to an input. Now only stored values have one."""
    values: list[Op] = [op for op in module.body if isinstance(op, tensor.TensorOp | tensor.Input)]
    if not any(isinstance(op, tensor.Output) for op in module.body) or any(
        isinstance(op, Region) for op in values
    ):
        return
    if not all(op.type and op.type.layout for op in values):
        if any(isinstance(op.tensor_type.layout, _Inline | _Scheduled) for op in values):
            raise KohakuError(
                "Scheduled and Inline belong in a module of version 1 in which every value has a layout"
            )
        return
    check_form(module)
    rewriter = Rewriter(module)
    values = [_with_long_fit(rewriter, op) for op in values]
    derived = derived_from_integers(module)
    packed: dict[Op, None] = {}
    for op in values:
        is_repacked = (is_view(op) or isinstance(op, Relayout)) and op.operands[0] in packed
        if op in derived or is_repacked or isinstance(op, tensor.Input | tensor.Constant):
            packed[op] = None
    members: dict[Op, list[Op]] = {}
    senders = []
    for op in [op for op in values if op not in packed and not is_view(op)]:
        members[op] = [*(each for value in dict.fromkeys(op.operands) for each in members.pop(value, ())), op]
        if not isinstance(op.tensor_type.layout, _Inline):
            old = op.tensor_type.layout
            fusion = _fusion(rewriter, members.pop(op))
            if isinstance(old, _Scheduled) and old.schedule.direct:
                senders.append(fusion)
    for op in packed:
        if isinstance(op, Relayout):
            rewriter.replace(op, op.value)
        else:
            set_layout(rewriter, op, None)
    for fusion in senders:
        join_by_stream(rewriter, fusion, streamed_tile(tiling_of(fusion, chosen(fusion), True), fusion.shape))
    # Version 1 let the host do any arithmetic on integer inputs. What is now the machine's needs a plan.
    AssignLayouts(effort=0).run(module, Context(module, resolve_machine("6+4")))


def _with_long_fit(rewriter: Rewriter, op: Op) -> Op:
    """The cores now have a shorter GELU. Spelled out, that of version 1 keeps its bits."""
    if not isinstance(op, tensor.Elementwise) or all(step.kind != "normal_cdf" for step in op.formula.steps):
        return op
    formula = op.formula.expanded(keep=FUNCTIONS.keys() - {"normal_cdf"})
    return rewriter.replace(op, tensor.Fused(tuple(op.operands), formula, type=op.type))


def _fusion(rewriter: Rewriter, ops: list[Op]) -> plan.Fusion:
    layout = ops[-1].tensor_type.layout
    assert layout is not None
    for op in ops:
        set_layout(rewriter, op, None)
    fusion = plan.fuse(rewriter, ops)
    if isinstance(layout, _Scheduled):
        record_choice(
            rewriter, fusion, Candidate(_gemm_schedule(layout.schedule), layout.inner, (layout.a, layout.b))
        )
        return fusion
    anchor = anchor_op(fusion)
    indices = anchor.indices if isinstance(anchor, tensor.Gather) else None
    operands = tuple(None if each is indices else each.given.tensor_type.layout for each in fusion.arguments)
    schedule = (CopySchedule if fusion.kind == "copy" else VectorSchedule)(_lanes(fusion, layout))
    record_choice(rewriter, fusion, Candidate(schedule, layout, operands))
    return fusion


def _gemm_schedule(old: _Schedule) -> GemmSchedule:
    if not old.workers:
        raise KohakuError("a Schedule needs workers")
    partition = ClusterPartition.of([Worker(*attrs.astuple(worker, recurse=False)) for worker in old.workers])
    sizes = GROUP_ROWS * old.gm, GROUP_ROWS * old.gn, BLOCK_DEPTH * old.nk, GROUP_ROWS * old.reach
    return GemmSchedule(old.form, *sizes, old.resident, partition)


def _lanes(fusion: plan.Fusion, layout: Layout) -> tuple[int | None, int | None]:
    """A reduction kept the lanes of its result, and filled the others as its operand does."""
    anchor = anchor_op(fusion)
    kept = layout.inner if isinstance(layout, Reshaped) else layout
    if not isinstance(anchor, tensor.Reduction) or not isinstance(kept, Lanes):
        return lane_axes(layout, fusion.shape)
    shape = anchor.value.shape
    read = [
        v.given for v in feeding(fusion, [anchor.value]) if isinstance(v, plan.Argument) and v.shape == shape
    ]
    first = read[0].tensor_type.layout if read else None
    high, low = (
        axis if axis in anchor.axes else None for axis in (lane_axes(first, shape) if first else (None, None))
    )
    return high if kept.high is None else kept.high, low if kept.low is None else kept.low
