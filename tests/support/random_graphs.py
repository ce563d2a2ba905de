"""Seeded random modules over all tensor ops, with values that stay near 1."""

import math

import numpy as np

import kohaku_ir as kir


def random_graph(seed, ops=8, kinds=None, extent=7, most_elements=None):
    """A module and inputs for it. `kinds` picks among `KINDS`; no input axis is longer than `extent`."""
    maker = _Maker(seed, extent)
    shape = list(maker.sizes(4 if maker.chance(0.5) else maker.between(1, 4)))
    while most_elements and math.prod(shape) > most_elements:
        axis = maker.between(0, len(shape) - 1)
        shape[axis] = -(-shape[axis] // 2)
    values = [maker.input(tuple(shape))]
    for _ in range(ops):
        x = values[-1] if maker.chance(0.7) else maker.pick(values)
        maker.values = values
        y = getattr(maker, maker.pick(kinds or KINDS))(x)
        values.append(y if y.tensor_type.size <= (most_elements or 8 * extent**4) else x)
    outputs = {"y": values[-1]} | ({"z": maker.pick(values)} if maker.chance(0.5) else {})
    return maker.b.finish(outputs), maker.arrays


def relative_error(actual, expected):
    """The L2 error over the norm of what was expected, or over a small floor where that is about zero."""
    assert actual.shape == expected.shape
    error = np.linalg.norm(actual.astype(np.float64).ravel() - expected.ravel())
    return error / max(np.linalg.norm(expected.astype(np.float64).ravel()), 1e-3)


KINDS = (
    *(
        "unary",
        "binary",
        "where",
        "conv",
        "conv_transpose",
        "matmul",
        "batch_norm",
        "pool",
        "reduce",
        "softmax",
    ),
    *("norm", "reshape", "transpose", "broadcast", "slice", "pad", "concat", "gather", "embedding"),
)


class _Maker:
    def __init__(self, seed, extent):
        self.rng, self.extent = np.random.default_rng(seed), extent
        self.b, self.arrays, self.values = kir.Builder(), {}, []

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, options):
        return options[self.between(0, len(options) - 1)]

    def sizes(self, count, high=None):
        return tuple(self.between(1, high or self.extent) for _ in range(count))

    def axis(self, x):
        return self.between(0, len(x.shape) - 1)

    def feed(self, array):
        name = f"x{len(self.arrays)}"
        self.arrays[name] = array
        return self.b.input(name, array.shape, array.dtype)

    def input(self, shape):
        return self.feed(self.rng.standard_normal(shape).astype(np.float32))

    def operand(self, shape, fan_in=1):
        array = (self.rng.standard_normal(shape) / math.sqrt(fan_in)).astype(np.float32)
        return self.feed(array) if self.chance(0.25) else self.b.constant(array)

    def partner(self, x):
        """Something that broadcasts against x."""
        if self.chance(0.4):
            return self.pick([value for value in self.values if value.shape == x.shape])
        return self.operand([n if self.chance(0.6) else 1 for n in x.shape[self.between(0, len(x.shape)) :]])

    def ranked(self, x, rank):
        shape = (1,) * rank + x.shape
        return self.b.reshape(x, (-1, *shape[len(shape) - rank + 1 :]))

    def unary(self, x):
        b = self.b
        name = self.pick(
            [
                "relu",
                "leaky_relu",
                "sigmoid",
                "tanh",
                "silu",
                "erf",
                "gelu",
                "neg",
                "abs",
                "exp",
                "log",
                "sqrt",
                "rsqrt",
                "tanh_gelu",
            ]
        )
        if name in ("log", "sqrt", "rsqrt"):
            x = b.add(b.abs(x), 0.5)
        return (
            b.gelu(x, "tanh") if name == "tanh_gelu" else getattr(b, name)(b.tanh(x) if name == "exp" else x)
        )

    def binary(self, x):
        b, other = self.b, self.partner(x)
        name = self.pick(["add", "add", "sub", "mul", "div", "maximum", "minimum", "pow"])
        if name == "pow":
            return b.pow(b.add(b.sigmoid(x), 0.5), b.tanh(other))
        if name == "div":
            return b.div(x, b.add(b.abs(other), 1))
        return getattr(b, name)(*((x, other) if self.chance(0.7) else (other, x)))

    def where(self, x):
        if self.chance(0.5):
            return self.b.where(self.b.gt(x, 0), x, self.b.mul(x, self.partner(x)))
        return self.b.where(self.feed(self.rng.random(x.shape[-1:]) < 0.5), x, self.partner(x))

    def filter(self, channels):
        groups = self.pick([g for g in (1, 1, 2, 3, channels) if channels % g == 0])
        dilation = self.sizes(2, 2) if self.chance(0.3) else (1, 1)
        return groups, self.sizes(2, 3), self.sizes(2, 3), dilation

    def conv(self, x):
        x = self.ranked(x, 4)
        groups, kernel, stride, dilation = self.filter(x.shape[1])
        needed = [max(dilation[i] * (kernel[i] - 1) + 1 - x.shape[2 + i], 0) for i in (0, 1)]
        padding = [self.between(0, 1), self.between(0, 1), *(n + self.between(0, 1) for n in needed)]
        outputs, width = groups * self.between(1, 4), x.shape[1] // groups
        w = self.operand((outputs, width, *kernel), width * math.prod(kernel))
        return self.b.conv2d(
            x, w, self.operand((outputs,)) if self.chance(0.5) else None, stride, padding, dilation, groups
        )

    def conv_transpose(self, x):
        x = self.ranked(x, 4)
        groups, kernel, stride, dilation = self.filter(x.shape[1])
        w = self.operand((x.shape[1], self.between(1, 4), *kernel), x.shape[1] // groups)
        padding, extra = (
            [self.between(0, (k - 1) // 2) for k in kernel],
            [self.between(0, s - 1) for s in stride],
        )
        return self.b.conv_transpose2d(x, w, None, stride, padding, extra, groups, dilation)

    def matmul(self, x):
        if len(x.shape) > 1 and self.chance(0.25):
            return self.b.mul(self.b.matmul(x, self.b.transpose(self.b.tanh(x), -1, -2)), 1 / x.shape[-1])
        batch = x.shape[:-2] if self.chance(0.3) else ()
        return self.b.matmul(x, self.operand((*batch, x.shape[-1], *self.sizes(1)), x.shape[-1]))

    def batch_norm(self, x):
        x = (
            self.conv(x)
            if self.chance(0.4)
            else self.conv_transpose(x)
            if self.chance(0.4)
            else self.ranked(x, 2)
        )
        mean, weight, bias = self.rng.standard_normal((3, x.shape[1]))
        return self.b.batch_norm(x, mean, self.rng.uniform(0.5, 2, x.shape[1]), weight, bias)

    def pool(self, x):
        x = self.ranked(x, 4)
        kernel = [self.between(1, min(n, 3)) for n in x.shape[2:]]
        geometry = (kernel, self.sizes(2, 3), [self.between(0, k // 2) for k in kernel])
        if self.chance(0.5):
            return self.b.max_pool2d(x, *geometry, ceil_mode=self.chance(0.3))
        return self.b.avg_pool2d(x, *geometry, self.chance(0.3), self.chance(0.5))

    def reduce(self, x):
        axes = sorted({self.axis(x), self.axis(x)})
        name = self.pick(["sum", "mean", "amax"])
        y = getattr(self.b, name)(x, axes, len(axes) == len(x.shape) or self.chance(0.5))
        return self.b.mul(y, y.tensor_type.size / x.tensor_type.size) if name == "sum" else y

    def softmax(self, x):
        return (self.b.softmax if self.chance(0.7) else self.b.log_softmax)(x, self.pick([-1, self.axis(x)]))

    def norm(self, x):
        width = x.shape[-1:]
        if self.chance(0.4):
            return self.b.rms_norm(x, width, self.operand(width), 0.1)
        return self.b.layer_norm(x, width, self.operand(width), self.operand(width), 0.1)

    def reshape(self, x):
        rest, shape = x.tensor_type.size, []
        for _ in range(self.between(0, 3)):
            shape.append(self.pick([n for n in range(1, self.extent + 1) if rest % n == 0]))
            rest //= shape[-1]
        return self.b.reshape(x, self.rng.permutation([*shape, rest]))

    def transpose(self, x):
        return self.b.permute(x, self.rng.permutation(len(x.shape)))

    def broadcast(self, x):
        x = self.b.unsqueeze(x, self.between(0, len(x.shape))) if len(x.shape) < 4 else x
        return self.b.broadcast_to(x, [self.between(1, 3) if n == 1 else n for n in x.shape])

    def slice(self, x):
        axis, step = self.axis(x), self.pick([1, 1, 2, 3, -1, -2])
        start = self.between(0, x.shape[axis] - 1)
        return self.b.slice(
            x, axis, start, self.between(start + 1, x.shape[axis]) if step > 0 else None, step
        )

    def pad(self, x):
        amounts = [self.between(0, 2) for _ in range(2 * self.between(1, min(len(x.shape), 2)))]
        return self.b.pad(
            x, amounts, self.pick(["constant", "constant", "reflect", "replicate"]), self.pick([0, 0, 0.5])
        )

    def concat(self, x):
        axis = self.axis(x)
        other = self.operand((*x.shape[:axis], *self.sizes(1), *x.shape[axis + 1 :]))
        return self.b.cat([x, other, self.b.tanh(x)][: self.between(2, 3)], axis)

    def gather(self, x):
        axis = self.axis(x)
        indices = self.rng.integers(-x.shape[axis], x.shape[axis], self.sizes(1))
        return self.b.index_select(x, axis, self.feed(indices) if self.chance(0.5) else indices)

    def embedding(self, x):
        ids = self.feed(self.rng.integers(0, 11, x.shape[:-1]))
        return self.b.add(x, self.b.embedding(ids, self.operand((11, x.shape[-1]))))
