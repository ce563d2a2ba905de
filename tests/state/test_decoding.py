"""Decoding from a cache, against transformers' own forward pass over whole sequences."""

import numpy as np
import pytest
import torch
import transformers

import kohaku_ir as kir
from kohaku_ir.dialects import choreo
from kohaku_ir.targets.tpu import cases

VOCABULARY, LENGTH = 2100, 44
IDS = np.random.default_rng(0).integers(VOCABULARY, size=(2, LENGTH))
SHORTER_BY = 5


def tiny(family, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        hidden_size=64,
        initializer_range=0.1,
        bos_token_id=0,
        eos_token_id=0,
        **sizes,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def worst_error(model, lm):
    """From prompts of unequal lengths that need two chunks, to the end of the cache."""
    with torch.no_grad():
        exact = [
            model(torch.from_numpy(ids[None])).logits[0].numpy() for ids in (IDS[0], IDS[1, SHORTER_BY:])
        ]
    result, errors = lm.prefill([IDS[0, :35], IDS[1, SHORTER_BY:35]]), []
    for at in range(34, LENGTH):
        result = lm.step(IDS[:, at]) if at > 34 else result
        expected = np.stack([exact[0][at], exact[1][at - SHORTER_BY]])
        errors.append(np.linalg.norm(result["logits"] - expected) / np.linalg.norm(expected))
        assert result["tokens"].dtype == np.int64 and (result["tokens"] == result["logits"].argmax(-1)).all()
    return max(errors)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt2", {"n_layer": 2, "n_head": 2, "scale_attn_by_inverse_layer_idx": True}),
        (
            "mistral",
            {"num_hidden_layers": 1, "num_attention_heads": 10, "num_key_value_heads": 5, "head_dim": 6}
            | {"intermediate_size": 32, "sliding_window": 7},
        ),
    ],
)
def test_the_cache_changes_nothing_in_exact_arithmetic(family, sizes):
    model = tiny(family, **sizes)
    lm = kir.CausalLM(model.train(), LENGTH, batch=2, target="reference")
    assert model.training and model.config._attn_implementation == "sdpa"
    assert worst_error(model.eval(), lm) < 1e-5

    mask = np.array([[1, 1, 1, 1], [0, 0, 1, 1]])
    theirs = model.generate(
        torch.from_numpy(IDS[:, :4]), attention_mask=torch.from_numpy(mask), max_new_tokens=6
    )
    ours = lm.generate(IDS[:, :4], 6, attention_mask=mask)
    assert ours.tolist() == theirs.tolist()
    end = int(ours[0, 5])
    stopped = lm.generate(IDS[:, :4], 6, attention_mask=mask, eos_token_id=end)
    assert (stopped[0, 5:] == end).all() and (stopped[:, :6] == ours[:, :6]).all()


@pytest.fixture(scope="module")
def llama():
    model = tiny(
        "llama", num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, intermediate_size=64
    )
    return model, kir.CausalLM(model, LENGTH, batch=2)


def test_a_llama_decodes_on_the_tpu(llama, tmp_path, monkeypatch):
    """One test, so that the model is compiled once."""
    model, lm = llama
    assert worst_error(model, lm) < 0.06

    first = lm.prefill(IDS[:, :3])
    short = lm.step(IDS[:, 3])
    long = lm.prefill(IDS[:, :40])
    assert long.report.total_cycles > 2 * first.report.total_cycles
    assert sum(fusion.cycles for fusion in long.report.fusions) == long.report.total_cycles
    assert lm.step(IDS[:, 40]).report.total_cycles > short.report.total_cycles

    def interrupt(done, total):
        raise KeyboardInterrupt

    lm.prefill(IDS[:, :3])
    with pytest.raises(KeyboardInterrupt):
        lm.prefill(IDS[:, 1:], progress=interrupt)
    for mistake, message in [
        (lambda: lm.prefill(np.tile(IDS, 2)), "max_length is 44"),
        (lambda: lm.generate(IDS[:, :3], 43), "needs 45 places"),
        (lambda: lm.prefill([[1], []]), "sequence 1 has no token"),
        (lambda: lm.prefill(IDS[:1]), "each of the 2 sequences"),
        (lambda: lm.prefill([1, 2]), "list of token ids"),
        (lambda: lm.step([0, VOCABULARY]), "outside the vocabulary"),
        (lambda: lm.step([0.5, 1]), "integers"),
        (lambda: lm.step([1]), "one token for each"),
    ]:
        with pytest.raises(kir.KohakuError, match=message):
            mistake()
    lm.export(tmp_path / "step.json", IDS[:, 3])
    assert not cases.replay(cases.load_case(tmp_path / "step.json")).mismatches
    with monkeypatch.context() as patch:
        patch.setattr("kohaku_ir.runtime.images.Images.constant", None)
        assert lm.length == 3 and (lm.step(IDS[:, 3])["logits"] == short["logits"]).all()

    lm.prefill(IDS)
    with pytest.raises(kir.KohakuError, match="this step needs 45 places"):
        lm.step([0, 0])
    lm.reset()
    assert lm.length == 0

    step, prefill = (
        {
            op.address
            for op in exe.module.walk(choreo.Tensor)
            if op.role in ("constant", "state") and op.words > 100
        }
        for exe in (lm._step, lm._prefill)
    )
    own = {
        op.address for op in lm._prefill.module.walk(choreo.Tensor) if (op.key or "").startswith("prompt.")
    }
    assert prefill - own == step
    kir.certify(lm._step.module).recheck(lm._step.module)


def test_other_models_are_refused():
    with pytest.raises(kir.KohakuError, match="not a Linear"):
        kir.CausalLM(torch.nn.Linear(2, 2))
    with pytest.raises(kir.KohakuError, match="only 8 positions"):
        kir.CausalLM(tiny("gpt2", n_layer=1, n_head=2, n_positions=8), 9)
