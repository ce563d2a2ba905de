"""What must be multiplied, apart from any op: the key under which a schedule is found and reused."""

import math
from typing import NamedTuple

import attrs

from kohaku_ir.dialects import phase, plan, tensor
from kohaku_ir.dialects.tensor.contraction import Contraction, Conv2dWeightGrad
from kohaku_ir.ir.diagnostics import refuse
from kohaku_ir.ir.layout import Shape
from kohaku_ir.layouts.convolution import Unfolding
from kohaku_ir.passes.lowering.gemm.bodies import sum_of
from kohaku_ir.support.integers import ceil_div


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
    def size(self) -> int:
        """The inputs of one residue."""
        return ceil_div(self.extent, self.step)

    @property
    def lead(self) -> int:
        return max(0, -min(self.shifts))

    def length(self, lead: int) -> int:
        """The positions from one row's start to the next's, when rows share a border of at least `lead`."""
        return max(self.size + lead, self.count + max(0, *self.shifts))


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
    addends: tuple["Convolution", ...] = ()
    """Pointwise convolutions of other values, whose K blocks join the same sum."""
    is_identity: bool = False
    """It is an addend without weights: a residual."""
    has_bias: bool = False
    shift: int | None = None
    """The sum is multiplied by 2 to this power, and is meant to saturate."""
    gives_weights: bool = False
    """What is wanted is the gradient of this convolution's weights."""

    @property
    def phases(self) -> list[tuple[int, int]]:
        """The first output of each phase that has taps."""
        return [(y, x) for y, _ in self.y.phases for x, _ in self.x.phases]

    @property
    def has_every_phase(self) -> bool:
        return all(len(axis.phases) == min(axis.stride, axis.outputs) for axis in (self.y, self.x))

    @property
    def images_read(self) -> dict[int, "Convolution"]:
        """By the number of the argument that each reads: the convolution itself, and its addends."""
        found, number = {} if self.gives_weights else {0: self}, 2
        for addend in self.addends:
            found[number] = addend
            number += 1 if addend.is_identity else 2
        return found

    def can_add(self, other: "Convolution") -> bool:
        """Whether the other's K blocks could join one phase of this one's sum."""
        is_pointwise = other.y.shifts == other.x.shifts == [0] and other.kernel == (1, 1)
        is_aligned = (other.y.stride, other.x.stride) == (self.y.stride, self.x.stride)
        return (
            is_pointwise
            and is_aligned
            and self.groups == other.groups == 1
            and other.phases[0] in self.phases
        )

    @property
    def bundled(self) -> int:
        """The fewest groups that fill whole K blocks and whole words of the result."""
        depth, channels = self.depth // self.groups, self.channels // self.groups
        return min(self.groups, math.lcm(32 // math.gcd(32, depth), 16 // math.gcd(16, channels)))

    @property
    def bundles(self) -> tuple[int, int, int]:
        """How many bundles there are, and the K blocks and the channels of one."""
        blocks = ceil_div(self.bundled * self.depth // self.groups, 32)
        return ceil_div(self.groups, self.bundled), blocks, self.bundled * self.channels // self.groups

    @property
    def blocks(self) -> int:
        return self.bundles[1]

    @property
    def missing_blocks(self) -> int:
        """The blocks that a last, partial bundle reads past the activation's channels."""
        count, blocks, _ = self.bundles
        return count * blocks - ceil_div(self.depth, 32)

    @property
    def can_shuffle(self) -> bool:
        """Whether each 32 channels of the result come from one bundle."""
        count, _, channels = self.bundles
        return count == 1 or channels % 32 == 0


@attrs.frozen
class Matmul:
    a: Shape
    b: Shape
    addends: tuple["Matmul", ...] = ()
    """Other products, whose K blocks join the same sum."""
    is_identity: bool = False
    """It is an addend without a second factor."""
    bias: Shape | None = None

    @property
    def has_bias(self) -> bool:
        return self.bias is not None

    @property
    def blocks(self) -> int:
        return ceil_div(self.a[-1], 32)


def problem_of(fusion: plan.Fusion) -> Matmul | Convolution:
    """Of each contraction, the first factor goes to side A and the second to side B."""
    main, terms, bias, shift = sum_of(fusion)
    if isinstance(main, tensor.Matmul):
        if shift is not None or not all(isinstance(term, tensor.Matmul | plan.Argument) for term in terms):
            raise refuse(fusion, "unsupported", "only matmuls, values and a bias join a matmul's sum")
        products = tuple(
            Matmul(term.a.shape, term.b.shape)
            if isinstance(term, tensor.Matmul)
            else Matmul(term.shape, (), is_identity=True)
            for term in terms
        )
        return Matmul(main.a.shape, main.b.shape, products, bias=None if bias is None else bias.shape)
    conv = convolution_of(main)
    if conv.gives_weights and (terms or bias is not None or shift is not None):
        raise refuse(fusion, "unsupported", "nothing joins the sum of a weight gradient")
    addends = tuple(
        convolution_of(term) if isinstance(term, Contraction) else identity(term.shape) for term in terms
    )
    if not all(map(conv.can_add, addends)) or (bias is not None and not conv.has_every_phase):
        message = "only pointwise terms join a convolution's sum, and only in phases that it has taps for"
        raise refuse(fusion, "unsupported", message)
    return attrs.evolve(conv, addends=addends, has_bias=bias is not None, shift=shift)


def identity(shape: Shape) -> Convolution:
    y, x = (_forward_axis(size, 1, 1, 1, 0, size) for size in shape[2:])
    return Convolution(shape[0], shape[1], shape[1], 1, (1, 1), y, x, False, is_identity=True)


def convolution_of(op: Contraction) -> Convolution:
    a, b = op.factors
    if isinstance(op, tensor.Conv2d):
        return _forward(op, a.shape, b.shape, op.shape)
    if isinstance(op, Conv2dWeightGrad):
        return attrs.evolve(_forward(op, b.shape, op.shape, a.shape), gives_weights=True)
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


def _forward(op: tensor.Conv2d | Conv2dWeightGrad, x: Shape, w: Shape, y: Shape) -> Convolution:
    ys, xs = ((w[2 + i], op.stride[i], op.dilation[i], op.padding[i], y[2 + i]) for i in (0, 1))
    axes = _forward_axis(x[2], *ys), _forward_axis(x[3], *xs)
    return Convolution(x[0], x[1], y[1], op.groups, w[2:], *axes, False, (ys, xs))


def _forward_axis(extent: int, kernel: int, stride: int, dilation: int, pad: int, outputs: int) -> Axis:
    reaches = [t * dilation - pad for t in range(kernel)]
    taps = tuple(AxisTap(t, reach % stride, reach // stride) for t, reach in enumerate(reaches))
    return Axis(extent, stride, outputs, 1, ((0, taps),))


def _gradient_axis(extent: int, outputs: int, stride: int, phases: list[phase.AxisPhase]) -> Axis:
    listed = [(one.first % stride, tuple(AxisTap(t, 0, shift) for t, shift in one.taps)) for one in phases]
    return Axis(extent, 1, outputs, stride, tuple(sorted(listed)))
