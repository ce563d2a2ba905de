"""A convolution's input gradient by the plainest loop, and seeded geometries to try it on."""

from typing import NamedTuple

import numpy as np


class Geometry(NamedTuple):
    """After d and w, these are the arguments of `Builder.conv2d_input_grad` and of `scatter`."""

    input_shape: tuple
    stride: tuple
    padding: tuple
    dilation: tuple
    groups: int


def scatter(d, w, input_shape, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    dx = np.zeros(input_shape)
    outputs, width = w.shape[0] // groups, w.shape[1]
    for i, j, row, column, group in np.ndindex(*d.shape[2:], *w.shape[2:], groups):
        y = i * stride[0] + row * dilation[0] - padding[0]
        x = j * stride[1] + column * dilation[1] - padding[1]
        if 0 <= y < input_shape[2] and 0 <= x < input_shape[3]:
            o = slice(group * outputs, (group + 1) * outputs)
            share = d[:, o, i, j].astype(np.float64) @ w[o, :, row, column]
            dx[:, group * width : (group + 1) * width, y, x] += share
    return dx


def random_geometry(seed, channels=4, extent=10):
    """d, w and a `Geometry`, with up to that many channels in a group."""
    rng = np.random.default_rng(seed)

    def pick(low, high, count):
        return tuple(rng.integers(low, high + 1, count).tolist())

    while True:
        plane, kernel, stride, padding = pick(1, extent, 2), pick(1, 5, 2), pick(1, 4, 2), pick(0, 3, 4)
        dilation = pick(1, 3, 2) if rng.random() < 0.4 else (1, 1)
        room = [plane[i] + padding[i] + padding[2 + i] - dilation[i] * (kernel[i] - 1) - 1 for i in (0, 1)]
        if min(room) >= 0:
            break
    (batch,), (outputs, width), groups = pick(1, 3, 1), pick(1, channels, 2), int(rng.choice([1, 1, 2, 3]))
    d = rng.standard_normal((batch, groups * outputs, room[0] // stride[0] + 1, room[1] // stride[1] + 1))
    w = rng.standard_normal((groups * outputs, width, *kernel))
    geometry = Geometry((batch, groups * width, *plane), stride, padding, dilation, groups)
    return d.astype(np.float32), w.astype(np.float32), geometry
