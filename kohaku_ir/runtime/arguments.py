"""What integer inputs mean to a run: the counts of trips and the rows of lookups, each checked."""

from collections.abc import Mapping

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import Invocation
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.op import Op
from kohaku_ir.runtime.packing import contents
from kohaku_ir.support.errors import KohakuError

Values = Mapping[Op, np.ndarray]
"""What the host knows before the run. Without data, trips run their most and lookups find 0."""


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
