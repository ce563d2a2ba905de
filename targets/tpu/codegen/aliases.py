"""Which words of which tensor a transfer may touch, where several parameters can name one tensor."""

from collections.abc import Sequence

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import under_any_lookup
from kohaku_ir.targets.tpu.codegen.actions import Words


class Aliases:
    """A tensor goes by the number of the first parameter that is bound to it."""

    def __init__(self, section: choreo.Section, firsts: Sequence[tuple[int, int]]) -> None:
        """`firsts` gives, for each parameter, the first one with its tensor and its distance from that."""
        self._firsts = firsts
        number = {param: firsts[k][0] for k, param in enumerate(section.params)}
        ops = section.nested()
        self._written = {number[op.tensor] for op in ops if isinstance(op, choreo.WriteTiles)}
        self._read = {number[op.tensor] for op in ops if isinstance(op, choreo.ReadTiles) and op.tensor}

    def tensor_of(self, words: Words) -> int:
        return self._firsts[words.base.param][0]

    def is_written(self, words: Words) -> bool:
        """Whether the section writes any part of their tensor."""
        return self.tensor_of(words) in self._written

    def is_read(self, words: Words) -> bool:
        """Whether the section reads any part of their tensor."""
        return self.tensor_of(words) in self._read

    def offsets(self, words: Words) -> np.ndarray:
        """The words within bounds, for every value that a lookup admits."""
        offsets, inside = choreo.Pattern(words.start, words.dims, words.bounds).addresses({})
        offsets = (offsets if inside is None else offsets[inside]) + self._firsts[words.base.param][1]
        lookup = words.base.indirection
        if lookup is None:
            return offsets
        return under_any_lookup(offsets, lookup.extent, lookup.stride)

    def overlap(self, one: Words, other: Words) -> bool:
        if self.tensor_of(one) != self.tensor_of(other):
            return False
        if one.base.indirection == other.base.indirection:
            # One element of the input moves both by the same distance.
            one, other = (
                words._replace(base=words.base._replace(indirection=None)) for words in (one, other)
            )
        return bool(np.isin(self.offsets(one), self.offsets(other)).any())
