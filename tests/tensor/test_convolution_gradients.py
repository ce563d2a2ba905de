"""The gradient rules of a convolution and of its two gradients, against PyTorch's autograd."""

import numpy as np
import pytest
import torch
from support.weight_gradients import random_case, torch_convolution, weight_gradient

import kohaku_ir as kir


@pytest.mark.parametrize("seed", range(12))
def test_a_weight_gradient_and_its_own_gradients(seed):
    d, x, w, geometry = random_case(seed)
    module = kir.grad(weight_gradient(d, x, w, geometry))
    result = kir.compile(module, "reference").run({"d": d, "x": x, "d_dw": w})
    d, x, w = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (d, x, w))
    (dw,) = torch.autograd.grad(torch_convolution(x, w, geometry), w, d, create_graph=True)
    expected = dw, *torch.autograd.grad(dw, (d, x), w)
    for key, array in zip(("dw", "d_d", "d_x"), expected, strict=True):
        np.testing.assert_allclose(result[key], array.detach().numpy(), rtol=1e-5, atol=1e-5)


def test_a_gradient_of_the_wrong_shape_is_refused():
    d, x, w, geometry = random_case(0)
    with pytest.raises(kir.KohakuError, match="but the gradient is"):
        weight_gradient(d[:, 1:], x, w, geometry)
