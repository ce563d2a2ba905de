"""Lowers laid-out values to calls of sections."""

import math
from collections.abc import Hashable

from kohaku_ir.dialects import choreo, phase, tensor
from kohaku_ir.dialects.relayout import Relayout
from kohaku_ir.dialects.tensor.known import index_values
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Need, register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.linearity import scaled_values
from kohaku_ir.passes.analysis.masking import maskable_values, warn_of_clamping
from kohaku_ir.passes.choreo.plan_memory import require_room
from kohaku_ir.passes.lowering.gemm.schedule import Scheduled
from kohaku_ir.passes.lowering.sections import contraction_in, is_direct, section_of, signature
from kohaku_ir.passes.lowering.vector.ops import is_inline, layout_of
from kohaku_ir.passes.plan.arrangements import VIEWS, host_packed_values, unviewed
from kohaku_ir.runtime.packing import is_masked

LAYOUTS = Need(
    "a layout for every value",
    lambda op: not isinstance(op, tensor.Input | tensor.TensorOp) or op.tensor_type.layout is not None,
    "assign-layouts",
)


@register_pass("choreograph", needs=[LAYOUTS])
def choreograph(module: Module, ctx: Context) -> None:
    """Replace tensor ops by tensors in global memory and a call for each job. Equal jobs share a section."""
    old = list(module.body)
    if any(isinstance(op, tensor.Output) for op in old):
        new = _Lowering(module, ctx).run(old)
        for op in reversed(old):
            ctx.rewriter.erase(op)
        for op, source in new:
            # Reports and warnings go by a call's origin, so it always has one.
            origin = source.origin or source.name * isinstance(op, choreo.Call)
            ctx.rewriter.update(ctx.rewriter.insert(op), origin=origin, location=source.location)


class _Lowering:
    def __init__(self, module: Module, ctx: Context) -> None:
        self.machine = ctx.machine
        self.host_packed, self.indices, self.scaled = (
            host_packed_values(module),
            index_values(module.body),
            scaled_values(module),
        )
        self.maskable = maskable_values(module)
        self.ops: list[tuple[Op, Op]] = []
        """Each new op, with the old one that it comes from."""
        self.on_host: dict[Op, Op] = {}
        self.tensors: dict[Op, choreo.Tensor] = {}
        self.packed: dict[tuple[Op, Layout | None], choreo.Tensor] = {}
        self.sections: dict[Hashable, tuple[choreo.Section, list[int]]] = {}

    def run(self, old: list[Op]) -> list[tuple[Op, Op]]:
        for op in old:
            if op not in self.host_packed:
                warn_of_clamping(op, op in self.maskable)
            if isinstance(op, tensor.Input):
                plain = op.tensor_type.with_layout(None)
                self.on_host[op] = self._add(choreo.Input(op.key, op in self.scaled, type=plain), op)
            elif op in self.indices and not isinstance(op, Relayout):
                self._keep_on_host(op)
            elif isinstance(op, tensor.Output):
                self._output(op)
            elif op in self.host_packed or is_inline(op) or is_direct(op):
                continue
            elif isinstance(op, VIEWS):
                self.tensors[op] = self.tensors[op.value]
            else:
                self._call(op)
        return self.ops

    def _add(self, op: Op, source: Op) -> Op:
        self.ops.append((op, source))
        return op

    def _keep_on_host(self, op: Op) -> None:
        operands = {}
        for value in op.operands:
            root = value
            while isinstance(root, Relayout):
                root = root.value
            if root not in self.on_host:
                self.on_host[root] = self._add(root.copy(), root)
            operands[value] = self.on_host[root]
        self.on_host[op] = self._add(op.copy(operands), op)

    def _tensor(self, value: Op, user: Op, as_index: bool = False) -> choreo.Tensor:
        if value not in self.host_packed:
            return self.tensors[value]
        layout = None if as_index else layout_of(value)
        while isinstance(value, (Relayout, *VIEWS)) and value not in self.on_host:
            layout = unviewed(value, layout) if layout and isinstance(value, VIEWS) else layout
            value = value.value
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
            raise refuse(
                op,
                "unsupported",
                f"{op.key!r} is an integer, which the machine cannot hold",
                "cast it to float32",
            )
        kind = op.tensor_type.with_layout(_plain(layout_of(op.value)))
        self._add(choreo.Output(op.key, self._tensor(op.value, op), op in self.scaled, type=kind), op)

    def _call(self, op: Op) -> None:
        result = choreo.Tensor(type=op.tensor_type.with_layout(_plain(layout_of(op))))
        require_room(op, result.layout.nbytes(op.shape), self.machine)
        key, stored = signature(op)
        contraction = contraction_in(op)
        source = contraction or op
        if key not in self.sections:
            section, values = section_of(op, self.machine)
            self.sections[key] = section, [stored.index(value) for value in values[:-1]]
            self._add(section, source)
        section, picks = self.sections[key]
        params = section.params
        tensors = [
            self._tensor(stored[pick], source, p.dtype == "index")
            for pick, p in zip(picks, params, strict=False)
        ]
        self.tensors[op] = result
        self._add(result, op)
        self._add(choreo.Call(section, (*tensors, result), macs=_useful_macs(contraction)), source)


def _plain(layout: Layout) -> Layout:
    return layout.inner if isinstance(layout, Scheduled) else layout


def _useful_macs(op: Op | None) -> int:
    if isinstance(op, tensor.Matmul):
        return op.tensor_type.size * op.a.shape[-1]
    if isinstance(op, tensor.Conv2d):
        return op.tensor_type.size * math.prod(op.w.shape[1:])
    jobs = op.jobs if isinstance(op, phase.Interleave) else [op] if isinstance(op, phase.Job) else []
    return sum(
        job.tensor_type.size * job.w.shape[0] // job.groups * len(job.y.taps) * len(job.x.taps)
        for job in jobs
    )
