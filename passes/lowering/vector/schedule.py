"""The schedules of the fusions that run on the vector cores."""

from typing import ClassVar

from kohaku_ir.dialects import plan, tensor
from kohaku_ir.dialects.plan.fusions import Kind
from kohaku_ir.ir.layout import Layout
from kohaku_ir.ir.records import record
from kohaku_ir.layouts.matrices import Lanes
from kohaku_ir.layouts.views import reshaped
from kohaku_ir.passes.analysis.layouts import (
    LaneAxes,
    as_stored,
    has_every_element,
    is_addressable,
    lane_axes,
)
from kohaku_ir.passes.lowering.vector.bodies import anchor_op, check_body, is_relayout, walked_shape
from kohaku_ir.passes.lowering.vector.results import can_also_write, further_layouts, suits_further_results
from kohaku_ir.support.errors import KohakuError


@record
class VectorSchedule(plan.Schedule):
    """How the cores walk a fusion. They work on words of 4 x 4 lanes."""

    kind: ClassVar[Kind] = "vector"

    lanes: LaneAxes
    """The axes along a word's rows and columns: of the result, or of what a reduction reads."""

    def check(self, fusion: plan.Fusion) -> None:
        check_body(fusion)
        anchor, rank = anchor_op(fusion), len(walked_shape(fusion))
        if not all(axis is None or 0 <= axis < rank for axis in self.lanes):
            raise KohakuError(f"lanes={self.lanes} must be axes below the limit of {rank}, or None")
        if isinstance(anchor, tensor.Gather) and set(self.lanes) & set(anchor.gathered_axes):
            raise KohakuError(
                f"lanes={self.lanes} must leave out the axes {anchor.gathered_axes}, "
                "along which it looks up whole words"
            )
        if fusion.is_planned:
            self._check_layouts(fusion)

    def gives(self, fusion: plan.Fusion, layout: Layout) -> bool:
        """Whether the fusion can write that layout with these lanes."""
        anchor = anchor_op(fusion)
        if isinstance(anchor, tensor.Reduction):
            return layout == reduced_layout(anchor, self.lanes)
        shape = fusion.shape
        is_walkable = (
            suits_further_results(fusion, layout)
            and has_every_element(layout, shape)
            and (is_relayout(fusion) or is_addressable(layout, shape))
        )
        return is_walkable and lane_axes(layout, shape) in (self.lanes, lane_axes(Lanes(*self.lanes), shape))

    def _check_layouts(self, fusion: plan.Fusion) -> None:
        layout, anchor = fusion.tensor_type.layout, anchor_op(fusion)
        assert layout is not None
        if not self.gives(fusion, layout):
            raise KohakuError(
                f"lanes={self.lanes} cannot give the layout {layout.key}; "
                "set a schedule or a layout before assign-layouts, which then finds the other to match"
            )
        for further in further_layouts(fusion):
            if not can_also_write(fusion, further):
                raise KohakuError(f"a result after the first cannot have the layout {further.key}")
        for argument in fusion.arguments:
            read = argument.tensor_type.layout
            if read is None:
                if not (isinstance(anchor, tensor.Gather) and argument is anchor.indices):
                    raise KohakuError(f"its argument {argument.type} needs a layout")
            elif is_relayout(fusion):
                read.offsets(argument.shape)
            elif not is_addressable(*as_stored(read, argument.shape)):
                raise KohakuError(f"the cores cannot read {argument.type} in the layout {read.key}")


@record
class CopySchedule(VectorSchedule):
    """How a fusion that only moves elements runs."""

    kind: ClassVar[Kind] = "copy"

    mover: bool = True
    """The mover does it if every word stays whole. Otherwise the cores do."""


def kept_lanes(op: tensor.Reduction, lanes: LaneAxes) -> Lanes:
    """A reduction leaves its result in all the lanes that held a reduced axis."""
    high, low = (None if axis in op.axes else axis for axis in lanes)
    return Lanes(high, low)


def reduced_layout(op: tensor.Reduction, lanes: LaneAxes) -> Layout:
    return reshaped(kept_lanes(op, lanes), op.kept_shape, op.shape)
