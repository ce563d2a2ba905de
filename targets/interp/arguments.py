"""What one run of a section is given."""

from collections.abc import Mapping

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import walk
from kohaku_ir.dialects.choreo.control import sweep
from kohaku_ir.dialects.choreo.sections import Invocation
from kohaku_ir.ir.affine import value_at
from kohaku_ir.ir.op import Op
from kohaku_ir.runtime.arguments import Values, looked_up, trip_rounds


class Arguments:
    """Making one checks every integer that the section may use, so a run is refused before it starts."""

    def __init__(self, invocation: Invocation, values: Values) -> None:
        self.section, self._values = invocation.section, values
        self.bindings = dict(zip(self.section.params, invocation.bindings, strict=True))
        self.trips: dict[choreo.Trip, int] = {}
        if any(param.dtype == "index" for param in self.bindings):
            self.trips = {trip: trip_rounds(trip, invocation, values) for trip in self.section.trips}
            for step in self.section.nested():
                if isinstance(step, choreo.ReadTiles | choreo.WriteTiles) and step.pattern.lookup:
                    start, dims = sweep(step.pattern.lookup.element, self.trips)
                    for element in walk(dims).tolist():
                        self._row(step.pattern.lookup, start + element)

    def offset(self, lookup: choreo.Lookup | None, counters: Mapping[Op, int]) -> int:
        """The words that a lookup adds to its pattern's base."""
        return 0 if lookup is None else self._row(lookup, value_at(lookup.element, counters)) * lookup.stride

    def _row(self, lookup: choreo.Lookup, element: int) -> int:
        tensor, base = self.bindings[lookup.source]
        return looked_up(tensor, base + element, lookup.extent, self._values)
