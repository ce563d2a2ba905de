"""The rewrites and streams of a transformer's block, against torch in float64."""

import copy

import numpy as np
import pytest
import torch
from support.lowered import error, runs_in_dirty_memory
from support.lowering_judge import check_lowering
from torch import nn
from torch.nn import functional

import kohaku_ir as kir
from kohaku_ir.dialects.tensor import Reduction
from kohaku_ir.passes import rescale_channels

pytestmark = pytest.mark.filterwarnings("error::kohaku_ir.support.errors.KohakuWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def checked(model, x, tolerance, **options):
    """The executable, whose result is within the tolerance."""
    executable = kir.compile(kir.from_torch(model.eval(), (x,)), **options)
    (found,) = executable.run({"x": x}).values()
    with torch.no_grad():
        assert error(found, copy.deepcopy(model).double()(x.double()).numpy()) < tolerance
    return executable


def planned(model, x):
    return kir.default_pipeline().until("insert-relayouts").run(kir.from_torch(model.eval(), (x,)))


def two_norms(x, embed, first, branch, second, head):
    x = embed(x)
    return head(second(x + branch(first(x))))


def pre_norm(norm):
    return Function(two_norms, nn.Linear(32, 64), norm(64), nn.Linear(64, 64), norm(64), nn.Linear(64, 48))


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("case", ["plain", "large mean", "gains near zero", "outliers", "large", "small"])
def test_norms_between_products(norm, case):
    model = pre_norm(norm).requires_grad_(False)
    embed, first, _, second, _ = model.layers
    for layer in (first, second):
        layer.weight.uniform_(-2, 2)
        if case == "gains near zero":
            layer.weight[:4] = torch.tensor([0, 1e-8, -1e-4, 1e-2])
        if case == "outliers":
            layer.weight[3] = 0.01
    if case == "large mean":
        embed.bias += 300
    if case == "outliers":
        embed.bias[3] = 100
    for parameter in embed.parameters():
        parameter *= {"large": 3000, "small": 0.01}.get(case, 1)
    checked(model, torch.randn(2, 9, 32), 0.04)


def test_a_pre_norm_block_takes_no_mean_of_its_rows():
    lowered = planned(pre_norm(nn.LayerNorm), torch.randn(2, 9, 32))
    assert len(list(lowered.walk(Reduction))) == 2


@pytest.mark.parametrize(("length", "causal"), [(7, False), (70, True), (300, True)])
def test_attention_with_grouped_queries(length, causal):
    def attend(x):
        queries, keys, values = x[:, :4] * 2, x[:, 4:6].tanh(), x[:, 6:].tanh()
        return functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=causal, enable_gqa=True
        )

    checked(Function(attend), torch.randn(1, 8, length, 32), 0.04)


def test_attention_with_large_scores_and_values():
    def attend(x):
        return functional.scaled_dot_product_attention(x[:, :1] * 0 + 4, x[:, :1] * 0 + 4, x[:, 1:] + 1500)

    checked(Function(attend), torch.randn(1, 2, 300, 32), 0.02)


def test_a_rotary_embedding_is_one_fusion():
    def rotate(x):
        angles = torch.arange(10.0)[:, None] * torch.linspace(0.1, 1, 32).repeat(2)
        return x * angles.cos() + torch.cat([-x[..., 32:], x[..., :32]], -1) * angles.sin()

    model, x = Function(rotate), torch.randn(3, 10, 64)
    checked(model, x, 0.001)
    assert len(list(planned(model, x).walk("plan.fusion"))) == 1


@pytest.mark.parametrize(
    ("rows", "machine"), [((1,), "2+2"), ((37,), "6+4"), ((3, 13), "2+2"), ((2, 64), "6+4")]
)
def test_an_mlp_on_streams(rows, machine, tmp_path):
    model, x = nn.Sequential(nn.Linear(72, 200), nn.GELU(), nn.Linear(200, 40)), torch.randn(*rows, 72)
    executable = checked(Function(lambda x, mlp: mlp(x), model), x, 0.03, machine=machine)
    assert runs_in_dirty_memory(executable, {"x": np.asarray(x)}, tmp_path)


