"""Lowers a plan to calls of sections."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from kohaku_ir.dialects import choreo, host, plan, tensor
from kohaku_ir.dialects.choreo.builder import SectionBuilder
from kohaku_ir.dialects.choreo.memory import Assign as HostAssign
from kohaku_ir.dialects.choreo.memory import State as HostState
from kohaku_ir.dialects.encodings import state_name
from kohaku_ir.dialects.fusion_note import FusionNote, note_of
from kohaku_ir.dialects.plan.editing import outside
from kohaku_ir.dialects.tensor.contraction import Contraction
from kohaku_ir.dialects.tensor.state import Assign, State, is_kept_by_machine, is_written_by_machine
from kohaku_ir.ir.data import Data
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
from kohaku_ir.passes.lowering.copy import relayout_candidate, relayout_of
from kohaku_ir.passes.lowering.gemm.bodies import sum_of
from kohaku_ir.passes.lowering.halos import halo_moves, halo_section
from kohaku_ir.passes.lowering.interface import LookedUp, Scratch, Source, Stage, Table, chosen
from kohaku_ir.passes.lowering.kinds import KINDS
from kohaku_ir.passes.lowering.states import home_of, is_assigned_in_place, is_update, updates_in_place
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


def stages_of(region: plan.Fusion | plan.Group, machine: Machine) -> list[Stage]:
    if isinstance(region, plan.Fusion):
        return list(KINDS[region.kind].stages(region, chosen(region), machine))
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
    section = SectionBuilder()
    reads = emit_pair(section, pair, machine, stream.route)
    return [Stage(section.finish(), [*reads, consumer.root])]


def _copying(section: choreo.Section, tensors: tuple[choreo.Tensor, ...], what: str) -> choreo.Call:
    return choreo.Call(section, tensors, macs=0, fusions=((FusionNote("copy", (what,)),),))


class _Index(NamedTuple):
    """A `LookedUp`, with its argument as a place in the region."""

    place: int
    table: Data


_Pick = int | choreo.Tensor | Scratch | _Index
"""A parameter's source, in a form that suits every equal region: an op is its place in the region."""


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
        self.stages: dict[Hashable, list[tuple[Stage, list[_Pick]]]] = {}
        self.copies: dict[Hashable, choreo.Section] = {}
        self.indices: dict[tuple[Op, Data], choreo.Tensor] = {}
        self.in_place = updates_in_place(module)
        self.commits = {
            op.state: op
            for op in module.walk(Assign)
            if is_kept_by_machine(op) and not is_assigned_in_place(op, self.in_place)
        }
        self.tables: dict[Hashable, choreo.Tensor] = {}
        self.halos: dict[Hashable, choreo.Section] = {}

    def run(self, old: list[Op]) -> list[tuple[Op, Op]]:
        for op in old:
            if isinstance(op, State):
                self._state(op)
            elif isinstance(op, Assign):
                if not is_kept_by_machine(op):
                    self._add(HostAssign(op.key, self._on_host(op.value, op)), op)
            elif isinstance(op, tensor.Input):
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
        self._commit()
        return self.ops

    def _add(self, op: Op, source: Op) -> Op:
        self.ops.append((op, source))
        return op

    def _state(self, op: State) -> None:
        if op.encoding != "plain" and op.part == "whole":
            raise refuse(op, "unsupported", f"its encoding is {op.encoding!r}", "run encode-states first")
        fields: dict[str, Any] = {"data": op.data, "aliases": op.aliases, "encoding": op.encoding}
        if is_written_by_machine(op):
            fields |= {"key": state_name(op.key, op.part), "part": "low" if op.part == "low" else "high"}
            self.tensors[op] = choreo.Tensor("state", type=op.type, **fields)
            self._add(self.tensors[op], op)
        else:
            plain = op.tensor_type.with_layout(None)
            self.on_host[op] = self._add(HostState(op.key, part=op.part, type=plain, **fields), op)

    def _on_host(self, value: Op, user: Op) -> Op:
        if isinstance(value, tensor.Constant):
            return self._add(value.copy(), user)
        if value not in self.on_host:
            message = "a state of integers or truth values must follow from such inputs and states alone"
            raise refuse(user, "unsupported", message, "keep it in float32")
        return self.on_host[value]

    def _commit(self) -> None:
        """Copy each next value into its state, after all that reads the state."""
        sources = []
        for state, op in self.commits.items():
            layout = op.value.tensor_type.layout or self.tensors[state].layout
            sources.append((self._lasting(op.value, layout, op), layout))
        for (state, op), (source, layout) in zip(self.commits.items(), sources, strict=True):
            self._copy(source, layout, self.tensors[state], op)

    def _lasting(self, value: Op, layout: Layout, user: Op) -> choreo.Tensor:
        """Where the value is, or a copy of it if a state's next value will take that memory."""
        stored = self._tensor(value, layout, user)
        if home_of(value, self.in_place) not in self.commits:
            return stored
        copy = choreo.Tensor(type=stored.type)
        self._add(copy, user)
        self._copy(stored, stored.layout, copy, user)
        return copy

    def _copy(self, source: choreo.Tensor, layout: Layout, target: choreo.Tensor, user: Op) -> None:
        """The source holds an array of the target's shape in that layout."""
        key = layout, target.type
        if not target.words:
            return
        if key not in self.copies:
            value = tensor.Input("", type=target.type)
            candidate = relayout_candidate(value, layout, target.layout)
            (stage,) = KINDS["copy"].stages(relayout_of(value, target.layout), candidate, self.machine)
            self.copies[key] = stage.section
            self._add(stage.section, user)
        self._add(_copying(self.copies[key], (source, target), "state"), user)
        self._write_halos(target, user)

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
        if op.value.tensor_type.dtype not in ("float32", "bool"):
            message = f"{op.key!r} is an integer, which the machine cannot hold"
            raise refuse(op, "unsupported", message, "run lower-integers first")
        value = op.value.value if isinstance(op.value, host.Unscale) else op.value
        layout = value.tensor_type.layout or Flat()
        stored, kind = self._lasting(value, layout, op), op.tensor_type.with_layout(op.stored_in(layout))
        self._add(choreo.Output(op.key, stored, value is not op.value, type=kind), op)

    def _call(self, region: plan.Fusion | plan.Group) -> None:
        results, inside = [choreo.Tensor(type=value.type) for value in region.results], region.nested()
        fusions = [op for op in inside if isinstance(op, plan.Fusion)]
        require_room(region, sum(each.layout.nbytes(each.shape) for each in results), self.machine)
        for op in inside:
            warn_of_clamping(op, op in self.maskable)
        if region in self.in_place:
            results = [self.tensors[region.inputs[0]]]
        written: dict[Op | Scratch, choreo.Tensor] = dict(zip(fusions[-1].yielded, results, strict=True))

        def bound(pick: _Pick) -> choreo.Tensor:
            if isinstance(pick, choreo.Tensor):
                return pick
            if isinstance(pick, _Index):
                return self._index(outside(inside[pick.place]), pick.table, region)
            if isinstance(pick, Scratch):
                if pick not in written:
                    written[pick] = choreo.Tensor(type=pick.type)
                    self._add(written[pick], region)
                return written[pick]
            op = inside[pick]
            return written[op] if op in written else self._tensor(outside(op), op.tensor_type.layout, region)

        calls = [(stage, tuple(map(bound, picks))) for stage, picks in self._stages(region)]
        self.tensors.update(zip(region.results, results, strict=True))
        if region not in self.in_place:
            for result in results:
                self._add(result, fusions[-1])
            if is_update(region):
                layout = results[0].layout
                self._copy(self._tensor(region.inputs[0], layout, region), layout, results[0], region)
        sums = [sum_of(fusion) for fusion in fusions if fusion.kind == "gemm"]
        macs = sum(
            op.macs for each in sums for op in (each.main, *each.addends) if isinstance(op, Contraction)
        )
        notes = tuple(map(note_of, fusions))
        for stage, tensors in calls:
            self._add(choreo.Call(stage.section, tensors, macs=macs + stage.macs, fusions=(notes,)), region)
        if not KINDS[fusions[-1].kind].writes_copies(chosen(fusions[-1])):
            self._write_halos(results[0], region)

    def _stages(self, region: plan.Fusion | plan.Group) -> list[tuple[Stage, list[_Pick]]]:
        key, inside = region.signature(planned=True), region.nested()

        def pick(source: Source) -> _Pick:
            if isinstance(source, Table):
                return self._table(source, region)
            if isinstance(source, LookedUp):
                return _Index(inside.index(source.argument), Data(source.table))
            return source if isinstance(source, Scratch) else inside.index(source)

        if key not in self.stages:
            self.stages[key] = []
            for stage in stages_of(region, self.machine):
                self.stages[key].append((stage, list(map(pick, stage.sources))))
                self._add(stage.section, region)
        return self.stages[key]

    def _index(self, value: Op, table: Data, user: Op) -> choreo.Tensor:
        while is_view(value):
            value = value.operands[0]
        if (value, table) not in self.indices:
            entries = self._add(tensor.Constant(table), user)
            entry = self._add(tensor.Gather(entries, self._on_host(value, user)), user)
            self.indices[value, table] = choreo.Tensor("input", entry, type=entry.type)
            self._add(self.indices[value, table], user)
        return self.indices[value, table]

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
            self._add(_copying(self.halos[key], (result,), "halos"), source)
