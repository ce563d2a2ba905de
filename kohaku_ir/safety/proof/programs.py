"""Turns a section into flat programs on the prover's buffers and semaphores."""

from collections.abc import Mapping
from typing import NamedTuple

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.access import bits
from kohaku_ir.dialects.choreo.control import Step, sweep
from kohaku_ir.ir.affine import Affine
from kohaku_ir.ir.op import Op
from kohaku_ir.safety.proof.accumulator import Accumulator
from kohaku_ir.safety.proof.buffers import BufferState
from kohaku_ir.safety.proof.engines import Action, Agenda, EngineState, Event
from kohaku_ir.safety.proof.protocol import Use
from kohaku_ir.safety.proof.semaphores import Gate, SemaphoreState


class LoopEnd:
    """The last instruction of a loop."""

    def __init__(self, start: int, rounds: int) -> None:
        self.start, self.rounds = start, rounds
        self.end = 0


class Threshold(NamedTuple):
    """What a `sem_wait` waits for: a constant, and a step for the counter at each depth."""

    cell: SemaphoreState
    constant: int
    terms: tuple[tuple[int, int], ...]

    def at(self, counters: tuple[int, ...]) -> int:
        value = self.constant
        for depth, step in self.terms:
            value += step * counters[depth]
        return value


class TensorAccess(NamedTuple):
    """An access to a tensor: the clock when it started, and its end."""

    clock: int
    event: Event


def _stop(thread: EngineState, step: object) -> bool:
    return True


def _enter(thread: EngineState, step: object) -> None:
    thread.counters += (0,)


