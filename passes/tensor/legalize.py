"""Rewrites the corner cases that the machine has no program for into ones that it has."""

import numpy as np

from kohaku_ir.dialects import phase, tensor
from kohaku_ir.dialects.folds import FoldedMax
from kohaku_ir.dialects.tensor.editing import is_pinned, replace_value, unplanned
from kohaku_ir.dialects.tensor.indexing import GatherAlong, Scatter
from kohaku_ir.dialects.tensor.known import folded
from kohaku_ir.dialects.tensor.pooling import Windowed
from kohaku_ir.formula import LANES, Formula
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.convolution import has_regular_groups
from kohaku_ir.manager.context import Context
from kohaku_ir.manager.registry import register_pass
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_host_packed
from kohaku_ir.passes.tensor.lower_indexing import lower_indexing
from kohaku_ir.passes.tensor.pool_splitting import split_pool

_MOST_INPUTS = 16
_MOST_NARROW_INPUTS = 6
_BANDS = 4
_SWAP = (0, 1, 3, 2)


@register_pass("legalize")
def legalize(module: Module, ctx: Context) -> None:
    """Fold away empty tensors, and rewrite large pools, long concatenations and some convolutions."""
    # Older pipelines do not name this pass, and the gradient of any lookup needs it.
    if any(isinstance(op, GatherAlong | Scatter) and tensor.dtype_of(op) == "float32" for op in module.body):
        lower_indexing(module, ctx)
    version = None
    while version != module.version:
        version = module.version
        for op in unplanned(module, tensor.TensorOp):
            simpler = _simpler(op) or _ungrouped(op) or _upright(op) or _subsampled(op)
            if simpler is not None:
                replace_value(ctx.rewriter, op, simpler)


def _simpler(op: Op) -> Op | None:
    if isinstance(op, tensor.Constant) or (isinstance(op, tensor.Fused) and not op.inputs):
        return None
    if any(not value.tensor_type.size for value in (op, *op.operands)):
        if isinstance(op, tensor.Concat) and op.tensor_type.size:
            return tensor.Concat(tuple(value for value in op.inputs if value.tensor_type.size), op.axis)
        return folded(op) or _zeros(op)
    if isinstance(op, phase.Interleave) and not op.jobs:
        return _zeros(op)
    if isinstance(op, Windowed) and not isinstance(op, FoldedMax):
        return split_pool(op)
    if isinstance(op, tensor.Concat):
        return _nested(op)
    return None


def _nested(op: tensor.Concat) -> Op | None:
    """A kernel has a descriptor for each input that meets in a word, and a page of L1 for every input."""
    parts = op.inputs
    while len(parts) > _MOST_INPUTS or (
        len(parts) > _MOST_NARROW_INPUTS and min(part.shape[op.axis] for part in parts) < LANES
    ):
        groups = [parts[at : at + _MOST_NARROW_INPUTS] for at in range(0, len(parts), _MOST_NARROW_INPUTS)]
        parts = tuple(tensor.Concat(group, op.axis) if group[1:] else group[0] for group in groups)
    return None if parts is op.inputs else tensor.Concat(parts, op.axis)


def _ungrouped(op: Op) -> Op | None:
    """Only the host can pack groups of odd sizes, so computed ones become one block-diagonal matrix."""
    convs = op.jobs if isinstance(op, phase.Interleave) else [op] if isinstance(op, tensor.Conv2d) else []
    if not convs or convs[0].groups == 1 or is_host_packed(convs[0].w):
        return None
    w, groups = convs[0].w, convs[0].groups
    if has_regular_groups(w.shape, groups):
        return None
    outputs, width, *kernel = w.shape
    own = np.eye(groups).repeat(outputs // groups, 0).reshape(outputs, groups, 1, 1, 1)
    spread = tensor.Mul(tensor.Reshape(w, (outputs, 1, width, *kernel)), tensor.constant(own))
    dense = tensor.Reshape(spread, (outputs, groups * width, *kernel))
    ungrouped = tuple(conv.copy(w=dense, groups=1) for conv in convs)
    return op.copy(jobs=ungrouped) if isinstance(op, phase.Interleave) else ungrouped[0]


def _upright(op: Op) -> Op | None:
    """The lanes of an entry are bands of rows, so a convolution along one long row is turned on its side."""
    convs = op.jobs if isinstance(op, phase.Interleave) else [op] if isinstance(op, tensor.Conv2d) else []
    if not convs or convs[0].w.shape[3] == 1 or not op.shape[2] < _BANDS <= op.shape[3] or is_pinned(op):
        return None
    a, w = (tensor.Transpose(value, _SWAP) for value in convs[0].factors)
    turned: Op
    if isinstance(op, phase.Interleave):
        jobs = tuple(job.copy(d=a, w=w, y=job.x, x=job.y, type=None) for job in op.jobs)
        turned = op.copy(
            jobs=jobs, stride=op.stride[::-1], input_shape=[op.shape[k] for k in _SWAP], type=None
        )
    else:
        assert isinstance(op, tensor.Conv2d)
        top, left, bottom, right = op.padding
        padding = left, top, right, bottom
        turned = op.copy(
            x=a, w=w, type=None, stride=op.stride[::-1], dilation=op.dilation[::-1], padding=padding
        )
    return tensor.Transpose(turned, _SWAP)


def _subsampled(op: Op) -> Op | None:
    """Where others read its input at another stride, a pointwise convolution gets a copy of its pixels."""
    if (
        not isinstance(op, tensor.Conv2d)
        or op.w.shape[2:] != (1, 1)
        or any(op.padding)
        or op.stride == (1, 1)
    ):
        return None
    strides = {user.stride for user in op.x.users if isinstance(user, tensor.Conv2d) and user.x is op.x}
    if len(strides) == 1 or is_host_packed(op.x):
        return None
    steps = (1, 1, *op.stride)
    return op.copy(
        x=tensor.Slice(op.x, (0,) * 4, (*op.x.shape[:2], *op.shape[2:]), steps, origin=op.origin),
        stride=(1, 1),
    )


def _zeros(op: Op) -> Op:
    return tensor.Fused((), Formula.of(0), type=op.type)
