"""Gives every value a byte order, and every contraction a schedule."""

import math
from collections.abc import Hashable

from kohaku_ir.dialects import phase, tensor
from kohaku_ir.dialects.relayout import Relayout
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts import Flat, LayoutError
from kohaku_ir.layouts.convolution import Planes
from kohaku_ir.layouts.matrices import Lanes
from kohaku_ir.layouts.views import Inline, reshaped
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Need, Pass, register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.choreo.plan_memory import require_room
from kohaku_ir.passes.lowering.gemm.mappings import mappings_of, planes_for
from kohaku_ir.passes.lowering.gemm.problems import CONTRACTIONS, Convolution, operands_of, problem_of
from kohaku_ir.passes.lowering.gemm.schedule import Scheduled
from kohaku_ir.passes.lowering.sections import signature
from kohaku_ir.passes.lowering.streams import takes_tiles
from kohaku_ir.passes.lowering.vector.ops import (
    POOL_GRADIENTS,
    anchor_op,
    is_inline,
    lane_axes,
    layout_of,
    vector_op_of,
)
from kohaku_ir.passes.plan.arrangements import (
    SPREAD,
    VIEWS,
    beside,
    busy_axes,
    compact,
    host_packed_values,
    is_regular,
    lanes_avoid,
    like,
    unviewed,
    viewed,
)
from kohaku_ir.passes.plan.autotune import Choice, best_direct_schedule, best_schedule

PHASES = Need(
    "convolution gradients as phases",
    lambda op: not isinstance(op, tensor.Conv2dInputGrad),
    "conv-grad-to-phases",
)
_INLINED = (tensor.Reduction, tensor.Pool, *POOL_GRADIENTS, tensor.Slice, tensor.Pad, tensor.Gather)
_SMALL_WINDOW = 16


@register_pass("assign-layouts", needs=[PHASES])
class AssignLayouts(Pass):
    """Search for each contraction's schedule, have producers write the orders that their consumers need,
    and add a `tensor.relayout` where that cannot be."""

    effort: int = 2
    """How many schedules are timed on the cycle model. With 0 the cost model alone decides."""
    direct: bool = True
    """Let clusters drain straight into vector cores where that is faster."""

    def run(self, module: Module, ctx: Context) -> None:
        values: list[Op] = [op for op in module.body if isinstance(op, tensor.TensorOp | tensor.Input)]
        if not any(op.tensor_type.layout for op in values):
            _Assignment(module, ctx, self).run(values)


