"""The ops of an engine's program. Only `reserve`, `wait`, `sem_wait` and `barrier` block."""

import attrs

from kohaku_ir.dialects.choreo.access import Pattern, View
from kohaku_ir.dialects.choreo.bodies import Gemm, Kernel
from kohaku_ir.dialects.choreo.resources import Fifo, Group, Param, Semaphore
from kohaku_ir.errors import KohakuError
from kohaku_ir.ir.affine import Affine, Index
from kohaku_ir.ir.op import Op, op, operand


@attrs.frozen(eq=False, repr=False)
class Step(Op):
    def check(self) -> None:
        if self.parent is None or self.parent.name not in ("choreo.engine", "choreo.loop"):
            raise KohakuError("it must stand in an engine's program")


@attrs.frozen(eq=False, repr=False)
class PageStep(Step):
    buffer: Fifo = operand()
    pages: int = 1

    def check(self) -> None:
        super().check()
        if self.pages < 1:
            raise KohakuError(f"it must move at least one page, not {self.pages}")


@op("choreo.reserve")
class Reserve(PageStep):
    """Wait for that many more free pages, and claim them."""


@op("choreo.push")
class Push(PageStep):
    """Hand the oldest filled pages to the consumer."""


@op("choreo.wait")
class Wait(PageStep):
    """Wait until that many pages are queued, counting from the front, and make them visible."""


@op("choreo.pop")
class Pop(PageStep):
    """Free the front pages."""


@op("choreo.read_tiles")
class ReadTiles(Step):
    """Start to copy words of a tensor, or zeros if there is none, into a buffer.

    At `offset` 0 it fills the oldest unfilled reserved page. At another, it adds to the page last filled.
    """

    tensor: Param | None = operand()
    pattern: Pattern = operand()
    buffer: Fifo = operand()
    offset: int = 0


@op("choreo.read_barrier")
class ReadBarrier(Step):
    """Wait until this engine's reads have landed."""


@op("choreo.write_tiles")
class WriteTiles(Step):
    """Start to copy the front page, from tile `offset` on, to words of a tensor."""

    buffer: Fifo = operand()
    tensor: Param = operand()
    pattern: Pattern = operand()
    offset: int = 0


@op("choreo.write_barrier")
class WriteBarrier(Step):
    """Wait until this engine's writes, all but those of its last `keep` pages, are in memory."""

    keep: int = 0


@op("choreo.flush")
class Flush(Step):
    """Wait until this engine's writes and multicasts have left their source."""


@op("choreo.mcast_send")
class McastSend(Step):
    """Start to copy the newest filled pages into each receiver's reservation.

    With `discard` the sender gives up those pages and their reservation, and does not push them.
    """

    buffer: Fifo = operand()
    group: Group = operand()
    pages: int = 1
    discard: bool = False


@op("choreo.mcast_set_valid")
class McastSetValid(Step):
    """Set the semaphore to 1 at each receiver."""

    semaphore: Semaphore = operand()
    group: Group = operand()


@op("choreo.sem_set")
class SemSet(Step):
    """Overwrite this site's cell."""

    semaphore: Semaphore = operand()
    value: int = 0


@op("choreo.sem_inc")
class SemInc(Step):
    """Add to the cell at a site."""

    semaphore: Semaphore = operand()
    at: str
    by: int = 1


@op("choreo.sem_wait")
class SemWait(Step):
    """Wait until this site's cell is at least `value`, or equal to it if `exact`. The cell is left alone."""

    semaphore: Semaphore = operand()
    value: Index = operand()
    exact: bool = False


@op("choreo.acquire_acc")
class AcquireAcc(Step):
    """Take that many tiles of the site's accumulator, zeroed."""

    tiles: int


@op("choreo.release_acc")
class ReleaseAcc(Step):
    """Discard the accumulator."""


@op("choreo.compute")
class Compute(Step):
    """Run a body on visible pages. It fills the oldest unfilled reserved page of each of `outs`.

    A kernel without accumulators needs no acquire.
    """

    function: Gemm | Kernel
    ins: tuple[View, ...] = operand(default=(), converter=tuple)
    outs: tuple[Fifo, ...] = operand(default=(), converter=tuple)

    def check(self) -> None:
        super().check()
        body = self.function
        if isinstance(body, Gemm):
            if len(self.ins) != 2 or self.outs:
                raise KohakuError("a Gemm takes two views and leaves its result in the accumulator")
        elif not (
            all(0 <= load.view < len(self.ins) for load in body.loads)
            and all(0 <= store.view < len(self.outs) for store in body.stores)
        ):
            raise KohakuError(f"its kernel reaches beyond {len(self.ins)} ins or {len(self.outs)} outs")


@op("choreo.pack_acc")
class PackAcc(Step):
    """Round the accumulator's first tiles to FP16 and fill the oldest unfilled reserved page with them."""

    buffer: Fifo = operand()
    tiles: int


@op("choreo.loop")
class Loop(Step):
    """Run the body `count` times. In an affine expression the op stands for its counter."""

    has_body = True
    prefix = "i"

    count: int

    @property
    def counter(self) -> Affine:
        return Affine(0, ((self, 1),))

    def check(self) -> None:
        super().check()
        if self.count < 0:
            raise KohakuError(f"it cannot run {self.count} times")
