"""What must be multiplied, apart from any op: the key under which a schedule is found and reused."""

import math
from typing import NamedTuple

import attrs

from kohaku_ir.dialects import phase, plan, tensor
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Shape
from kohaku_ir.support.integers import ceil_div

Unfolding = tuple[int, int, int, int, int]


class AxisTap(NamedTuple):
    """Output `j` of a phase adds weight `kernel` times input `(j + shift) * step + residue`."""

    kernel: int
    residue: int
    shift: int


@attrs.frozen
class Axis:
    """One spatial axis of a convolution, or of all the phases of its gradient."""

    extent: int
    step: int
    outputs: int
    stride: int
    """The distance between the outputs of one phase."""
    phases: tuple[tuple[int, tuple[AxisTap, ...]], ...]
    """The first output and the taps of each phase that has any."""

    @property
    def count(self) -> int:
        return ceil_div(self.outputs, self.stride)

    @property
    def shifts(self) -> list[int]:
        return [tap.shift for _, taps in self.phases for tap in taps]

    @property
    def lead(self) -> int:
        return max(0, -min(self.shifts))

    def length(self, lead: int) -> int:
        """The positions from one row's start to the next's, when rows share a border of at least `lead`."""
        size = ceil_div(self.extent, self.step)
        return max(size + lead, self.count + max(0, *self.shifts))


@attrs.frozen
class Convolution:
    images: int
    depth: int
    """Channels that are summed over, in all groups."""
    channels: int
    groups: int
    kernel: Shape
    y: Axis
    x: Axis
    transposed: bool
    unfolding: tuple[Unfolding, Unfolding] | None = None
    """For a forward convolution, the fields of `Patches`."""

    @property
    def bundled(self) -> int:
        """The fewest groups that fill whole K blocks and whole words of the result."""
        depth, channels = self.depth // self.groups, self.channels // self.groups
        return min(self.groups, math.lcm(32 // math.gcd(32, depth), 16 // math.gcd(16, channels)))


@attrs.frozen
class Matmul:
    a: Shape
    b: Shape


def problem_of(fusion: plan.Fusion) -> Matmul | Convolution:
    """The fusion's first input goes to side A, and its second to side B."""
    op = fusion.root
    parts = [*op.jobs, op] if isinstance(op, phase.Interleave) and op.jobs else [op]
    if not isinstance(parts[0], tensor.Matmul | tensor.Conv2d | phase.Job) or set(parts) != set(fusion.ops):
        hint = "run conv-grad-to-phases first" if isinstance(op, tensor.Conv2dInputGrad) else ""
        raise refuse(
            fusion,
            "unsupported",
            "a gemm holds one matmul, one convolution, or the phases of a gradient",
            hint,
        )
    a, b = parts[0].factors
    if [a, b] != fusion.arguments:
        raise refuse(fusion, "unsupported", "a gemm's two arguments must be its factors, in order")
    if isinstance(op, tensor.Matmul):
        return Matmul(a.shape, b.shape)
    if isinstance(op, tensor.Conv2d):
        fields = [
            (b.shape[2 + i], op.stride[i], op.dilation[i], op.padding[i], op.shape[2 + i]) for i in (0, 1)
        ]
        y, x = (_forward_axis(a.shape[2 + i], *fields[i]) for i in (0, 1))
        return Convolution(
            a.shape[0], a.shape[1], op.shape[1], op.groups, b.shape[2:], y, x, False, (fields[0], fields[1])
        )
    jobs, stride = (op.jobs, op.stride) if isinstance(op, phase.Interleave) else ((op,), (1, 1))
    ys, xs = (list(dict.fromkeys(getattr(job, name) for job in jobs)) for name in "yx")
    groups = jobs[0].attributes["groups"]
    if len(jobs) != len(ys) * len(xs) or any(
        (*job.operands, job.attributes["groups"]) != (a, b, groups) for job in jobs
    ):
        raise refuse(
            op, "unsupported", "its jobs must pair each row phase with each column phase of one gradient"
        )
    y, x = (_gradient_axis(a.shape[2 + i], op.shape[2 + i], stride[i], (ys, xs)[i]) for i in (0, 1))
    return Convolution(a.shape[0], a.shape[1], op.shape[1], groups, b.shape[2:], y, x, True)


def _forward_axis(extent: int, kernel: int, stride: int, dilation: int, pad: int, outputs: int) -> Axis:
    reaches = [t * dilation - pad for t in range(kernel)]
    taps = tuple(AxisTap(t, reach % stride, reach // stride) for t, reach in enumerate(reaches))
    return Axis(extent, stride, outputs, 1, ((0, taps),))


def _gradient_axis(extent: int, outputs: int, stride: int, phases: list[phase.AxisPhase]) -> Axis:
    listed = [(one.first % stride, tuple(AxisTap(t, 0, shift) for t, shift in one.taps)) for one in phases]
    return Axis(extent, 1, outputs, stride, tuple(sorted(listed)))
