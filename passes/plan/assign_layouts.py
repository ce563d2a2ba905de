"""Gives every fusion a schedule and every stored value a layout."""

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.dialects.gating import Gate
from kohaku_ir.dialects.tensor.editing import is_absorbable
from kohaku_ir.dialects.tensor.state import is_written_by_machine
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.machine import Machine
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import Pass, register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_host_packed, is_view
from kohaku_ir.passes.choreo.plan_memory import require_room
from kohaku_ir.passes.lowering.copy import relayout_of
from kohaku_ir.passes.lowering.gemm.schedule import tiling_of
from kohaku_ir.passes.lowering.gemm.shares import shares_of
from kohaku_ir.passes.lowering.gemm.streaming import streamed_tile
from kohaku_ir.passes.lowering.streams import default_route
from kohaku_ir.passes.lowering.vector.results import further_layouts
from kohaku_ir.passes.plan.autotune import DEFAULT_EFFORT, Tuner
from kohaku_ir.passes.plan.form_fusions import PHASES, form_fusions
from kohaku_ir.passes.plan.outline_host import outline_host
from kohaku_ir.passes.plan.pins import isolate_pins, loosen_groups
from kohaku_ir.passes.plan.recording import join_by_stream, record_choice, set_layout
from kohaku_ir.passes.plan.search import Search
from kohaku_ir.passes.plan.twins import Twins, stored_values


@register_pass("assign-layouts", needs=[PHASES])
class AssignLayouts(Pass):
    """Choose schedules, layouts and streams for the whole graph. What is set already is kept."""

    effort: int = DEFAULT_EFFORT
    """How many schedules are timed on the cycle model. With 0 the cost model alone decides."""
    direct: bool = True
    """Let clusters stream tiles straight to the vector cores where that is faster."""

    def run(self, module: Module, ctx: Context) -> None:
        if not any(isinstance(op, tensor.Output) for op in module.body):
            return
        # Pipelines that were written before these two passes existed do not name them.
        outline_host(module, ctx)
        form_fusions(module, ctx)
        if all(map(_is_decided, module.body)):
            return
        loosen_groups(module, ctx.rewriter)
        _require_room(module, ctx.machine)
        isolate_pins(module, ctx.rewriter, ctx.machine)
        for fusion in [op for op in module.body if isinstance(op, plan.Fusion)]:
            for result, layout in zip(fusion.results[1:], further_layouts(fusion), strict=True):
                set_layout(ctx.rewriter, result, layout)
        if self.direct:
            _add_copies(module, ctx.rewriter)
        forks = _add_forks(module, ctx.rewriter)
        graph = ctx.analysis(stored_values)
        search = Search(Twins(graph, self.direct), Tuner(ctx.machine, ctx.cost_model, max(0, self.effort)))
        search.run()
        _record(search, list(graph), ctx)
        for fork in forks:
            ctx.rewriter.replace(fork, fork.value)


def _add_copies(module: Module, rewriter: Rewriter) -> None:
    """A matmul that another reads needs a copy anyway. As a fusion of its own, that can take its tiles."""
    for op in [
        op for op in module.body if isinstance(op, plan.Fusion) and isinstance(op.root, tensor.Matmul)
    ]:
        reader: Op = op
        while is_absorbable(reader) and is_view(reader.users[0]):
            reader = reader.users[0]
        if is_absorbable(reader) and isinstance(user := reader.users[0], plan.Fusion) and user.kind == "gemm":
            rewriter.replace(op, relayout_of(op, None))


def _add_forks(module: Module, rewriter: Rewriter) -> list[tensor.Reshape]:
    """Put a view that changes nothing behind each gemm that has several readers.

    The search may copy into any view. So it can count one copy that serves all the readers once.
    """
    forks = []
    for op in [op for op in module.body if isinstance(op, plan.Fusion) and op.kind == "gemm"]:
        readers = [user for user in op.users if isinstance(user, plan.Fusion) and not user.is_planned]
        if len(readers) > 1 and not any(isinstance(reader.root, Gate) for reader in readers):
            forks.append(rewriter.insert(tensor.Reshape(op, op.shape), after=op))
            for reader in readers:
                rewriter.replace_operand(reader, op, forks[-1])
    return forks


def _is_decided(op: Op) -> bool:
    if isinstance(op, plan.Fusion):
        return op.is_planned
    is_stored = is_view(op) or is_written_by_machine(op)
    return not is_stored or op.tensor_type.layout is not None or is_host_packed(op)


def _require_room(module: Module, machine: Machine) -> None:
    """Refuse at once what cannot fit. An element takes a byte if pre-quantised, and two as an output."""
    lasting: dict[Op, int] = {}
    total = 0
    for op in module.body:
        if op.type is not None and not isinstance(op, tensor.Output):
            require_room(op, op.type.size, machine)
        if isinstance(op, plan.Fusion):
            sizes = {value: value.tensor_type.size for value in op.inputs if is_host_packed(value)}
            if any(isinstance(user, tensor.Output) for user in op.users):
                sizes[op] = 2 * op.tensor_type.size
            total += sum(size for value, size in sizes.items() if value not in lasting)
            lasting |= sizes
            require_room(op, total, machine)


def _record(search: Search, values: list[Op], ctx: Context) -> None:
    candidates = {op: search.candidate(op) for op in values}
    depths: dict[Op, int] = {}
    for op in values:
        if isinstance(op, plan.Fusion) and (pair := search.pair(op)):
            producer = op.inputs[pair.operand]
            candidates[op], candidates[producer] = pair.receiving, pair.sending
            depths[producer] = pair.depth
    for op, candidate in candidates.items():
        if isinstance(op, plan.Fusion):
            record_choice(ctx.rewriter, op, candidate)
        else:
            set_layout(ctx.rewriter, op, candidate.layout)
    for producer, depth in depths.items():
        assert isinstance(producer, plan.Fusion)
        tiling = tiling_of(producer, candidates[producer], streamed=True)
        route = default_route(list(shares_of(tiling)), ctx.machine)
        join_by_stream(ctx.rewriter, producer, streamed_tile(tiling, producer.shape), route, depth)
