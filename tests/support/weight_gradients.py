"""A convolution's weight gradient on seeded geometries, and what PyTorch's autograd gives for it."""

import numpy as np
import torch
from torch.nn import functional

import kohaku_ir as kir
from kohaku_ir.dialects.tensor.contraction import Conv2dWeightGrad
from support.scatter import random_geometry


def random_case(seed, channels=4, extent=10, batch=None):
    """The arrays d, x and w, and the geometry."""
    d, w, geometry = random_geometry(seed, channels, extent)
    rng, batch = np.random.default_rng(seed), batch or len(d)
    d, x = (rng.standard_normal((batch, *shape[1:]), np.float32) for shape in (d.shape, geometry.input_shape))
    return d, x, w, geometry._replace(input_shape=x.shape)


def weight_gradient(d, x, w, geometry, computed=()):
    """A module with the inputs "d" and "x". The machine computes those that are `computed`, as they are."""
    b = kir.Builder()
    operands = [b.input(name, array.shape) for name, array in (("d", d), ("x", x))]
    operands = [b.maximum(value, -100.0) if value.key in computed else value for value in operands]
    return b.finish({"dw": b.emit(Conv2dWeightGrad(*operands, w.shape, *geometry[1:]))})


def torch_convolution(x, w, geometry):
    top, left, bottom, right = geometry.padding
    padded = functional.pad(x, (left, right, top, bottom))
    return functional.conv2d(padded, w, None, geometry.stride, 0, geometry.dilation, geometry.groups)


def torch_weight_gradient(d, x, w, geometry):
    d, x, w = (torch.tensor(np.ascontiguousarray(array), dtype=torch.float64) for array in (d, x, w))
    (dw,) = torch.autograd.grad(torch_convolution(x, w.requires_grad_(), geometry), w, d)
    return dw.numpy()
