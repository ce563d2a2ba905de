"""The ops of an engine's program. Only `reserve`, `wait`, `sem_wait` and `barrier` block.

Each checks what can be seen from where it stands. What takes a run to see is left to the prover.
"""

from kohaku_ir.dialects.choreo.access import Dims, Pattern, View, span
from kohaku_ir.dialects.choreo.bodies import Gemm, Kernel
from kohaku_ir.dialects.choreo.control import Step, extremes
from kohaku_ir.dialects.choreo.resources import Fifo, Group, Param, Semaphore
from kohaku_ir.ir.affine import Index
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.op import op, op_family, operand
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.limits import limits


@op_family
class PageStep(Step):
    buffer: Fifo = operand()
    pages: int = 1

    def check(self) -> None:
        super().check()
        self._require_local(self.buffer)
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

    @property
    def tiles(self) -> int:
        return self.pattern.words // self.buffer.tile_words(self.tensor)

    def check(self) -> None:
        super().check()
        self._check_transfer(self.tensor, self.pattern, self.buffer, self.offset)


@op("choreo.read_barrier")
class ReadBarrier(Step):
    """Wait until this engine's reads have landed."""


@op("choreo.write_tiles")
class WriteTiles(Step):
    """Start to copy the front page, from tile `offset` on, to words of a tensor."""

    runs_in_trips = False

    buffer: Fifo = operand()
    tensor: Param = operand()
    pattern: Pattern = operand()
    offset: int = 0
    saturates: bool = False
    """The page is meant to hold FP16's greatest values, as a mask is, so no run reports them as a loss."""

    def check(self) -> None:
        super().check()
        if self.buffer.holds_entries:
            raise KohakuError("entries cannot be written back; only a Gemm reads an operand side")
        self._check_transfer(self.tensor, self.pattern, self.buffer, self.offset)


@op("choreo.write_barrier")
class WriteBarrier(Step):
    """Wait until this engine's writes, all but those of its last `keep` pages, are in memory."""

    keep: int = 0

    def check(self) -> None:
        super().check()
        if self.keep < 0:
            raise KohakuError(f"it cannot keep {self.keep} pages")


@op("choreo.flush")
class Flush(Step):
    """Wait until this engine's writes and multicasts have left their source."""


@op("choreo.mcast_send")
class McastSend(Step):
    """Start to copy the newest filled pages into each receiver's reservation.

    With `discard` the sender gives up those pages and their reservation, and does not push them.
    The copy has landed at the group's next `mcast_set_valid`, if a `flush` came between or with `hold_path`.
    """

    runs_in_trips = False

    buffer: Fifo = operand()
    group: Group = operand()
    pages: int = 1
    discard: bool = False
    hold_path: bool = False

    def check(self) -> None:
        super().check()
        self._require_local(self.buffer)
        self._require_sender(self.group)
        if self.pages < 1:
            raise KohakuError(f"it must send at least one page, not {self.pages}")
        if any(other.holds_entries != self.buffer.holds_entries for other in self.group.receivers):
            raise KohakuError("the sender and the receivers must all hold entries, or all hold words")


@op("choreo.mcast_set_valid")
class McastSetValid(Step):
    """Set the semaphore to 1 at each receiver."""

    runs_in_trips = False

    semaphore: Semaphore = operand()
    group: Group = operand()

    def check(self) -> None:
        super().check()
        self._require_sender(self.group)
        for buffer in self.group.receivers:
            self._require_cell(self.semaphore, buffer.site)


@op_family
class Signal(Step):
    runs_in_trips = False
    runs_on_host = True


@op("choreo.sem_set")
class SemSet(Signal):
    """Overwrite this site's cell."""

    semaphore: Semaphore = operand()
    value: int = 0

    def check(self) -> None:
        super().check()
        self._require_cell(self.semaphore, self.site)
        if self.value < 0:
            raise KohakuError(f"a cell is unsigned, so it cannot hold {self.value}")


@op("choreo.sem_inc")
class SemInc(Signal):
    """Add to the cell at a site."""

    site_fields = ("at",)

    semaphore: Semaphore = operand()
    at: str
    by: int = 1

    def check(self) -> None:
        super().check()
        self._require_cell(self.semaphore, self.at)
        if self.by < 1:
            raise KohakuError(f"it must add 1 or more, not {self.by}")


