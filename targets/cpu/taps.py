"""The tap form, for weight gradients: lanes lie over output channels, and a job is a few weights of each.

A job keeps its sums in registers through a chunk of pixels, and then adds them to those of earlier chunks.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np

from kohaku_ir.support.integers import ceil_div, round_up
from kohaku_ir.targets.cpu import costs
from kohaku_ir.targets.cpu.bands import Box, every_combination, fit, spans
from kohaku_ir.targets.cpu.channels import MAX_PIXELS
from kohaku_ir.targets.cpu.host import Host
from kohaku_ir.targets.cpu.memory import LINE, Strides

_PANEL_FLOATS = costs.NEAREST_FLOATS * 2 // 3
"""A chunk of the gradient stays in the first-level cache, beside the few planes that a job reads."""


class Window(NamedTuple):
    """Along one axis, output `j` and tap `t` meet at input `j*stride + t*dilation - pad`."""

    extent: int
    outputs: int
    kernel: int
    stride: int
    dilation: int
    pad: int

    def sources(self, outputs: int) -> int:
        """The inputs that so many consecutive outputs span, padding included."""
        return (outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    def thinned(self) -> tuple["Window", int, int]:
        """The same over just those inputs that taps can meet; and the first of those, and their spacing."""
        spacing = math.gcd(self.stride, self.dilation) if self.kernel > 1 else self.stride
        first = -self.pad % spacing
        extent, pad = ceil_div(self.extent - first, spacing), ceil_div(self.pad, spacing)
        steps = self.stride // spacing, max(1, self.dilation // spacing)
        return Window(extent, self.outputs, self.kernel, *steps, pad), first, spacing

    def chunks(self, size: int) -> np.ndarray:
        """Rows of the first output, the outputs, the first input, the inputs, and the zeros before those."""
        starts, counts = spans(self.outputs, size).T
        low = starts * self.stride - self.pad
        high = low + (counts - 1) * self.stride + self.sources(1)
        first, end = np.clip(low, 0, self.extent), np.clip(high, 0, self.extent)
        return np.column_stack([starts, counts, first, end - first, first - low])


@attrs.frozen(cache_hash=True)
class WeightGradient:
    """Sizes are those of one group. No size is zero."""

    images: int
    groups: int
    outputs: int
    inputs: int
    y: Window
    x: Window
    gradient: Strides
    source: Strides
    target: Strides
    first: int
    """Where the source's first pixel is."""

    @property
    def is_depthwise(self) -> bool:
        """The groups then stand in for the outputs, and each lane has a source of its own."""
        return self.outputs == self.inputs == 1 < self.groups

    @property
    def taps(self) -> int:
        return self.y.kernel * self.x.kernel

    @property
    def counts(self) -> tuple[int, int, int]:
        """The groups, outputs and inputs that tasks divide."""
        return (1, self.groups, 1) if self.is_depthwise else (self.groups, self.outputs, self.inputs)