class Programs:
    """Accesses to the tensors `watched` are listed in `transfers` as they run."""

    def __init__(self, uses: list[Use], trips: Mapping[choreo.Trip, int], watched: set[choreo.Param]) -> None:
        by_engine: dict[choreo.Engine, list[Use]] = {}
        for use in uses:
            by_engine.setdefault(use.engine, []).append(use)
        self.trips, self.watched = trips, watched
        self.agenda = Agenda(len(by_engine))
        self.threads = [EngineState(engine, index, self.agenda) for index, engine in enumerate(by_engine)]
        self.rings: dict[choreo.Fifo, BufferState] = {}
        self.cells: dict[tuple[choreo.Semaphore, str], SemaphoreState] = {}
        self.gates: dict[choreo.Group, Gate] = {}
        self.accumulators = [Accumulator() for _ in self.threads]
        self.transfers: list[TensorAccess] = []
        self.thresholds: dict[Step, Threshold] = {}
        self.sets: dict[Step, list[SemaphoreState]] = {}
        self.loops_at: list[list[tuple[LoopEnd, ...]]] = []
        """By thread and instruction, the loops around it."""
        for thread in self.threads:
            self._translate(thread, by_engine[thread.engine])
        memories: dict[choreo.Fifo, list[BufferState]] = {}
        for buffer, ring in self.rings.items():
            memories.setdefault(buffer.alias or buffer, []).append(ring)
        for rings in memories.values():
            for ring in rings:
                ring.aliases = [other for other in rings if other is not ring]

    def _translate(self, thread: EngineState, uses: list[Use]) -> None:
        code = thread.code
        loops_at: list[tuple[LoopEnd, ...]] = []
        open_loops: dict[choreo.Loop, LoopEnd] = {}

        def emit(action: Action, operand: object) -> None:
            code.append((action, operand))
            loops_at.append(tuple(open_loops.values()))

        def close(kept: tuple[choreo.Loop, ...]) -> None:
            for loop in reversed([loop for loop in open_loops if loop not in kept]):
                open_loops[loop].end = len(code)
                emit(_stop, open_loops[loop])
                del open_loops[loop]

        around: tuple[choreo.Loop, ...] = ()
        for use in uses:
            if use.loops is not around:
                close(around := use.loops)
                for loop in around[len(open_loops) :]:
                    emit(_enter, None)
                    open_loops[loop] = LoopEnd(len(code), loop.rounds(self.trips))
            emit(self._action(thread, use), use.step)
        close(())
        emit(_stop, None)
        self.loops_at.append(loops_at)

    def _ring(self, buffer: choreo.Fifo) -> BufferState:
        if buffer not in self.rings:
            self.rings[buffer] = BufferState(buffer)
        return self.rings[buffer]

    def _cell(
        self, semaphore: choreo.Semaphore, site: str, changer: EngineState | None = None
    ) -> SemaphoreState:
        if (semaphore, site) not in self.cells:
            self.cells[semaphore, site] = SemaphoreState(semaphore, site)
        if changer is not None:
            self.cells[semaphore, site].changers.add(changer)
        return self.cells[semaphore, site]

    def _action(self, thread: EngineState, use: Use) -> Action:
        step, accumulator = use.step, self.accumulators[thread.index]
        match step:
            case choreo.Reserve():
                self._ring(step.buffer).producer = thread
                return self.rings[step.buffer].reserve
            case choreo.Push():
                return self._ring(step.buffer).push
            case choreo.Wait():
                self._ring(step.buffer).consumer = thread
                return self.rings[step.buffer].wait
            case choreo.Pop():
                return self._ring(step.buffer).pop
            case choreo.ReadTiles() | choreo.WriteTiles():
                return self._transfer(step)
            case choreo.ReadBarrier():
                return EngineState.read_barrier
            case choreo.WriteBarrier():
                return EngineState.write_barrier
            case choreo.Flush():
                return EngineState.flush
            case choreo.McastSend():
                ring = self._ring(step.buffer)
                receivers = [self._ring(buffer) for buffer in step.group.receivers]
                for receiver in receivers:
                    receiver.receives = True
                return lambda thread, step: ring.send(thread, step, receivers)
            case choreo.McastSetValid() | choreo.SemSet():
                return self._set(thread, step)
            case choreo.SemInc():
                return self._cell(step.semaphore, step.at, thread).increment
            case choreo.SemWait():
                return self._wait(thread, step, use.loops)
            case choreo.Barrier():
                return self.gates.setdefault(step.group, Gate(len(step.group.sites))).barrier
            case choreo.AcquireAcc():
                return accumulator.acquire
            case choreo.ReleaseAcc():
                return accumulator.release
            case choreo.PackAcc():
                return self._pack(step, accumulator)
        assert isinstance(step, choreo.Compute)
        return self._compute(step, accumulator)

    def _transfer(self, step: choreo.ReadTiles | choreo.WriteTiles) -> Action:
        ring, reads = self._ring(step.buffer), isinstance(step, choreo.ReadTiles)
        count = step.tiles if isinstance(step, choreo.ReadTiles) else step.pattern.words
        tiles = (1 << count) - 1 << step.offset
        transfers = self.transfers if step.tensor in self.watched else None

        def read(thread: EngineState, step: choreo.ReadTiles) -> None:
            event = ring.read(thread, step, tiles)
            if transfers is not None:
                transfers.append(TensorAccess(thread.clock, event))

        def write(thread: EngineState, step: choreo.WriteTiles) -> None:
            landed = ring.write(thread, step, tiles)
            if transfers is not None:
                transfers.append(TensorAccess(thread.clock, Event(thread, step, landed)))

        return read if reads else write

    def _set(self, thread: EngineState, step: choreo.McastSetValid | choreo.SemSet) -> Action:
        group = step.group if isinstance(step, choreo.McastSetValid) else None
        value = step.value if isinstance(step, choreo.SemSet) else 1
        sites = [thread.engine.site] if group is None else [buffer.site for buffer in group.receivers]
        cells = self.sets[step] = [self._cell(step.semaphore, site, thread) for site in sites]
        for cell in cells:
            cell.is_ever_set = True

        def set_cells(thread: EngineState, step: Step) -> None:
            if group is not None:
                thread.land_sends(group)
            for cell in cells:
                cell.change(thread, step, value, True)

        return set_cells

    def _wait(self, thread: EngineState, step: choreo.SemWait, loops: tuple[Op, ...]) -> Action:
        cell = self._cell(step.semaphore, thread.engine.site)
        waiter = cell.waiter(thread)
        value = step.value if isinstance(step.value, Affine) else Affine(step.value, ())
        terms = tuple((loops.index(loop), factor) for loop, factor in value.terms)
        threshold = self.thresholds[step] = Threshold(cell, value.constant, terms)
        return lambda thread, step: cell.wait(waiter, step, threshold.at(thread.counters))

    def _pack(self, step: choreo.PackAcc, accumulator: Accumulator) -> Action:
        ring, tiles = self._ring(step.buffer), (1 << step.tiles) - 1
        ring.accumulates |= step.accumulate

        def pack(thread: EngineState, step: choreo.PackAcc) -> None:
            accumulator.pack(thread, step)
            ring.fill(thread, step, tiles, step.accumulate)

        return pack

    def _compute(self, step: choreo.Compute, accumulator: Accumulator) -> Action:
        """A view that moves with a counter counts as all that it ever covers, so every round is alike."""
        body, acc_tiles = step.function, step.function.acc_tiles
        viewed: dict[tuple[BufferState, int], int] = {}
        for view, start, dims in step.reads():
            (offset, moves), (page, turns) = sweep(view.offset), sweep(view.page)
            tiles, pages = bits((*moves, *dims), offset + start), bits(turns, page)
            for position, bit in enumerate(reversed(f"{pages:b}")):
                if bit == "1":
                    key = self._ring(view.buffer), position
                    viewed[key] = viewed.get(key, 0) | tiles
        reads = [(ring, position, tiles) for (ring, position), tiles in viewed.items()]
        rings = list(dict.fromkeys(ring for ring, _ in viewed))
        stored = [0] * len(step.outs)
        if isinstance(body, choreo.Kernel):
            for store in body.stores:
                stored[store.view] |= bits(body.dims(store), store.offset)
        fills = [(self._ring(buffer), tiles) for buffer, tiles in zip(step.outs, stored, strict=True)]
        checked: dict[BufferState, int] = {}

        def compute(thread: EngineState, step: choreo.Compute) -> None:
            accumulator.compute(thread, step, acc_tiles)
            for ring, position, tiles in reads:
                if checked.get(ring) != ring.pops:
                    ring.use(thread, step, position, tiles)
            for ring in rings:
                checked[ring] = ring.pops
            for ring, tiles in fills:
                ring.fill(thread, step, tiles)

        return compute
