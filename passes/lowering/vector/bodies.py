"""The bodies that the cores can run: elementwise ops around at most one other op, the anchor."""

from collections.abc import Collection, Iterable

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.dialects.relayout import Relayout
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Shape
from kohaku_ir.ir.op import Op


def anchor_op(fusion: plan.Fusion) -> tensor.TensorOp:
    """The op that decides how the fusion walks its tensors."""
    ops = fusion.ops
    return next((op for op in reversed(ops) if not isinstance(op, tensor.Elementwise)), ops[-1])


def anchors(fusion: plan.Fusion) -> list[tensor.TensorOp]:
    """The anchor; and if that finds winners, the maximum of the same windows."""
    anchor = anchor_op(fusion)
    if not isinstance(anchor, tensor.MaxPoolArgmax):
        return [anchor]
    pools = [
        op for op in anchor.value.users if isinstance(op, tensor.MaxPool) and op.windows == anchor.windows
    ]
    return [*pools, anchor]


def walked_shape(fusion: plan.Fusion) -> Shape:
    anchor = anchor_op(fusion)
    return anchor.value.shape if isinstance(anchor, tensor.Reduction) else fusion.shape


def is_relayout(fusion: plan.Fusion) -> bool:
    return isinstance(fusion.root, Relayout) and len(fusion.ops) == 1


def feeding(fusion: plan.Fusion, values: Iterable[Op], stops: Collection[Op] = ()) -> list[Op]:
    """The values and all in the body that they are computed from, in order. The search ends at `stops`."""
    needed = set(values)
    for op in reversed(fusion.ops):
        if op in needed and op not in stops:
            needed.update(op.operands)
    return [op for op in fusion.body if op in needed and op not in stops]


def check_body(fusion: plan.Fusion) -> None:
    anchor = anchor_op(fusion)
    if fusion.type is None and (
        not isinstance(anchor, tensor.Elementwise | tensor.Pool)
        or len(set(fusion.yielded)) < len(fusion.yielded)
        or any(value.shape != fusion.shape or value not in fusion.ops for value in fusion.yielded)
    ):
        message = "several results must be distinct ops of one shape, and come from elementwise ops or a pool"
        raise refuse(fusion, "unsupported", message)
    if isinstance(anchor, tensor.Elementwise):
        return
    if not isinstance(anchor, tensor.Reduction | tensor.Gather) and anchor.index_map(0) is None:
        hint = "rewrite it into other tensor ops, or declare it as an Elementwise op"
        raise refuse(anchor, "unsupported", "the machine has no program for this op", hint)
    others = [op for op in fusion.ops if op not in anchors(fusion)]
    reads_memory = all(isinstance(value, plan.Argument) for value in anchor.operands)
    if (
        not all(isinstance(op, tensor.Elementwise) for op in others)
        or anchor.shape != fusion.shape
        or not (reads_memory or isinstance(anchor, tensor.Reduction))
    ):
        raise refuse(
            fusion,
            "unsupported",
            "a vector fusion holds one op of any kind, elementwise ops after it that keep its shape, "
            "and before a reduction elementwise ops too",
        )


def is_from_a_matmul(argument: plan.Argument) -> bool:
    producer = argument.given.value if isinstance(argument.given, plan.Stream) else argument.given
    return isinstance(producer, plan.Fusion) and any(isinstance(op, tensor.Matmul) for op in producer.ops)
