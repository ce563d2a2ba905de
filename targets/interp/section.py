"""One run of a section. It takes nothing on trust from the verifier, so each checks the other."""

import bisect
import random
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kohaku_ir.dialects import choreo
from kohaku_ir.formula import LANES
from kohaku_ir.ir.affine import value_at
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.safety.proof.faults import fault, title
from kohaku_ir.safety.proof.stalls import Stall, explain
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.targets.interp import arithmetic
from kohaku_ir.targets.interp.arguments import Arguments
from kohaku_ir.targets.interp.schedules import Schedule
from kohaku_ir.targets.interp.state import Buffer, Running, Transfer

_LEAST_NORMAL = 2.0**-14


class SectionRun:
    """Each `_op` method performs the op of its name. One that has to wait returns what it waits on."""

    def __init__(
        self, arguments: Arguments, memory: Mapping[choreo.Tensor, np.ndarray], schedule: Schedule
    ) -> None:
        section = arguments.section
        self.arguments, self.memory, self.schedule = arguments, memory, schedule
        self.chance = random.Random(schedule.seed)
        engines = section.engines
        ranking = schedule.ranking([engine.kind for engine in engines])
        self.engines = [Running(engines[number], arguments.trips) for number in ranking]
        self.buffers: dict[choreo.Fifo, Buffer] = {}
        self.cells: dict[tuple[choreo.Semaphore, str], int] = {}
        for op in section.body:
            if isinstance(op, choreo.Fifo):
                self.buffers[op] = Buffer(op, None if op.alias is None else self.buffers[op.alias])
            elif isinstance(op, choreo.Semaphore):
                self.cells |= {(op, site): op.init for site in op.sites}
        self.accumulators: dict[str, np.ndarray] = {}
        self.arrivals: Counter[tuple[choreo.Group, str]] = Counter()
        self.under_way: list[Transfer] = []
        self.ready = [rank for rank, engine in enumerate(self.engines) if engine.step is not None]
        self.waiting: dict[object, list[int]] = {}
        self.saturated = False

    def run(self) -> None:
        rank, performers = -1, dict[type, Callable[[Running, Any], object]]()
        while self.ready:
            rank = self.schedule.pick(self.ready, rank, self.chance)
            engine = self.engines[rank]
            step: Any = engine.step
            if type(step) not in performers:
                if not hasattr(self, method := "_" + step.name.removeprefix("choreo.")):
                    raise refuse(step, "invalid-op", "an engine runs only the choreography's own ops")
                performers[type(step)] = getattr(self, method)
            obstacle = performers[type(step)](engine, step)
            if obstacle is None:
                engine.advance()
            else:
                self.waiting.setdefault(obstacle, []).append(rank)
            if obstacle is not None or engine.step is None:
                self.ready.remove(rank)
            if self.under_way and self.chance.random() < 0.3:
                self._hasten()
        stalls = [self._stall(engine) for engine in self.engines if engine.step is not None]
        if stalls:
            raise explain(stalls, self.arguments.trips)
        self._check_end()

    def _changed(self, resource: object) -> None:
        for rank in self.waiting.pop(resource, ()):
            bisect.insort(self.ready, rank)

    def _start(self, transfer: Transfer, *lists: list[Transfer]) -> None:
        for transfers in lists:
            transfers.append(transfer)
        if self.schedule.transfers == "early":
            transfer.land()
        elif self.schedule.transfers == "seeded":
            self.under_way.append(transfer)

    def _hasten(self) -> None:
        at = self.chance.randrange(len(self.under_way))
        if self.under_way[at].data is None:
            self.under_way[at].leave()
        else:
            self.under_way.pop(at).land()

    @staticmethod
    def _land(transfers: list[Transfer]) -> None:
        # Nothing orders transfers that one barrier ends, so the least expected order is allowed.
        for transfer in reversed(transfers):
            transfer.land()

    def _fault(self, engine: Running, code: str, message: str) -> KohakuError:
        return fault(code, message, (engine.at, ""))

    def _reserve(self, engine: Running, step: choreo.Reserve) -> object:
        buffer = self.buffers[step.buffer]
        if buffer.free < step.pages:
            return buffer
        buffer.reserved += step.pages
        return None

    def _push(self, engine: Running, step: choreo.Push) -> None:
        buffer = self._filled(engine, step.buffer, step.pages)
        buffer.filled -= step.pages
        buffer.reserved -= step.pages
        buffer.queued += step.pages
        self._changed(buffer)

    def _wait(self, engine: Running, step: choreo.Wait) -> object:
        buffer = self.buffers[step.buffer]
        if buffer.queued < step.pages:
            return buffer
        buffer.visible = max(buffer.visible, step.pages)
        return None

    def _pop(self, engine: Running, step: choreo.Pop) -> None:
        self._visible(engine, step.buffer, step.pages - 1)
        buffer = self.buffers[step.buffer]
        buffer.visible -= step.pages
        buffer.queued -= step.pages
        buffer.popped += step.pages
        self._changed(buffer)

    def _visible(self, engine: Running, fifo: choreo.Fifo, position: int) -> np.ndarray:
        if position >= self.buffers[fifo].visible:
            raise self._fault(engine, "not-visible", f"page {position} of {title(fifo)} is not visible")
        return self.buffers[fifo].page(position)

    def _filled(self, engine: Running, fifo: choreo.Fifo, pages: int) -> Buffer:
        if self.buffers[fifo].filled < pages:
            raise self._fault(engine, "unfilled", f"{title(fifo)} has too few filled pages")
        return self.buffers[fifo]

    def _fill(self, engine: Running, fifo: choreo.Fifo) -> np.ndarray:
        buffer = self.buffers[fifo]
        if buffer.filled == buffer.reserved:
            raise self._fault(engine, "not-reserved", f"{title(fifo)} has no reserved page left to fill")
        position = buffer.queued + buffer.filled
        for other in buffer.family:
            start = buffer.start_of(position)
            if other is not buffer and other.holds(start, start + fifo.page_tiles):
                raise self._fault(engine, "aliased-memory", f"{title(other.fifo)} still holds a page there")
        buffer.filled += 1
        return buffer.page(position)

    def _addressed(
        self, engine: Running, param: choreo.Param, pattern: choreo.Pattern
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | slice]:
        """The tensor's memory, the words to move, and their places in the walk."""
        tensor, base = self.arguments.bindings[param]
        words, inside = pattern.addresses(engine.counters)
        words = words if inside is None else words[inside]
        words += base + self.arguments.offset(pattern.lookup, engine.counters)
        if len(words) and not 0 <= words.min() <= words.max() < len(self.memory[tensor]):
            raise self._fault(engine, "out-of-tensor", f"it reaches outside {title(tensor)}")
        return self.memory[tensor], words, slice(None) if inside is None else inside

    def _read_tiles(self, engine: Running, step: choreo.ReadTiles) -> None:
        fifo, param = step.buffer, step.tensor
        if step.offset:
            buffer = self._filled(engine, fifo, 1)
            page = buffer.page(buffer.queued + buffer.filled - 1)
        else:
            page = self._fill(engine, fifo)
        source = None if param is None else self._addressed(engine, param, step.pattern)

        def take() -> np.ndarray:
            data = np.zeros((step.pattern.words, LANES), np.float16)
            if source is not None:
                data[source[2]] = source[0][source[1]]
            return data

        def put(data: np.ndarray) -> None:
            if fifo.space == "a" or fifo.space == "b":
                data = arithmetic.entries(data, "fp16" if param is None else param.dtype, fifo.space)
            page[step.offset : step.offset + len(data)] = data

        self._start(Transfer(engine.at, take, put), engine.reads)

    def _read_barrier(self, engine: Running, step: choreo.ReadBarrier) -> None:
        self._land(engine.reads)
        engine.reads = []

    def _write_tiles(self, engine: Running, step: choreo.WriteTiles) -> None:
        tiles = self._visible(engine, step.buffer, 0)[step.offset : step.offset + step.pattern.words]
        memory, words, places = self._addressed(engine, step.tensor, step.pattern)
        if not memory.flags.writeable:
            raise self._fault(engine, "read-only", "an input or a constant is never written")
        page = step.buffer, self.buffers[step.buffer].popped

        def put(data: np.ndarray) -> None:
            memory[words] = data
            self.saturated |= not step.saturates and bool((np.abs(data) == arithmetic.FP16_MAX).any())

        transfer = Transfer(engine.at, lambda: arithmetic.to_fp16(tiles[places]), put, page)
        self._start(transfer, engine.writes, engine.unflushed)

    def _write_barrier(self, engine: Running, step: choreo.WriteBarrier) -> None:
        writes, kept = engine.writes, len(engine.writes)
        for _ in range(min(step.keep, kept)):
            page = writes[kept - 1].page
            while kept and writes[kept - 1].page == page:
                kept -= 1
        self._land(writes[:kept])
        del writes[:kept]
        if not step.keep:
            self._land(engine.sends)
            engine.sends, engine.unflushed = [], []

    def _flush(self, engine: Running, step: choreo.Flush) -> None:
        for transfer in engine.unflushed:
            transfer.leave()
        engine.unflushed = []

    def _mcast_send(self, engine: Running, step: choreo.McastSend) -> None:
        buffer = self._filled(engine, step.buffer, step.pages)
        for position in range(buffer.queued + buffer.filled - step.pages, buffer.queued + buffer.filled):
            copies = [(self._fill(engine, fifo), fifo) for fifo in step.group.receivers]

            def put(data: np.ndarray, copies: list[tuple[np.ndarray, choreo.Fifo]] = copies) -> None:
                for page, fifo in copies:
                    tiles = data[: len(page)]
                    page[: len(tiles)] = (
                        tiles if fifo.holds_entries else arithmetic.rounded(tiles, fifo.dtype)
                    )

            self._start(Transfer(engine.at, buffer.page(position).copy, put), engine.sends, engine.unflushed)
        if step.discard:
            buffer.filled -= step.pages
            buffer.reserved -= step.pages

    def _mcast_set_valid(self, engine: Running, step: choreo.McastSetValid) -> None:
        for transfer in list(engine.sends):
            send = transfer.at.step
            assert isinstance(send, choreo.McastSend)
            if send.group is step.group and (send.hold_path or transfer not in engine.unflushed):
                transfer.land()
                engine.sends.remove(transfer)
        for fifo in step.group.receivers:
            self._store((step.semaphore, fifo.site), 1)

    def _store(self, cell: tuple[choreo.Semaphore, str], value: int) -> None:
        self.cells[cell] = value
        self._changed(cell)

    def _sem_set(self, engine: Running, step: choreo.SemSet) -> None:
        self._store((step.semaphore, engine.site), step.value)

    def _sem_inc(self, engine: Running, step: choreo.SemInc) -> None:
        self._store((step.semaphore, step.at), self.cells[step.semaphore, step.at] + step.by)

    def _sem_wait(self, engine: Running, step: choreo.SemWait) -> object:
        cell, wanted = (step.semaphore, engine.site), value_at(step.value, engine.counters)
        return None if (self.cells[cell] == wanted if step.exact else self.cells[cell] >= wanted) else cell

    def _barrier(self, engine: Running, step: choreo.Barrier) -> object:
        group = step.group
        if not engine.at_barrier:
            self.arrivals[group, engine.site] += 1
            self._changed(group)
        own = self.arrivals[group, engine.site]
        engine.at_barrier = any(self.arrivals[group, site] < own for site in group.sites)
        return group if engine.at_barrier else None

    def _acquire_acc(self, engine: Running, step: choreo.AcquireAcc) -> None:
        if engine.site in self.accumulators:
            raise self._fault(engine, "accumulator", "the accumulator is held already")
        self.accumulators[engine.site] = np.zeros((step.tiles, LANES))

    def _release_acc(self, engine: Running, step: choreo.ReleaseAcc) -> None:
        self._accumulator(engine, 1)
        del self.accumulators[engine.site]

    def _accumulator(self, engine: Running, tiles: int) -> np.ndarray:
        if not tiles:
            return np.zeros((0, LANES))
        if engine.site not in self.accumulators:
            raise self._fault(engine, "accumulator", "the accumulator is not held")
        if tiles > len(self.accumulators[engine.site]):
            raise self._fault(engine, "accumulator-overflow", f"fewer than {tiles} tiles are acquired")
        return self.accumulators[engine.site][:tiles]

    def _compute(self, engine: Running, step: choreo.Compute) -> None:
        body, counters = step.function, engine.counters
        accumulator = self._accumulator(engine, body.acc_tiles)
        if step.acc_reload is not None:
            accumulator[...] = self._visible(engine, step.acc_reload, 0)[: body.acc_tiles]
        pages = [self._visible(engine, view.buffer, value_at(view.page, counters)) for view in step.ins]
        offsets = [value_at(view.offset, counters) for view in step.ins]
        with np.errstate(all="ignore"):
            if isinstance(body, choreo.Gemm):
                arithmetic.sweep(body, pages[0][offsets[0] :], pages[1][offsets[1] :], accumulator)
            else:
                outs = [(self._fill(engine, fifo), fifo.dtype) for fifo in step.outs]
                arithmetic.run_kernel(body, list(zip(pages, offsets, strict=True)), outs, accumulator)

    def _pack_acc(self, engine: Running, step: choreo.PackAcc) -> None:
        values = self._accumulator(engine, step.tiles)
        tiles = self._fill(engine, step.buffer)[: step.tiles]
        tiles[...] = arithmetic.rounded(values + tiles if step.accumulate else values, step.buffer.dtype)
        if step.buffer.dtype == "fp16":
            tiles[np.abs(tiles) < _LEAST_NORMAL] *= 0

    def _stall(self, engine: Running) -> Stall:
        step, has, wants = engine.step, 0, 0
        if isinstance(step, choreo.Reserve | choreo.Wait):
            buffer = self.buffers[step.buffer]
            has, wants = buffer.queued if isinstance(step, choreo.Wait) else buffer.free, step.pages
        elif isinstance(step, choreo.SemWait):
            has, wants = self.cells[step.semaphore, engine.site], value_at(step.value, engine.counters)
        return Stall(*engine.at, has, wants)

    def _check_end(self) -> None:
        for engine in self.engines:
            for transfer in (*engine.reads, *engine.writes, *engine.sends):
                if not transfer.landed:
                    raise fault(
                        "in-flight", "the section ends before a transfer has landed", (transfer.at, "")
                    )
            if engine.site in self.accumulators:
                raise refuse(engine.engine, "leftover", f"{engine.site} never releases the accumulator")
        for fifo, buffer in self.buffers.items():
            if buffer.queued or buffer.reserved:
                message = f"{title(fifo)} ends with {buffer.queued} queued and {buffer.reserved} reserved"
                raise refuse(fifo, "leftover", message)
