"""Resizing, padding and ranges at awkward scales, against torch and onnxruntime."""

import functools
import itertools

import numpy as np
import pytest
from onnx.helper import make_node
from support.onnx_models import load_model, make_model, run_onnxruntime
from support.torch_cases import EXACT, TARGETS, Cases
from torch.nn import functional as F

import kohaku_ir as kir

COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def counting(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


@functools.cache
def torch_cases():
    def resized(mode, factor, *shape):
        return lambda x: F.interpolate(x, scale_factor=factor, mode=mode), counting(1, 1, *shape)

    def padded(mode, *pad):
        return lambda x: F.pad(x, pad, mode), counting(1, 1, 4)

    return Cases(
        {
            "same_size": resized("linear", 1.2, 4),
            "one_axis": resized("trilinear", (1.2, 1.7, 1), 3, 3, 2),
            "nearest": resized("nearest", 1.05, 15),
            "small_image": resized("nearest", (1.05, 2.3), 6, 3),
            "large_image": resized("nearest", (1.05, 2.3), 2, 60),
            "exact": resized("nearest-exact", (0.3, 1.3), 10, 10),
            "reflect": padded("reflect", -3, 3),
            "replicate": padded("replicate", 3, -5),
            "circular": padded("circular", -1, 2),
        }
    )


@pytest.mark.parametrize("target", TARGETS)
def test_torch(target):
    torch_cases().check(target, 1e-6 if target in EXACT else 2e-3)


def compare(nodes, inputs, weights, target, tmp_path):
    outputs = [node.output[0] for node in nodes]
    model = make_model(nodes, inputs, outputs, weights, opset=19)
    result = kir.compile(load_model(model, tmp_path), target).run(inputs)
    for name, expected in zip(outputs, run_onnxruntime(model, inputs), strict=True):
        assert result[name].dtype.kind == expected.dtype.kind.replace("u", "i")
        np.testing.assert_allclose(result[name], expected, 1e-6, err_msg=name)


def resize(scales, coordinates, rounding="floor", mode="nearest"):
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    return make_node("Resize", ["x", "", scales], [f"{scales} {coordinates} {rounding}"], **attributes)


@pytest.mark.parametrize("target", TARGETS)
def test_onnx_takes_every_fifth(target, tmp_path):
    compare([resize("s", "asymmetric")], {"x": counting(15)}, {"s": np.float32([0.2])}, target, tmp_path)


@pytest.mark.parametrize("target", EXACT)
def test_onnx_nearest(target, tmp_path):
    scales = {str(scale): np.float32([scale]) for scale in (0.1, 0.3, 0.7, 0.9, 1.02, 1.2, 1.3, 2.1)}
    nodes = [resize(*choice) for choice in itertools.product(scales, COORDINATES, ROUNDINGS)]
    compare(nodes, {"x": counting(22)}, scales, target, tmp_path)


@pytest.mark.parametrize("target", EXACT)
@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_onnx_interpolates_integers_to_integers(dtype, target, tmp_path):
    nodes = [resize("s", coordinates, mode="linear") for coordinates in COORDINATES]
    compare(nodes, {"x": counting(3, 5, dtype=dtype) * 7}, {"s": np.float32([2, 4])}, target, tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_onnx_negative_pads(target, tmp_path):
    pads = {"crop": np.int64([-1, 2]), "beyond": np.int64([3, -5])}
    choices = [*itertools.product(["crop"], ["constant", "reflect", "edge", "wrap"]), ("beyond", "constant")]
    nodes = [make_node("Pad", ["x", name], [f"{name} {mode}"], mode=mode) for name, mode in choices]
    compare(nodes, {"x": counting(4)}, pads, target, tmp_path)


@pytest.mark.parametrize(
    "bounds, expected",
    [
        (np.int64([0, 2**60 + 1, 2**60]), [0, 2**60]),
        (np.int64([2**60 + 2, 2**60, -1]), [2**60 + 2, 2**60 + 1]),
        (np.float32([1, 0, -0.25]), [1, 0.75, 0.5, 0.25]),
    ],
)
def test_onnx_ranges(bounds, expected, tmp_path):
    model = make_model(
        [make_node("Range", list("abc"), ["y"])], {}, weights=dict(zip("abc", bounds, strict=True))
    )
    assert kir.compile(load_model(model, tmp_path), "reference").run()["y"].tolist() == expected
