"""The further results of a fusion on the cores. They have the shape and the lanes of the first."""

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.dialects.folds import FoldedArgmax, FoldedMax
from kohaku_ir.formula import LANES
from kohaku_ir.ir.layout import Layout, Shape
from kohaku_ir.ir.op import Op
from kohaku_ir.layouts.bits import Bits, Fold
from kohaku_ir.layouts.matrices import Lanes
from kohaku_ir.passes.analysis.layouts import compact, has_lanes
from kohaku_ir.passes.lowering.gemm.geometry import cuts_for
from kohaku_ir.passes.lowering.interface import CHANNELS
from kohaku_ir.passes.lowering.vector.bodies import anchor_op, is_from_a_matmul
from kohaku_ir.support.integers import ceil_div

_BY_CHANNELS = Lanes(CHANNELS, CHANNELS)


def further_lanes(fusion: plan.Fusion) -> Lanes:
    """For images, those that a convolution reads. A fold keeps those of the product that it reads."""
    shape, gathered = fusion.shape, anchor_op(fusion).gathered_axes
    is_fold = isinstance(anchor_op(fusion), FoldedMax | FoldedArgmax)
    if is_fold and len(shape) > 1 and shape[-2] > 1 and is_from_a_matmul(fusion.arguments[0]):
        return Lanes(len(shape) - 2, len(shape) - 1)
    is_image = len(shape) == 4 and CHANNELS not in gathered and 2 * shape[CHANNELS] >= LANES
    return _BY_CHANNELS if is_image else compact(shape, gathered)


def further_layouts(fusion: plan.Fusion) -> list[Layout]:
    """Those of its results after the first. A mask that only the cores read is packed into bits."""
    if fusion.type is not None:
        return []
    lanes, may_pack = further_lanes(fusion), isinstance(anchor_op(fusion), tensor.Elementwise)
    return [
        result.tensor_type.layout
        or (_bits(fusion.shape) if may_pack and lanes == _BY_CHANNELS and _is_a_cores_mask(result) else lanes)
        for result in fusion.results[1:]
    ]


def can_also_write(fusion: plan.Fusion, layout: Layout) -> bool:
    """Whether a further result can have that layout."""
    lanes, is_plain = further_lanes(fusion), isinstance(anchor_op(fusion), tensor.Elementwise)
    return layout == lanes or (is_plain and lanes == _BY_CHANNELS and layout == _bits(fusion.shape))


def suits_further_results(fusion: plan.Fusion, layout: Layout) -> bool:
    """Whether the first result can have that layout."""
    if fusion.type is not None:
        return True
    lanes = further_lanes(fusion)
    return has_lanes(layout, fusion.shape, (lanes.high, lanes.low)) and layout.repeats == lanes.repeats


def _is_a_cores_mask(value: Op) -> bool:
    return tensor.dtype_of(value) == "bool" and all(
        isinstance(user, plan.Fusion) and user.kind == "vector" for user in value.users
    )


def _bits(shape: Shape) -> Bits:
    """A number holds the four pixels that a cluster gives in one word, and their neighbours to the right."""
    images, _, height, width = shape
    cuts = cuts_for(images)
    columns = Fold() if width % 2 else Fold(2)
    return Bits(_BY_CHANNELS, (Fold(4 // cuts), Fold(), Fold(cuts, ceil_div(height, cuts)), columns))
