"""The engine programs of a vector op."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.builder import Program, SectionBuilder
from kohaku_ir.formula import Formula, argument, as_term
from kohaku_ir.ir.affine import Index
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.machine import Machine
from kohaku_ir.machine.registers import CHUNKS
from kohaku_ir.passes.lowering.progressions import dot
from kohaku_ir.passes.lowering.vector.batches import Batcher, Batching, evenly_divisible, shares
from kohaku_ir.passes.lowering.vector.nests import LoopNest, Task, tasks_of
from kohaku_ir.passes.lowering.vector.ops import VectorOp
from kohaku_ir.support.integers import round_up

_LONG_SUM = 4096
"""A sum of more elements would lose their low bits in one accumulator of 16 bits."""
_WORTH_TWO_CHAINS = 8
_OVERESTIMATE = 1.15
"""The estimates of batches are meant to rank them, and lie about this far above the cycle model's times."""
_RECOMPUTING = 1.6
"""A shuffle of more words than there are registers recomputes values, and takes this much longer."""


class Plan(NamedTuple):
    store: Batching
    accumulate: tuple[Batching, ...]


Share = tuple[Plan, list[range]]


class Landing(NamedTuple):
    """A source that clusters put in a core's L1, `words` at a time."""

    source: int
    words: int
    depth: int
    tiles: Sequence[VectorOp]
    """The vector op of each kind of tile."""


