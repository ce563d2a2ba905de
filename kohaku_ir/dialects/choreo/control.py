"""What all ops of an engine's program have in common, and the loop that repeats them."""

from collections.abc import Mapping
from typing import ClassVar

from kohaku_ir.dialects.choreo.access import Dims, Pattern, Trip, span
from kohaku_ir.dialects.choreo.resources import Fifo, Group, Param, Semaphore
from kohaku_ir.ir.affine import Affine, Index
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.op import Op, op, op_family, operand
from kohaku_ir.support.errors import KohakuError


@op_family
class Step(Op):
    runs_in_trips: ClassVar[bool] = True
    """False for ops whose effects leave the site: what they add up to would depend on the count."""
    runs_on_host: ClassVar[bool] = False

    @property
    def loops(self) -> list["Loop"]:
        """The loops around it, the outermost first."""
        loops = []
        outer = self.parent
        while isinstance(outer, Loop):
            loops.append(outer)
            outer = outer.parent
        return loops[::-1]

    @property
    def engine(self) -> Op:
        outer = self.parent
        while isinstance(outer, Loop):
            outer = outer.parent
        if outer is None or outer.name != "choreo.engine":
            raise KohakuError("it must stand in an engine's program")
        return outer

    @property
    def site(self) -> str:
        return self.engine.site  # type: ignore[attr-defined]

    def check(self) -> None:
        if self.engine.kind == "host" and not self.runs_on_host:  # type: ignore[attr-defined]
            raise refuse(self, "wrong-site", "the host only posts and waits; it moves no data")
        if not self.runs_in_trips:
            self._require_no_trip()

    def _require_no_trip(self) -> None:
        if any(isinstance(loop.count, Trip) for loop in self.loops):
            message = f"{self.name} cannot stand in a loop whose count is read from an input"
            raise refuse(self, "trip", message, "such a loop may read and compute; do the rest after it")

    def _require_local(self, buffer: Fifo) -> None:
        if buffer.site != self.site:
            message = f"the buffer is at {buffer.site}, but this engine is at {self.site}"
            raise refuse(self, "wrong-site", message, "pages reach another site by choreo.mcast_send")

    def _require_cell(self, semaphore: Semaphore, site: str) -> None:
        if site not in semaphore.sites:
            message = f"the semaphore has no cell at {site}, only at {', '.join(semaphore.sites)}"
            raise refuse(self, "wrong-site", message)

    def _require_sender(self, group: Group) -> None:
        if group.sender != self.site or not group.receivers:
            raise refuse(self, "wrong-site", f"{self.site} is not the sender of a group with receivers")

    def _require_in_scope(self, *indices: Index) -> None:
        counters = [loop for index in indices if isinstance(index, Affine) for loop, _ in index.terms]
        if counters and not set(counters) <= set(self.loops):
            raise KohakuError("it uses a counter that belongs to no loop around it")

    def _require_in_page(self, buffer: Fifo, first: int, last: int) -> None:
        if first < 0 or last >= buffer.page_tiles:
            message = f"it reaches tiles {first} to {last}, but a page has {buffer.page_tiles}"
            raise refuse(self, "out-of-page", message, "move less at a time, or make the pages larger")

    def _check_transfer(self, tensor: Param | None, pattern: Pattern, buffer: Fifo, offset: int) -> None:
        self._require_local(buffer)
        self._require_in_scope(pattern.base, *(bound.start for bound in pattern.bounds))
        if pattern.lookup is not None:
            self._require_in_scope(pattern.lookup.element)
            if pattern.lookup.source.dtype != "index" or pattern.lookup.extent < 1:
                raise KohakuError("a lookup reads an integer input, and admits at least one value")
        if tensor is not None and tensor.dtype != "fp16" and not buffer.holds_entries:
            raise KohakuError(f"a buffer of words moves FP16 tensors, and this one is {tensor.dtype}")
        if tensor is not None and tensor.dtype == "index":
            raise KohakuError("an integer input stays on the host; use it in a Lookup or a Trip")
        tiles, rest = divmod(pattern.words, buffer.tile_words(tensor))
        if rest:
            raise KohakuError(f"{pattern.words} words are not whole entries of {buffer.tile_words(tensor)}")
        self._require_in_page(buffer, offset, offset + tiles - 1)


def sweep(index: Index, trips: Mapping[Trip, int] | None = None) -> tuple[int, Dims]:
    """Every value of an index: a start and the dimensions of its loops, by default at their longest."""
    if isinstance(index, int):
        return index, ()
    return index.constant, tuple((max(loop.rounds(trips), 1), step) for loop, step in index.terms)  # type: ignore[attr-defined]


def extremes(index: Index) -> tuple[int, int]:
    start, dims = sweep(index)
    low, high = span(dims)
    return start + low, start + high


@op("choreo.loop")
class Loop(Step):
    """Run the body `count` times. In an affine expression the op stands for its counter."""

    has_body = True
    prefix = "i"
    runs_on_host = True

    count: int | Trip = operand()

    @property
    def counter(self) -> Affine:
        return Affine(0, ((self, 1),))

    def rounds(self, trips: Mapping[Trip, int] | None = None) -> int:
        """How often it runs, given the rounds of each trip; by default as often as it may."""
        count = self.count
        if isinstance(count, int):
            return count
        return count.rounds(count.most) if trips is None else trips[count]

    def check(self) -> None:
        super().check()
        if isinstance(self.count, Trip):
            self._require_no_trip()
            if self.count.source.dtype != "index":
                raise refuse(self, "trip", "a trip is read from an integer input")
        elif self.count < 0:
            raise KohakuError(f"it cannot run {self.count} times")
