"""Convolution, its two gradients, and the matrix product."""

import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from kohaku_ir.dialects.tensor.base import Shape, TensorOp, broadcast_shapes, ints, require_float
from kohaku_ir.ir.op import Op, op, operand
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError


def conv_output_shape(
    x: Shape, w: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Shape:
    if len(x) != 4 or len(w) != 4:
        raise KohakuError(f"a convolution takes [N,C,H,W] and weights [O,C/groups,kh,kw], not {x} and {w}")
    if (len(stride), len(padding), len(dilation)) != (2, 4, 2):
        raise KohakuError("stride and dilation are (y, x), and padding is (top, left, bottom, right)")
    if min(*stride, *dilation, *w[2:], groups) < 1 or min(padding) < 0:
        raise KohakuError(
            f"stride {stride}, dilation {dilation}, kernel {w[2:]} and groups {groups} must be positive, "
            f"and padding {padding} not negative"
        )
    if w[0] % groups or x[1] % groups:
        raise KohakuError(f"{x[1]} and {w[0]} channels do not both divide into {groups} groups")
    if x[1] != w[1] * groups:
        raise KohakuError(f"weights {w} in {groups} group(s) are for {w[1] * groups} channels, not {x[1]}")
    room = [x[2 + i] + padding[i] + padding[2 + i] - dilation[i] * (w[2 + i] - 1) - 1 for i in (0, 1)]
    if min(room) < 0:
        raise KohakuError(
            f"a {w[2]}x{w[3]} kernel at dilation {dilation} does not fit {x[2]}x{x[3]} padded by {padding}"
        )
    return (x[0], w[0], room[0] // stride[0] + 1, room[1] // stride[1] + 1)


def mix_channels(matrices: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """[N, G*A, H, W] from one [A, B] matrix for each of G groups and planes [N, G*B, H, W]."""
    (groups, rows, columns), (batch, _, height, width) = matrices.shape, planes.shape
    mixed = np.ascontiguousarray(matrices) @ planes.reshape(batch, groups, columns, height * width)
    return mixed.reshape(batch, groups * rows, height, width)


def tap_matrices(w: np.ndarray, row: int, column: int, groups: int) -> np.ndarray:
    """The [O/groups, C/groups] matrix of each group at one kernel position."""
    return w[:, :, row, column].reshape(groups, w.shape[0] // groups, w.shape[1])


def _tap_views(
    conv: "Conv2d | Conv2dInputGrad | Conv2dWeightGrad", padded: np.ndarray, kernel: Shape, plane: Shape
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Each kernel position, with the elements of the padded input that it meets."""
    for row, column in np.ndindex(*kernel):
        met = padded[
            :, :, row * conv.dilation[0] :: conv.stride[0], column * conv.dilation[1] :: conv.stride[1]
        ]
        yield row, column, met[:, :, : plane[0], : plane[1]]


class Contraction(TensorOp):
    """Each result is a sum of products of two operands."""

    __slots__ = ()

    @property
    def factors(self) -> tuple[Op, Op]:
        first, second = self.operands
        return first, second

    @property
    def macs(self) -> int:
        """The multiply-accumulates that it needs."""
        raise NotImplementedError

    def is_linear(self, scaled: Sequence[bool]) -> bool:
        return sum(scaled) == 1


@op("tensor.conv2d")
class Conv2d(Contraction):
    """Correlate x [N,C,H,W] with w [O,C/groups,kh,kw]. Padding is (top, left, bottom, right)."""

    x: Op = operand()
    w: Op = operand()
    stride: Shape = attrs.field(default=(1, 1), converter=ints)
    padding: Shape = attrs.field(default=(0, 0, 0, 0), converter=ints)
    dilation: Shape = attrs.field(default=(1, 1), converter=ints)
    groups: int = 1

    def infer(self) -> TensorType:
        require_float("a convolution", self.x, self.w)
        geometry = (self.stride, self.padding, self.dilation, self.groups)
        return TensorType(conv_output_shape(self.x.shape, self.w.shape, *geometry))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        x, w = arrays
        top, left, bottom, right = self.padding
        padded = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right)))
        y = np.zeros(self.shape)
        for row, column, met in _tap_views(self, padded, w.shape[2:], self.shape[2:]):
            y += mix_channels(tap_matrices(w, row, column, self.groups), met)
        return y

    @property
    def macs(self) -> int:
        return self.tensor_type.size * math.prod(self.w.shape[1:])


@op("tensor.conv2d_input_grad")
class Conv2dInputGrad(Contraction):
    """The gradient of a convolution's input, given that of its output, d: a transposed convolution."""

    d: Op = operand()
    w: Op = operand()
    input_shape: Shape = attrs.field(converter=ints)
    stride: Shape = attrs.field(default=(1, 1), converter=ints)
    padding: Shape = attrs.field(default=(0, 0, 0, 0), converter=ints)
    dilation: Shape = attrs.field(default=(1, 1), converter=ints)
    groups: int = 1

    def infer(self) -> TensorType:
        require_float("a convolution", self.d, self.w)
        geometry = (self.stride, self.padding, self.dilation, self.groups)
        expected = conv_output_shape(self.input_shape, self.w.shape, *geometry)
        if self.d.shape != expected:
            raise KohakuError(
                f"the convolution of {self.input_shape} gives {expected}, but the gradient is {self.d.shape}"
            )
        return TensorType(self.input_shape)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        d, w = arrays
        top, left, bottom, right = self.padding
        batch, channels, height, width = self.shape
        padded = np.zeros((batch, channels, top + height + bottom, left + width + right))
        for row, column, met in _tap_views(self, padded, w.shape[2:], d.shape[2:]):
            met += mix_channels(tap_matrices(w, row, column, self.groups).swapaxes(1, 2), d)
        return padded[:, :, top : top + height, left : left + width]

    @property
    def macs(self) -> int:
        return self.d.tensor_type.size * math.prod(self.w.shape[1:])


@op("tensor.conv2d_weight_grad")
class Conv2dWeightGrad(Contraction):
    """The gradient of a convolution's weights, given that of its output, d, and its input x."""

    since = 2

    d: Op = operand()
    x: Op = operand()
    weight_shape: Shape = attrs.field(converter=ints)
    stride: Shape = attrs.field(default=(1, 1), converter=ints)
    padding: Shape = attrs.field(default=(0, 0, 0, 0), converter=ints)
    dilation: Shape = attrs.field(default=(1, 1), converter=ints)
    groups: int = 1

    def infer(self) -> TensorType:
        require_float("a convolution", self.d, self.x)
        geometry = (self.stride, self.padding, self.dilation, self.groups)
        expected = conv_output_shape(self.x.shape, self.weight_shape, *geometry)
        if self.d.shape != expected:
            raise KohakuError(
                f"the convolution of {self.x.shape} gives {expected}, but the gradient is {self.d.shape}"
            )
        return TensorType(self.weight_shape)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        d, x = arrays
        top, left, bottom, right = self.padding
        padded = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right)))
        pixels = len(d) * math.prod(d.shape[2:])

        def by_group(planes: np.ndarray) -> np.ndarray:
            return planes.swapaxes(0, 1).reshape(self.groups, planes.shape[1] // self.groups, pixels)

        rows, dw = by_group(d), np.zeros(self.shape)
        for row, column, met in _tap_views(self, padded, self.shape[2:], d.shape[2:]):
            dw[:, :, row, column] = (rows @ by_group(met).swapaxes(1, 2)).reshape(self.shape[:2])
        return dw

    @property
    def macs(self) -> int:
        return self.d.tensor_type.size * math.prod(self.shape[1:])


@op("tensor.matmul")
class Matmul(Contraction):
    """a [..., M, K] @ b [..., K, N]; the leading axes broadcast."""

    a: Op = operand()
    b: Op = operand()

    def infer(self) -> TensorType:
        require_float("a matrix product", self.a, self.b)
        a, b = self.a.shape, self.b.shape
        if min(len(a), len(b)) < 2 or a[-1] != b[-2]:
            raise KohakuError(f"a matrix product takes [...,M,K] and [...,K,N], not {a} and {b}")
        return TensorType((*broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1]))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        a, b = arrays
        return np.asarray(a @ b)

    @property
    def macs(self) -> int:
        return self.tensor_type.size * self.a.shape[-1]
