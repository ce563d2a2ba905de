"""The column and fused-phase forms: lanes lie over consecutive positions of a row, and weights are broadcast.

A chunk of the source is first copied into tiles that are zero outside it, so jobs check no bounds.
A fused job computes several phases of a row at once. It has no term for a tap that a phase lacks,
rather than a zero weight, so an infinite gradient spreads no further than it should.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np

from kohaku_ir.support.integers import ceil_div, round_up
from kohaku_ir.targets.cpu import costs
from kohaku_ir.targets.cpu.bands import Box, every_combination, fit, spans, whole_box
from kohaku_ir.targets.cpu.correlation import Axis, Correlation
from kohaku_ir.targets.cpu.host import Host
from kohaku_ir.targets.cpu.memory import LINE
from kohaku_ir.targets.cpu.weights import Packing

MAX_TERMS = 320
"""Multiply-adds in the code of all of a kernel's bodies; compiling takes time in proportion."""

Body = tuple[tuple[int, tuple[tuple[int, int], ...]], ...]
"""One step of a reduction: each source offset, with the phases that use it and their kernel columns."""


class Copies(NamedTuple):
    """Along one axis, element `i` of copy `c` is the source at `(start + i) * reach + origins[c]`."""

    origins: tuple[int, ...]
    halo: int
    places: dict[int, tuple[int, int]]
    """For each offset, its copy and its distance into that."""


