"""The channel form: lanes lie over output channels, and a job is a few pixels by a few vectors.

The pixels of a job may lie anywhere in a chunk, so long as they use the same taps. A tap that falls
outside the source is left out, so there is no padding to build and none to multiply.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np

from kohaku_ir.support.integers import ceil_div, round_up
from kohaku_ir.targets.cpu import costs
from kohaku_ir.targets.cpu.bands import Box, every_combination, fit, spans, whole_box
from kohaku_ir.targets.cpu.correlation import Axis, Correlation, ImageStrides, Taps
from kohaku_ir.targets.cpu.host import Host
from kohaku_ir.targets.cpu.memory import LINE
from kohaku_ir.targets.cpu.weights import Packing

MAX_PIXELS = 8
"""Each pixel of a job takes an address register."""
MAX_TAP_PAIRS = 1 << 18
"""Near a border each pixel has its own list of taps, so tables grow with the square of a kernel."""


class PositionRun(NamedTuple):
    """Consecutive positions of one phase that use the same taps, counted from their window's origins."""

    taps: Taps
    source: int
    target: int
    length: int


class Window(NamedTuple):
    """A chunk's extent along one axis."""

    source: int
    sources: int
    target: int
    targets: int
    runs: tuple[PositionRun, ...]


@functools.lru_cache(maxsize=64)
def _windows(axis: Axis, size: int) -> list[Window]:
    windows = []
    for start in range(0, axis.positions, size):
        stop = min(start + size, axis.positions)
        low = min(max(start * axis.reach + axis.offsets[0], 0), axis.source_extent - 1)
        high = max(min((stop - 1) * axis.reach + axis.offsets[-1] + 1, axis.source_extent), low + 1)
        runs = []
        for first, taps in enumerate(axis.phases):
            end = max(start, min(stop, ceil_div(axis.extent - first, axis.step)))
            inside = [axis.inside(offset, start, end) for _, offset in taps]
            cuts = sorted({start, end, *(at for span in inside if span for at in (span.start, span.stop))})
            for begin, cut in itertools.pairwise(cuts):
                used = tuple(tap for tap, span in zip(taps, inside, strict=True) if begin in span)
                target = (begin - start) * axis.step + first
                runs.append(PositionRun(used, begin * axis.reach - low, target, cut - begin))
        targets = min(stop * axis.step, axis.extent) - start * axis.step
        windows.append(Window(low, high - low, start * axis.step, targets, tuple(runs)))
    return windows


@functools.lru_cache(maxsize=64)
def _run_sizes(axis: Axis, size: int) -> np.ndarray:
    """The rows are taps, lengths, and how many runs have them."""
    sizes = Counter((len(run.taps), run.length) for window in _windows(axis, size) for run in window.runs)
    return np.array([(*key, times) for key, times in sizes.items()], float).T


