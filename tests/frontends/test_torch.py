import warnings

import numpy as np
import pytest
import torch
from support.random_graphs import relative_error
from torch import nn
from torch.nn import functional as F

import kohaku_ir as kir
from kohaku_ir.frontends.torch import register_converter, registry
from kohaku_ir.passes.pipelines import TENSOR_PASSES


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assigned(x):
    y = x * 2
    y[:, 1], y[..., 1::2], y[:, :, 2:4] = x[:, 0], 0.5, -x[:, :, :2]
    return y


ROWS = torch.tensor([2, 0, -1])
KEEP = torch.ones(6, 6).tril(-1).bool()
LAYERS = [
    *(
        nn.GELU(),
        nn.GELU("tanh"),
        nn.SiLU(),
        nn.ELU(0.5),
        nn.SELU(),
        nn.Softplus(2),
        nn.Mish(),
        nn.Hardswish(),
    ),
    *(nn.Hardtanh(-0.3, 0.3), nn.LeakyReLU(0.2), nn.PReLU(4), nn.GLU(1), nn.Dropout(), nn.LogSoftmax(1)),
    *(nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.Conv2d(4, 2, 2, padding="same"), nn.Linear(8, 3)),
    *(nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"), nn.ConvTranspose2d(4, 3, 3, 2, 1, 1)),
    nn.ConvTranspose2d(4, 2, 2, 1, 0, 1, groups=2, dilation=2),
    nn.Sequential(
        nn.Flatten(2), nn.Conv1d(4, 3, 3, 2, 2), nn.ConvTranspose1d(3, 2, 4, 2, 1), nn.MaxPool1d(3)
    ),
    *(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.MaxPool2d(2, 1, dilation=2), nn.AvgPool2d(3, 2, 1, True)),
    *(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AvgPool2d(2, divisor_override=3), nn.AvgPool3d(2)),
    *(nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d((3, 4)), nn.AdaptiveAvgPool2d((4, 3))),
    *(
        nn.BatchNorm2d(4),
        nn.LayerNorm((6, 8)),
        nn.RMSNorm(8),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True),
    ),
    *(nn.Upsample(scale_factor=2), nn.Upsample((7, 5)), nn.Upsample(scale_factor=1.5, mode="bilinear")),
    *(nn.UpsamplingBilinear2d((9, 4)), nn.PixelShuffle(2), nn.ConstantPad2d((1, -1, 0, 2), 0.5)),
    nn.Sequential(nn.Flatten(0, 1), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
    *map(
        Call,
        [
            lambda x: (
                (x.exp() + 1).log().sqrt() / x.sigmoid().rsqrt() - torch.add(x.tanh(), x.erf(), alpha=2)
            ),
            lambda x: x**2 + x**3 + (x.abs() + 1) ** -1.5 + 2**x + (1 - x).clamp(max=0.5),
            lambda x: torch.where((x > 0) & ~(x > 1) | (x < -1), x, x.flip(1, 3)).masked_fill(x.ge(2), 1),
            lambda x: x * (x.floor() + x.ceil() + x.sign() + (x * 3).long() // 2 + (x * 3).long() % 3),
            lambda x: (
                x.sum((0, 2)).mean(-1) + x.amax((0, 2, 3)) + x.min() + x.var((0, 2, 3)) + x.max(0)[0].std()
            ),
            lambda x: (
                torch.cat(x.split([3, 5], -1)[::-1], -1) + torch.stack(x.unbind(1), 1).roll(2, 2).cumsum(3)
            ),
            lambda x: (
                x[:, ROWS, ROWS]
                + x[:, 1:4, 0]
                + x[ROWS % 2, :, ROWS].mean()
                + x.index_select(1, ROWS % 4)[:, :, 1]
            ),
            lambda x: (
                x.gather(2, (x[:, :2] > 0).long()).repeat(1, 2, 1, 1) + x[:1].expand(2, -1, -1, -1).tril()
            ),
            lambda x: (
                torch.einsum("ncij,nckj->nik", x, x)
                + (x @ x[0, 0, 0]).sum(1, True)
                + torch.ones_like(x)[0, 0, :, :6]
            ),
            lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
            lambda x: F.scaled_dot_product_attention(x, x, x, KEEP, scale=0.5),
            lambda x: F.normalize(x, dim=-1) * torch.arange(8).sin() + torch.maximum(x, x.flip(0)),
            lambda x: x.norm(1, 1) + x.norm(3, 1) + x.norm(torch.inf, 1),
            assigned,
        ],
    ),
]


class Each(nn.ModuleList):
    def forward(self, xs):
        return [layer(x) for layer, x in zip(self, xs, strict=True)]


def test_layers_and_their_gradients_match_torch():
    torch.manual_seed(0)
    model = Each(LAYERS).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 0.5)
    xs = [torch.randn(2, 4, 6, 8, requires_grad=True) for _ in LAYERS]
    ys = model(xs)
    ds = [torch.randn_like(y) for y in ys]
    dxs = torch.autograd.grad(ys, xs, ds)
    module = kir.grad(kir.from_torch(model, (xs,)))
    inputs = {f"xs_{i}": x for i, x in enumerate(xs)} | {f"d_output_{i}": d for i, d in enumerate(ds)}
    for pipeline in ((), TENSOR_PASSES):
        result = kir.compile(module, "reference", pipeline=pipeline).run(inputs)
        for i, (y, dx) in enumerate(zip(ys, dxs, strict=True)):
            assert relative_error(result[f"output_{i}"], y.detach().numpy()) < 1e-4, (i, LAYERS[i])
            assert relative_error(result[f"d_xs_{i}"], dx.numpy()) < 1e-3, (i, LAYERS[i])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
        self.up, self.head = nn.ConvTranspose2d(4, 4, 3, 2), nn.Linear(4, 5)

    def forward(self, Image):
        return self.head(F.adaptive_avg_pool2d(F.avg_pool2d(self.up(self.body(Image)), 2), 1).flatten(1))


def assert_is_block(module, model, image):
    (result,) = kir.compile(module, "reference").run({"Image": image}).values()
    assert relative_error(result, model(image).detach().numpy()) < 1e-5
    origins = [op.origin for op in module.walk() if op.name.startswith(("tensor.conv", "tensor.matmul"))]
    assert origins == ["body.0", "up", "head"]


@pytest.mark.parametrize("dynamo", [False, True])
def test_both_onnx_exporters(dynamo, tmp_path):
    model, image = Block().eval(), torch.randn(2, 3, 8, 8)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (image,), tmp_path / "m.onnx", input_names=["Image"], dynamo=dynamo, verbose=False
        )
    assert_is_block(kir.load(tmp_path / "m.onnx"), model, image)


