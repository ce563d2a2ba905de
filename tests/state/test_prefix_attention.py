"""Attention over the filled part of a cache, and the guards that skip the rest."""

import attrs
import numpy as np
import pytest
import torch

import kohaku_ir as kir
from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.resources import Guard
from kohaku_ir.dialects.prefix_attention import PrefixAttention
from kohaku_ir.safety.certificate import CertificateError, program_digest

SHAPES = {"q": (1, 7, 3, 40), "k": (1, 7, 96, 40), "v": (1, 7, 96, 8)}


@pytest.fixture(scope="module")
def lowered():
    b = kir.Builder()
    floats = [b.input(name, shape) for name, shape in SHAPES.items()]
    op = PrefixAttention(*floats, b.input("visible", (1, 1, 3, 96), bool), b.input("length", (), "int64"))
    return kir.default_pipeline().run(b.finish({"y": b.emit(op)}))


@pytest.mark.parametrize("target", ["interp", "tpu"])
def test_it_matches_torch_and_reads_only_what_is_filled(lowered, target):
    exe, rng = kir.compile(kir.parse(str(lowered)), target, pipeline=[]), np.random.default_rng(0)
    inputs = {name: rng.standard_normal(shape).astype(np.float32) for name, shape in SHAPES.items()}
    inputs["q"] /= 6
    reports = []
    for length in (1, 32, 33, 96):
        visible = (np.arange(96) < length) & (rng.random((1, 1, 3, 96)) < 0.7) | (np.arange(96) == 0)
        result = exe.run(inputs | {"visible": visible, "length": length})
        tensors = map(torch.from_numpy, (*inputs.values(), visible))
        expected = torch.nn.functional.scaled_dot_product_attention(*tensors, scale=1).numpy()
        error = result["y"][..., :8] / result["y"][..., 8:] - expected
        assert np.linalg.norm(error) < 0.04 * np.linalg.norm(expected)
        reports.append(result.report)
    if target == "tpu":
        cycles = [report.total_cycles for report in reports]
        assert cycles[0] == cycles[1] < cycles[2] < cycles[3] == exe.estimate().total_cycles
        assert not any(report.crossings for report in reports)
    with pytest.raises(kir.KohakuError, match="97 is outside"):
        exe.run(inputs | {"visible": visible, "length": 97})


@pytest.mark.parametrize("stage", [0, 3])
def test_a_case_that_leaves_data_unwritten_is_refused(lowered, stage):
    module, certificate = lowered.copy(), kir.certify(lowered)
    certificate.recheck(module)
    guard = [op for op in module.walk(Guard) if op.case == 1][stage]
    kir.Rewriter(module).update(guard, case=2)
    assert len(list(module.walk(choreo.Call))) == 12
    with pytest.raises(kir.VerifyError, match=r"undefined-read|aliased-memory"):
        kir.verify(module)
    with pytest.raises(CertificateError, match=r"no data|not all written"):
        attrs.evolve(certificate, program=program_digest(module)).recheck(module)