class _Assignment:
    def __init__(self, module: Module, ctx: Context, options: AssignLayouts) -> None:
        self.module, self.rewriter, self.machine, self.options = module, ctx.rewriter, ctx.machine, options
        self.host_packed = host_packed_values(module)
        self.choices: dict[Op, Choice] = {}
        self.wanted: dict[Op, list[Layout]] = {}
        self.twins: dict[Hashable, Layout] = {}
        self.copies: dict[tuple[Op, Layout], Op] = {}
        self.undecided: dict[Op, tuple[Convolution, tuple[bool, bool], Planes | None, bool]] = {}
        """Products that may yet go straight to the cores. Until that is known they are searched lightly."""
        self.direct: dict[Hashable, Choice | None] = {}

    def run(self, values: list[Op]) -> None:
        self._require_room(values)
        computed = [op for op in values if op not in self.host_packed]
        self._mark_inline(computed)
        self._schedule([op for op in computed if isinstance(op, CONTRACTIONS) and not is_inline(op)])
        for op in computed:
            if op.tensor_type.dtype not in ("float32", "bool"):
                raise refuse(
                    op, "unsupported", "the machine cannot compute integers", "keep this value in float32"
                )
            if op in self.choices:
                self._set(op, _scheduled(self.choices[op]))
                if op in self.undecided and not isinstance(op.users[0], tensor.Elementwise | tensor.Pool):
                    self._settle(op, [op], may_be_direct=False)
            elif isinstance(op, VIEWS):
                self._lay_view(op)
            elif not is_inline(op):
                self._lay_map(op)
        for op in self.choices:
            self._settle(op, [op] if op in self.undecided else [], may_be_direct=False)
            self._feed(op)
        for output in self.module.walk(tensor.Output):
            if output.value in self.host_packed:
                self.rewriter.update(output, value=self._in_order(output.value, Flat()))
        for op in self.host_packed:
            if op.tensor_type.layout is None:
                self._set(op, Flat())

    def _require_room(self, values: list[Op]) -> None:
        """Refuse at once what cannot fit. An element takes a byte if pre-quantised, and two as an output."""
        lasting: dict[Op, int] = {}
        total = 0
        for op in values:
            require_room(op, op.tensor_type.size, self.machine)
            if op not in self.host_packed:
                sizes = {value: value.tensor_type.size for value in op.operands if value in self.host_packed}
                is_output = any(isinstance(user, tensor.Output) for user in op.users)
                if is_output and not isinstance(op, VIEWS):
                    sizes[op] = 2 * op.tensor_type.size
                total += sum(size for value, size in sizes.items() if value not in lasting)
                lasting |= sizes
                require_room(op, total, self.machine)

    def _set(self, op: Op, layout: Layout) -> None:
        self.rewriter.update(op, type=op.tensor_type.with_layout(layout))

    def _mark_inline(self, computed: list[Op]) -> None:
        for op in computed:
            user = op.users[0] if op.user_count == 1 else None
            if isinstance(op, phase.Job):
                inline = isinstance(user, phase.Interleave)
            elif isinstance(op, tensor.Elementwise):
                inline = isinstance(user, tensor.Reduction) and anchor_op(op) is op
            else:
                inline = (
                    isinstance(op, _INLINED)
                    and isinstance(user, tensor.Elementwise)
                    and user.shape == op.shape
                    and anchor_op(user) is user
                )
            if inline:
                self._set(op, Inline())

    def _schedule(self, contractions: list[Op]) -> None:
        problems = {op: problem_of(op) for op in contractions}
        readers: dict[tuple[Op, int, int], list[Convolution]] = {}
        keys = {}
        for op, problem in problems.items():
            if isinstance(problem, Convolution) and operands_of(op)[0] not in self.host_packed:
                keys[op] = (operands_of(op)[0], problem.y.step, problem.x.step)
                readers.setdefault(keys[op], []).append(problem)
        for op, problem in problems.items():
            a, b = operands_of(op)
            planes = planes_for(readers[keys[op]]) if op in keys else None
            host_packed = (a in self.host_packed, b in self.host_packed)
            is_final = all(isinstance(user, tensor.Output) for user in op.users)
            if (
                self.options.direct
                and isinstance(problem, Convolution)
                and host_packed[1]
                and op.user_count == 1
            ):
                self.undecided[op] = (problem, host_packed, planes, is_final)
            effort = 0 if op in self.undecided else self.options.effort
            self.choices[op] = best_schedule(problem, host_packed, planes, is_final, self.machine, effort)
            layout = _scheduled(self.choices[op])
            self._want(a, layout.a)
            self._want(b, layout.b)

    def _want(self, value: Op, layout: Layout) -> None:
        if value not in self.host_packed:
            while isinstance(value, VIEWS):
                value, layout = value.value, unviewed(value, layout)
                if not is_regular(layout, value.shape):
                    return
            self.wanted.setdefault(value, []).append(layout)

    def _in_order(self, value: Op, layout: Layout) -> Op:
        """The value itself if it has or can be given that layout, and otherwise a copy."""
        if value.tensor_type.layout is None:
            self._set(value, layout)
        if layout_of(value) == layout:
            return value
        if (value, layout) not in self.copies:
            copy = Relayout(value, type=value.tensor_type.with_layout(layout))
            self.copies[value, layout] = self.rewriter.insert(copy, after=value)
        return self.copies[value, layout]

    def _use(self, user: Op, value: Op, layout: Layout) -> None:
        self.rewriter.replace_operand(user, value, self._in_order(value, layout))

    def _lay_view(self, view: tensor.Reshape | tensor.Transpose) -> None:
        value = view.value
        own = layout_of(value)
        own = own.inner if isinstance(own, Scheduled) else own
        if not all(isinstance(user, tensor.Output) for user in view.users) and not is_regular(
            viewed(view, own), view.shape
        ):
            options = [unviewed(view, compact(view.shape)), compact(value.shape), SPREAD]
            own = next(
                o for o in options if is_regular(o, value.shape) and is_regular(viewed(view, o), view.shape)
            )
            self._use(view, value, own)
        self._set(view, viewed(view, own))

    def _lay_map(self, op: Op) -> None:
        core = anchor_op(op)
        walker = core.value if isinstance(core, tensor.Reduction) and is_inline(core.value) else core
        if isinstance(core, tensor.Gather):
            self._use(core, core.table, compact(core.table.shape, avoid=[core.axis]))
        elif busy_axes(core):
            self._prepare_pool(core)
        computed = [
            v for v in (*walker.operands, *op.operands) if v not in self.host_packed and not is_inline(v)
        ]
        if isinstance(core, tensor.Reduction):
            shape = core.value.shape
            whole = [value for value in computed if value.shape == shape]
            frame = Lanes(*lane_axes(layout_of(whole[0]), shape)) if whole else compact(shape)
            if frame.high in core.axes and frame.low not in (None, *core.axes):
                frame = compact(shape, core.axes, [Lanes(frame.low, frame.low), frame])
            kept = Lanes(*(None if axis in core.axes else axis for axis in (frame.high, frame.low)))
            self._set(op, reshaped(kept, core.kept_shape, op.shape))
            self._pack_operands(walker, frame, shape)
        else:
            self._set(op, self._layout_for(op, core, computed))
            self._pack_operands(core, layout_of(op), op.shape)
        if op is not core:
            self._pack_operands(op, layout_of(op), op.shape)
        self._settle(op, [value for value in dict.fromkeys(core.operands) if value in self.undecided])

    def _layout_for(self, op: Op, core: Op, computed: list[Op]) -> Layout:
        avoid = busy_axes(core)
        twin = (op.name, op.shape, *op.attributes.values(), *(value.type for value in computed))
        for layout in self.wanted.get(op, ()):
            if lanes_avoid(layout, op.shape, avoid):
                self.twins[twin] = layout
                return layout
        # The host unpacks any order, so a last layer can share the section of those before it.
        if twin in self.twins and all(isinstance(user, tensor.Output) for user in op.users):
            return self.twins[twin]
        same_rank = [value for value in computed if len(value.shape) == len(op.shape)]
        # A residual stream keeps its layout, so that the first block is like the others and rolls with them.
        main = max(
            same_rank, key=lambda v: (v.tensor_type.size, not isinstance(v, tensor.Matmul)), default=None
        )
        return compact(op.shape, avoid) if main is None else like(main, op.shape, avoid)

    def _prepare_pool(self, pool: Op) -> None:
        """A tap that must be gathered from many words would make the kernel too long."""
        axes = busy_axes(pool)
        taps = math.prod(window.size for window in pool.attributes.get("windows", ()))
        for value in dict.fromkeys(pool.operands):
            if value not in self.host_packed:
                in_lanes = sum(
                    axis in axes or axis is None for axis in lane_axes(layout_of(value), value.shape)
                )
                sideways = not lanes_avoid(layout_of(value), value.shape, axes)
                if sideways and (in_lanes == 2 or taps * len(pool.operands) > _SMALL_WINDOW):
                    self._use(pool, value, compact(value.shape, axes))

    def _pack_operands(self, user: Op, layout: Layout, shape: tuple[int, ...]) -> None:
        for value in dict.fromkeys(user.operands):
            if value in self.host_packed and not isinstance(user, tensor.Gather):
                self._use(user, value, beside(layout, shape, value.shape))

    def _settle(self, op: Op, contractions: list[Op], may_be_direct: bool = True) -> None:
        """Give undecided contractions their final schedules. The one that gains most feeds `op` directly."""
        effort = self.options.effort
        gains: dict[Op, Choice] = {}
        for number, contraction in enumerate(contractions):
            if may_be_direct and takes_tiles(op, contraction):
                key = (signature(op)[0], number)
                if key not in self.direct:
                    mappings, plain = mappings_of(*self.undecided[contraction][:3]), self.choices[contraction]
                    self.direct[key] = best_direct_schedule(
                        plain, mappings, vector_op_of(op), contraction, self.machine, effort
                    )
                gains |= {contraction: choice} if (choice := self.direct[key]) else {}
        direct = max(gains, key=lambda contraction: gains[contraction].cycles, default=None)
        for contraction in contractions:
            search = self.undecided.pop(contraction)
            self.choices[contraction] = (
                gains[contraction] if contraction is direct else best_schedule(*search, self.machine, effort)
            )
            self._set(contraction, _scheduled(self.choices[contraction]))

    def _feed(self, contraction: Op) -> None:
        layout = layout_of(contraction)
        assert isinstance(layout, Scheduled)
        try:
            given = [
                self._in_order(*pair)
                for pair in zip(operands_of(contraction), (layout.a, layout.b), strict=True)
            ]
        except LayoutError as error:
            raise refuse(contraction, "unsupported", str(error)) from error
        for op in contraction.jobs if isinstance(contraction, phase.Interleave) else [contraction]:
            self.rewriter.update(op, **dict(zip(op.operand_fields, given, strict=True)))


def _scheduled(choice: Choice) -> Scheduled:
    schedule = choice.schedule
    a, b, result = choice.mapping.place(schedule.gm, schedule.gn, schedule.nk)
    return Scheduled(result.layout, schedule, a.layout, b.layout)
