"""The engine programs of a vector job."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.builder import Program, SectionBuilder
from kohaku_ir.formula import Formula, argument
from kohaku_ir.ir.affine import Index
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.machine import Machine
from kohaku_ir.passes.maps.batches import Batcher, Batching, evenly_divisible, shares
from kohaku_ir.passes.maps.boxes import Box, Task, tasks_of
from kohaku_ir.passes.maps.jobs import Job
from kohaku_ir.passes.progressions import dot
from kohaku_ir.registers import CHUNKS

_LONG_SUM = 4096
"""A sum of more elements would lose their low bits in one accumulator of 16 bits."""


class Plan(NamedTuple):
    store: Batching
    accumulate: tuple[Batching, ...]


Share = tuple[Plan, list[range]]


class Landing(NamedTuple):
    """A source that clusters put in a core's L1, `words` at a time."""

    source: int
    words: int


class MapPrograms:
    """Plans a job, declares its tensors in a section, and writes programs for shares of it."""

    def __init__(
        self, section: SectionBuilder, job: Job, machine: Machine, landing: Landing | None = None
    ) -> None:
        self.section, self.job, self.machine, self.landing = section, job, machine, landing
        self.result = len(job.sources)
        self._reduced = job.reduce.axes if job.reduce else ()
        is_sum = job.reduce is not None and job.reduce.identity == 0
        self._accumulators = 1 + (is_sum and math.prod(job.shape[a] for a in self._reduced) > _LONG_SUM)
        self.params = {
            tensor: section.declare(
                choreo.Param("index" if job.lookup and tensor == job.lookup.indices else "fp16")
            )
            for tensor in range(self.result + 1)
            if landing is None or tensor != landing.source
        }
        tasks = [part for task in tasks_of(job, machine) for part in evenly_divisible(task, self._reduced)]
        self.batcher = Batcher(
            machine,
            [box for task in tasks for box in (task.box, *task.accumulate)],
            1 if landing else len(machine.cores),
            dict([landing] if landing else []),
            job.lookup and job.lookup.indices,
        )
        if not self.batcher.fits:
            raise refuse(job.op, "too-large", "what one word of it reads does not fit a vector core's L1")
        tasks.sort(key=lambda task: -_cells(task.box))
        self.plans = [self._plan(task) for task in tasks]
        self._buffers: dict[tuple[int, int], choreo.Fifo] = {}

    def add_box(self, box: Box) -> Plan:
        """Plan more words of the result than the job gives. Call it before any program is written."""
        return Plan(self.batcher.batch(box), ())

    def core_order(self) -> list[int]:
        """The cores, such that neighbours use different ports."""
        ports = [self.machine.port_of(core) for core in self.machine.cores]
        return sorted(range(len(ports)), key=lambda core: ports[:core].count(ports[core]))

    def write_shares(self, plans: Sequence[Plan], cores: Sequence[int]) -> None:
        """Divide the plans among the cores, and end their programs."""
        loads = dict.fromkeys(cores, 0.0)
        for plan in plans:
            parts = sorted(
                shares(plan.store.counts, len(cores)), key=lambda ranges: -math.prod(map(len, ranges))
            )
            cycles = sum(batching.cycles for batching in (plan.store, *plan.accumulate))
            for core, ranges in zip(sorted(cores, key=loads.__getitem__), parts, strict=False):
                loads[core] += cycles * math.prod(map(len, ranges)) / math.prod(map(len, parts[0]))
                for kind in ("read", "compute", "write"):
                    self.write(core, kind, [(plan, ranges)])
        for core in cores:
            if (core, self.result) in self._buffers:
                self.section.program(choreo.core_site(core), "write").add(choreo.WriteBarrier())

    def whole(self, plans: Sequence[Plan]) -> list[Share]:
        return [(plan, [range(count) for count in plan.store.counts]) for plan in plans]

    def buffer(self, core: int, tensor: int) -> choreo.Fifo:
        if (core, tensor) not in self._buffers:
            landed = self.landing is not None and tensor == self.landing.source
            size = (
                (1, self.landing.words)
                if self.landing and landed
                else (self.batcher.depth, self.batcher.pages[tensor])
            )
            self._buffers[core, tensor] = self.section.declare(choreo.Fifo(choreo.core_site(core), *size))
        return self._buffers[core, tensor]

    def write(self, core: int, kind: str, work: Sequence[Share], shifts: Sequence[Index] = ()) -> None:
        """Append to one of a core's programs. `shifts` move the job in each tensor."""
        program = self.section.program(choreo.core_site(core), kind)
        step = {"read": self._read, "compute": self._compute, "write": self._store}[kind]
        for plan, ranges in work:
            with program.loops(map(len, ranges)) as counters:
                kept = [counter + part.start for counter, part in zip(counters, ranges, strict=True)]
                with self._accumulator(program, plan, kind):
                    for batching in plan.accumulate if kind != "write" else ():
                        loops = batching.box.loops
                        own = [
                            count
                            for count, loop in zip(batching.counts, loops, strict=True)
                            if loop.axis in self._reduced
                        ]
                        with program.loops(own) as inner:
                            given = (iter(kept), iter(inner))
                            index = [next(given[loop.axis in self._reduced]) for loop in loops]
                            step(program, core, batching, _words(batching, index, shifts))
                    step(program, core, plan.store, _words(plan.store, kept, shifts))

    def _plan(self, task: Task) -> Plan:
        if not task.accumulate:
            return Plan(self.batcher.batch(task.box), ())
        # The first box that accumulates is the largest, so it chooses the batch, if the others can take it.
        first = task.accumulate[0]
        kept = [loop for loop in first.loops if loop.axis not in self._reduced]

        def batched(box: Box, batch: Sequence[int]) -> Batching:
            numbers = [k for k, loop in enumerate(box.loops) if loop.axis not in self._reduced]
            return self.batcher.batch(box, dict(zip(numbers, batch, strict=True)))

        claimed = self.batcher.pages
        for most_points in (CHUNKS, CHUNKS // 2, 1):
            self.batcher.pages = dict(claimed)
            batch = self.batcher.batch(first._replace(loops=tuple(kept)), most_points=most_points).batch
            store, *steps = (batched(box, batch) for box in (task.box, *task.accumulate))
            if all(math.isfinite(batching.cycles) for batching in (store, *steps)):
                break
        return Plan(store, tuple(steps))

    @contextlib.contextmanager
    def _accumulator(self, program: Program, plan: Plan, kind: str) -> Iterator[None]:
        reduce = self.job.reduce if plan.accumulate and kind == "compute" else None
        if reduce:
            program.add(choreo.AcquireAcc(self._accumulators * math.prod(plan.store.batch)))
            if reduce.identity:
                program.add(
                    choreo.Compute(
                        choreo.Kernel(
                            Formula.of(reduce.identity),
                            tuple(n for n in plan.store.batch if n > 1),
                            (),
                            (),
                            1,
                        )
                    )
                )
        yield
        if reduce:
            program.add(choreo.ReleaseAcc())

    def _read(self, program: Program, core: int, batching: Batching, words: list[Index]) -> None:
        lookup = self.job.lookup
        buffers = []
        for source, footprint in batching.footprints.items():
            if source == self.result:
                continue
            indirect = None
            if lookup is not None and source == lookup.table:
                indirect = choreo.Lookup(
                    self.params[lookup.indices], words[lookup.indices], lookup.stride, lookup.extent
                )
            buffers.append(buffer := self.buffer(core, source))
            program.add(choreo.Reserve(buffer))
            for start, dims, offset in footprint.page(batching.batch).transfers:
                pattern = choreo.Pattern(words[source] + start, dims, lookup=indirect)
                program.add(choreo.ReadTiles(self.params[source], pattern, buffer, offset))
        if buffers:
            program.add(choreo.ReadBarrier(), *map(choreo.Push, buffers))

    def _store(self, program: Program, core: int, batching: Batching, words: list[Index]) -> None:
        buffer = self.buffer(core, self.result)
        program.add(choreo.Wait(buffer))
        for start, dims, offset in batching.footprints[self.result].page(batching.batch).transfers:
            pattern = choreo.Pattern(words[self.result] + start, dims)
            program.add(choreo.WriteTiles(buffer, self.params[self.result], pattern, offset))
        program.add(choreo.Flush(), choreo.Pop(buffer))

    def _compute(self, program: Program, core: int, batching: Batching, words: list[Index]) -> None:
        sources = sorted({source for source, _ in batching.box.loads})
        paged = [self.buffer(core, source) for source in sources if source in batching.footprints]
        views = [
            choreo.View(self.buffer(core, s), 0, 0 if s in batching.footprints else words[s]) for s in sources
        ]
        outs = [self.buffer(core, self.result)] if batching.box.stores else []
        program.add(*map(choreo.Wait, paged), *map(choreo.Reserve, outs))
        program.add(choreo.Compute(self._kernel(batching, sources), tuple(views), tuple(outs)))
        program.add(*map(choreo.Push, outs), *map(choreo.Pop, paged))

    def _kernel(self, batching: Batching, sources: list[int]) -> choreo.Kernel:
        box, batch = batching.box, batching.batch
        pages = {tensor: footprint.page(batch) for tensor, footprint in batching.footprints.items()}
        in_space = [k for k, loop in enumerate(box.loops) if batch[k] > 1 and loop.axis not in self._reduced]
        unrolled = [
            range(size if loop.axis in self._reduced else 1)
            for loop, size in zip(box.loops, batch, strict=True)
        ]

        def access(view: int, tensor: int, word: tuple[int, ...], index: Sequence[int]) -> choreo.Access:
            held = (sum(word), tuple(loop.strides[tensor] for loop in box.loops))
            offset, strides = pages[tensor].places[word] if tensor in pages else held
            offset += sum(i * stride for i, stride in zip(index, strides, strict=True))
            return choreo.Access(view, offset, tuple(strides[k] for k in in_space))

        space, indices = tuple(batch[k] for k in in_space), list(itertools.product(*unrolled))
        numbered: dict[choreo.Access, int] = {}
        rounds = [
            [
                numbered.setdefault(access(sources.index(s), s, word, index), len(numbered))
                for s, word in box.loads
            ]
            for index in indices
        ]
        stores = tuple(access(0, self.result, word, indices[0]) for word in box.stores)
        if self.job.reduce is None or box.formula.arity == 0:
            return choreo.Kernel(box.formula, space, tuple(numbered), stores)
        total = argument(len(numbered))
        compensates = self._accumulators == 2 and not stores
        results = [argument(len(numbered) + 1) if compensates else total]
        for numbers in rounds:
            results = box.formula.apply(*map(argument, numbers), results[0])
        if compensates:
            # Kahan's summation: what the total could not take starts the next batch's sum.
            grown = total + results[0]
            return choreo.Kernel(
                Formula.of(grown, results[0] - (grown - total)), space, tuple(numbered), (), 2
            )
        return choreo.Kernel(Formula.of(*results, *[total] * len(stores)), space, tuple(numbered), stores, 1)


def _cells(box: Box) -> int:
    return math.prod(loop.count for loop in box.loops)


def _words(batching: Batching, index: Sequence[Index], shifts: Sequence[Index]) -> list[Index]:
    """Where a batch starts in each tensor."""
    box = batching.box
    steps = [counter * size for counter, size in zip(index, batching.batch, strict=True)]
    return [
        start + dot(steps, [loop.strides[tensor] for loop in box.loops]) + (shifts[tensor] if shifts else 0)
        for tensor, start in enumerate(box.start)
    ]
