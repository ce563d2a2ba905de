"""Small functions of one tensor each, imported as one model and compared with eager torch."""

import warnings

import numpy as np
import torch

import kohaku_ir as kir
from support.arrays import assert_strictly_close

EXACT = ("reference", "cpu")
TARGETS = (*EXACT, "interp", "tpu")


class Functions(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x):
        return {name: function(x[name]) for name, function in self.functions.items()}


class Cases:
    """`{name: (function, input)}`. The export is shared, because it has a large fixed cost."""

    def __init__(self, cases, grad=False):
        given = {name: torch.as_tensor(x) for name, (_, x) in cases.items()}
        model = Functions({name: function for name, (function, _) in cases.items()})
        self.module = kir.from_torch(model, (given,))
        self.inputs = {f"x_{name}": x for name, x in given.items()}
        leaves = {name: x.clone().requires_grad_(grad and x.is_floating_point()) for name, x in given.items()}
        with warnings.catch_warnings(action="ignore"):
            expected = model({name: x.clone() for name, x in leaves.items()})
        if grad:
            self.module = kir.grad(self.module)
            self.inputs |= {f"d_{name}": torch.ones_like(y) for name, y in expected.items()}
            sum(y.sum() for y in expected.values()).backward()
            expected |= {f"d_x_{name}": x.grad for name, x in leaves.items() if x.grad is not None}
        self.expected = {name: y.detach().numpy() for name, y in expected.items()}

    def check(self, target, rtol=0.0, atol=0.0):
        result = kir.compile(self.module, target).run(self.inputs)
        for name, expected in self.expected.items():
            if expected.dtype.kind == "f":
                assert_strictly_close(result[name], expected, rtol, atol, err_msg=name)
            else:
                held = expected.dtype if expected.itemsize > 2 or expected.dtype == bool else np.int32
                np.testing.assert_array_equal(result[name], expected.astype(held), name, strict=True)
        return result
