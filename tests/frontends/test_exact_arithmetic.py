"""Integers, quotients, small arguments and NaNs, against torch and onnxruntime."""

import functools

import numpy as np
import pytest
import torch
from onnx.helper import make_node
from support.onnx_models import load_model, make_model, run_onnxruntime
from support.torch_cases import EXACT, TARGETS, Cases
from torch.nn import functional as F

import kohaku_ir as kir

LARGE = [50331653, 1700000001, 6364136223846793005, -(2**53) - 1]
BYTES = torch.tensor([[[0, 3, 200, 255], [128, 127, 1, 9]]], dtype=torch.uint8)
WEIGHTS = torch.tensor([-128, 5, 127, 0], dtype=torch.int8)


def test_integers_and_quotients_are_exact():
    cases = Cases(
        {
            "floor_divide": (lambda x: x // 3, LARGE),
            "trunc_divide": (lambda x: torch.div(x, -7, rounding_mode="trunc"), LARGE),
            "remainder": (lambda x: x % 10 + 100 * x.fmod(-9), LARGE),
            "relu": (torch.relu, LARGE),
            "bits": (lambda x: (x & 0xFF0 | 1) ^ ~x, LARGE),
            "equal": (lambda x: x.long() + (2**60 + 1) == 2**60, [0.0, -1]),
            "power": (lambda x: x**39, [3, -3]),
            "folded": (lambda x: x + torch.tensor(LARGE) // 3, [0, 0, 0, 0]),
            "sum_as_integers": (lambda x: x.sum(dtype=torch.int64), [0.6, 0.6, 1.9]),
            "cumsum_as_integers": (lambda x: x.cumsum(0, dtype=torch.int32), [0.6, 0.6, 1.9]),
            "wide_sum": (lambda x: x.sum() + x.cumsum(0), torch.tensor([2**31 - 1] * 3, dtype=torch.int32)),
            "quotient": (lambda x: (x / 47).floor(), [47.0, 94]),
            "by_a_root": (lambda x: x / (x * x).sqrt(), [41.0, 47, 55, 61]),
            "tenths": (
                lambda x: torch.stack([x.fmod(0.1), x % -0.1, x // 0.1, (x / 0.1).floor()]),
                [1.0, 1e9],
            ),
            "bytes": (lambda x: torch.stack([x + x, -x, x * x // 3, ~x]), BYTES),
            "signed_bytes": (lambda x: x.to(torch.int8).abs(), BYTES),
            "byte_comparisons": (lambda x: torch.stack([x == -1, x < 300, x >= torch.tensor(-56)]), BYTES),
            "byte_sum": (lambda x: x.sum(), BYTES),
            "byte_pool": (lambda x: F.max_pool2d(x, 2, padding=1), BYTES),
        }
    )
    for target in EXACT:
        cases.check(target)


@functools.cache
def common_models():
    return Cases(
        {
            "image": (lambda x: x.permute(0, 2, 1) / 255, BYTES),
            "quantised": (lambda x: x * (WEIGHTS * 0.5), [1.0, 2, 3, 4]),
            "in_place": (torch.nn.ReLU(inplace=True), [-1.0, 2]),
            "parity": (lambda x: x * (torch.arange(4) & 1), [1.0, 2, 3, 4]),
            "positions": (lambda x: x + (torch.arange(100) // 3 @ torch.ones(100).long()) % 7, [1.0]),
            "filled": (
                lambda x: x * torch.ones_like(x).sin() + torch.fft.fft(WEIGHTS.double()).real[0].float(),
                [1.0] * 80,
            ),
            "host_quotient": (lambda x: (x // 3 % 1000).float().tanh() + (x // 3 % 1000), LARGE),
            "zero_row": (lambda x: F.normalize(x), [[0.0, 0], [3, 4]]),
            "zero_sum": (lambda x: x / (x.sum(1, True) + 1e-9), [[0.0, 0], [1, 3]]),
            "padded_pool": (lambda x: F.max_pool2d(F.pad(x, (0, 1, 1, 1), value=-np.inf), 2), -BYTES.float()),
        }
    )


@pytest.mark.parametrize("target", TARGETS)
def test_narrow_types_constants_and_epsilons(target):
    common_models().check(target, 1e-6 if target in EXACT else 2e-3)


def test_functions_keep_their_relative_accuracy():
    small = np.geomspace(1e-30, 0.9, 200, dtype=np.float32)
    wide = np.concatenate([small, -small, np.linspace(-80, 80, 333, dtype=np.float32), [np.nan]], dtype="f4")
    functions = (torch.exp, torch.expm1, torch.log1p, torch.tanh, torch.sigmoid, torch.erf)
    cases = {f.__name__: (f, wide) for f in (*functions, F.softplus, F.elu, F.logsigmoid, F.silu, F.mish)}
    cases = Cases(cases | {"power": (lambda x: x**-1.25 + x**-2, np.geomspace(1e-9, 1e9, 50, dtype="f4"))})
    for target in EXACT:
        cases.check(target, 6e-7)


def run_both(nodes, inputs, target, tmp_path, weights=None, opset=18):
    model = make_model(nodes, inputs, weights=weights, opset=opset)
    return kir.compile(load_model(model, tmp_path), target).run(inputs)["y"], run_onnxruntime(model, inputs)[
        0
    ]


@pytest.mark.parametrize("target", EXACT)
@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize(
    "op_type, a, b",
    [
        ("Mod", LARGE, [10]),
        ("Div", LARGE, [-3]),
        ("Pow", [3, -2], [30, 5]),
        ("Pow", [3, 16], np.float32([20, 0.5])),
        ("ReduceMean", [2**24 + 1, 2**24 + 1, 2**24 + 2], [0]),
        ("Mul", np.uint32([2**32 - 1, 7]), np.uint32([2**32 - 3, 5])),
        ("BitwiseXor", np.int8([-128, 7]), np.int8([3, -1])),
    ],
)
def test_onnx_integers(op_type, a, b, is_folded, target, tmp_path):
    a, b = {"a": np.asarray(a)}, {"b": np.asarray(b)}
    inputs, weights = ({}, a | b) if is_folded else (a, b)
    ours, theirs = run_both([make_node(op_type, ["a", "b"], ["y"])], inputs, target, tmp_path, weights)
    assert ours.tolist() == theirs.tolist()


def test_an_integer_is_not_divided_by_zero(tmp_path):
    inputs = {"a": np.int64([1]), "b": np.int64([0])}
    module = load_model(make_model([make_node("Div", ["a", "b"], ["y"])], inputs), tmp_path)
    with pytest.raises(kir.KohakuError, match="divided by zero"):
        kir.compile(module, "cpu").run(inputs)


def chain(*steps):
    """Nodes from x to y, each given as its type, its further inputs and its attributes."""
    names = ["x", *(f"t{at}" for at in range(len(steps) - 1)), "y"]
    return [
        make_node(op_type, [names[at], *others], [names[at + 1]], **attributes)
        for at, (op_type, others, attributes) in enumerate(steps)
    ]


TO_FLOAT, ROOT = ("Cast", [], {"to": 1}), ("Sqrt", [], {})
PLANES = np.arange(-20, 12, dtype=np.float32).reshape(1, 4, 2, 4)
ONNX_MODELS = {
    "sign_of_nan": (chain(ROOT, ("Sign", [], {})), np.float32([-1, 0, 4]), {}),
    "is_nan": (chain(ROOT, ("IsNaN", [], {}), TO_FLOAT), np.float32([-1, 0, 4]), {}),
    "negative_base": (
        chain(("Pow", ["e"], {})),
        np.float32([-4, -4, -4, -4, 4, 0]),
        {"e": np.float32([0.5, 1.001, 3, -2, 0.5, 0])},
    ),
    "small_softplus": (chain(("Softplus", [], {})), np.float32([-9, -3, 0, 30]), {}),
    "depth_to_space": (chain(("DepthToSpace", [], {"blocksize": 2}), TO_FLOAT), np.uint8(PLANES + 200), {}),
    "padded_pool": (
        chain(("Pad", ["pads", "value"], {}), ("MaxPool", [], {"kernel_shape": [2, 2]})),
        PLANES,
        {"pads": np.int64([0, 0, 1, 0, 0, 0, 1, 1]), "value": np.float32(-np.inf)},
    ),
    "group_norm": (
        chain(("GroupNormalization", ["scale", "bias"], {"num_groups": 2})),
        PLANES,
        {"scale": np.float32([1, 2]), "bias": np.float32([5, -5])},
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ONNX_MODELS)
def test_onnx_models(name, target, tmp_path):
    nodes, x, weights = ONNX_MODELS[name]
    ours, theirs = run_both(nodes, {"x": x}, target, tmp_path, weights)
    np.testing.assert_allclose(ours, theirs, 1e-6 if target in EXACT else 2e-3)
