"""Seeded random convolutional networks, large enough for every path of both precisions."""

import numpy as np

from support.lowered import model


class _Layers:
    def __init__(self, seed, b, weights):
        self.rng, self.b, self.weights = np.random.default_rng(seed), b, weights

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def channels(self):
        return self.pick(16, 24, 32, 40, 64, 64, 96)

    def conv(self, x, outputs, kernel=(3, 3), stride=1, groups=1, dilation=1, same=True):
        same = same or min(x.shape[2:]) <= dilation * (max(kernel) - 1)
        padding = [dilation * (size // 2) if same else 0 for size in kernel]
        w = self.weights(outputs, x.shape[1] // groups, *kernel)
        y = self.b.conv2d(x, w, None, stride, padding, dilation, groups)
        return self.b.add(y, self.weights(outputs, 1, 1)) if self.rng.random() < 0.8 else y

    def activate(self, x):
        return self.pick(self.b.relu, self.b.relu, self.b.relu, self.relu6, self.b.tanh)(x)

    def relu6(self, x):
        return self.b.clamp(x, 0, self.pick(6, 6, 1, 0.7))

    def plain(self, x):
        kernel = self.pick((3, 3), (3, 3), (1, 1), (5, 5), (1, 3), (3, 1), (2, 2))
        geometry = {
            "stride": self.pick(1, 1, 2),
            "dilation": self.pick(1, 1, 2),
            "same": self.pick(True, False),
        }
        return self.activate(self.conv(x, self.channels(), kernel, **geometry))

    def residual(self, x):
        stride, outputs = self.pick(
            (1, x.shape[1]), (1, x.shape[1]), (2, self.channels()), (1, self.channels())
        )
        hidden = self.b.relu(self.conv(x, self.channels(), self.pick((3, 3), (1, 1)), stride))
        is_alike = (stride, outputs) == (1, x.shape[1])
        shortcut = x if is_alike else self.conv(x, outputs, (1, 1), stride)
        return self.b.relu(self.b.add(self.conv(hidden, outputs, self.pick((3, 3), (1, 1))), shortcut))

    def inverted(self, x):
        width, stride = self.pick(48, 64, 96), self.pick(1, 1, 2)
        hidden = self.relu6(self.conv(x, width, (1, 1)))
        hidden = self.relu6(self.conv(hidden, width, stride=stride, groups=self.pick(width, width, 2)))
        y = self.conv(hidden, x.shape[1], (1, 1))
        return self.b.add(y, x) if stride == 1 else y

    def own_input(self, x):
        return self.b.relu(self.b.add(x, self.conv(x, x.shape[1])))

    def pooled(self, x):
        y = self.b.relu(self.conv(x, self.channels()))
        if min(y.shape[2:]) < 3:
            return y
        return self.pick(self.b.max_pool2d, self.b.max_pool2d, self.b.avg_pool2d)(
            y, *self.pick((2, 2), (3, 2, 1))
        )

    def transposed(self, x):
        kernel, outputs = self.pick(2, 3, 4), self.pick(16, 32, 40)
        w = self.b.mul(self.weights(x.shape[1], outputs, kernel, kernel), 0.8)
        y = self.b.conv_transpose2d(x, w, self.weights(outputs), 2, (kernel - 1) // 2)
        return self.b.relu(y) if y.tensor_type.size < 150_000 else x


def random_network(seed):
    """A module whose output is "y", and its input "x"."""
    rng = np.random.default_rng(seed)
    images = int(rng.choice([1, 1, 1, 2, 3, 5]))
    sizes = rng.integers(9, 33 if images == 1 else 17, 2).tolist()

    def build(b, weights, x):
        layers = _Layers(seed, b, weights)
        kinds = [layers.plain, layers.residual, layers.residual, layers.inverted]
        kinds += [layers.own_input, layers.pooled, layers.transposed]
        for _ in range(rng.integers(2, 4)):
            x = layers.pick(*kinds)(x)
        return layers.conv(x, 16, (1, 1))

    return model(build, seed, x=(images, int(rng.choice([3, 16, 32, 40])), *sizes))


def random_stem(seed):
    """A convolution of few channels and a pool whose windows overlap, of any geometry."""
    rng = np.random.default_rng(seed)

    def build(b, weights, x):
        layers = _Layers(seed, b, weights)
        kernel, stride = layers.pick((3, 3), (7, 7), (5, 3), (1, 1)), layers.pick(1, 2, 2)
        y = layers.conv(x, layers.channels(), kernel, stride, dilation=layers.pick(1, 1, 2))
        window = layers.pick((3, 2, 1), (3, 2, 1), (3, 2, 0), (3, 1, 1), (2, 1, 0), (5, 2, 2), ((3, 2), 2, 0))
        if rng.random() < 0.2:
            return layers.conv(b.avg_pool2d(y, *window), 16)
        return layers.conv(b.max_pool2d(b.relu(y), *window, ceil_mode=layers.pick(True, False)), 16)

    return model(build, seed, x=(int(rng.choice([1, 1, 2])), 3, *rng.integers(24, 80, 2).tolist()))
