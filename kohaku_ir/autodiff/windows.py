"""The gradients of the ops that read and replace a window."""

from kohaku_ir.autodiff.rules import gradient
from kohaku_ir.dialects.tensor import BroadcastTo, constant
from kohaku_ir.dialects.windows import DynamicSlice, UpdateSlice
from kohaku_ir.ir.op import Op


@gradient.register
def _dynamic_slice(op: DynamicSlice, d: Op, index: int) -> Op:
    return UpdateSlice(BroadcastTo(constant(0), op.value.shape), op.offset, op.axis, d, step=op.step)


@gradient.register
def _update_slice(op: UpdateSlice, d: Op, index: int) -> Op:
    if index == 0:
        return UpdateSlice(d, op.offset, op.axis, BroadcastTo(constant(0), op.update.shape), step=op.step)
    return DynamicSlice(d, op.offset, op.axis, op.width, step=op.step)
