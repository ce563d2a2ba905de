"""Writes decisions into the IR."""

from collections.abc import Sequence

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.plan.editing import outline
from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.lowering.streams import Route


def set_layout(rewriter: Rewriter, op: Op, layout: Layout | None) -> None:
    if op.tensor_type.layout != layout:
        rewriter.update(op, type=op.tensor_type.with_layout(layout))


def record_choice(rewriter: Rewriter, fusion: plan.Fusion, candidate: Candidate) -> None:
    rewriter.update(fusion, schedule=candidate.schedule)
    for op, layout in zip(
        (fusion.results[0], *fusion.arguments), (candidate.layout, *candidate.operand_layouts), strict=True
    ):
        set_layout(rewriter, op, layout)


def group(rewriter: Rewriter, members: Sequence[Op]) -> plan.Group:
    """Reports name a group after its first fusion, which does most of the work."""
    made = outline(rewriter, members, plan.Group, [op for op in members if isinstance(op, plan.Result)])
    rewriter.update(made, origin=members[0].origin, location=members[0].location)
    return made


def join_by_stream(
    rewriter: Rewriter, producer: plan.Fusion, tile: Shape, route: Route = (), depth: int = 1
) -> plan.Group:
    (consumer,) = producer.users
    stream = plan.Stream(producer, tile, route, depth, type=producer.type)
    rewriter.replace_operand(consumer, producer, stream)
    assert isinstance(consumer, plan.Fusion)
    picks = [result for result in consumer.results if result is not consumer]
    for result in reversed(picks):
        rewriter.move(result, after=consumer)
    return group(rewriter, [producer, stream, consumer, *picks])
