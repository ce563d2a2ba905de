"""Pretrained ResNet-18 from ONNX, forward and backward, in strict mode."""

import numpy as np
import pytest
from support.hub import resnets
from support.lowered import error

import kohaku_ir as kir
from kohaku_ir.targets.tpu import cases

pytestmark = pytest.mark.filterwarnings("error::kohaku_ir.KohakuWarning")


@pytest.mark.parametrize(("precision", "cycles"), [("high", 3_600_000), ("fast", 2_800_000)])
def test_logits(precision, cycles, tmp_path):
    import torch

    examples = resnets()
    executable = kir.compile(kir.load(examples.onnx_file()), precision=precision)
    for name in ("chelsea", "coffee", "rocket"):
        x = examples.photograph(name)
        with torch.no_grad():
            expected = examples.pretrained()(torch.from_numpy(x)).numpy()
        result = executable.run({"x": x})
        assert error(result["logits"], expected) < 0.06
        assert result["logits"].argmax() == expected.argmax()
    assert result.report.total_cycles <= cycles
    assert result.report.crossings == 0
    executable.export(tmp_path / "case.json", {"x": x})
    assert not cases.replay(tmp_path / "case.json").mismatches


def test_input_gradient_through_the_same_masks():
    from support.same_masks import compile_showing_masks, torch_gradient

    examples = resnets()
    module = kir.grad(kir.load(examples.onnx_file()), wrt=["x"])
    x, seed = examples.photograph(), np.eye(1000)[[285]]
    result = compile_showing_masks(module, "fast").run({"x": x, "d_logits": seed})
    assert error(result["d_x"], torch_gradient(examples.pretrained(), x, seed, result)) < 0.08