def test_pt2_with_an_open_batch(tmp_path):
    model, path = Block().eval(), tmp_path / "m.pt2"
    batch = ({0: torch.export.Dim("batch", max=8)},)
    torch.export.save(torch.export.export(model, (torch.randn(2, 3, 8, 8),), dynamic_shapes=batch), path)
    assert_is_block(kir.load(path, {"Image": (3, 3, 8, 8)}), model, torch.randn(3, 3, 8, 8))
    with pytest.raises(kir.KohakuError, match="open; bind the sizes"):
        kir.load(path)
    with pytest.raises(kir.KohakuError, match="not for 9"):
        kir.load(path, {"Image": (9, 3, 8, 8)})
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(kir.KohakuError, match="damaged"):
        kir.load(path)


def test_names_of_inputs_and_outputs():
    class Named(nn.Module):
        def forward(self, input, times, *, other):
            return {"sum": input * times + other, "nothing": None, "pair": (input, other)}

    x = np.float32([1, 2])
    module = kir.from_torch(Named(), (x, 3), {"other": x})
    result = kir.compile(module, "reference").run({"input": x, "other": -x})
    assert {name: y.tolist() for name, y in result.items()} == {
        "sum": [2, 4],
        "pair_0": [1, 2],
        "pair_1": [-1, -2],
    }


@pytest.mark.parametrize(
    "model, message",
    [
        (
            Call(lambda x: x.lgamma() + x.digamma() + torch.rand(4)),
            r"aten\.digamma.*aten\.lgamma.*aten\.rand",
        ),
        (Call(lambda x: x if x.sum() > 0 else -x), "cannot trace Call"),
        (
            Call(lambda x: torch.native_layer_norm(x, [4], None, None, 0)[1]),
            "result 1 of aten.native_layer_norm",
        ),
        (nn.Dropout(), r"model\.eval\(\)"),
        (len, "takes a torch.nn.Module"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(kir.KohakuError, match=message):
        kir.from_torch(model, (torch.ones(2, 4),))


def test_a_registered_converter(monkeypatch):
    monkeypatch.setitem(registry.CONVERTERS, "aten.sinh", None)
    register_converter("aten.sinh")(lambda b, x: b.elementwise(lambda x: (x.exp() - (-x).exp()) / 2, x))
    x = torch.linspace(-2, 2, 5)
    result = kir.compile(kir.from_torch(Call(torch.sinh), x), "reference").run({"x": x})
    np.testing.assert_allclose(result["output"], x.sinh(), rtol=1e-6)
