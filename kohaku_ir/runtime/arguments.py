"""What integer inputs mean to a run: cases of guards, counts of trips and rows of lookups, each checked."""

from collections.abc import Mapping

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.guards import Selector, selected
from kohaku_ir.dialects.choreo.resources import Guard
from kohaku_ir.dialects.choreo.sections import Invocation, invocations
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op
from kohaku_ir.runtime.packing import contents
from kohaku_ir.support.errors import KohakuError

Values = Mapping[Op, np.ndarray]
"""What the host knows before the run. Without data, guards take their last case, trips run their most and
lookups find 0."""


def calls_to_run(module: BaseModule, values: Values) -> list[Invocation]:
    def case_of(selector: Selector, guard: Guard) -> int:
        case = _element(*selector, values, guard.cases - 1)
        if not 0 <= case < guard.cases:
            raise KohakuError(f"{_name(selector[0])} picks the case {case}, outside 0 to {guard.cases - 1}")
        return case

    return selected(list(invocations(module)), case_of)


def trip_rounds(trip: choreo.Trip, call: Invocation, values: Values) -> int:
    tensor, base = call.bindings[call.section.params.index(trip.source)]
    value = _element(tensor, base + trip.element, values, trip.most)
    if not trip.least <= value <= trip.most:
        raise KohakuError(
            f"{_name(tensor)} gives a loop the count {value}, outside {trip.least} to {trip.most}"
        )
    return trip.rounds(value)


def looked_up(tensor: choreo.Tensor, element: int, extent: int, values: Values) -> int:
    """The row, 0 to `extent - 1`, that an element of an integer tensor names."""
    index = _element(tensor, element, values, 0)
    if not -extent <= index < extent:
        raise KohakuError(f"{_name(tensor)} holds the index {index}, outside a table of {extent} entries")
    return index % extent


def _element(tensor: choreo.Tensor, element: int, values: Values, without_data: int) -> int:
    if not 0 <= element < tensor.tensor_type.size:
        raise KohakuError(f"{_name(tensor)} has no element {element}")
    known = tensor.source is None or tensor.source in values
    return int(contents(tensor, values).flat[element]) if known else without_data


def _name(tensor: choreo.Tensor) -> str:
    return f"input {tensor.source.key!r}" if isinstance(tensor.source, choreo.Input) else describe(tensor)
