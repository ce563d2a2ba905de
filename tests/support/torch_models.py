"""Seeded random models written in torch, with torch's own results and gradients in float64."""

import copy
import random

import torch
from torch import nn
from torch.nn import functional

import kohaku_ir as kir

_ACTIVATIONS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid),
)
_MOST_ELEMENTS = 20_000


class Apply(nn.Module):
    """A function of the input and of what some layers make of it."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *(layer(x) for layer in self.layers))


def _any_rank(rng, shape):
    axis, activation = rng.randrange(1, len(shape)), rng.choice(_ACTIVATIONS)
    return [
        activation(),
        activation(),
        nn.Linear(shape[-1], rng.randint(1, 40)),
        nn.LayerNorm(shape[-1], eps=0.1),
        nn.RMSNorm(shape[-1], eps=0.1),
        rng.choice([nn.Softmax, nn.LogSoftmax])(axis),
        Apply(torch.add, nn.Sequential(nn.Linear(shape[-1], shape[-1]), activation())),
        Apply(lambda x: x * x.mean(axis, keepdim=True).sigmoid()),
        Apply(lambda x: x - x.amax(axis, keepdim=True).detach()),
        Apply(lambda x: x / (1 + x.var(axis, keepdim=True, correction=0))),
        Apply(lambda x: torch.cat([x, x.flip(axis).clamp(-0.5, 1)], axis)),
        Apply(lambda x: x.transpose(axis, -1)),
    ]


def _for_images(rng, shape):
    channels, kernel, stride = shape[1], rng.randint(1, min(3, *shape[2:])), rng.randint(1, 2)
    groups = rng.choice([g for g in (1, 1, 2, channels) if channels % g == 0])
    outputs, padding = groups * rng.randint(1, 4), rng.randint(0, kernel // 2)
    conv = nn.Conv2d(channels, outputs, kernel, stride, padding, groups=groups)
    norm = nn.BatchNorm2d(outputs)
    norm.running_mean.normal_(0, 0.3)
    norm.running_var.uniform_(0.5, 2)
    mode = rng.choice(["constant", "replicate", "circular"])
    return [
        conv,
        nn.Sequential(conv, norm),
        nn.ConvTranspose2d(channels, outputs, kernel, stride, padding, groups=groups),
        nn.MaxPool2d(kernel, stride, padding, ceil_mode=rng.random() < 0.3),
        nn.AvgPool2d(kernel, stride, padding, count_include_pad=rng.random() < 0.5),
        nn.GroupNorm(groups, channels, eps=0.1) if min(shape[2:]) > 1 else conv,
        nn.Upsample(scale_factor=rng.choice([1.2, 1.5, 2]), mode=rng.choice(["nearest", "bilinear"])),
        Apply(lambda x: functional.pad(x, (1, 0, 0, 1), mode)),
        Apply(lambda x: x.flatten(2).transpose(1, 2)),
    ]


def _for_tokens(rng, shape):
    projections = (nn.Linear(shape[-1], 8) for _ in range(3))
    return [Apply(lambda x, q, k, v: (q @ k.transpose(1, 2) / 3).softmax(-1) @ v, *projections)]


@torch.no_grad()
def _random_model(rng, x):
    layers = []
    for _ in range(rng.randint(2, 6)):
        special = {4: _for_images, 3: _for_tokens}.get(x.dim()) if rng.random() < 0.5 else None
        layer = rng.choice((special or _any_rank)(rng, x.shape)).eval()
        if layer(x).numel() <= _MOST_ELEMENTS:
            layers.append(layer)
            x = layer(x)
    return Apply(lambda x, y: y, nn.Sequential(*layers)).eval()


def random_layers(rng):
    """A model and an input."""
    shape = [rng.randint(1, 2), *(rng.randint(2, 12) for _ in range(rng.choice([1, 2, 3, 3])))]
    x = torch.randn(shape).half().float()
    return _random_model(rng, x), x


def torch_case(seed, gradient, draw=random_layers):
    """A module, inputs that FP16 holds exactly, and the outputs that torch gives."""
    torch.manual_seed(seed)
    model, x = draw(random.Random(seed))
    module, exact_x = kir.from_torch(model, (x,)), x.double().requires_grad_()
    y = copy.deepcopy(model).double()(exact_x)
    inputs, expected = {"x": x}, {"output": y}
    if gradient:
        module, inputs["d_output"] = kir.grad(module), torch.randn(y.shape).half().float()
        (expected["d_x"],) = torch.autograd.grad(y, exact_x, inputs["d_output"].double())
    inputs, expected = (
        {key: t.detach().float().numpy() for key, t in each.items()} for each in (inputs, expected)
    )
    return module, inputs, expected