def test_an_mlp_stores_no_product():
    model = Function(
        lambda x, up, down: x + down(functional.gelu(up(x))), nn.Linear(128, 512), nn.Linear(512, 128)
    )
    assert len(list(planned(model, torch.randn(128, 128)).walk("plan.stream"))) == 2


def fusions_with(module, name):
    return [fusion for fusion in module.walk("plan.fusion") if any(op.name == name for op in fusion.ops)]


def takes_a_stream(fusion):
    return any(value.name == "plan.stream" for value in fusion.inputs)


def gated(activation, bias, width=96):
    layers = nn.Linear(64, width, bias), nn.Linear(64, width, bias), nn.Linear(width, 40)
    return Function(lambda x, gate, up, down: down(activation(gate(x)) * up(x)), *layers)


@pytest.mark.parametrize(
    ("activation", "bias", "width", "rows"),
    [
        (functional.silu, False, 96, (2, 9)),
        (functional.gelu, True, 48, (37,)),
        (torch.sigmoid, True, 40, (5,)),
    ],
)
def test_gates(activation, bias, width, rows, tmp_path):
    x = torch.randn(*rows, 64)
    executable = checked(gated(activation, bias, width), x, 0.04)
    assert runs_in_dirty_memory(executable, {"x": np.asarray(x)}, tmp_path)


def test_a_gate_takes_both_its_products_from_one_stream():
    (gate,) = fusions_with(
        planned(gated(functional.silu, False), torch.randn(128, 64)), "tensor.fused_columns"
    )
    assert takes_a_stream(gate)


