"""Small transposed convolutions with known results, for every target."""

import math

import numpy as np
from onnx import helper

from support.onnx_models import make_model


def counting(*shape):
    return np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)


def _plane(rows):
    return np.array([[rows]], np.float32)


_ONE, _TWO, _THREE = (counting(1, 1, n, n) for n in (1, 2, 3))
_CROPPED = {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}
_DILATED = np.zeros((1, 1, 5, 5), np.float32)
_DILATED[..., ::2, ::2] = [[12, 21, 16], [27, 45, 33], [24, 39, 28]]

# x, the weights and perhaps a bias, the attributes, and the result.
CASES = {
    "phases without taps": (
        5 * _ONE,
        [3 * _ONE],
        {"strides": [2, 2], "output_padding": [1, 1]},
        _plane([[15, 0], [0, 0]]),
    ),
    "strides beyond the kernel": (
        _TWO,
        [_TWO],
        {"strides": [3, 4]},
        _plane([[1, 2, 0, 0, 2, 4], [3, 4, 0, 0, 6, 8], [0] * 6, [3, 6, 0, 0, 4, 8], [9, 12, 0, 0, 12, 16]]),
    ),
    "output padding": (_ONE, [_THREE], _CROPPED, _plane([[5, 6], [8, 9]])),
    "bias": (_ONE, [_THREE, counting(1)], _CROPPED, _plane([[6, 7], [9, 10]])),
    "bias without taps": (
        _ONE,
        [_ONE, counting(1)],
        {"strides": [2, 2], "output_padding": [1, 1]},
        _plane([[2, 1], [1, 1]]),
    ),
    "asymmetric pads": (
        _TWO,
        [_THREE],
        {"strides": [2, 2], "pads": [1, 2, 0, 1]},
        _plane([[14, 10], [36, 24], [34, 20], [55, 32]]),
    ),
    "same upper": (
        _TWO,
        [_THREE],
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        _plane([[1, 2, 5, 4], [4, 5, 14, 10], [10, 14, 36, 24], [12, 15, 34, 20]]),
    ),
    "same lower": (
        _TWO,
        [_THREE],
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        _plane([[5, 14, 10, 12], [14, 36, 24, 30], [15, 34, 20, 24], [24, 55, 32, 36]]),
    ),
    "dilation": (
        _THREE,
        [np.ones_like(_THREE)],
        {"strides": [2, 2], "dilations": [2, 2], "pads": [2] * 4},
        _DILATED,
    ),
    "empty batch": (
        counting(0, 2, 3, 3),
        [counting(2, 3, 3, 3)],
        {"strides": [2, 2], "pads": [1] * 4},
        counting(0, 3, 5, 5),
    ),
    "groups": (
        counting(1, 4, 1, 1),
        [counting(4, 2, 1, 1)],
        {"group": 2},
        np.float32([7, 10, 43, 50]).reshape(1, 4, 1, 1),
    ),
}


def case_model(name):
    """The ONNX model, its inputs, and its output `y`."""
    x, arrays, attributes, expected = CASES[name]
    weights = dict(zip("wb", arrays, strict=False))
    node = helper.make_node("ConvTranspose", ["x", *weights], ["y"], **attributes)
    return make_model([node], {"x": x}, weights=weights), {"x": x}, expected
