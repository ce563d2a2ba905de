"""Gradients at zeros, ties and bounds, and where a model steers autograd."""

import functools

import numpy as np
import pytest
import torch
from onnx.helper import make_node
from support.onnx_models import load_model, make_model
from support.torch_cases import EXACT, TARGETS, Cases, Functions
from torch.nn import functional as F

import kohaku_ir as kir

IDS = torch.tensor([0, 1, 1, 2])
KINKS = [-3.0, -1, 0, 0.5, 1, 3, 6, 20]
ROWS = [[0.0, 0], [3, 4], [2, 2]]


def scaled_without_grad(x):
    with torch.no_grad():
        scale = x.abs().max().clamp_(min=1)
        with torch.enable_grad():
            square = x * x
    return x / scale + square


@torch.inference_mode()
def peak(x):
    return x.max()


def detached_in_place(x):
    y = x * 2
    y.detach_()
    return y + x


CONVENTIONS = {
    "detach": (lambda x: x * x.detach(), [1.0, 2, 3]),
    "straight_through": (lambda x: x + (x.sign() - x).detach(), [1.0, -2, 3]),
    "detach_": (detached_in_place, [1.0, 2]),
    "no_grad": (scaled_without_grad, [1.0, -4, 2]),
    "inference_mode": (lambda x: x + peak(x), [1.0, 4, 2]),
    "padding_idx": (lambda x: F.embedding(IDS, x, padding_idx=1), ROWS),
    "by_frequency": (lambda x: F.embedding(IDS, x, scale_grad_by_freq=True), ROWS),
    **{f.__name__: (f, KINKS) for f in (F.elu, F.selu, F.relu6, F.hardswish, F.hardsigmoid, F.softplus)},
    "celu": (lambda x: F.celu(x, 2), KINKS),
    "logsigmoid": (F.logsigmoid, KINKS),
    "clamp": (lambda x: x.clamp(0, 1), KINKS),
    "maximum": (lambda x: torch.maximum(x, torch.tensor(0.0)), KINKS),
    "power": (lambda x: x**1.5, [0.0, 1, 4]),
    "exponent": (lambda x: torch.tensor([0.0, 0, 2]) ** x, [0.0, 2, 3]),
    "norm": (lambda x: x.norm(dim=1), ROWS),
    "norm_3": (lambda x: x.norm(3, 1), ROWS),
    "std": (lambda x: x.std(1), ROWS),
    "max": (lambda x: x.max(0)[0], [5.0, 5, 1]),
    "min": (lambda x: x.min(1)[0], ROWS),
    "long_max": (lambda x: x.max(0)[0], [0.0] * 3 + [1.0] * 2500),
    "amax": (lambda x: x.amax(0), [5.0, 5, 1]),
}


@functools.cache
def conventions():
    return Cases(CONVENTIONS, grad=True)


@pytest.mark.parametrize("target", TARGETS)
def test_gradients_are_autograds(target):
    # Gradients of tables are matrix products, which the machine quantises.
    conventions().check(target, *((1e-6, 1e-7) if target in EXACT else (0.02, 1e-4)))


def test_singular_points_are_autograds():
    cases = Cases(
        {
            "rpow": (lambda x: torch.tensor([-2.0, 0, 0]) ** x, [2.0, -1, 0]),
            "safe_softmax": (lambda x: torch._safe_softmax(x, 1)[:, 0], [[-np.inf, -np.inf], [0, 1]]),
            "inverse_square": (lambda x: x**-2, [0.0, -2]),
            "root_of_maximum": (lambda x: torch.maximum(x, torch.zeros(2)).sqrt(), [-1.0, 4]),
            "floor": (lambda x: x.floor() + x, [1e30, 0.5]),
            "remainder": (lambda x: torch.tensor(7.5) % x + torch.fmod(torch.tensor(-7.5), x), [2.0, -0.1]),
        },
        grad=True,
    )
    for target in EXACT:
        cases.check(target, 1e-6)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, d):
        return -d


