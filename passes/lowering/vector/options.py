"""The lanes and layouts that are worth considering for a fusion on the cores."""

import math
from collections.abc import Iterator

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.dialects.columns import FusedColumns
from kohaku_ir.ir.layout import Layout
from kohaku_ir.layouts.matrices import Lanes
from kohaku_ir.manager.steering import Candidate
from kohaku_ir.passes.analysis.layouts import (
    LaneAxes,
    as_stored,
    beside,
    broadcast_lanes,
    compact,
    has_every_element,
    has_lanes,
    is_regular,
    is_writable,
    lane_axes,
    lanes_avoid,
)
from kohaku_ir.passes.lowering.interface import Setting
from kohaku_ir.passes.lowering.vector.bodies import (
    anchor_op,
    feeding,
    is_from_a_matmul,
    is_relayout,
    walked_shape,
)
from kohaku_ir.passes.lowering.vector.results import further_lanes, suits_further_results
from kohaku_ir.passes.lowering.vector.schedule import VectorSchedule, reduced_layout

Operands = tuple[Layout | None, ...]


def options(fusion: plan.Fusion, setting: Setting) -> list[tuple[LaneAxes, Layout, Operands]]:
    """Each is the lanes, the result's layout, and the layouts that operands must have."""
    anchor = anchor_op(fusion)
    results = (
        _reduced(fusion, anchor, setting)
        if isinstance(anchor, tensor.Reduction)
        else _written(fusion, setting)
    )
    pinned, schedule = setting.layout, setting.schedule
    if isinstance(schedule, VectorSchedule):
        own = (
            reduced_layout(anchor, schedule.lanes)
            if isinstance(anchor, tensor.Reduction)
            else Lanes(*schedule.lanes)
        )
        layouts = [*(layout for _, layout in results), own]
        results = [(schedule.lanes, layout) for layout in layouts if schedule.gives(fusion, layout)]
    return [
        (lanes, layout, operands)
        for lanes, layout in dict.fromkeys(results)
        if pinned in (None, layout)
        for operands in _operands(fusion, lanes, setting)
    ]


def main_operands(fusion: plan.Fusion) -> list[int]:
    """The largest of those that the anchor reads. Their layouts decide what the fusion costs."""
    arguments, anchor = fusion.arguments, anchor_op(fusion)
    read = feeding(fusion, fusion.yielded if isinstance(anchor, tensor.Elementwise) else [anchor])
    sizes = {k: each.tensor_type.size for k, each in enumerate(arguments) if each in read}
    return [k for k, size in sizes.items() if 2 * size >= max(sizes.values())]


def moves_lanes(fusion: plan.Fusion, candidate: Candidate, operand: int, layout: Layout) -> bool:
    """Whether an operand in that layout has elements in other lanes than the results that need them."""
    if not isinstance(candidate.schedule, VectorSchedule):
        return False
    layout, shape = as_stored(layout, fusion.inputs[operand].shape)
    wanted = broadcast_lanes(candidate.schedule.lanes, len(walked_shape(fusion)), shape)
    return not has_lanes(layout, shape, wanted)


def _offered_lanes(fusion: plan.Fusion, setting: Setting) -> list[LaneAxes]:
    """Those of the main operands, as axes of the shape that is walked."""
    rank, found = len(walked_shape(fusion)), []
    for k in main_operands(fusion) if not isinstance(anchor_op(fusion), tensor.Gather) else ():
        shape = fusion.inputs[k].shape
        for layout in setting.offered[k]:
            if is_regular(layout, shape):
                high, low = (
                    None if axis is None else axis + rank - len(shape) for axis in lane_axes(layout, shape)
                )
                found.append((high, low))
    return list(dict.fromkeys(found))