def rotated(heads, size, bias):
    def rotate(x, projection):
        q = projection(x).unflatten(-1, (heads, size)).transpose(1, 2)
        angles = torch.arange(x.shape[1])[:, None] * torch.linspace(0.1, 1, size // 2).repeat(2)
        return q * angles.cos() + torch.cat([-q[..., size // 2 :], q[..., : size // 2]], -1) * angles.sin()

    return Function(rotate, nn.Linear(48, heads * size, bias))


@pytest.mark.parametrize(
    ("heads", "size", "bias", "rows"),
    [(3, 64, True, (2, 9)), (2, 32, False, (1, 64)), (2, 128, True, (1, 5))],
)
@pytest.mark.parametrize("direct", [True, False])
def test_a_rotary_embedding_joins_its_projection(heads, size, bias, rows, direct):
    model, x = rotated(heads, size, bias), torch.randn(*rows, 48)
    assert len(fusions_with(planned(model, x), "tensor.fused_columns")) == 1
    pipeline = str(kir.default_pipeline()).replace(
        "assign-layouts", f"assign-layouts{{direct={str(direct).lower()}}}"
    )
    checked(model, x, 0.025, pipeline=pipeline)


def post_norm(blocks=3):
    def run(x, embed, *layers):
        x = embed(x)
        for branch, norm in zip(layers[::2], layers[1::2], strict=True):
            x = norm(x + branch(x))
        return x

    layers = [each for _ in range(blocks) for each in (nn.Linear(64, 64), nn.LayerNorm(64))]
    for norm in layers[1::2]:
        nn.init.uniform_(norm.weight, 0.2, 2)
        nn.init.normal_(norm.bias, 0.5)
    return Function(run, nn.Linear(32, 64), *layers).requires_grad_(False)


@pytest.mark.parametrize("case", ["plain", "large mean", "gains near zero", "outliers"])
def test_norms_whose_result_is_the_residual(case):
    model = post_norm()
    for branch, norm in zip(model.layers[1::2], model.layers[2::2], strict=True):
        if case == "large mean":
            branch.bias += 300
        if case == "gains near zero":
            norm.weight[:4] = torch.tensor([0, 1e-8, -1e-4, 1e-2])
        if case == "outliers":
            norm.weight[3] = 6
    checked(model, torch.randn(2, 9, 32), 0.04)


def test_the_rewrites_of_norms_are_exact():
    model, x = post_norm(4), torch.randn(2, 9, 32)
    rewritten = kir.default_pipeline().until("fold-norms").run(kir.from_torch(model, (x,)))
    # Only the first sum is of something other than a norm and a product, and so needs its mean taken.
    assert len(list(rewritten.walk(Reduction))) == 4 + 1
    assert error(kir.compile(rewritten, "reference").run({"x": x})["output"], model(x).numpy()) < 1e-5


@pytest.mark.parametrize(
    ("ahead", "behind", "computed"),
    [(0, 260, 160 * 160 + 100 * 260), (0, 99, 160 * 160 + 100 * 228), (70, 260, 260 * 260)],
)
def test_blocks_that_a_mask_hides_are_not_computed(ahead, behind, computed):
    visible = torch.ones(260, 260, dtype=torch.bool).tril(ahead).triu(-behind)

    def attend(x):
        return functional.scaled_dot_product_attention(x[:, :1] * 2, x[:, 1:2], x[:, 2:], visible)

    model, x = Function(attend), torch.randn(1, 3, 260, 16)
    split = kir.default_pipeline().until("split-softmax").run(kir.from_torch(model, (x,)))
    weights = sum(op.inputs[0].a.type.size for op in split.walk("tensor.fused_columns"))
    assert weights == computed
    assert error(kir.compile(split, "reference").run({"x": x})["output"], model(x).numpy()) < 1e-5


def outlying():
    def run(x, embed, norm, gate, up, down):
        x = norm(embed(x))
        return down(functional.silu(gate(x)) * up(x))

    linears = nn.Linear(64, 96), nn.Linear(64, 96, False), nn.Linear(96, 40)
    model = Function(run, nn.Linear(32, 64), nn.LayerNorm(64), *linears).requires_grad_(False)
    _, norm, gate, up, down = model.layers
    norm.weight[::16], up.weight[::16] = 30, up.weight[::16] * 30
    for layer in (gate, up, down):
        layer.weight[:, ::16] /= 30
    return model


def test_rescaling_channels_keeps_the_model_and_saves_its_outliers():
    model, x = outlying(), torch.randn(24, 32)
    module, exact = kir.from_torch(model, (x,)), model(x).numpy()
    rescale = rescale_channels([{"x": torch.randn(24, 32)}])
    assert (
        error(kir.compile(kir.Pipeline([rescale]).run(module), "reference").run({"x": x})["output"], exact)
        < 1e-5
    )
    plain, rescaled = (
        error(kir.compile(module, pipeline=pipeline).run({"x": x})["output"], exact)
        for pipeline in (None, kir.default_pipeline().insert_after("center-lm-head", rescale))
    )
    assert rescaled < 0.05 < plain / 3


@pytest.mark.parametrize(
    ("samples", "cause"),
    [([], "at least one sample"), ([{"y": 0}], "'y'"), ([{"x": np.full((24, 32), np.inf)}], "not finite")],
)
def test_bad_samples_are_refused(samples, cause):
    module = kir.from_torch(outlying(), (torch.randn(24, 32),))
    with pytest.raises(kir.KohakuError, match=cause):
        kir.Pipeline([rescale_channels(samples)]).run(module)


def test_gelu_is_right_for_every_fp16():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = torch.tensor(halves[np.isfinite(halves)].astype(np.float32))
    found = check_lowering(kir.from_torch(Function(functional.gelu), (x,)), {"x": x.numpy()})["output"]
    np.testing.assert_allclose(found, functional.gelu(x.double()), rtol=2e-3, atol=2e-6)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_keeps_a_core_under_50_cycles_a_word(approximate):
    model, x = nn.Sequential(nn.Linear(64, 1024), nn.GELU(approximate)), torch.randn(128, 64)
    busy = kir.compile(kir.from_torch(model, (x,)), machine="2+2").estimate().simulation.busy
    words = 128 * 1024 / 16
    assert 20 < sum(cycles for name, cycles in busy.items() if name.startswith("core")) / words < 50
