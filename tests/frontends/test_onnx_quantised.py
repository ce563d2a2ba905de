"""What onnxruntime's quantiser writes, against onnxruntime."""

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node
from support.lowered import error
from support.onnx_models import load_model, make_model, run_onnxruntime
from support.onnx_quantised import FORMS, exported, quantised
from torch import nn
from torch.nn import functional

import kohaku_ir as kir


class Branches(nn.Module):
    """It has most of the ops that have an operator form."""

    def __init__(self):
        super().__init__()
        self.stem, self.side, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 1), nn.Linear(16, 24)
        self.last = nn.Linear(8, 12, bias=False)

    def forward(self, x):
        x = functional.max_pool2d(self.stem(x).relu(), 2)
        side = functional.leaky_relu(self.side(x), 0.2)
        # A mean of an even number of levels could be a tie, which float32's own errors would decide.
        x = functional.avg_pool2d(torch.cat([x + side, x * side.sigmoid()], 1), 3, 1)
        x = self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))
        return self.last(x.reshape(2, 3, 8)).softmax(-1)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm, self.head = nn.Embedding(50, 16), nn.LSTM(16, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.head(self.lstm(self.table(x))[0])


def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 16))


def file_of(make, form, folder, **options):
    torch.manual_seed(0)
    x = torch.randint(50, (3, 1)) if make is Tagger else torch.randn(2, 3, 8, 8)
    inputs = {"x": x.numpy()}
    return quantised(exported(make().eval(), x, folder / "model.onnx"), form, [inputs], **options), inputs


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options", [{}, {"signed": True, "per_channel": True}], ids=["unsigned", "by-channel"]
)
def test_each_form_matches_onnxruntime(form, options, tmp_path):
    path, inputs = file_of(Branches, form, tmp_path, **options)
    expected = {"qdq": "DequantizeLinear", "operator": "QLinearConv", "dynamic": "ConvInteger"}[form]
    assert expected in {node.op_type for node in onnx.load(path).graph.node}
    y = kir.compile(kir.load(path), "reference").run(inputs)["y"]
    # onnxruntime's optimiser would swap the softmax for one that can be a level off.
    np.testing.assert_allclose(y, run_onnxruntime(path, inputs, optimised=False)[0], atol=1e-6)


@pytest.mark.parametrize("make, form", [*((small_cnn, form) for form in FORMS), (Tagger, "dynamic")])
def test_on_the_tpu(make, form, tmp_path):
    path, inputs = file_of(make, form, tmp_path)
    module, (expected,) = kir.load(path), run_onnxruntime(path, inputs)
    assert error(kir.compile(module, "reference").run(inputs)["y"], expected) < 1e-5
    result = kir.compile(module).run(inputs)
    assert error(result["y"], expected) < 0.04
    assert not result.report.host and not result.report.saturated


@pytest.mark.parametrize(
    "op_type, shapes", [("MatMulInteger", [(2, 999), (999, 3)]), ("ConvInteger", [(1, 99, 3, 3)] * 2)]
)
def test_integer_sums_are_exact_beyond_float32(op_type, shapes, tmp_path):
    rng = np.random.default_rng(0)
    inputs = {name: rng.integers(200, 256, shape, np.uint8) for name, shape in zip("xw", shapes, strict=True)}
    model = make_model([make_node(op_type, ["x", "w"], ["y"])], inputs)
    (expected,) = run_onnxruntime(model, inputs)
    assert expected.min() > 1 << 24
    assert np.array_equal(kir.compile(load_model(model, tmp_path), "reference").run(inputs)["y"], expected)


@pytest.mark.parametrize("has_zeros", [False, True])
def test_weights_of_four_bits(has_zeros, tmp_path):
    rng = np.random.default_rng(0)
    inputs = {"x": rng.standard_normal((2, 40), np.float32)}
    weights = {
        "w": rng.integers(256, size=(5, 3, 8), dtype=np.uint8),
        "scales": rng.random((5, 3), np.float32),
    }
    weights |= {"zeros": rng.integers(256, size=(5, 2), dtype=np.uint8)} if has_zeros else {}
    node = make_node("MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", K=40, N=5, block_size=16)
    model = make_model([node], inputs, weights=weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    y = kir.compile(load_model(model, tmp_path), "reference").run(inputs)["y"]
    np.testing.assert_allclose(y, run_onnxruntime(model, inputs)[0], atol=1e-4)


def test_bytes_come_back_from_the_tpu(tmp_path):
    inputs = {"x": np.arange(-40, 40, dtype=np.float32).reshape(5, 16) * 1.25}
    weights = {"scale": np.float32(0.25), "zero": np.uint8(100)}
    model = make_model([make_node("QuantizeLinear", ["x", "scale", "zero"], ["y"])], inputs, weights=weights)
    y = kir.compile(load_model(model, tmp_path)).run(inputs)["y"]
    assert y.dtype == np.int32 and np.array_equal(y, run_onnxruntime(model, inputs)[0])
