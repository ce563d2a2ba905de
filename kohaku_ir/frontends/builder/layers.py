"""Convolutions, matrix products, pools, normalisations and attention."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.tensor import Shape, Window, dtype_of
from kohaku_ir.dialects.tensor.base import ints
from kohaku_ir.frontends.builder.core import Operand, whole
from kohaku_ir.frontends.builder.max_pools import adaptive_bins, adaptive_max_pool, max_pool
from kohaku_ir.frontends.builder.shapes import ShapeBuilder
from kohaku_ir.frontends.builder.stateful import StatefulBuilder
from kohaku_ir.frontends.builder.volumes import convolve_volume, convolve_volume_transposed
from kohaku_ir.ir.op import Op
from kohaku_ir.support.errors import KohakuError, unknown

Sizes = int | Sequence[int]
"""One number for all spatial axes, or one each. Padding may also be all befores, then all afters."""


def _each(sizes: Sizes, count: int, what: str) -> Shape:
    each = ints(sizes) if isinstance(sizes, Iterable) else (whole(sizes, what),)
    if len(each) not in (1, count):
        raise KohakuError(f"{what} takes 1 or {count} numbers, not {sizes}")
    return each * (count // len(each))


def _pads(padding: Sizes, rank: int) -> Shape:
    if isinstance(padding, Sequence | np.ndarray) and len(padding) == 2 * rank:
        return ints(padding)
    return _each(padding, rank, "padding") * 2


def _named_pads(padding: Sizes | str, kernel: Shape, stride: Shape, dilation: Shape) -> Shape:
    if not isinstance(padding, str):
        return _pads(padding, len(stride))
    if padding not in ("same", "valid"):
        raise unknown("padding", padding, ("same", "valid"))
    if padding == "same" and set(stride) != {1}:
        raise KohakuError('padding="same" needs stride 1; give (top, left, bottom, right) instead')
    totals = [e * (k - 1) if padding == "same" else 0 for e, k in zip(dilation, kernel, strict=False)]
    return _pads([total // 2 for total in totals] + [total - total // 2 for total in totals], len(stride))


def _max_pool(rank: int) -> Callable[..., Op]:
    def method(
        self: "LayerBuilder",
        x: Operand,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Op:
        x = self._float(x)
        return max_pool(self, x, pool_windows(x, rank, kernel_size, stride, padding, dilation, ceil_mode))

    return method


def _avg_pool(rank: int) -> Callable[..., Op]:
    def method(
        self: "LayerBuilder",
        x: Operand,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Op:
        x = self._float(x)
        windows = pool_windows(x, rank, kernel_size, stride, padding, 1, ceil_mode)
        return self.emit(tensor.AvgPool(x, windows, bool(count_include_pad)))

    return method


def _adaptive_pool(rank: int, pool: Callable[[ShapeBuilder, Op, Shape], Op]) -> Callable[..., Op]:
    def method(self: "LayerBuilder", x: Operand, output_size: Sizes) -> Op:
        x, counts = self._float(x), _each(output_size, rank, "output_size")
        if len(x.shape) < rank or min(counts) < 1:
            raise KohakuError(f"cannot pool {x.shape} to {counts}")
        return pool(self, x, counts)

    return method


def _adaptive_avg_pool(b: ShapeBuilder, x: Op, counts: Shape) -> Op:
    axes = dict(enumerate(counts, -len(counts)))
    if set(counts) == {1}:
        return b.mean(x, list(axes), True)
    if not any(x.shape[axis] % count for axis, count in axes.items()):
        sizes = [x.shape[axis] // count for axis, count in axes.items()]
        return b.emit(tensor.AvgPool(x, pool_windows(x, len(counts), sizes, None, 0, 1, False)))
    for axis, count in axes.items():
        bins = [b.slice(x, axis, each.start, each.stop) for each in adaptive_bins(x.shape[axis], count)]
        x = b.cat([b.mean(part, axis, True) for part in bins], axis)
    return x


class LayerBuilder(StatefulBuilder):
    def matmul(self, a: Operand, b: Operand) -> Op:
        a, b = self._float(a), self._float(b)
        is_row, is_column = len(a.shape) == 1, len(b.shape) == 1
        left, right = self.unsqueeze(a, 0) if is_row else a, self.unsqueeze(b, 1) if is_column else b
        product = self.emit(tensor.Matmul(left, right))
        return self.squeeze(product, ([-2] if is_row else []) + ([-1] if is_column else []))

    def linear(self, x: Operand, weight: Operand, bias: Operand = None) -> Op:
        weight = self._float(weight)
        product = self.matmul(x, self.transpose(weight, 0, 1) if len(weight.shape) == 2 else weight)
        return product if bias is None else self.add(product, self._float(bias))

    def conv2d(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Op:
        """Padding may also be (top, left, bottom, right), "same" or "valid"."""
        x, weight = self._float(x), self._float(weight)
        stride, dilation = _each(stride, 2, "stride"), _each(dilation, 2, "dilation")
        pads = _named_pads(padding, weight.shape[2:], stride, dilation)
        conv = tensor.Conv2d(x, weight, stride, pads, dilation, whole(groups, "groups"))
        return self._biased(self.emit(conv), bias)

    def conv1d(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Op:
        stride, dilation = (1, *_each(stride, 1, "stride")), (1, *_each(dilation, 1, "dilation"))
        padding = padding if isinstance(padding, str) else _row_pads(padding)
        return self.squeeze(
            self.conv2d(self._row(x), self._row(weight), bias, stride, padding, dilation, groups), 2
        )

    def conv3d(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Op:
        x, weight, groups = self._float(x), self._float(weight), whole(groups, "groups")
        strides, dilations = _each(stride, 3, "stride"), _each(dilation, 3, "dilation")
        pads = _named_pads(padding, weight.shape[2:], strides, dilations)

        def planes(images: Op, kernel: Op) -> Op:
            return self.conv2d(images, kernel, bias, strides[1:], pads[1:3] + pads[4:], dilations[1:], groups)

        return convolve_volume(self, x, weight, strides[0], pads[::3], dilations[0], groups, planes)

    def conv2d_input_grad(
        self,
        d: Operand,
        weight: Operand,
        input_shape: Sequence[int],
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Op:
        """The gradient of `conv2d`'s input of that shape, given the gradient d of its output."""
        geometry = (_each(stride, 2, "stride"), _pads(padding, 2), _each(dilation, 2, "dilation"))
        operands = (self._float(d), self._float(weight))
        return self.emit(
            tensor.Conv2dInputGrad(*operands, ints(input_shape), *geometry, whole(groups, "groups"))
        )

    def conv_transpose2d(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Op:
        x, weight = self._float(x), self._float(weight)
        if len(x.shape) != 4 or len(weight.shape) != 4 or x.shape[1] != weight.shape[0]:
            raise KohakuError(
                f"a transposed convolution takes [N,C,H,W] and weights [C,O/groups,kh,kw], "
                f"not {x.shape} and {weight.shape}"
            )
        stride, dilation = _each(stride, 2, "stride"), _each(dilation, 2, "dilation")
        pads, extras = list(_pads(padding, 2)), _each(output_padding, 2, "output_padding")
        if min(extras) < 0:
            raise KohakuError(f"output_padding {extras} cannot be negative")
        plane, zeros = [], [0, 0, 0, 0]
        for i, extra in enumerate(extras):
            # What no convolution's input could hold, since it would change the output's size, is padded on.
            if extra >= stride[i] or pads[2 + i] < 0:
                pads[2 + i], extra = pads[2 + i] - extra, 0
            for side in (i, 2 + i):
                pads[side], zeros[side] = max(pads[side], 0), max(-pads[side], 0)
            full = (x.shape[2 + i] - 1) * stride[i] + (weight.shape[2 + i] - 1) * dilation[i] + 1
            plane.append(full - pads[i] - pads[2 + i] + extra)
        shape = (x.shape[0], weight.shape[1] * whole(groups, "groups"), *plane)
        y = self.conv2d_input_grad(x, weight, shape, stride, pads, dilation, groups)
        return self._biased(self.pad(y, (*zeros[1::2], *zeros[0::2])) if any(zeros) else y, bias)

    def conv_transpose1d(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Op:
        stride, dilation = (1, *_each(stride, 1, "stride")), (1, *_each(dilation, 1, "dilation"))
        extra = (0, *_each(output_padding, 1, "output_padding"))
        y = self.conv_transpose2d(
            self._row(x), self._row(weight), bias, stride, _row_pads(padding), extra, groups, dilation
        )
        return self.squeeze(y, 2)

    def conv_transpose3d(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Op:
        x, weight, groups = self._float(x), self._float(weight), whole(groups, "groups")
        strides, dilations = _each(stride, 3, "stride"), _each(dilation, 3, "dilation")
        pads, extras = _pads(padding, 3), _each(output_padding, 3, "output_padding")
        if min(extras) < 0:
            raise KohakuError(f"output_padding {extras} cannot be negative")

        def planes(images: Op, kernel: Op) -> Op:
            geometry = (strides[1:], pads[1:3] + pads[4:], extras[1:], groups, dilations[1:])
            return self.conv_transpose2d(images, kernel, bias, *geometry)

        crops = (pads[0], pads[3] - extras[0])
        return convolve_volume_transposed(self, x, weight, strides[0], crops, dilations[0], groups, planes)

    max_pool1d, max_pool2d, max_pool3d = _max_pool(1), _max_pool(2), _max_pool(3)
    avg_pool1d, avg_pool2d, avg_pool3d = _avg_pool(1), _avg_pool(2), _avg_pool(3)
    adaptive_max_pool1d = _adaptive_pool(1, adaptive_max_pool)
    adaptive_max_pool2d = _adaptive_pool(2, adaptive_max_pool)
    adaptive_max_pool3d = _adaptive_pool(3, adaptive_max_pool)
    adaptive_avg_pool1d = _adaptive_pool(1, _adaptive_avg_pool)
    adaptive_avg_pool2d = _adaptive_pool(2, _adaptive_avg_pool)
    adaptive_avg_pool3d = _adaptive_pool(3, _adaptive_avg_pool)

    def batch_norm(
        self,
        x: Operand,
        running_mean: Operand,
        running_var: Operand,
        weight: Operand = None,
        bias: Operand = None,
        *,
        eps: float = 1e-5,
    ) -> Op:
        """With the stored statistics, as in inference."""
        x = self._float(x)
        scale = self.rsqrt(self.add(self._float(running_var), eps))
        scale = scale if weight is None else self.mul(scale, weight)
        shift = self.sub(0 if bias is None else bias, self.mul(running_mean, scale))
        return self._biased(self.mul(x, self._by_channel(scale, x)), shift)

    def layer_norm(
        self,
        x: Operand,
        normalized_shape: Sizes,
        weight: Operand = None,
        bias: Operand = None,
        eps: float = 1e-5,
    ) -> Op:
        x = self._float(x)
        centred = self.sub(x, self.mean(x, _last_axes(x, normalized_shape), True))
        y = self.rms_norm(centred, normalized_shape, weight, eps)
        return y if bias is None else self.add(y, bias)

    def rms_norm(
        self, x: Operand, normalized_shape: Sizes, weight: Operand = None, eps: float | None = None
    ) -> Op:
        x = self._float(x)
        mean_square = self.mean(self.mul(x, x), _last_axes(x, normalized_shape), True)
        y = self.mul(x, self.rsqrt(self.add(mean_square, 2.0**-23 if eps is None else eps)))
        return y if weight is None else self.mul(y, weight)

    def group_norm(
        self, x: Operand, num_groups: int, weight: Operand = None, bias: Operand = None, eps: float = 1e-5
    ) -> Op:
        x = self._float(x)
        if len(x.shape) < 2 or whole(num_groups, "num_groups") < 1 or x.shape[1] % num_groups:
            raise KohakuError(f"the channels of {x.shape} do not divide into {num_groups} groups")
        width = math.prod(x.shape[1:]) // num_groups
        y = self.reshape(
            self.layer_norm(self.reshape(x, (x.shape[0], num_groups, width)), width, eps=eps), x.shape
        )
        return self._biased(y if weight is None else self.mul(y, self._by_channel(weight, y)), bias)

    def scaled_dot_product_attention(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        attn_mask: Operand = None,
        *,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
    ) -> Op:
        """A bool mask says which keys take part; a float one is added. A query with no key gives zeros."""
        query = self._float(query)
        scores = self.matmul(query, self.transpose(self._float(key), -2, -1))
        scores = self.mul(scores, max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
        if attn_mask is None and not is_causal:
            return self.matmul(self.dropout(self.softmax(scores), dropout_p), value)
        bias = self._value(0.0 if attn_mask is None else attn_mask)
        bias = self.where(bias, 0.0, -math.inf) if dtype_of(bias) == "bool" else bias
        if is_causal:
            bias = self.where(np.tri(scores.shape[-2], scores.shape[-1], dtype=bool), bias, -math.inf)
        weights, has_keys = masked_softmax(self, scores, bias)
        return self.where(has_keys, self.matmul(self.dropout(weights, dropout_p), value), 0)

    def _row(self, x: Operand) -> Op:
        x = self._float(x)
        if len(x.shape) != 3:
            raise KohakuError(
                f"a convolution along one axis takes operands of three dimensions, not {x.shape}"
            )
        return self.unsqueeze(x, 2)

    def _by_channel(self, vector: Operand, x: Op) -> Op:
        vector = self._float(vector)
        if len(x.shape) < 2 or vector.shape != x.shape[1:2]:
            raise KohakuError(
                f"expected one number for each channel of {x.shape}, not the shape {vector.shape}"
            )
        return self.reshape(vector, vector.shape + (1,) * (len(x.shape) - 2))

    def _biased(self, x: Op, bias: Operand) -> Op:
        return x if bias is None else self.add(x, self._by_channel(bias, x))


def convolutions(b: LayerBuilder, x: Op) -> tuple[Callable[..., Op], Callable[..., Op]]:
    """The builder's convolution and transposed convolution for the rank of x."""
    pairs = {
        3: (b.conv1d, b.conv_transpose1d),
        4: (b.conv2d, b.conv_transpose2d),
        5: (b.conv3d, b.conv_transpose3d),
    }
    if len(x.shape) not in pairs:
        raise KohakuError(f"a convolution takes one to three spatial axes, not those of {x.shape}")
    return pairs[len(x.shape)]


def masked_softmax(b: LayerBuilder, scores: Operand, bias: Operand) -> tuple[Op, Op]:
    """The softmax of `scores + bias`, never NaN, and which rows have a bias above minus infinity."""
    weights = b.softmax(b.add(scores, b.clamp(bias, float(np.finfo(np.float32).min))))
    return weights, b.amax(b.gt(bias, -math.inf), -1, True)


def pool_windows(
    x: Op, rank: int, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
) -> tuple[Window, ...]:
    """The windows of a pool over the last `rank` axes."""
    if not 0 < rank <= len(x.shape):
        raise KohakuError(f"cannot pool over {rank} axes of {x.shape}")
    sizes, pads = _each(kernel, rank, "kernel_size"), _pads(padding, rank)
    strides, dilations = (
        _each(sizes if stride is None else stride, rank, "stride"),
        _each(dilation, rank, "dilation"),
    )
    sliding = [Window(sizes[i], strides[i], pads[i::rank], dilations[i], bool(ceil)) for i in range(rank)]
    return (Window(),) * (len(x.shape) - rank) + tuple(sliding)


def _row_pads(padding: Sizes) -> Shape:
    before, after = _pads(padding, 1)
    return (0, before, 0, after)


def _last_axes(x: Op, shape: Sizes) -> Shape:
    sizes = ints(shape) if isinstance(shape, Iterable) else (whole(shape, "normalized_shape"),)
    if not sizes or x.shape[-len(sizes) :] != sizes:
        raise KohakuError(f"the shape {x.shape} does not end in {sizes}")
    return tuple(range(-len(sizes), 0))
