"""The gradients of a convolution and of its two gradients. Each is one of the other two."""

from kohaku_ir.autodiff.rules import gradient
from kohaku_ir.dialects.tensor.contraction import Conv2d, Conv2dInputGrad, Conv2dWeightGrad
from kohaku_ir.ir.op import Op


@gradient.register
def _conv(op: Conv2d, d: Op, index: int) -> Op:
    geometry = op.stride, op.padding, op.dilation, op.groups
    if index == 0:
        return Conv2dInputGrad(d, op.w, op.x.shape, *geometry)
    return Conv2dWeightGrad(d, op.x, op.w.shape, *geometry)


@gradient.register
def _input_grad(op: Conv2dInputGrad, d: Op, index: int) -> Op:
    geometry = op.stride, op.padding, op.dilation, op.groups
    if index == 0:
        return Conv2d(d, op.w, *geometry)
    return Conv2dWeightGrad(op.d, d, op.w.shape, *geometry)


@gradient.register
def _weight_grad(op: Conv2dWeightGrad, d: Op, index: int) -> Op:
    geometry = op.stride, op.padding, op.dilation, op.groups
    if index == 0:
        return Conv2d(op.x, d, *geometry)
    return Conv2dInputGrad(op.d, d, op.x.shape, *geometry)
