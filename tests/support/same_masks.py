"""A ResNet's gradients in torch, through the ReLU masks and pool winners that the machine found."""

import contextlib
import copy
from unittest import mock

import numpy as np
import torch
from torch.nn import functional as F

import kohaku_ir as kir
from kohaku_ir.dialects import tensor
from kohaku_ir.dialects.gating import Gate
from support.lowered import error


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


@contextlib.contextmanager
def same_masks(model, result):
    """For one forward pass in float64."""
    count = sum(key.startswith("relu") for key in result)
    activations = (torch.from_numpy(result[f"relu{n}"]).double() for n in range(count))
    winners = torch.from_numpy(result["winners"]).long()

    def relu(value):
        given = next(activations)
        return given + (value - value.detach()) * (given > 0)

    def max_pool(value):
        taps = F.unfold(value, 3, padding=1, stride=2).reshape(*winners.shape[:2], 9, *winners.shape[2:])
        return taps.gather(2, winners[:, :, None])[:, :, 0]

    with mock.patch.object(torch.Tensor, "relu", relu), mock.patch.object(model.maxpool, "forward", max_pool):
        yield
    assert next(activations, None) is None


def torch_gradient(model, x, seed, result):
    image = torch.from_numpy(x).double().requires_grad_()
    with same_masks(model, result):
        model.double()(image).backward(torch.from_numpy(np.asarray(seed, np.float64)))
    return image.grad.numpy()


class Classifying(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, labels):
        return F.cross_entropy(self.model(x), labels)


def errors_of_a_step(model, inputs, precision):
    """By parameter, how far the change of one step of SGD is from torch's gradient."""
    module = kir.from_torch(Classifying(model), inputs, trainable=True)
    exe = compile_showing_masks(kir.training_step(module, optimizer=kir.optim.SGD(1.0)), precision)
    result, twin = exe.run(inputs), Classifying(copy.deepcopy(model).double())
    with same_masks(twin.model, result):
        twin(inputs["x"].double(), inputs["labels"]).backward()
    return {
        name: error(weight.detach().numpy() - exe.state[name], weight.grad.numpy())
        for name, weight in twin.named_parameters()
    }