class Spike(Reverse):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).float()


spike = Spike.apply


def test_a_custom_function_runs_but_is_not_differentiated():
    functions = {"a": lambda x: Reverse.apply(x) * 2, "b": lambda x: spike(x) * 2, "c": lambda x: x * 2}
    cases = Cases({name: (function, [-1.0, 2]) for name, function in functions.items()})
    for target in TARGETS:
        cases.check(target)
    for name, output in (("Reverse", "a"), ("Spike", "b")):
        with pytest.raises(kir.KohakuError, match=f"{name} is a torch.autograd.Function"):
            kir.grad(kir.parse(str(cases.module)), of=[output])
    assert "d_x_c" in kir.grad(cases.module, of=["c"]).outputs


def test_a_custom_function_may_follow_a_parameter():
    class Spiking(torch.nn.Linear):
        def forward(self, x):
            return spike(super().forward(x))

    model, x = Spiking(3, 8), torch.tensor([[1.0, -4, 2]])
    result = kir.compile(kir.from_torch(model, (x,)), "reference").run({"x": x})
    assert result["output"].tolist() == model(x).tolist()


def test_an_exported_program_keeps_its_meaning_and_is_left_unchanged():
    class Reversed(torch.nn.Module):
        def forward(self, x):
            return Reverse.apply(x)

    x = torch.tensor([1.0, -4, 2])
    with pytest.raises(kir.KohakuError, match=r"Reverse is a torch\.autograd\.Function"):
        kir.grad(kir.from_torch(torch.export.export(Reversed(), (x,))))
    program = torch.export.export(Functions({"y": scaled_without_grad}), ({"y": x},))
    before = str(program)
    result = kir.compile(kir.grad(kir.from_torch(program)), "reference").run({"x_y": x, "d_y": [1, 1, 1]})
    assert result["d_x_y"].tolist() == [2.25, -7.75, 4.25]
    assert str(program) == before


def test_a_change_that_autograd_does_not_see_is_refused():
    def clipped(x):
        y = x * 2
        with torch.no_grad():
            y.clamp_(0, 1)
        return y

    with torch.no_grad():
        cases = Cases({"y": (clipped, [-1.0, 0.25, 2])})
    cases.check("reference")
    with pytest.raises(kir.KohakuError, match="changed in place under no_grad"):
        kir.grad(cases.module)


@pytest.mark.parametrize("target", TARGETS)
def test_onnx_ops_have_the_gradients_of_torchs(target, tmp_path):
    twins = {
        "Elu": F.elu,
        "Selu": F.selu,
        "Celu": F.celu,
        "Softplus": F.softplus,
        "HardSwish": F.hardswish,
        "Sign": torch.sign,
        "ReduceL2": lambda x: x.norm(dim=1, keepdim=True),
    }
    x = torch.tensor([[0.0, 0], [-3, 3], [20, 1]], requires_grad=True)
    nodes = [make_node(op, [f"x{op}"], [op], **({"axes": [1]} if op == "ReduceL2" else {})) for op in twins]
    module = kir.grad(load_model(make_model(nodes, {f"x{op}": x.shape for op in twins}, twins), tmp_path))
    seeds = {f"d_{op}": np.ones(module.outputs[op].shape) for op in twins}
    result = kir.compile(module, target).run({f"x{op}": x for op in twins} | seeds)
    for op, twin in twins.items():
        (expected,) = torch.autograd.grad(twin(x).sum(), x)
        np.testing.assert_allclose(
            result[f"d_x{op}"], expected, 1e-6 if target in EXACT else 2e-3, err_msg=op
        )


def test_marks_cost_nothing_on_the_machine():
    def cycles(mark):
        b = kir.Builder()
        y = b.relu(mark(b, b.matmul(b.input("x", (32, 32)), np.eye(32))))
        return kir.compile(b.finish({"y": y})).estimate().total_cycles

    assert cycles(kir.Builder.detach) == cycles(lambda b, x: x)
