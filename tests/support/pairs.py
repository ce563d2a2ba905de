"""Each kind of contraction, and the ops that may follow it. A pair should cost little more than its parts."""

import functools

import kohaku_ir as kir
from support.lowered import model

CONTRACTIONS = {
    "conv": ((1, 64, 32, 32), lambda b, w, x: b.conv2d(x, w(64, 64, 3, 3), padding=1)),
    "odd conv": ((2, 10, 15, 13), lambda b, w, x: b.conv2d(x, w(24, 10, 3, 3), padding=1)),
    "inner conv": ((1, 32, 19, 23), lambda b, w, x: b.conv2d(b.relu(x), w(40, 32, 3, 3))),
    "strided conv": ((1, 3, 61, 57), lambda b, w, x: b.conv2d(x, w(48, 3, 5, 5), stride=2, padding=2)),
    "depthwise": ((1, 48, 14, 14), lambda b, w, x: b.conv2d(x, w(48, 1, 3, 3), padding=1, groups=48)),
    "gradient": (
        (1, 32, 12, 12),
        lambda b, w, x: b.conv2d_input_grad(x, w(32, 32, 3, 3), (1, 32, 24, 24), 2, 1),
    ),
    "odd gradient": (
        (1, 20, 9, 11),
        lambda b, w, x: b.conv2d_input_grad(x, w(20, 12, 3, 3), (1, 12, 17, 21), 2, 1),
    ),
    "matmul": ((128, 96), lambda b, w, x: b.matmul(x, w(96, 256))),
    "odd matmul": ((3, 36, 50), lambda b, w, x: b.matmul(x, w(50, 75))),
    "batched": ((2, 4, 37, 24), lambda b, w, x: b.matmul(x, b.transpose(b.relu(x), 2, 3))),
}
IMAGE_FOLLOWERS = {
    "max pool": lambda b, w, x: b.max_pool2d(x, 3, 2, 1),
    "avg pool": lambda b, w, x: b.avg_pool2d(x, 2),
    "adaptive pool": lambda b, w, x: b.adaptive_avg_pool2d(x, (1, 1)),
    "instance norm": lambda b, w, x: b.group_norm(x, x.shape[1]),
    "channels last": lambda b, w, x: b.layer_norm(b.permute(x, (0, 2, 3, 1)), x.shape[1:2]),
    "tokens": lambda b, w, x: b.softmax(b.transpose(b.flatten(x, 2), 1, 2), -1),
    "flat softmax": lambda b, w, x: b.softmax(b.flatten(x, 2), -1),
}
FOLLOWERS = {
    "group norm": lambda b, w, x: b.group_norm(x, 4, w(x.shape[1]), w(x.shape[1])),
    "layer norm": lambda b, w, x: b.layer_norm(x, x.shape[-1:]),
    "whole layer norm": lambda b, w, x: b.layer_norm(x, x.shape[1:]),
    "rms norm": lambda b, w, x: b.rms_norm(x, x.shape[-1:]),
    "mean of silu": lambda b, w, x: b.mean(b.silu(x), (-2, -1)),
    "sum of rows": lambda b, w, x: b.sum(x, -1),
    "max of axis 1": lambda b, w, x: b.amax(x, 1),
    "sum of axis 0": lambda b, w, x: b.sum(x, (0, -2) if len(x.shape) > 2 else 0),
    "softmax": lambda b, w, x: b.softmax(x, -1),
    "softmax of axis 1": lambda b, w, x: b.log_softmax(x, 1 if len(x.shape) > 2 else 0),
    "transpose": lambda b, w, x: b.relu(b.transpose(x, -1, -2)),
    "flatten": lambda b, w, x: b.relu(b.flatten(x, 1 if len(x.shape) > 2 else 0)),
    **IMAGE_FOLLOWERS,
}


def between(contraction):
    shape, build = CONTRACTIONS[contraction]
    return model(build, x=shape)[0].outputs["y"].shape


PAIRS = [
    (first, second)
    for first in CONTRACTIONS
    for second in FOLLOWERS
    if second not in IMAGE_FOLLOWERS or len(between(first)) == 4
]


@functools.cache
def cycles(build, shape):
    return kir.compile(model(build, x=shape)[0]).estimate().total_cycles


def one_pass(b, w, x):
    return b.relu(x)


def cost_and_bound(contraction, follower):
    """The pair's cycles, and 1.5 times those of the two alone plus one pass over the value between them."""
    (shape, first), second, middle = CONTRACTIONS[contraction], FOLLOWERS[follower], between(contraction)
    together = cycles(lambda b, w, x: second(b, w, first(b, w, x)), shape)
    return together, 1.5 * (cycles(first, shape) + cycles(second, middle)) + cycles(one_pass, middle)