@attrs.frozen
class Channels:
    host: Host
    problem: Correlation
    diagonal: bool
    """Depthwise: the groups stand in for the channels, and each lane has a source of its own."""
    pixels: int
    vectors: int
    lanes: int
    packs: bool
    """Whether each chunk of the source is first copied to channels-last order."""
    chunk: Box
    packs_weights: bool = False
    """Whether it takes the weights as they are, and packs each block into scratch just before its use."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def packing(self) -> Packing:
        return Packing.of(self.host, self.problem, self.width)

    @property
    def whole(self) -> Box:
        return whole_box(self.problem, self.width)

    @property
    def stages(self) -> bool:
        """Whether a block of outputs is gathered in scratch, because the target's channels lie apart."""
        return self.problem.target.channel != 1 and self.problem.channels > 1

    @property
    def pixels_first(self) -> bool:
        """Whether a job goes through all channels before the next begins, which walks memory in order."""
        packs_once = not self.packs or (self.problem.groups == 1 and not self.diagonal)
        room = costs.NEAREST_FLOATS if self.diagonal else self.host.cache_floats // 2
        return packs_once and not (self.stages or self.packs_weights) and self.packing.floats <= room

    @property
    def heights(self) -> list[int]:
        """The pixel counts that get code. Fewer than the least would take as long, waiting for results."""
        least = min(ceil_div(costs.FMA_PORTS * costs.FMA_LATENCY, self.vectors), self.pixels)
        return list(range(max(least, self.pixels - 2), self.pixels + 1))

    @property
    def source_box(self) -> tuple[int, int, int]:
        problem, chunk = self.problem, self.chunk
        return chunk.images, problem.y.sources(chunk.rows), problem.x.sources(chunk.columns)

    @property
    def target_box(self) -> tuple[int, int, int]:
        problem, chunk = self.problem, self.chunk
        return chunk.images, problem.y.outputs(chunk.rows), problem.x.outputs(chunk.columns)

    @property
    def source_depth(self) -> int:
        return self.width if self.diagonal else self.problem.depth

    @property
    def reads(self) -> ImageStrides:
        """The strides of what jobs read."""
        return _channels_last(self.source_box, self.source_depth) if self.packs else self.problem.source

    @property
    def writes(self) -> ImageStrides:
        return _channels_last(self.target_box, self.width) if self.stages else self.problem.target

    @property
    def packed_floats(self) -> int:
        return round_up(self.chunk.images * self.reads.image, LINE) if self.packs else 0

    @property
    def staged_floats(self) -> int:
        return round_up(self.chunk.images * self.writes.image, LINE) if self.stages else 0

    @property
    def scratch_floats(self) -> int:
        return self.packed_floats + self.staged_floats + self.packs_weights * self.packing.panel_floats

    def _footprint(self) -> int:
        (images, rows, columns), (_, height, width) = self.source_box, self.target_box
        depth = self.source_depth if self.packs or not self.diagonal else self.problem.channels
        return images * (rows * columns * depth + height * width * self.width)

    def fitted(self) -> "Channels":
        room = self.host.cache_floats * 2 // 5
        # Large weights are fetched again for each chunk, and only many pixels pay for that.
        pixels = 256 if self.packing.floats > self.host.cache_floats // 2 else self.pixels

        def fits(chunk: Box) -> bool:
            few = chunk.images * chunk.rows * chunk.columns <= pixels
            return few or attrs.evolve(self, chunk=chunk)._footprint() <= room

        return attrs.evolve(self, chunk=fit(self.whole, fits, Box(1, 1, 1, 1)))

    def cycles(self) -> float:
        problem, chunk, whole = self.problem, self.chunk, self.whole
        y_taps, rows, y_times = _run_sizes(problem.y, chunk.rows)[:, :, None]
        x_taps, columns, x_times = _run_sizes(problem.x, chunk.columns)
        panel = self.packing.panel_floats
        each = costs.FAR_FLOAT if panel > self.host.cache_floats else costs.NEAR_FLOAT
        streaming = self.width * each if panel > costs.NEAREST_FLOATS else 0
        steps = np.array(
            [max(self._step(max(h, self.heights[0])), streaming) for h in range(self.pixels + 1)]
        )
        total = 0.0
        full, rest = divmod(whole.images, chunk.images)
        for images, times in ((chunk.images, full), (rest, 1))[: 1 + bool(rest)]:
            pixels = images * rows * columns
            jobs = np.ceil(pixels / self.pixels)
            # Streaming hides behind the arithmetic, but never quite.
            step = np.interp(pixels / jobs, range(len(steps)), steps) + streaming / 16
            job = y_taps * x_taps * (problem.depth * step + costs.TAP) + costs.JOB
            total += times * whole.units * float((y_times * x_times * jobs * job).sum())
        chunks = whole.tasks(chunk._replace(units=whole.units))
        if self.packing.floats > self.host.cache_floats // 2:
            total += chunks * self.packing.floats * costs.FAR_FLOAT / 3
        if self.packs_weights:
            total += chunks * self.packing.floats * costs.copied_float(self.width, self.width, False)
        sources = chunks * np.prod(self.source_box) * self.source_depth
        sources *= whole.units if self.diagonal else max(problem.groups, ceil_div(whole.units, chunk.units))
        total += sources * costs.FAR_FLOAT / 3
        if self.packs:
            run = problem.x.source_extent * self.source_box[1] if problem.source.x <= 1 else 1
            total += sources * costs.copied_float(run, self.source_depth, False)
        outputs = problem.images * problem.y.extent * problem.x.extent
        if self.stages:
            each = costs.copied_float(np.prod(self.target_box[1:]), min(self.width, problem.channels), False)
            total += outputs * problem.groups * problem.channels * each
        elif problem.channels % self.width:
            total += outputs * problem.groups * self.vectors * 8
        return total + whole.tasks(chunk) * costs.TASK

    def _step(self, height: int) -> float:
        sources = height * self.vectors if self.diagonal else height
        return costs.reduction_step(height * self.vectors, sources + self.vectors)

    def tables(self) -> list[np.ndarray]:
        """The tasks, the range of jobs of each kind of chunk, the jobs, and their taps."""
        problem, chunk, whole = self.problem, self.chunk, self.whole
        images = spans(whole.images, chunk.images)
        image_kinds = _kinds(images[:, 1].tolist())
        tasks = [np.column_stack([images, image_kinds[1]])]
        kinds = [image_kinds[0]]
        for axis, size in ((problem.y, chunk.rows), (problem.x, chunk.columns)):
            windows = _windows(axis, size)
            distinct, numbers = _kinds([window.runs for window in windows])
            tasks.append(np.column_stack([[window[:4] for window in windows], numbers]))
            kinds.append(distinct)
        taps: dict[tuple[Taps, Taps], range] = {}
        tap_rows: list[tuple[int, int]] = []
        jobs, ranges, made = [], [], 0
        reads, tap_floats = self.reads, self.packing.tap_floats
        for count, y_runs, x_runs in itertools.product(*kinds):
            first = made
            for y, x in itertools.product(y_runs, x_runs):
                if (y.taps, x.taps) not in taps:
                    before = len(tap_rows)
                    tap_rows += [
                        (down * reads.y + across * reads.x, (row * problem.x.kernel + column) * tap_floats)
                        for row, down in y.taps
                        for column, across in x.taps
                    ]
                    taps[y.taps, x.taps] = range(before, len(tap_rows))
                jobs.append(self._jobs(count, y, x, taps[y.taps, x.taps]))
                made += len(jobs[-1])
            ranges.append((first, made))
        table = every_combination(*tasks, spans(whole.units, chunk.units))
        table[:, 2] = (table[:, 2] * len(kinds[1]) + table[:, 7]) * len(kinds[2]) + table[:, 12]
        return [np.delete(table, [7, 12], 1), np.array(ranges), np.concatenate(jobs), np.array(tap_rows)]

    def _jobs(self, images: int, y: PositionRun, x: PositionRun, taps: range) -> np.ndarray:
        """Rows of a height, a range of taps, and each pixel's source and target. Spare pixels repeat one."""
        total = images * y.length * x.length
        count = ceil_div(total, self.pixels)
        starts = np.arange(count + 1) * total // count
        sizes = np.diff(starts)
        picked = starts[:-1, None] + np.minimum(np.arange(self.pixels), sizes[:, None] - 1)
        image, row, column = np.unravel_index(picked, (images, y.length, x.length))
        problem, reads, writes = self.problem, self.reads, self.writes
        sources = image * reads.image + (y.source + row * problem.y.reach) * reads.y
        sources += (x.source + column * problem.x.reach) * reads.x
        targets = image * writes.image + (y.target + row * problem.y.step) * writes.y
        targets += (x.target + column * problem.x.step) * writes.x
        bounds = np.broadcast_to([taps.start, taps.stop], (count, 2))
        return np.column_stack([np.maximum(sizes, self.heights[0]), bounds, sources, targets])


