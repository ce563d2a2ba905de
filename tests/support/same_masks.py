"""A ResNet's input gradient in torch, through the ReLU masks and pool winners that the machine found."""

from unittest import mock

import numpy as np
import torch

import kohaku_ir as kir
from kohaku_ir.dialects import tensor


def with_activations(module):
    """The module with each ReLU's result as a further output."""

    def show_activations(module, ctx):
        for number, relu in enumerate(module.walk(tensor.Relu)):
            ctx.rewriter.insert(tensor.Output(f"relu{number}", relu))

    return kir.Pipeline([show_activations]).run(module)


def torch_gradient(model, x, seed, result):
    """Each of the model's ReLUs gives the value that it has in `result`."""
    count = sum(key.startswith("relu") for key in result)
    activations = (torch.from_numpy(result[f"relu{n}"]).double() for n in range(count))

    def relu(value):
        given = next(activations)
        return given + (value - value.detach()) * (given > 0)

    image = torch.from_numpy(x).double().requires_grad_()
    with mock.patch.object(torch.Tensor, "relu", relu):
        model.double()(image).backward(torch.from_numpy(np.asarray(seed, np.float64)))
    assert next(activations, None) is None
    return image.grad.numpy()
