"""What integer inputs mean to one run of a section: its trips' counts and its lookups' offsets."""

from collections.abc import Mapping

import numpy as np

from kohaku_ir.dialects.choreo.access import Lookup, Trip, walk
from kohaku_ir.dialects.choreo.memory import Input
from kohaku_ir.dialects.choreo.resources import Param
from kohaku_ir.dialects.choreo.sections import Invocation
from kohaku_ir.dialects.choreo.steps import ReadTiles, WriteTiles, sweep
from kohaku_ir.errors import KohakuError
from kohaku_ir.host import contents
from kohaku_ir.ir.affine import value_at
from kohaku_ir.ir.diagnostics import describe
from kohaku_ir.ir.op import Op


class Arguments:
    """Making one checks every value that the section may use, so a run is refused before it starts."""

    def __init__(self, invocation: Invocation, values: Mapping[Op, np.ndarray]) -> None:
        """`values` are those of `host.known_values`."""
        section = invocation.section
        self.invocation, self._known = invocation, values
        self.bindings = dict(zip(section.params, invocation.bindings, strict=True))
        self.trips: dict[Trip, int] = {}
        if not any(param.dtype == "index" for param in self.bindings):
            return
        for trip in section.trips:
            value = self._checked(trip.source, np.array([trip.element]), trip.least, trip.most)[0]
            self.trips[trip] = trip.rounds(int(value))
        for step in section.nested():
            if isinstance(step, ReadTiles | WriteTiles) and (lookup := step.pattern.lookup) is not None:
                start, dims = sweep(lookup.element, self.trips)
                self._checked(lookup.source, start + walk(dims), -lookup.extent, lookup.extent - 1)

    def offset(self, lookup: Lookup | None, counters: Mapping[Op, int]) -> int:
        """The words that a lookup adds to its pattern's base."""
        if lookup is None:
            return 0
        element = self.bindings[lookup.source][1] + value_at(lookup.element, counters)
        return int(self._values(lookup.source)[1][element]) % lookup.extent * lookup.stride

    def _values(self, param: Param) -> tuple[str, np.ndarray]:
        tensor = self.bindings[param][0]
        source = tensor.source
        name = f"input {source.key!r}" if isinstance(source, Input) else describe(source or tensor)
        return name, contents(tensor, self._known).reshape(-1)

    def _checked(self, param: Param, elements: np.ndarray, least: int, most: int) -> np.ndarray:
        name, values = self._values(param)
        elements = elements + self.bindings[param][1]
        if elements.min() < 0 or elements.max() >= len(values):
            raise KohakuError(f"{name} has {len(values)} elements, but the program reads beyond them")
        chosen = values[elements].astype(np.int64)
        refused = chosen[(chosen < least) | (chosen > most)]
        if len(refused):
            raise KohakuError(f"{name} holds {refused[0]}, but the program admits {least} to {most}")
        return chosen