def _written(fusion: plan.Fusion, setting: Setting) -> list[tuple[LaneAxes, Layout]]:
    shape, avoid, pinned = fusion.shape, anchor_op(fusion).gathered_axes, setting.layout
    if pinned is not None:
        layouts = (
            [pinned] if (has_every_element if is_relayout(fusion) else is_writable)(pinned, shape) else []
        )
    else:
        offered = _offered_lanes(fusion, setting)
        layouts = [layout for layout in setting.wanted if is_writable(layout, shape)]
        layouts += [Lanes(*lanes) for lanes in offered]
        layouts += [Lanes(low, low) for _, low in offered if low is not None]
        layouts.append(compact(shape, avoid) if fusion.type else further_lanes(fusion))
    return [
        (lane_axes(layout, shape), layout)
        for layout in layouts
        if lanes_avoid(layout, shape, avoid) and suits_further_results(fusion, layout)
    ]


def _reduced(fusion: plan.Fusion, op: tensor.Reduction, setting: Setting) -> list[tuple[LaneAxes, Layout]]:
    shape, offered = op.value.shape, _offered_lanes(fusion, setting)
    frames = [*offered, *((low, low) for _, low in offered if low is not None and low not in op.axes)]
    frames += [(each.high, each.low) for each in (compact(shape), compact(shape, op.axes))]
    return [(lanes, reduced_layout(op, lanes)) for lanes in frames]


def _operands(fusion: plan.Fusion, lanes: LaneAxes, setting: Setting) -> Iterator[Operands]:
    """As they come; and for a reduction or a pool, which reads badly across lanes, after a copy too."""
    anchor, arguments, shape = anchor_op(fusion), fusion.arguments, walked_shape(fusion)
    before = feeding(fusion, [anchor])
    after = (lanes, shape)
    if isinstance(anchor, tensor.Reduction):
        after = lane_axes(reduced_layout(anchor, lanes), fusion.shape), fusion.shape
    needed: list[Layout | None] = []
    for argument, offered in zip(arguments, setting.offered, strict=True):
        if isinstance(anchor, tensor.Gather) and argument in anchor.operands:
            needed.append(compact(argument.shape, avoid=[anchor.axis]) if argument is anchor.table else None)
        elif offered:
            needed.append(None)
        else:
            needed.append(beside(*((lanes, shape) if argument in before else after), argument.shape))
    yield _beside_a_product(fusion, lanes, setting) or tuple(needed)
    if isinstance(anchor, tensor.Reduction) or (
        anchor.gathered_axes and not isinstance(anchor, tensor.Gather)
    ):
        staged = [k for k in main_operands(fusion) if needed[k] is None]
        for k in staged:
            needed[k] = Lanes(*broadcast_lanes(lanes, len(shape), arguments[k].shape))
        if staged:
            yield tuple(needed)


def _beside_a_product(fusion: plan.Fusion, lanes: LaneAxes, setting: Setting) -> Operands | None:
    """If a matmul's result meets a computed number for each row, that is read in the lanes where they meet.

    Without other large operands those are the product's own. A word then serves four rows, and the lanes move
    only once, at the end.
    """
    shape, arguments, anchor = fusion.shape, fusion.arguments, anchor_op(fusion)
    is_joined = isinstance(anchor, FusedColumns)
    whole = [each for each in arguments if (each is anchor.operands[0] if is_joined else each.shape == shape)]
    has_row_term = any(
        offered and argument.shape[-2:] == (*shape[-2:-1], 1) and argument not in whole
        for argument, offered in zip(arguments, setting.offered, strict=True)
    )
    if not (is_joined or (has_row_term and isinstance(anchor, tensor.Elementwise))):
        return None
    if not any(map(is_from_a_matmul, whole)) or (not is_joined and math.prod(shape[:-1]) == 1):
        return None
    meeting = (len(shape) - 2, len(shape) - 1) if len(whole) == 1 else lanes
    return tuple(
        None if each in whole and offered else beside(meeting, shape, each.shape)
        for each, offered in zip(arguments, setting.offered, strict=True)
    )