def _channels_last(box: tuple[int, int, int], depth: int) -> ImageStrides:
    _, rows, columns = box
    # Pixels a large power of two apart would fall into the same cache sets.
    pitch = depth + LINE if depth % (8 * LINE) == 0 else depth
    return ImageStrides(rows * columns * pitch, 0, 1, columns * pitch, pitch)


def _kinds(items: list) -> tuple[list, list[int]]:
    """The distinct items, and the place of each item among them."""
    places: dict = {}
    numbers = [places.setdefault(item, len(places)) for item in items]
    return list(places), numbers


def candidates(host: Host, problem: Correlation) -> Iterator[Channels]:
    if (
        math.prod(sum(len(taps) ** 2 for taps in axis.phases) for axis in (problem.y, problem.x))
        > MAX_TAP_PAIRS
    ):
        return
    diagonal = problem.depth == problem.channels == 1 and problem.groups > 1
    if diagonal:
        source = problem.source._replace(channel=problem.source.group, group=0)
        weights = problem.weights._replace(channel=problem.weights.group, group=0)
        target = problem.target._replace(channel=problem.target.group, group=0)
        problem = attrs.evolve(
            problem, groups=1, channels=problem.groups, source=source, weights=weights, target=target
        )
    # A few planes can be read where they lie; many would each take a cache line and a page.
    packs = problem.source.channel != 1 and (diagonal or problem.depth > 4)
    narrow = [(1, lanes) for lanes in (4, 8) if problem.channels <= lanes < host.lanes]
    wide = [(vectors, host.lanes) for vectors in (1, 2, 3, 4, 6, 8)]
    for vectors, lanes in narrow + wide:
        if (vectors - 1) * lanes < problem.channels:
            spare = host.registers - 1 - (not host.has_fma)
            pixels = max(n for n in range(1, MAX_PIXELS + 1) if n * vectors + min(n, vectors) <= spare)
            yield Channels(host, problem, diagonal, pixels, vectors, lanes, packs, Box(1, 1, 1, 1)).fitted()
