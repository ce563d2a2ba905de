"""The parts of a convolution's gradients.

That of its input is dense jobs, one for each class of positions modulo the stride. That of its weights reads
images that are cut up, or turned.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from kohaku_ir.dialects.tensor.base import IndexMap, Shape, identity_map, ints, require_float
from kohaku_ir.dialects.tensor.contraction import Contraction, mix_channels, tap_matrices
from kohaku_ir.dialects.tensor.movement import Movement
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.records import record
from kohaku_ir.ir.types import TensorType
from kohaku_ir.layouts.convolution import patches_of
from kohaku_ir.layouts.slots import Segments
from kohaku_ir.support.errors import KohakuError


@record
class AxisPhase:
    """The positions `first + j*stride`, for `j < count`, along one axis of the gradient."""

    first: int
    count: int
    taps: tuple[tuple[int, int], ...]
    """Pairs `(t, offset)` by rising offset: position `j` adds `w[t] * d[j + offset]`, or 0 outside d."""


def axis_phases(extent: int, kernel: int, stride: int, pad: int, dilation: int) -> list[AxisPhase]:
    """The `min(stride, extent)` phases of an axis, those without taps too. `pad` is the leading padding."""
    phases = []
    for first in range(min(stride, extent)):
        reaches = [(t, first + pad - t * dilation) for t in reversed(range(kernel))]
        taps = tuple((t, reach // stride) for t, reach in reaches if reach % stride == 0)
        phases.append(AxisPhase(first, (extent - 1 - first) // stride + 1, taps))
    return phases


@op("phase.job")
class Job(Contraction):
    """One phase's plane [N, C, y.count, x.count], from d [N,O,Ho,Wo] and all of w [O,C/groups,kh,kw]."""

    d: Op = operand()
    w: Op = operand()
    y: AxisPhase
    x: AxisPhase
    groups: int = 1

    def infer(self) -> TensorType:
        require_float("a phase job", self.d, self.w)
        d, w = self.d.shape, self.w.shape
        if len(d) != 4 or len(w) != 4 or d[1] != w[0] or self.groups < 1 or w[0] % self.groups:
            raise KohakuError(f"the gradient {d} does not go with weights {w} in {self.groups} group(s)")
        for phase, kernel in zip((self.y, self.x), w[2:], strict=True):
            if not phase.taps or not all(0 <= t < kernel for t, _ in phase.taps):
                raise KohakuError(f"{phase} must have taps, all within a kernel of {kernel}")
        return TensorType((d[0], w[1] * self.groups, self.y.count, self.x.count))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        d, w = arrays
        plane = np.zeros(self.shape)
        for row, down in self.y.taps:
            rows, source_rows = _overlap(self.y.count, down, d.shape[2])
            for column, across in self.x.taps:
                columns, source_columns = _overlap(self.x.count, across, d.shape[3])
                matrices = tap_matrices(w, row, column, self.groups).swapaxes(1, 2)
                plane[:, :, rows, columns] += mix_channels(matrices, d[:, :, source_rows, source_columns])
        return plane

    @property
    def macs(self) -> int:
        return self.tensor_type.size * self.w.shape[0] // self.groups * len(self.y.taps) * len(self.x.taps)


def _overlap(count: int, offset: int, extent: int) -> tuple[slice, slice]:
    """The `j < count` for which `j + offset` is inside the extent, and those sums."""
    low = max(0, -offset)
    high = max(low, min(count, extent - offset))
    return slice(low, high), slice(low + offset, high + offset)


@op("phase.interleave")
class Interleave(Contraction):
    """Each job's plane at its `first`, `stride` apart. A phase without a job is zero."""

    jobs: tuple[Job, ...] = operand(converter=tuple)
    stride: Shape = attrs.field(converter=ints)
    input_shape: Shape = attrs.field(converter=ints)

    def infer(self) -> TensorType:
        shape = self.input_shape
        if len(shape) != 4 or len(self.stride) != 2 or min(self.stride) < 1:
            raise KohakuError(
                f"phases interleave into [N,C,H,W] by two strides, not {shape} by {self.stride}"
            )
        for job in self.jobs:
            if not isinstance(job, Job):
                raise KohakuError(f"only phase jobs interleave, not {job!r}")
            axes = list(zip((job.y.first, job.x.first), shape[2:], self.stride, strict=True))
            plane = tuple(len(range(first, extent, stride)) for first, extent, stride in axes)
            if job.shape != shape[:2] + plane or not all(0 <= first < stride for first, _, stride in axes):
                raise KohakuError(f"{job!r} is not a phase of {shape} at stride {self.stride}")
        if len({(job.y.first, job.x.first) for job in self.jobs}) < len(self.jobs):
            raise KohakuError("two jobs are for the same phase")
        return TensorType(shape)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        dx = np.zeros(self.shape)
        for job, plane in zip(self.jobs, arrays, strict=True):
            dx[:, :, job.y.first :: self.stride[0], job.x.first :: self.stride[1]] = plane
        return dx

    @property
    def factors(self) -> tuple[Op, Op]:
        return self.jobs[0].factors

    @property
    def macs(self) -> int:
        return sum(job.macs for job in self.jobs)

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return all(scaled)


@op("phase.cut")
class Cut(Movement):
    """Images [N,C,H,W] with the segments of their rows, and of their columns, laid end to end."""

    since = 2

    value: Op = operand()
    ys: Segments
    xs: Segments

    def infer(self) -> TensorType:
        require_float("a cut", self.value)
        sizes = [(axis.count, axis.size) for axis in (self.ys, self.xs)]
        if len(self.value.shape) != 4 or min(map(min, sizes)) < 1:
            raise KohakuError(
                f"a cut takes [N,C,H,W] and segments that are not empty, not {self.value.shape}"
            )
        return TensorType((*self.value.shape[:2], *(count * size for count, size in sizes)))

    def _indices(self) -> list[np.ndarray]:
        return [
            axis.indices(n).ravel() for axis, n in zip((self.ys, self.xs), self.value.shape[2:], strict=True)
        ]

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return patches_of(arrays[0], *self._indices())

    def index_map(self, operand: int) -> IndexMap:
        return identity_map(self.shape[:2]) + [indices[:, None] for indices in self._indices()]


@op("phase.turn")
class Turn(Movement):
    """The same [N,C,H,W], for a sum along other axes than C. It may be rounded to MXFP7 along C."""

    since = 2

    value: Op = operand()

    def infer(self) -> TensorType:
        require_float("a turn", self.value)
        if len(self.value.shape) != 4:
            raise KohakuError(f"a turn takes four axes, not {self.value.shape}")
        return TensorType(self.value.shape)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0]

    def index_map(self, operand: int) -> IndexMap:
        return identity_map(self.shape)
