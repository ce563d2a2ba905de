"""The rewrites and streams of a transformer's block, against torch in float64."""

import copy

import numpy as np
import pytest
import torch
from support.lowered import error, runs_in_dirty_memory
from torch import nn
from torch.nn import functional

import kohaku_ir as kir
from kohaku_ir.dialects.tensor import Reduction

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


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [7, 70, 300])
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


@pytest.mark.parametrize("machine", ["6+4", "2+2"])
@pytest.mark.parametrize("rows", [(1,), (37,), (3, 13), (2, 64)])
def test_an_mlp_on_streams(rows, machine, tmp_path):
    model, x = nn.Sequential(nn.Linear(72, 200), nn.GELU(), nn.Linear(200, 40)), torch.randn(*rows, 72)
    executable = checked(Function(lambda x, mlp: mlp(x), model), x, 0.03, machine=machine)
    assert runs_in_dirty_memory(executable, {"x": np.asarray(x)}, tmp_path)


def test_an_mlp_stores_no_product():
    model = Function(
        lambda x, up, down: x + down(functional.gelu(up(x))), nn.Linear(128, 512), nn.Linear(512, 128)
    )
    assert len(list(planned(model, torch.randn(128, 128)).walk("plan.stream"))) == 2