@attrs.frozen
class Taps:
    host: Host
    problem: WeightGradient
    weights: int
    """Those that a job takes of each output channel."""
    vectors: int
    lanes: int
    chunk: Box
    blocks: int = 1
    """The blocks of `width` output channels that a task takes."""
    inputs: int = 1
    """The input channels that it takes."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def pixel(self) -> int:
        """The floats of one pixel in a packed plane."""
        return self.width if self.problem.is_depthwise else 1

    @property
    def plane_box(self) -> tuple[int, int, int]:
        problem, chunk = self.problem, self.chunk
        return chunk.images, problem.y.sources(chunk.rows), problem.x.sources(chunk.columns)

    @property
    def plane_floats(self) -> int:
        # An odd number of lines apart, planes do not fall into the same cache sets.
        return (ceil_div(math.prod(self.plane_box) * self.pixel, LINE) | 1) * LINE

    @property
    def panel_floats(self) -> int:
        return round_up(math.prod(self.chunk[:3]) * self.width, LINE)

    @property
    def block_floats(self) -> int:
        """The sums of one block."""
        return round_up(self.inputs * self.problem.taps, self.weights) * self.width

    @property
    def scratch_floats(self) -> int:
        return self.panel_floats + self.inputs * self.plane_floats + self.blocks * self.block_floats

    @property
    def tasks(self) -> int:
        groups, outputs, inputs = self.problem.counts
        return groups * ceil_div(outputs, self.blocks * self.width) * ceil_div(inputs, self.inputs)

    def fitted(self) -> "Taps":
        def fits(chunk: Box) -> bool:
            form = attrs.evolve(self, chunk=chunk)
            return form.panel_floats <= _PANEL_FLOATS and form.plane_floats <= self.host.cache_floats // 4

        return attrs.evolve(self, chunk=fit(self._whole, fits, Box(1, 1, 1, 1)))

    def divided(self, threads: int) -> "Taps":
        """With the tasks that take the least time. Their size has no bearing on the order of a sum."""
        _, outputs, inputs = self.problem.counts
        blocks = [1] if self.problem.is_depthwise else _halves(ceil_div(outputs, self.width))
        forms = [
            attrs.evolve(self, blocks=b, inputs=n) for b, n in itertools.product(blocks, _halves(inputs))
        ]
        fitting = [form for form in forms if form.scratch_floats <= self.host.cache_floats // 2] or forms[-1:]
        return min(fitting, key=lambda form: form.cycles() / form.tasks * ceil_div(form.tasks, threads))

    @property
    def _whole(self) -> Box:
        return Box(self.problem.images, self.problem.y.outputs, self.problem.x.outputs, 1)

    def cycles(self) -> float:
        problem, (groups, outputs, inputs) = self.problem, self.problem.counts
        pixels, chunks = math.prod(self._whole), self._whole.tasks(self.chunk)
        blocks, input_tasks = groups * ceil_div(outputs, self.width), ceil_div(inputs, self.inputs)
        whole, rest = (ceil_div(n * problem.taps, self.weights) for n in (self.inputs, inputs % self.inputs))
        jobs = blocks * (inputs // self.inputs * whole + rest)
        sums = self.weights * self.vectors
        step = costs.reduction_step(sums, (sums if problem.is_depthwise else self.weights) + self.vectors)
        total = jobs * (pixels * step + chunks * costs.JOB)
        moved = costs.copied_float(LINE, LINE, False) + costs.FAR_FLOAT
        total += blocks * input_tasks * pixels * self.width * moved
        total += self.tasks * (chunks * self.inputs * self.plane_floats * moved + costs.TASK)
        return total + groups * outputs * inputs * problem.taps * moved

    def tables(self) -> list[np.ndarray]:
        """The tasks, the chunks, and where in the planes each weight of a task meets its first pixel."""
        problem, chunk, (groups, outputs, inputs) = self.problem, self.chunk, self.problem.counts
        tasks = every_combination(
            np.arange(groups)[:, None], spans(outputs, self.blocks * self.width), spans(inputs, self.inputs)
        )
        chunks = every_combination(
            spans(problem.images, chunk.images), problem.y.chunks(chunk.rows), problem.x.chunks(chunk.columns)
        )
        along = (
            self.plane_floats * np.arange(self.inputs),
            self.pixel * self.plane_box[2] * problem.y.dilation * np.arange(problem.y.kernel),
            self.pixel * problem.x.dilation * np.arange(problem.x.kernel),
        )
        starts = functools.reduce(np.add.outer, along).reshape(-1)
        return [tasks, chunks, np.pad(starts, (0, -len(starts) % self.weights))]


def _halves(count: int) -> list[int]:
    return list(dict.fromkeys(ceil_div(count, 1 << times) for times in range(count.bit_length() + 1)))


def candidates(host: Host, problem: WeightGradient) -> Iterator[Taps]:
    outputs, weights = problem.counts[1], problem.inputs * problem.taps
    narrow = [(1, lanes) for lanes in (4, 8) if outputs <= lanes < host.lanes]
    for vectors, lanes in narrow + [(vectors, host.lanes) for vectors in (1, 2, 3, 4)]:
        if (vectors - 1) * lanes < outputs:
            spare = host.registers - 1 - (not host.has_fma)
            most = max(n for n in range(1, MAX_PIXELS + 1) if n * vectors + min(n, vectors) <= spare)
            even = ceil_div(weights, ceil_div(weights, most))
            yield Taps(host, problem, even, vectors, lanes, Box(1, 1, 1, 1)).fitted()
