"""Convolutions and pools over three axes, and adaptive pools, against torch and its autograd."""

import random

import numpy as np
import pytest
import torch
from support.lowered import error
from torch import nn
from torch.nn import functional

import kohaku_ir as kir


def assert_agrees(name, tensors, *args):
    """The builder's method and torch's function of that name, in value and in every gradient."""
    b, leaves = kir.Builder(), [x.double().requires_grad_() for x in tensors]
    expected = getattr(functional, name)(*leaves, *args)
    y = getattr(b, name)(*(b.input(f"x{i}", x.shape) for i, x in enumerate(tensors)), *args)
    d = torch.randn(expected.shape)
    inputs = {f"x{i}": x for i, x in enumerate(tensors)} | {"d_y": d}
    result = kir.compile(kir.grad(b.finish({"y": y})), "reference").run(inputs)
    np.testing.assert_allclose(result["y"], expected.detach(), atol=1e-4)
    for i, gradient in enumerate(torch.autograd.grad(expected, leaves, d.double())):
        np.testing.assert_allclose(result[f"d_x{i}"], gradient, atol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_convolutions(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(3)] for most in (3, 3, 2))
    padding, groups = [rng.randint(0, 2) for _ in range(3)], rng.randint(1, 2)
    x, w = torch.randn(rng.randint(1, 2), 2 * groups, 5, 6, 7), torch.randn(2 * groups, 2, *kernel)
    tensors = [x, w, torch.randn(2 * groups)]
    assert_agrees("conv3d", tensors, stride, padding, dilation, groups)
    extra = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    assert_agrees("conv_transpose3d", tensors, stride, padding, extra, groups, dilation)


@pytest.mark.parametrize(
    "name, shape, args",
    [
        ("max_pool1d", (2, 3, 9), (3, 2, 1)),
        ("avg_pool1d", (2, 3, 9), (3, 2, 1)),
        ("max_pool3d", (1, 2, 5, 6, 7), ((2, 3, 2), 2, 1)),
        ("avg_pool3d", (1, 2, 5, 6, 7), (3, 2, 1, True, False)),
        ("adaptive_avg_pool3d", (1, 2, 5, 6, 7), ((2, 3, 4),)),
        ("adaptive_max_pool1d", (2, 3, 4), (7,)),
        ("adaptive_max_pool2d", (1, 2, 7, 8), ((3, 4),)),
        ("adaptive_max_pool3d", (1, 2, 5, 6, 7), ((2, 4, 1),)),
    ],
)
def test_pools_with_ties(name, shape, args):
    torch.manual_seed(0)
    assert_agrees(name, [torch.randint(4, shape).float()], *args)


@pytest.mark.parametrize(
    "pool", [nn.MaxPool3d(3, 2, 1, return_indices=True), nn.AdaptiveMaxPool2d((4, 3), return_indices=True)]
)
def test_a_pool_names_its_winners(pool):
    x = torch.randint(9, (2, 5, 6, 7), generator=torch.manual_seed(0)).float()
    result = kir.compile(kir.from_torch(pool, (x,)), "reference").run({"input": x})
    assert np.array_equal(result["output_1"], pool(x)[1])


def test_a_network_and_its_gradient_on_the_tpu():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv3d(2, 8, 3, padding=1), nn.Tanh(), nn.Conv3d(8, 8, 3, 2, 1)),
        *(nn.ConvTranspose3d(8, 4, 2, 2), nn.AvgPool3d(2)),
    )
    x = torch.randn(1, 2, 4, 8, 8, requires_grad=True)
    y = model(x)
    d = torch.randn(y.shape)
    result = kir.compile(kir.grad(kir.from_torch(model, (x,)))).run({"input": x, "d_output": d})
    assert error(result["output"], y.detach().numpy()) < 0.04
    assert error(result["d_input"], torch.autograd.grad(y, x, d)[0].numpy()) < 0.05


@pytest.mark.parametrize(
    "weight, options, message",
    [
        ((2, 2, 3, 3), {}, "five dimensions"),
        ((2, 3, 1, 1, 1), {}, "do not fit"),
        ((2, 2, 5, 1, 1), {}, "do not fit"),
        ((2, 2, 1, 1, 1), {"stride": 0}, "must be positive"),
    ],
)
def test_bad_geometry_is_refused(weight, options, message):
    b = kir.Builder()
    with pytest.raises(kir.KohakuError, match=message):
        b.conv3d(b.input("x", (1, 2, 4, 4, 4)), np.ones(weight), **options)
