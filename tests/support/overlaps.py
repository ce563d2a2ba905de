"""Seeded choreographies whose transfers overlap, in memory and in their pages, on every kind of site.

A section is drawn as one sequence of steps, in which the jobs of different sites interleave. Semaphores keep
that order wherever two engines touch the same words, so every program is correct. Run this file with two
numbers to judge a range of seeds.
"""

import collections
import functools
import itertools
import random
import sys
import warnings
from typing import NamedTuple

import numpy as np

import kohaku_ir as kir
from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo import Access, Bound, Gemm, Kernel, Lookup, Pattern, View
from kohaku_ir.dialects.choreo.access import span, walk
from kohaku_ir.formula import Formula, argument
from kohaku_ir.layouts import Flat

WORDS = 320
SPREAD = 32**-0.5
"""Products of such numbers are as large as their factors."""
GEMM_TOLERANCE = 0.03
"""Of a word's largest element. A last bit of FP16 that differs may flip one of the next product's seven."""


class Step(NamedTuple):
    engine: tuple[str, str]
    ops: object
    """Makes the ops, given the counter of the section's loop."""
    tensor: object = None
    words: frozenset = frozenset()
    writes: bool = False


def plain(engine, *ops):
    return Step(engine, lambda _: ops)


class RandomSection:
    def __init__(self, rng, section, sources, states, index):
        self.rng, self.section, self.sources, self.states, self.index = rng, section, sources, states, index
        self.rounds = rng.choice([1, 1, 2, 3])
        self.cores = rng.sample([f"core{k}" for k in range(4)], rng.randint(1, 2))
        self.clusters = [f"cluster{k}" for k in sorted(rng.sample(range(6), rng.choice([0, 1, 2, 3, 4])))]
        self.has_one_engine = {site: rng.random() < 0.4 for site in [*self.cores, *self.clusters, "mover"]}
        # Only behind a long sweep are fetches cut up and brought forward.
        self.cluster_depth, self.entries = rng.randint(1, 2), rng.choice([4, 4, 16])
        self.buffers = {}

    def write(self):
        steps = self.interleaved([self.job() for _ in range(self.rng.randint(2, 7))])
        before, after = self.semaphores(steps)
        for engine in dict.fromkeys(step.engine for step in steps):
            with self.section.engine(*engine) as e, e.loops([self.rounds]) as (i,):
                for number, step in enumerate(steps):
                    if step.engine == engine:
                        e.add(*(choreo.SemWait(semaphore, i + posts) for semaphore, posts in before[number]))
                        e.add(*step.ops(i), *after[number])

    def interleaved(self, jobs):
        """A job starts once the earlier ones at its sites have ended."""
        jobs = [(collections.deque(job), {step.engine[0] for step in job}) for job in map(list, jobs)]
        steps = []
        while jobs:
            free = [job for k, job in enumerate(jobs) if not any(job[1] & sites for _, sites in jobs[:k])]
            remaining, _ = self.rng.choice(free)
            steps += [remaining.popleft() for _ in range(min(len(remaining), self.rng.randint(1, 8)))]
            jobs = [job for job in jobs if job[0]]
        return steps

    def semaphores(self, steps):
        """The waits before each step and the posts after it."""
        before, after = collections.defaultdict(list), collections.defaultdict(list)
        for (j, first), (k, second) in itertools.permutations(enumerate(steps), 2):
            conflict = first.tensor is second.tensor and (first.writes or second.writes)
            in_force = j < k or self.rounds > 1
            if conflict and in_force and first.engine != second.engine and first.words & second.words:
                semaphore = self.section.semaphore(second.engine[0])
                after[j].append(choreo.SemInc(semaphore, second.engine[0]))
                before[k].append((semaphore, int(j < k)))
        return before, after

    def engine(self, site, kind):
        return site, "compute" if self.has_one_engine[site] else kind

    def buffer(self, site, name):
        if (site, name) not in self.buffers:
            rng, fifo = self.rng, functools.partial(self.section.fifo, site, name=name)
            if name in ("a", "b"):
                buffer = fifo(self.cluster_depth, self.entries, name)
            elif not site.startswith("core"):
                buffer = fifo(2, 12 if site == "mover" else self.entries**2, "virtual")
            elif name == "copied" and self.has_one_engine[site] and rng.random() < 0.5:
                buffer = fifo(1, 12, alias=self.buffer(site, "in"))
            else:
                buffer = fifo(rng.randint(1, 3), 16 if name == "inbox" else 12)
            self.buffers[site, name] = buffer
        return self.buffers[site, name]

    def pattern(self, count, run=1, repeats=False, bounded=False):
        """`count` runs of `run` words, as a function of the loop's counter, and all that they may touch."""
        rng = self.rng
        choices = [((count, run),)] * 3 + [((count, run + 1),), ((count, -run),)] + [((count, 0),)] * repeats
        if count % 2 == 0:
            choices.append(((2, run), (count // 2, 2 * run)))
        dims = rng.choice(choices) + (((run, 1),) if run > 1 else ())
        step = rng.choice([0, 0, 1, 4])
        lookup = Lookup(self.index, rng.randrange(2), 2, 3) if rng.random() < 0.1 else None
        reach = ((self.rounds, step), *dims, *([(3, 2)] if lookup else []))
        low, high = span(reach)
        # Few bases, so that transfers often meet and often repeat.
        base = min(rng.choice([0, 0, 3, 8, 16, 21, 32, 48]), WORDS - 1 - high + low) - low
        bounds = ()
        if bounded and rng.random() < 0.25:
            steps = (1, *[0] * (len(dims) - 1))
            bounds = (Bound(rng.randint(-2, 1), steps, rng.randint(0, dims[0][0])),)
            if dims == ((count, 1),):
                base += min(0, bounds[0].start)
        words = frozenset((base + walk(reach)).tolist())
        return lambda i: Pattern(base + step * i, dims, bounds, lookup), words

    def read(self, engine, buffer, tiles, offset=0):
        is_zeros = not buffer.holds_entries and self.rng.random() < 0.2
        if is_zeros:
            zeros = choreo.ReadTiles(None, Pattern.run(0, tiles), buffer, offset)
            return plain(engine, zeros, choreo.ReadBarrier())
        tensor = self.rng.choice(self.sources)
        at, words = self.pattern(tiles, buffer.tile_words(None), True, buffer.site == "mover")
        return Step(
            engine,
            lambda i: [choreo.ReadTiles(tensor, at(i), buffer, offset), choreo.ReadBarrier()],
            tensor,
            words,
        )

    def read_over(self, engine, buffer, filled, most):
        """Adds reads to the page last filled, and returns how many of its tiles then hold data."""
        for _ in range(self.rng.randint(0, most)):
            offset = self.rng.randint(1, min(filled, buffer.page_tiles - 1))
            tiles = self.rng.randint(1, buffer.page_tiles - offset)
            yield self.read(engine, buffer, tiles, offset)
            filled = max(filled, offset + tiles)
        return filled

    def fill(self, engine, buffer):
        tiles = self.rng.choice([buffer.page_tiles, self.rng.randint(1, buffer.page_tiles)])
        yield plain(engine, choreo.Reserve(buffer))
        yield self.read(engine, buffer, tiles)
        return (yield from self.read_over(engine, buffer, tiles, 0 if buffer.space == "virtual" else 3))

    def store(self, buffer, filled):
        """Writes parts of the front page, and pops it."""
        rng, engine = self.rng, self.engine(buffer.site, "write")
        yield plain(engine, choreo.Wait(buffer))
        for _ in range(rng.choice([1, 1, 2])):
            offset = rng.choice([0, rng.randrange(filled)]) if buffer.space == "local" else 0
            tiles, tensor = (
                rng.choice([filled - offset, rng.randint(1, filled - offset)]),
                rng.choice(self.states),
            )
            if buffer.site in self.clusters:
                at, words = self.pattern(1, tiles)
            else:
                at, words = self.pattern(tiles, bounded=buffer.site == "mover" and rng.random() < 0.3)

            def ops(i, at=at, tensor=tensor, offset=offset):
                return [choreo.WriteTiles(buffer, tensor, at(i), offset), choreo.WriteBarrier()]

            yield Step(engine, ops, tensor, words, writes=True)
        yield plain(engine, choreo.Pop(buffer))

    def multicast(self, sender, buffer, receivers, discard):
        """The handshake, which leaves each receiver with a filled page."""
        channel = self.section.channel(buffer.site, receivers)
        halves = [(self.engine(other.site, "read"), channel.receive(other)) for other in receivers]
        yield from (plain(engine, *ops[:3]) for engine, ops in halves)
        yield plain(sender, *channel.send(buffer, discard))
        yield from (plain(engine, ops[3]) for engine, ops in halves)

    def job(self):
        kind = self.rng.choice(["copy", "kernel", "move", *["multiply"] * 2 * bool(self.clusters)])
        if kind == "multiply":
            return self.multiply()
        site = "mover" if kind == "move" else self.rng.choice(self.cores)
        return self.kernel(site) if kind == "kernel" else self.copy(site)

    def copy(self, site):
        buffer, reader, sizes = self.buffer(site, "copied"), self.engine(site, "read"), []
        for _ in range(self.rng.choice([1, 1, buffer.depth])):
            sizes.append((yield from self.fill(reader, buffer)))
        yield plain(reader, choreo.Push(buffer, len(sizes)))
        for filled in sizes:
            yield from self.store(buffer, filled)

    def kernel(self, site):
        rng, page, out = self.rng, self.buffer(site, "in"), self.buffer(site, "out")
        reader, computer = self.engine(site, "read"), self.engine(site, "compute")
        filled = yield from self.fill(reader, page)
        yield plain(reader, choreo.Push(page))
        points = rng.choice([filled, rng.randint(1, filled)])
        load = rng.choice([Access(0, filled - points, (1,)), Access(0, filled - 1, (-1,))])
        results, stores = [rng.choice([-argument(0), argument(0) * 0.5])], [Access(0, 0, (1,))]
        if 2 * points <= out.page_tiles and rng.random() < 0.3:
            results.append(argument(0))
            stores.append(Access(0, points - (rng.random() < 0.1), (1,)))
        body = Kernel(Formula.of(*results), (points,), (load,), tuple(stores))
        compute = choreo.Compute(body, (View(page),), (out,))
        yield plain(computer, choreo.Wait(page), choreo.Reserve(out), compute, choreo.Pop(page))
        filled = yield from self.read_over(computer, out, points + stores[-1].offset, 1)
        yield plain(computer, choreo.Push(out))
        yield from self.store(out, filled)

    def multiply(self):
        # A shared fetch lands at one offset everywhere, so rings of several pages must keep in step.
        size = len(self.clusters) if self.cluster_depth > 1 else self.rng.randint(1, len(self.clusters))
        team, filled = sorted(self.rng.sample(self.clusters, size)), {}
        for side in self.rng.sample("ab", 2):
            groups = collections.defaultdict(list)
            for site in team:
                groups[self.rng.randrange(2)].append(self.buffer(site, side))
            for leader, *followers in groups.values():
                yield from self.operand(leader, followers, filled)
        for site in self.rng.sample(team, size):
            yield from self.product(site, filled)

    def operand(self, leader, followers, filled):
        reader = self.engine(leader.site, "read")
        filled[leader] = yield from self.fill(reader, leader)
        while followers:
            count, discard = self.rng.randint(1, len(followers)), self.rng.random() < 0.3
            receivers, followers = followers[:count], followers[count:]
            yield from self.multicast(reader, leader, receivers, discard)
            for buffer in receivers:
                engine = self.engine(buffer.site, "read")
                filled[buffer] = yield from self.read_over(engine, buffer, filled[leader], 1)
                yield plain(engine, choreo.Push(buffer))
            more = self.fill(reader, leader) if discard else self.read_over(reader, leader, filled[leader], 1)
            filled[leader] = yield from more
        yield plain(reader, choreo.Push(leader))

    def product(self, site, filled):
        rng, engine = self.rng, self.engine(site, "compute")
        a, b = self.buffer(site, "a"), self.buffer(site, "b")
        blocks = rng.randint(1, min(2, filled[a], filled[b]))
        most = [filled[buffer] // blocks for buffer in (a, b)]
        gemm = Gemm(*(rng.choice([groups, rng.randint(1, groups)]) for groups in most), blocks)
        yield plain(engine, choreo.Wait(a), choreo.Wait(b), choreo.AcquireAcc(gemm.acc_tiles))
        for _ in range(rng.choice([1, 1, 2])):
            for _ in range(rng.randint(1, 2)):
                views = [
                    View(buffer, 0, rng.randint(0, filled[buffer] - groups * blocks))
                    for buffer, groups in ((a, gemm.rows), (b, gemm.columns))
                ]
                yield plain(engine, choreo.Compute(gemm, views))
            for name in rng.sample(["result", "second", "sent"], rng.choice([1, 1, 2])):
                yield from self.result(engine, name, min(gemm.acc_tiles, 16 if name == "sent" else WORDS))
        yield plain(engine, choreo.ReleaseAcc(), choreo.Pop(a), choreo.Pop(b))

    def result(self, engine, name, tiles):
        buffer = self.buffer(engine[0], name)
        yield plain(engine, choreo.Reserve(buffer), choreo.PackAcc(buffer, tiles))
        if name != "sent":
            yield plain(engine, choreo.Push(buffer))
            yield from self.store(buffer, tiles)
            return
        cores = self.rng.sample(self.cores, self.rng.randint(1, len(self.cores)))
        inboxes = [self.buffer(core, "inbox") for core in cores]
        yield from self.multicast(engine, buffer, inboxes, discard=True)
        for inbox in inboxes:
            reader = self.engine(inbox.site, "read")
            filled = yield from self.read_over(reader, inbox, tiles, 1)
            yield plain(reader, choreo.Push(inbox))
            yield from self.store(inbox, filled)


def overlapping_program(seed):
    """A module and its inputs."""
    rng, numbers, program = random.Random(seed), np.random.default_rng(seed), kir.Choreography()
    x, index = program.input("x", (WORDS, 16), Flat()), program.index("rows", (2,))
    states = {name: program.state(numbers.normal(0, SPREAD, (WORDS, 16)), Flat()) for name in "stu"}
    sources = rng.choice([[x], [x, x, x, states["s"]], [x, *states.values()]])
    for _ in range(rng.choice([1, 1, 2, 3])):
        with program.section() as section:
            RandomSection(
                rng, section, sources, rng.sample([*states.values()], rng.randint(1, 3)), index
            ).write()
    inputs = {"x": numbers.normal(0, SPREAD, (WORDS, 16)), "rows": numbers.integers(3, size=2)}
    return program.finish(states), inputs


def judge(seed):
    """ "agrees", or why the back end refused the program. Any other outcome raises."""
    module, inputs = overlapping_program(seed)
    with warnings.catch_warnings(action="ignore", category=kir.KohakuWarning):
        interp = kir.compile(module, "interp", scheduler="seeded", transfers="seeded", seed=seed)
        try:
            # One in four has no program for the host, which would keep the sites in step.
            tpu = (
                kir.compile(interp.module, pipeline=[])
                if seed % 4
                else kir.compile(module, pipeline=["plan-memory"])
            )
        except kir.VerifyError as error:
            assert error.diagnostics[0].code == "inexpressible", error
            return error.diagnostics[0].message
        expected, result = interp.run(inputs), tpu.run(inputs)
    tolerance = GEMM_TOLERANCE if any(module.walk("choreo.pack_acc")) else 0
    for name, words in expected.items():
        wrong = np.abs(result[name] - words).max(axis=1) > tolerance * np.abs(words).max(axis=1)
        assert not wrong.any(), f"seed {seed}: words {np.flatnonzero(wrong)} of {name!r} differ"
    return "agrees"


if __name__ == "__main__":
    for outcome, count in collections.Counter(map(judge, range(*map(int, sys.argv[1:])))).most_common():
        print(f"{count:6} {outcome}")
