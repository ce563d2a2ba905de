"""Lowers a plan to calls of sections."""

from collections.abc import Hashable, Sequence

from kohaku_ir.dialects import choreo, host, plan, tensor
from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.dialects.plan.editing import outside
from kohaku_ir.dialects.tensor.contraction import Contraction
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts import Flat
from kohaku_ir.machine import Machine
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_host_source, is_view
from kohaku_ir.passes.analysis.layouts import unviewed
from kohaku_ir.passes.analysis.masking import maskable_values, warn_of_clamping
from kohaku_ir.passes.choreo.plan_memory import require_room
from kohaku_ir.passes.lowering.gemm.bodies import sum_of
from kohaku_ir.passes.lowering.halos import halo_moves, halo_section
from kohaku_ir.passes.lowering.interface import Source, Table, chosen
from kohaku_ir.passes.lowering.kinds import KINDS
from kohaku_ir.passes.lowering.streams import Pair, emit_pair
from kohaku_ir.passes.plan.assign_layouts import AssignLayouts
from kohaku_ir.passes.plan.insert_relayouts import LAYOUTS, insert_relayouts
from kohaku_ir.passes.plan.scale_seeds import scale_seeds
from kohaku_ir.runtime.packing import is_masked


@register_pass("choreograph", needs=[LAYOUTS])
def choreograph(module: Module, ctx: Context) -> None:
    """Replace a plan by tensors in memory and a call for each fusion or group. Equal ones share a section."""
    if not any(isinstance(op, tensor.Output) for op in module.body):
        return
    # Older pipelines do not name every pass of the plan. After the default pipeline these change nothing.
    for step in (AssignLayouts().run, insert_relayouts, scale_seeds):
        step(module, ctx)
    old = list(module.body)
    new = _Lowering(module, ctx).run(old)
    for op in reversed(old):
        ctx.rewriter.erase(op)
    for op, source in new:
        # Reports and warnings go by a call's origin, so it always has one.
        origin = source.origin or (leading_op(source).name if isinstance(op, choreo.Call) else "")
        ctx.rewriter.update(ctx.rewriter.insert(op), origin=origin, location=source.location)


def leading_op(op: Op) -> Op:
    """The tensor op that a fusion or group is named after."""
    first = op.fusions[0] if isinstance(op, plan.Group) else op
    if not isinstance(first, plan.Fusion):
        return first
    return sum_of(first).main if first.kind == "gemm" else first.root


def section_of(region: plan.Fusion | plan.Group, machine: Machine) -> tuple[choreo.Section, Sequence[Source]]:
    """The section, and what its parameters stand for. The last parameter is the first result."""
    section = SectionBuilder()
    if isinstance(region, plan.Fusion):
        reads = KINDS[region.kind].emit(section, region, chosen(region), machine)
        return section.finish(), reads
    streams = [op for op in region.ops if isinstance(op, plan.Stream)]
    fusions = region.fusions
    if len(streams) != 1 or fusions[1:] != streams[0].users or list(region.yielded) != fusions[-1].results:
        raise refuse(
            region, "unsupported", "a group must be two fusions and one stream, and give the second's result"
        )
    (stream,), (producer, consumer) = streams, fusions
    operand = consumer.inputs.index(stream)
    if producer.kind != "gemm" or not KINDS[consumer.kind].can_receive(consumer, operand):
        raise refuse(
            stream,
            "unsupported",
            "a stream leads from a gemm to elementwise ops, a pool or a reduction within its tiles",
        )
    if consumer.arguments[operand].type != producer.type:
        raise refuse(
            consumer, "unsupported", "it must read its stream in the layout of the fusion that feeds it"
        )
    pair = Pair(producer, chosen(producer), consumer, chosen(consumer), operand, stream.depth)
    reads = emit_pair(section, pair, machine, stream.route)
    return section.finish(), reads


