"""Published transformers on the simulated TPU, and the examples that run them."""

import json
from pathlib import Path

import numpy as np
import transformers
from support.hub import hub_file
from support.onnx_models import run_onnxruntime
from support.shell import kohaku_ir, python
from support.transformer_checks import TEXT, language_scores

import kohaku_ir as kir
from kohaku_ir import demo

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_distilgpt2_on_128_tokens():
    name = "distilbert/distilgpt2"
    hub_file(name, "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :128]
    executable = kir.compile(kir.from_torch(model, (ids,)))
    assert [loop.count for loop in executable.module.walk("choreo.repeat")] == [6]
    result = executable.run({"input_ids": ids})
    exact = model(ids).logits[0].detach().numpy()
    kl, perplexity, agreement = language_scores(result["logits"][0], exact, ids[0].numpy())
    assert (ids.shape, result.report.saturated) == ((1, 128), 0)
    assert result.report.total_cycles <= 15_000_000
    assert kl <= 0.01 and abs(perplexity - 1) <= 0.03 and agreement >= 0.9


def test_minilm_with_padded_sentences():
    path = hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    import minilm

    inputs = minilm.tokenize(minilm.SENTENCES)
    result = kir.compile(kir.load(path, {"input_ids": inputs["input_ids"].shape})).run(inputs)
    found, exact = (
        minilm.embeddings(states, inputs["attention_mask"])
        for states in (result["last_hidden_state"], *run_onnxruntime(path, inputs))
    )
    assert not inputs["attention_mask"].all() and not result.report.saturated
    assert (found * exact).sum(1).min() >= 0.995


def test_the_generator_example_draws_what_pytorch_draws(tmp_path):
    code, out, err = python(EXAMPLES / "generator.py", "--output", tmp_path)
    assert code == 0, err
    assert float(out.split("PyTorch's by ")[1].split("%")[0]) < 3
    assert (tmp_path / "generator.png").stat().st_size > 1000


def test_run_compares_each_layer_with_the_reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", demo.digits()[0][0])
    code, out, err = kohaku_ir(f"run {demo.MODEL} -i x.npy --compare --json")
    assert code == 0, err
    layers = json.loads(out)["errors"]
    assert layers[0]["name"].startswith("stem") and layers[-1]["name"] == "head"
    assert 0.005 < layers[-1]["error"] < 0.04
    assert all(layer["own_error"] < 0.04 and not layer["saturated"] for layer in layers)
