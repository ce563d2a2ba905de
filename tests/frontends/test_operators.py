"""A seeded share of PyTorch's own operator samples. `benchmarks/operators.py` runs them all."""

import numpy as np
import pytest
import torch
from support import operators

import kohaku_ir as kir
from kohaku_ir.frontends.torch import decompositions, registry

FLOAT_OPERATORS = (
    "__rpow__ torch.ops.aten._safe_softmax.default "
    "clamp div.floor_rounding linalg.vector_norm logit xlogy maximum pow "
    "remainder std nn.functional.celu nn.functional.embedding nn.functional.hardswish nn.functional.softplus "
    "nn.functional.interpolate.linear nn.functional.normalize nn.functional.pad.reflect"
)
INTEGER_OPERATORS = "bitwise_xor cumsum floor_divide fmod mul neg sum"


@pytest.mark.parametrize(
    "names, dtype",
    [(FLOAT_OPERATORS, torch.float32), (INTEGER_OPERATORS, torch.int64), (INTEGER_OPERATORS, torch.uint8)],
    ids=["float32", "int64", "uint8"],
)
def test_delicate_operators_pass(names, dtype):
    samples = [sample for name in names.split() for sample in operators.samples_of(name, dtype, 2)]
    assert len(samples) > len(names.split())
    assert [verdict for verdict in operators.judge(samples) if verdict.kind != "passes"] == []


def test_distances_have_a_gradient_between_equal_rows():
    samples = [each for each in operators.samples_of("cdist", torch.float32) if "2.0,'use_mm" in each.summary]
    assert [verdict.kind for verdict in operators.judge(samples[:2])] == ["passes"] * 2


@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_a_grid_has_no_gradient_on_the_border(padding):
    samples = operators.samples_of("nn.functional.grid_sample", torch.float32)
    sample = next(each for each in samples if each.leaves[2:] == ["bilinear", padding, True])
    assert [verdict.kind for verdict in operators.judge([sample])] == ["passes"]


def test_a_seeded_share_passes_or_is_refused():
    names = np.random.default_rng(0).choice(list(operators.operators()), 8, replace=False)
    verdicts = [v for name in names for v in operators.judge(operators.samples_of(name, torch.float32, 1))]
    assert [verdict for verdict in verdicts if verdict.kind not in ("passes", "refused")] == []
    assert any(verdict.kind == "passes" for verdict in verdicts)


def test_the_judge_sees_a_gradient_that_is_wrong_at_one_point(monkeypatch):
    monkeypatch.setitem(registry.CONVERTERS, "aten.relu", lambda b, x: b.clamp(x, 0))
    (verdict,) = operators.judge(operators.samples_of("nn.functional.relu", torch.float32)[-1:])
    assert verdict.kind == "wrong" and "zeros values" in verdict.detail


def kinds_of(name, count):
    return {verdict.kind for verdict in operators.judge(operators.samples_of(name, torch.float32, count))}


@pytest.mark.parametrize("name", ["topk", "kthvalue", "sort", "argsort", "msort"])
def test_the_judge_sees_equal_elements_in_the_wrong_order(name, monkeypatch):
    def last_first(b, x, k, dim=-1, largest=True):
        if not x.shape:
            return topk(b, x, k, dim, largest)
        values, positions = topk(b, b.slice(x, dim, step=-1), k, dim, largest)
        return values, b.sub(x.shape[dim] - 1, positions)

    topk = kir.Builder.topk
    assert kinds_of(name, 2) == {"passes"}
    monkeypatch.setattr(kir.Builder, "topk", last_first)
    assert "wrong" in kinds_of(name, 2)


def test_the_judge_sees_a_strided_scatter_to_the_wrong_places(monkeypatch):
    places = decompositions._strided_places
    assert kinds_of("as_strided_scatter", 2) == {"passes"}
    monkeypatch.setattr(decompositions, "_strided_places", lambda *view: places(*view).flip(0))
    assert "wrong" in kinds_of("as_strided_scatter", 2)
