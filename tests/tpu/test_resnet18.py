"""Pretrained ResNet-18 from ONNX, forward and backward, in strict mode."""

import numpy as np
import pytest
from support.hub import resnets
from support.lowered import error

import kohaku_ir as kir
from kohaku_ir.dialects import tensor
from kohaku_ir.targets.tpu import cases


def test_logits(tmp_path):
    import torch

    examples = resnets()
    executable = kir.compile(kir.load(examples.onnx_file()))
    for name in ("chelsea", "coffee", "rocket"):
        x = examples.photograph(name)
        with torch.no_grad():
            expected = examples.pretrained()(torch.from_numpy(x)).numpy()
        result = executable.run({"x": x})
        assert error(result["logits"], expected) < 0.06
        assert result["logits"].argmax() == expected.argmax()
    assert result.report.total_cycles <= 4_000_000
    executable.export(tmp_path / "case.json", {"x": x})
    assert not cases.replay(tmp_path / "case.json").mismatches


def show_activations(module, ctx):
    for number, relu in enumerate(module.walk(tensor.Relu)):
        ctx.rewriter.insert(tensor.Output(f"relu{number}", relu))


@pytest.mark.filterwarnings("error::kohaku_ir.KohakuWarning")
def test_input_gradient_through_the_same_masks(monkeypatch):
    import torch

    examples = resnets()
    module = kir.Pipeline([show_activations]).run(kir.grad(kir.load(examples.onnx_file()), wrt=["x"]))
    x, seed = examples.photograph(), np.eye(1000)[[285]]
    result = kir.compile(module).run({"x": x, "d_logits": seed})

    # torch's backward pass, with each ReLU giving the machine's value, and so its mask and pool winners.
    activations = iter(torch.from_numpy(result[f"relu{n}"]).double() for n in range(17))

    def relu(value, inplace=False):
        given = next(activations)
        return given + (value - value.detach()) * (given > 0)

    monkeypatch.setattr(torch, "relu", relu)
    monkeypatch.setattr(torch.Tensor, "relu", relu)
    monkeypatch.setattr(torch.nn.functional, "relu", relu)
    image = torch.from_numpy(x).double().requires_grad_()
    examples.pretrained().double()(image).backward(torch.from_numpy(seed))
    assert next(activations, None) is None
    print(f"gradient error {error(result['d_x'], image.grad.numpy()):.4f}")
    assert error(result["d_x"], image.grad.numpy()) < 0.08