class VectorPrograms:
    """Plans a vector op, declares its tensors in a section, and writes programs for shares of it."""

    def __init__(
        self, section: SectionBuilder, vector_op: VectorOp, machine: Machine, landing: Landing | None = None
    ) -> None:
        self.section, self.vector_op, self.machine, self.landing = section, vector_op, machine, landing
        self.result = len(vector_op.sources)
        self._reduced = vector_op.reduce.axes if vector_op.reduce else ()
        is_sum = vector_op.reduce is not None and vector_op.reduce.identity == 0
        is_long = math.prod(vector_op.shape[axis] for axis in self._reduced) > _LONG_SUM
        self._accumulators = 2 if is_sum and is_long else 1
        self.params = {
            tensor: section.declare(
                choreo.Param("index" if vector_op.lookup and tensor == vector_op.lookup.indices else "fp16")
            )
            for tensor in range(self.result + 1)
            if landing is None or tensor != landing.source
        }
        tasks = [
            (number, part)
            for number, each in enumerate(landing.tiles if landing else [vector_op])
            for task in tasks_of(each, machine, is_repeated=landing is not None)
            for part in evenly_divisible(task, self._reduced)
        ]
        self.batcher = Batcher(
            machine,
            [nest for _, task in tasks for nest in (task.nest, *task.accumulate)],
            1 if landing else len(machine.cores),
            {landing.source: landing.words * landing.depth} if landing else {},
            vector_op.lookup and vector_op.lookup.indices,
        )
        if not self.batcher.fits:
            raise refuse(
                vector_op.fusion, "too-large", "what one word of it reads does not fit a vector core's L1"
            )
        tasks.sort(key=lambda entry: -entry[1].nest.groups)
        self.plans = [self._plan(task) for _, task in tasks]
        self._tiles = [number for number, _ in tasks]
        self._buffers: dict[tuple[int, int], choreo.Fifo] = {}

    def add_nest(self, nest: LoopNest) -> Plan:
        """Plan more words of the result than the vector op gives. Call it before any program is written."""
        return Plan(self.batcher.batch(nest), ())

    def cycles(self) -> float:
        """An estimate for all its plans."""
        cores = len(self.machine.cores)
        loads = [0.0] * cores
        for plan in self.plans:
            # Cores divide only the results, so a plan with few of them leaves some cores to other plans.
            batches = math.prod(plan.store.counts)
            idling = round_up(batches, cores) / batches
            cycles = self._with_spills(plan.store) + idling * sum(map(self._with_spills, plan.accumulate))
            loads = [load + cycles if k < batches else load for k, load in enumerate(sorted(loads))]
        return max(loads) / _OVERESTIMATE

    def _with_spills(self, batching: Batching) -> float:
        nest, registers = batching.nest, self.machine.core_registers
        rotations = sum(step.kind == "rotate" for step in nest.formula.steps)
        return batching.cycles * (_RECOMPUTING if min(len(nest.loads), rotations) >= registers else 1)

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

    def whole_tile(self, number: int) -> list[Share]:
        """All the work for one of the landing's kinds of tile."""
        plans = [plan for plan, tile in zip(self.plans, self._tiles, strict=True) if tile == number]
        return [(plan, [range(count) for count in plan.store.counts]) for plan in plans]

    def buffer(self, core: int, tensor: int) -> choreo.Fifo:
        if (core, tensor) not in self._buffers:
            landed = self.landing is not None and tensor == self.landing.source
            size = (
                (self.landing.depth, self.landing.words)
                if self.landing and landed
                else (self.batcher.depth, self.batcher.pages[tensor])
            )
            self._buffers[core, tensor] = self.section.declare(choreo.Fifo(choreo.core_site(core), *size))
        return self._buffers[core, tensor]

    def write(self, core: int, kind: str, work: Sequence[Share], shifts: Sequence[Index] = ()) -> None:
        """Append to one of a core's programs. `shifts` move the vector op in each tensor."""
        program = self.section.program(choreo.core_site(core), kind)
        step = {"read": self._read, "compute": self._compute, "write": self._store}[kind]
        for plan, ranges in work:
            with program.loops(map(len, ranges)) as counters:
                kept = [counter + part.start for counter, part in zip(counters, ranges, strict=True)]
                with self._accumulator(program, plan, kind):
                    for batching in plan.accumulate if kind != "write" else ():
                        loops = batching.nest.loops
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
            return Plan(self.batcher.batch(task.nest), ())
        # The first nest that accumulates is the largest, so it chooses the batch, if the others can take it.
        first = task.accumulate[0]
        kept = [loop for loop in first.loops if loop.axis not in self._reduced]

        def batched(nest: LoopNest, batch: Sequence[int]) -> Batching:
            numbers = [k for k, loop in enumerate(nest.loops) if loop.axis not in self._reduced]
            return self.batcher.batch(nest, dict(zip(numbers, batch, strict=True)))

        claimed = self.batcher.pages
        for most_points in (CHUNKS, CHUNKS // 2, 1):
            self.batcher.pages = dict(claimed)
            batch = self.batcher.batch(first._replace(loops=tuple(kept)), most_points=most_points).batch
            store, *steps = (batched(nest, batch) for nest in (task.nest, *task.accumulate))
            if all(math.isfinite(batching.cycles) for batching in (store, *steps)):
                break
        return Plan(store, tuple(steps))

    @contextlib.contextmanager
    def _accumulator(self, program: Program, plan: Plan, kind: str) -> Iterator[None]:
        reduce = self.vector_op.reduce if plan.accumulate and kind == "compute" else None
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
        lookup = self.vector_op.lookup
        buffers = []
        for source, footprint in batching.footprints.items():
            if source in batching.nest.written:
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
        for tensor in batching.nest.written:
            buffer = self.buffer(core, tensor)
            program.add(choreo.Wait(buffer))
            for start, dims, offset in batching.footprints[tensor].page(batching.batch).transfers:
                pattern = choreo.Pattern(words[tensor] + start, dims)
                program.add(choreo.WriteTiles(buffer, self.params[tensor], pattern, offset))
            program.add(choreo.Flush(), choreo.Pop(buffer))

    def _compute(self, program: Program, core: int, batching: Batching, words: list[Index]) -> None:
        sources = sorted({source for source, _ in batching.nest.loads})
        paged = [self.buffer(core, source) for source in sources if source in batching.footprints]
        # A source that has landed is read in place, and perhaps in several pages.
        seen = list(
            dict.fromkeys(
                (s, self._page_of(batching.nest, s, word)) for s, word in sorted(batching.nest.loads)
            )
        )
        views = [
            choreo.View(self.buffer(core, s), page, 0 if s in batching.footprints else words[s])
            for s, page in seen
        ]
        outs = [self.buffer(core, tensor) for tensor in batching.nest.written]
        program.add(*map(choreo.Wait, paged), *map(choreo.Reserve, outs))
        program.add(choreo.Compute(self._kernel(batching, seen), tuple(views), tuple(outs)))
        program.add(*map(choreo.Push, outs), *map(choreo.Pop, paged))

    def _page_of(self, nest: LoopNest, source: int, word: tuple[int, ...]) -> int:
        if self.landing is None or source != self.landing.source:
            return 0
        return (nest.start[source] + sum(word)) // self.landing.words

    def _kernel(self, batching: Batching, seen: list[tuple[int, int]]) -> choreo.Kernel:
        """`seen` gives the source and the page of each view."""
        nest, batch, written = batching.nest, batching.batch, batching.nest.written
        pages = {tensor: footprint.page(batch) for tensor, footprint in batching.footprints.items()}
        in_space = [k for k, loop in enumerate(nest.loops) if batch[k] > 1 and loop.axis not in self._reduced]
        unrolled = [
            range(size if loop.axis in self._reduced else 1)
            for loop, size in zip(nest.loops, batch, strict=True)
        ]

        def access(tensor: int, word: tuple[int, ...], index: Sequence[int]) -> choreo.Access:
            page = self._page_of(nest, tensor, word)
            view = written.index(tensor) if tensor in written else seen.index((tensor, page))
            before = page * self.landing.words if self.landing else 0
            held = (sum(word) - before, tuple(loop.strides[tensor] for loop in nest.loops))
            offset, strides = pages[tensor].places[word] if tensor in pages else held
            offset += sum(i * stride for i, stride in zip(index, strides, strict=True))
            return choreo.Access(view, offset, tuple(strides[k] for k in in_space))

        space, indices = tuple(batch[k] for k in in_space), list(itertools.product(*unrolled))
        numbered: dict[choreo.Access, int] = {}
        rounds = [
            [numbered.setdefault(access(s, word, index), len(numbered)) for s, word in nest.loads]
            for index in indices
        ]
        stores = tuple(access(tensor, word, indices[0]) for tensor, word in nest.stores)
        if self.vector_op.reduce is None or nest.formula.arity == 0:
            return choreo.Kernel(nest.formula, space, tuple(numbered), stores)
        total = argument(len(numbered))
        compensates = self._accumulators == 2 and not stores
        results = [argument(len(numbered) + 1) if compensates else total]
        if len(rounds) >= _WORTH_TWO_CHAINS and self.vector_op.reduce.identity != 0:
            # An instruction that needs the result of the one before it waits. A maximum has no order.
            chains = [total, as_term(self.vector_op.reduce.identity)]
            for at, numbers in enumerate(rounds):
                (chains[at % 2],) = nest.formula.apply(*map(argument, numbers), chains[at % 2])
            results, rounds = [self.vector_op.reduce.combine(*chains)], []
        for numbers in rounds:
            results = nest.formula.apply(*map(argument, numbers), results[0])
        if compensates:
            # Kahan's summation: what the total could not take starts the next batch's sum.
            grown = total + results[0]
            return choreo.Kernel(
                Formula.of(grown, results[0] - (grown - total)), space, tuple(numbered), (), 2
            )
        return choreo.Kernel(Formula.of(*results, *[total] * len(stores)), space, tuple(numbered), stores, 1)


def _words(batching: Batching, index: Sequence[Index], shifts: Sequence[Index]) -> list[Index]:
    """Where a batch starts in each tensor."""
    nest = batching.nest
    steps = [counter * size for counter, size in zip(index, batching.batch, strict=True)]
    return [
        start + dot(steps, [loop.strides[tensor] for loop in nest.loops]) + (shifts[tensor] if shifts else 0)
        for tensor, start in enumerate(nest.start)
    ]