class _Lowering:
    def __init__(self, module: Module, ctx: Context) -> None:
        self.machine = ctx.machine
        self.maskable = ctx.analysis(maskable_values)
        self.seeds = {seed for op in module.body if isinstance(op, host.Unscale) for seed in op.seeds}
        self.ops: list[tuple[Op, Op]] = []
        """Each new op, with the old one that it comes from."""
        self.on_host: dict[Op, Op] = {}
        self.tensors: dict[Op, choreo.Tensor] = {}
        self.packed: dict[tuple[Op, Layout | None], choreo.Tensor] = {}
        self.sections: dict[Hashable, tuple[choreo.Section, list[int | choreo.Tensor]]] = {}
        """With each parameter's argument, as its place in the region, or else its constant."""
        self.tables: dict[Hashable, choreo.Tensor] = {}
        self.halos: dict[Hashable, choreo.Section] = {}

    def run(self, old: list[Op]) -> list[tuple[Op, Op]]:
        for op in old:
            if isinstance(op, tensor.Input):
                plain = op.tensor_type.with_layout(None)
                self.on_host[op] = self._add(choreo.Input(op.key, op in self.seeds, type=plain), op)
            elif is_host_source(op) and not isinstance(op, tensor.Constant):
                unpinned = op.type and op.type.with_layout(None)
                self.on_host[op] = self._add(
                    op.copy({v: self.on_host[v] for v in op.operands}, type=unpinned), op
                )
            elif isinstance(op, tensor.Output):
                self._output(op)
            elif isinstance(op, plan.Fusion | plan.Group):
                self._call(op)
            elif not isinstance(op, tensor.Constant | host.Unscale | plan.Result) and not is_view(op):
                raise refuse(op, "unsupported", "the machine has no program for this op")
        return self.ops

    def _add(self, op: Op, source: Op) -> Op:
        self.ops.append((op, source))
        return op

    def _tensor(self, value: Op, layout: Layout | None, user: Op) -> choreo.Tensor:
        """Where a value is in that layout. Without one, it is indices that stay on the host."""
        while is_view(value):
            value, layout = value.operands[0], layout and unviewed(value, layout)
        if value in self.tensors:
            return self.tensors[value]
        if (value, layout) not in self.packed:
            kind, masks = value.tensor_type.with_layout(layout), self._may_mask(value)
            made = (
                choreo.Tensor("constant", data=value.data, masks=masks, type=kind)
                if isinstance(value, tensor.Constant)
                else choreo.Tensor("input", self.on_host[value], masks=masks, type=kind)
            )
            self.packed[value, layout] = made
            self._add(made, user)
        return self.packed[value, layout]

    def _may_mask(self, value: Op) -> bool:
        if value not in self.maskable or value.tensor_type.dtype != "float32":
            return False
        return not isinstance(value, tensor.Constant) or bool(is_masked(value.data.array).any())

    def _output(self, op: tensor.Output) -> None:
        if op.tensor_type.dtype not in ("float32", "bool"):
            message = f"{op.key!r} is an integer, which the machine cannot hold"
            raise refuse(op, "unsupported", message, "cast it to float32")
        value = op.value.value if isinstance(op.value, host.Unscale) else op.value
        layout = value.tensor_type.layout or Flat()
        stored, kind = self._tensor(value, layout, op), op.tensor_type.with_layout(layout)
        self._add(choreo.Output(op.key, stored, value is not op.value, type=kind), op)

    def _call(self, region: plan.Fusion | plan.Group) -> None:
        results, inside = [choreo.Tensor(type=value.type) for value in region.results], region.nested()
        fusions = [op for op in inside if isinstance(op, plan.Fusion)]
        require_room(region, sum(each.layout.nbytes(each.shape) for each in results), self.machine)
        for op in inside:
            warn_of_clamping(op, op in self.maskable)
        key = region.signature(planned=True)
        if key not in self.sections:
            section, reads = section_of(region, self.machine)
            picks = [
                self._table(each, region) if isinstance(each, Table) else inside.index(each) for each in reads
            ]
            self.sections[key] = section, picks
            self._add(section, region)
        section, picks = self.sections[key]
        written = dict(zip(fusions[-1].yielded, results, strict=True))

        def bound(op: Op) -> choreo.Tensor:
            return written[op] if op in written else self._tensor(outside(op), op.tensor_type.layout, region)

        tensors = [bound(inside[pick]) if isinstance(pick, int) else pick for pick in picks]
        self.tensors.update(zip(region.results, results, strict=True))
        for result in results:
            self._add(result, fusions[-1])
        sums = [sum_of(fusion) for fusion in fusions if fusion.kind == "gemm"]
        macs = sum(
            op.macs for each in sums for op in (each.main, *each.addends) if isinstance(op, Contraction)
        )
        self._add(choreo.Call(section, (*tensors, results[0]), macs=macs), region)
        if not KINDS[fusions[-1].kind].writes_copies(chosen(fusions[-1])):
            self._write_halos(results[0], region)

    def _table(self, table: Table, user: Op) -> choreo.Tensor:
        key = table.layout, table.array.shape, table.array.tobytes()
        if key not in self.tables:
            constant = tensor.constant(table.array)
            self.tables[key] = choreo.Tensor(
                "constant", data=constant.data, type=constant.tensor_type.with_layout(table.layout)
            )
            self._add(self.tables[key], user)
        return self.tables[key]

    def _write_halos(self, result: choreo.Tensor, source: Op) -> None:
        key = result.layout, result.shape
        if halo_moves(*key):
            if key not in self.halos:
                self.halos[key] = halo_section(*key, self.machine)
                self._add(self.halos[key], source)
            self._add(choreo.Call(self.halos[key], (result,), macs=0), source)