@functools.lru_cache(maxsize=64)
def _copies(axis: Axis, shifted: bool) -> Copies:
    firsts: dict[int, int] = {}
    places = {}
    for offset in axis.offsets:
        key = offset if shifted else offset % axis.reach
        origin = firsts.setdefault(key, offset)
        places[offset] = (list(firsts).index(key), (offset - origin) // axis.reach)
    return Copies(tuple(firsts.values()), max(distance for _, distance in places.values()), places)


class Strip(NamedTuple):
    """The phases of a row that one job computes, and the (kernel column, offset) of each run of its body."""

    first: int
    body: Body
    starts: tuple[tuple[int, int], ...]


@functools.lru_cache(maxsize=64)
def _strips(axis: Axis, fused: int, unrolled: bool) -> list[Strip]:
    if not unrolled:
        return [Strip(first, ((0, ((0, 0),)),), taps) for first, taps in enumerate(axis.phases)]
    strips = []
    for first in range(0, len(axis.phases), fused):
        terms = sorted(
            (o, p, t) for p, taps in enumerate(axis.phases[first : first + fused]) for t, o in taps
        )
        column = min((t for _, _, t in terms), default=0)
        grouped = itertools.groupby(terms, lambda term: term[0])
        body = tuple((offset, tuple((p, t - column) for _, p, t in uses)) for offset, uses in grouped)
        strips.append(Strip(first, body, ((column, axis.offsets[0]),) if body else ()))
    return strips


@attrs.frozen
class Columns:
    host: Host
    problem: Correlation
    width: int
    """Channels in a job."""
    fused: int
    """Phases in a job."""
    down: int
    across: int
    """A job has `down` rows of `across` vectors."""
    unrolled: bool
    """Whether the taps of a row are written out in the body, or come from the table one by one."""
    shifted: bool
    """Whether each column shift has tiles of its own, which makes loads aligned, or all share one copy."""
    chunk: Box

    @property
    def packing(self) -> Packing:
        return Packing.of(self.host, self.problem, self.width)

    @property
    def whole(self) -> Box:
        return whole_box(self.problem, self.width)

    @property
    def span(self) -> int:
        """Positions along a row of a job."""
        return self.across * self.host.lanes

    @property
    def direct(self) -> bool:
        """Whether the phases of a job interleave into contiguous outputs."""
        return self.problem.target.x == 1 and self.fused == self.problem.x.step <= 4

    @property
    def strips(self) -> list[Strip]:
        return _strips(self.problem.x, self.fused, self.unrolled)

    @property
    def bodies(self) -> list[Body]:
        return list(dict.fromkeys(strip.body for strip in self.strips))

    @property
    def copies(self) -> tuple[Copies, Copies]:
        return _copies(self.problem.y, False), _copies(self.problem.x, self.shifted)

    @property
    def tile_rows(self) -> int:
        return max(self.chunk.rows, self.down) + self.copies[0].halo

    @property
    def pitch(self) -> int:
        return round_up(max(self.chunk.columns, self.span) + self.copies[1].halo, self.host.lanes)

    @property
    def plane_floats(self) -> int:
        """All copies of one source channel: an odd number of lines, to spread channels over cache sets."""
        y, x = self.copies
        return (ceil_div(len(y.origins) * len(x.origins) * self.tile_rows * self.pitch, LINE) | 1) * LINE

    @property
    def tile_floats(self) -> int:
        return self.problem.depth * self.plane_floats

    @property
    def scratch_floats(self) -> int:
        return self.tile_floats + self.width * self.fused * self.down * self.span

    def across_offset(self, offset: int) -> int:
        copy, distance = self.copies[1].places[offset]
        return copy * self.tile_rows * self.pitch + distance

    def down_offset(self, offset: int) -> int:
        copy, distance = self.copies[0].places[offset]
        return (copy * len(self.copies[1].origins) * self.tile_rows + distance) * self.pitch

    def fitted(self) -> "Columns":
        def fits(chunk: Box) -> bool:
            return attrs.evolve(self, chunk=chunk).tile_floats <= self.host.cache_floats // 2

        # With fewer rows than its halo, a chunk would mostly copy what its neighbours copy too.
        rows = round_up(max(min(self.copies[0].halo, 8), 1), self.down)
        chunk = fit(self.whole._replace(images=1), fits, Box(1, rows, self.span, 1))
        return attrs.evolve(self, chunk=chunk)

    def cycles(self) -> float:
        problem, chunk, whole, lanes = self.problem, self.chunk, self.whole, self.host.lanes
        vectors, (y, x) = self.down * self.across, self.copies
        # An unaligned vector straddles two cache lines as often as it is wide.
        load = 1 if self.shifted or not x.halo else 1 + lanes / LINE
        footprint = problem.depth * (self.down + y.halo) * len(x.origins) * max(self.span + x.halo, LINE)
        row = 0.0
        for strip in self.strips:
            terms = sum(len(uses) for _, uses in strip.body) * self.width
            longest = max(np.bincount([p for _, uses in strip.body for p, _ in uses], minlength=1), default=1)
            loads = len(strip.body) * vectors * load + terms
            step = longest * costs.reduction_step(terms * vectors / max(longest, 1), loads / max(longest, 1))
            if footprint > costs.NEAREST_FLOATS:
                fetched = len(strip.body) * self.span if self.shifted else self.span + (LINE if x.halo else 0)
                step = max(step, self.down * max(fetched, LINE) * costs.NEAR_FLOAT * 1.5) * 1.05
            row += len(strip.starts) * (problem.depth * (step + 0.3) + costs.TAP)
        block = sum(map(len, problem.y.phases)) * row
        block += len(problem.y.phases) * len(self.strips) * (costs.JOB + self.width * self.fused * vectors)
        blocks = _pieces(whole.rows, chunk.rows, self.down) * _pieces(whole.columns, chunk.columns, self.span)
        total = problem.images * whole.units * blocks * block
        outputs = problem.images * problem.groups * problem.channels * problem.y.extent * problem.x.extent
        if not self.direct:
            total += outputs * costs.copied_float(1, 1, False)
        elif self.span * self.fused > problem.x.extent or self.down > chunk.rows:
            total += outputs * costs.copied_float(problem.x.extent, problem.x.extent, True)
        if problem.channels > 16:
            total += outputs * costs.FAR_FLOAT  # more streams of stores than a prefetcher follows
        if self.packing.floats > self.host.cache_floats // 2:
            total += problem.images * blocks * self.packing.floats * costs.FAR_FLOAT / 6
        along_rows = problem.source.x * problem.x.reach == 1
        run = chunk.columns if along_rows else problem.depth if problem.source.channel == 1 else 1
        chunks = whole.tasks(chunk._replace(units=whole.units))
        fills = chunks * max(problem.groups, ceil_div(whole.units, chunk.units))
        total += fills * (self.tile_floats * costs.copied_float(run, chunk.columns, along_rows) + costs.JOB)
        cleared = self.tile_floats if len(problem.y.offsets) * len(problem.x.offsets) > 1 else 0
        return float(total + whole.tasks(chunk) * (costs.TASK + cleared * costs.NEAR_FLOAT))

    def tables(self) -> list[np.ndarray]:
        """The tasks, the parts of the source that go into each copy, the jobs of a block, and their taps."""
        problem, chunk, whole, (y, x) = self.problem, self.chunk, self.whole, self.copies
        parts: list[tuple[int, int, int]] = []
        windows = []
        for axis, size, copies, stride, place, pitch, least in (
            (problem.y, chunk.rows, y, problem.source.y, self.down_offset, self.pitch, self.down),
            (problem.x, chunk.columns, x, problem.source.x, self.across_offset, 1, self.span),
        ):
            rows = []
            for start, count in spans(axis.positions, size).tolist():
                before = len(parts)
                for origin in copies.origins:
                    if inside := axis.inside(origin, start, start + count + copies.halo):
                        source = (inside.start * axis.reach + origin) * stride
                        parts.append((source, place(origin) + (inside.start - start) * pitch, len(inside)))
                filled = sum(part[2] for part in parts[before:])
                gaps = filled < len(copies.origins) * (max(count, least) + copies.halo)
                rows.append((start, count, before, len(parts), gaps))
            windows.append(np.array(rows))
        jobs: list[tuple[int, ...]] = []
        taps: list[tuple[int, int]] = []
        bodies, tap_floats = self.bodies, self.packing.tap_floats
        for (first, y_taps), strip in itertools.product(enumerate(problem.y.phases), self.strips):
            before = len(taps)
            for (row, down), (column, across) in itertools.product(y_taps, strip.starts):
                tile = self.down_offset(down) + self.across_offset(across)
                taps.append((tile, (row * problem.x.kernel + column) * tap_floats))
            jobs.append((bodies.index(strip.body), before, len(taps), first, strip.first))
        images = np.arange(problem.images)[:, None]
        tasks = every_combination(images, *windows, spans(whole.units, chunk.units))
        return [tasks, np.array(parts), np.array(jobs), np.array(taps)]


def _pieces(total: int, chunk: int, size: int) -> int:
    return total // chunk * ceil_div(chunk, size) + ceil_div(total % chunk, size)


def candidates(host: Host, problem: Correlation) -> Iterator[Columns]:
    phases, spare = len(problem.x.phases), host.registers - 1 - (not host.has_fma)
    widths = {
        ceil_div(problem.channels, ceil_div(problem.channels, n)) for n in (1, 2, 3, 4, 6, spare // 2 - 1)
    }
    vectors_in_row = ceil_div(problem.x.positions, host.lanes)
    for width, fused in itertools.product(sorted(widths), sorted({1, 2, 4, phases})):
        rows = width * fused
        fitting = [n for n in range(1, 13) if rows * n + min(rows, n) <= spare]
        if fused > phases or not fitting or (width < problem.channels and rows < 3):
            continue
        for across in (n for n in fitting if n <= min(vectors_in_row, 4)):
            down = min(fitting[-1] // across, problem.y.positions)
            down = ceil_div(problem.y.positions, ceil_div(problem.y.positions, down))
            bodies = {strip.body for strip in _strips(problem.x, fused, True)}
            terms = sum(len(uses) for body in bodies for _, uses in body) * width * down * across
            unrolled = terms <= MAX_TERMS and len(bodies) <= 4
            for shifted in (False, True)[: 1 + (1 < len(problem.x.offsets) <= 16)]:
                if unrolled or fused == 1:
                    chunk = Box(1, 1, 1, 1)
                    yield Columns(
                        host, problem, width, fused, down, across, unrolled, shifted, chunk
                    ).fitted()
