"""A ResNet's input gradient in torch, through the ReLU masks and pool winners that the machine found."""

from unittest import mock

import numpy as np
import torch
from torch.nn import functional as F

import kohaku_ir as kir
from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.gating import Gate


def compile_showing_masks(module, precision):
    """A value with the signs of each ReLU's mask, and the pool's winners, become further outputs."""

    def show_activations(module, ctx):
        for number, relu in enumerate(module.walk(tensor.Relu)):
            ctx.rewriter.insert(tensor.Output(f"relu{number}", relu))

    def show_winners(module, ctx):
        (winners,) = module.walk(tensor.MaxPoolArgmax)
        ctx.rewriter.insert(tensor.Output("winners", winners))

    def show_signs(module, ctx):
        """A gate rounds its smallest results to zero, but its mask comes from the sum."""
        for output in module.walk(tensor.Output):
            if output.key.startswith("relu") and isinstance(output.value, Gate):
                ctx.rewriter.update(output, value=output.value.sign)

    pipeline = kir.default_pipeline().insert_after("hoist-max-pools", show_winners)
    pipeline = pipeline.insert_after("extend-sums", show_signs)
    return kir.compile(module, pipeline=[show_activations, *pipeline], precision=precision)


def torch_gradient(model, x, seed, result):
    count = sum(key.startswith("relu") for key in result)
    activations = (torch.from_numpy(result[f"relu{n}"]).double() for n in range(count))
    winners = torch.from_numpy(result["winners"]).long()

    def relu(value):
        given = next(activations)
        return given + (value - value.detach()) * (given > 0)

    def max_pool(value):
        taps = F.unfold(value, 3, padding=1, stride=2).reshape(*winners.shape[:2], 9, *winners.shape[2:])
        return taps.gather(2, winners[:, :, None])[:, :, 0]

    image = torch.from_numpy(x).double().requires_grad_()
    with mock.patch.object(torch.Tensor, "relu", relu), mock.patch.object(model.maxpool, "forward", max_pool):
        model.double()(image).backward(torch.from_numpy(np.asarray(seed, np.float64)))
    assert next(activations, None) is None
    return image.grad.numpy()