@op("choreo.sem_wait")
class SemWait(Signal):
    """Wait until this site's cell is at least `value`, or equal to it if `exact`. The cell is left alone."""

    semaphore: Semaphore = operand()
    value: Index = operand()
    exact: bool = False

    def check(self) -> None:
        super().check()
        self._require_cell(self.semaphore, self.site)
        self._require_in_scope(self.value)


@op("choreo.barrier")
class Barrier(Signal):
    """Wait until one engine at each site of the group has reached as many of its barriers as this one."""

    group: Group = operand()

    def check(self) -> None:
        super().check()
        if self.site not in self.group.sites:
            raise refuse(self, "wrong-site", f"{self.site} is not in the group {self.group.sites}")


@op("choreo.acquire_acc")
class AcquireAcc(Step):
    """Take that many tiles of the site's accumulator, zeroed."""

    tiles: int

    def check(self) -> None:
        super().check()
        if self.tiles < 1:
            raise KohakuError(f"it must take at least one tile, not {self.tiles}")
        limits.require("buffer_tiles", self.tiles, "this accumulator")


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
    acc_reload: Fifo | None = operand(default=None)
    """Its front page first replaces the tiles of the accumulator that the body uses."""
    lossy: bool = False
    """Allows a reload from FP16, which is narrower than the accumulator."""

    def reads(self) -> list[tuple[View, int, Dims]]:
        """The tiles that it reads: each walk with its start, counted from the offset of its view."""
        body = self.function
        if isinstance(body, Gemm):
            sizes = zip(self.ins, (body.rows, body.columns), strict=True)
            walks: list[tuple[View, int, Dims]] = [(v, 0, ((n * body.blocks, 1),)) for v, n in sizes]
        else:
            walks = [(self.ins[load.view], load.offset, body.dims(load)) for load in body.loads]
        if self.acc_reload is not None:
            walks.append((View(self.acc_reload), 0, ((body.acc_tiles, 1),)))
        return walks

    def check(self) -> None:
        super().check()
        self._check_buffers()
        for view in self.ins:
            self._require_in_scope(view.page, view.offset)
            first, last = extremes(view.page)
            if first < 0 or last >= view.buffer.depth:
                message = f"it views pages {first} to {last}, but the buffer has {view.buffer.depth}"
                raise refuse(self, "exceeds-depth", message)
        for view, start, dims in self.reads():
            (first, last), (low, high) = extremes(view.offset), span(dims)
            self._require_in_page(view.buffer, first + start + low, last + start + high)
        if isinstance(self.function, Kernel):
            limits.require("buffer_tiles", self.function.points, "this kernel")
            for store in self.function.stores:
                low, high = span(self.function.dims(store))
                self._require_in_page(self.outs[store.view], store.offset + low, store.offset + high)

    def _check_buffers(self) -> None:
        body, reload = self.function, self.acc_reload
        buffers = [*(view.buffer for view in self.ins), *self.outs]
        if isinstance(body, Gemm):
            if [buffer.space for buffer in buffers] != ["a", "b"] or self.outs:
                raise KohakuError('a Gemm takes views of the spaces "a" and "b", and has no outs')
        elif not (
            all(0 <= load.view < len(self.ins) for load in body.loads)
            and all(0 <= store.view < len(self.outs) for store in body.stores)
        ):
            raise KohakuError(f"its kernel reaches beyond {len(self.ins)} ins or {len(self.outs)} outs")
        elif any(buffer.holds_entries for buffer in buffers):
            raise KohakuError("a kernel works on words, not on entries")
        if reload is not None:
            if reload.holds_entries or not body.acc_tiles:
                raise KohakuError("a reload takes a buffer of words, and a body that accumulates")
            if reload.dtype == "fp16" and not self.lossy:
                hint = 'give the buffer dtype="fp22" or "e8m15", or accept the loss with lossy=True'
                raise refuse(self, "narrow-spill", "it reloads partial sums that were rounded to FP16", hint)
            buffers.append(reload)
        for buffer in buffers:
            self._require_local(buffer)


@op("choreo.pack_acc")
class PackAcc(Step):
    """Round the accumulator's first tiles to the buffer's dtype and fill the oldest unfilled reserved page.

    With `accumulate` they are added to what the page's slot last held, even if that has been popped.
    """

    buffer: Fifo = operand()
    tiles: int
    accumulate: bool = False

    def check(self) -> None:
        super().check()
        self._require_local(self.buffer)
        if self.buffer.holds_entries or self.tiles < 1:
            raise KohakuError("it packs one tile or more into a buffer of words")
        self._require_in_page(self.buffer, 0, self.tiles - 1)
