"""Published transformers on the simulated TPU: accuracy, cycles, CPU time and memory.

    python benchmarks/transformers.py [NAME ...] [--without PASS] [--rescale]

Each model gets a process of its own, whose peak memory includes torch and torch's copy of the weights.
With `--rescale`, channels are rescaled from a sample that is not among the inputs that are measured.
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import kohaku_ir as kir
from kohaku_ir.passes import rescale_channels

HERE = Path(__file__).resolve().parent
# This file has the name of the library that it imports.
sys.path[:] = [path for path in sys.path if Path(path).resolve() != HERE]
sys.path += [str(HERE.parent / "examples"), str(HERE.parent / "tests")]


PHOTOGRAPHS = "chelsea", "coffee", "rocket"
SAMPLE_TEXT = 2 * (
    "The ferry left at six, before the shops had opened. Rain was expected by noon, so most of the "
    "passengers stayed below and read. A child asked why the gulls followed the boat; her father, who sold "
    "insurance, did not know. At 7:45 the engine stopped for ten minutes, and nobody ever said why. When "
    "they reached the island, the only taxi had already gone. "
)


def measured(
    module: kir.Module, batches: list[dict], options, sample: dict | None = None
) -> list[np.ndarray]:
    pipeline = kir.default_pipeline("tpu").without(*options.without)
    if options.rescale and sample:
        pipeline = pipeline.insert_after("center-lm-head", rescale_channels([sample]))
    start = time.process_time()
    executable = kir.compile(module, pipeline=pipeline)
    print(f"  compiled in {time.process_time() - start:.1f} s")
    outputs = []
    for inputs in batches:
        start = time.process_time()
        result = executable.run(inputs)
        outputs.append(next(iter(result.values())))
        print(f"  ran in {time.process_time() - start:.1f} s", flush=True)
    trips = [op.count for op in executable.module.walk("choreo.repeat")]
    print(f"  {result.report.total_cycles:,} cycles, {result.report.saturated} saturated, loop trips {trips}")
    print(f"  peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")
    return outputs


def distilgpt2(options) -> None:
    language_model("distilbert/distilgpt2", options)


def smollm2(options) -> None:
    language_model("HuggingFaceTB/SmolLM2-135M-Instruct", options)


def language_model(name: str, options) -> None:
    import torch
    from support.transformer_checks import TEXT, language_scores
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids, sample = (tokenizer(text, return_tensors="pt").input_ids[:, :128] for text in (TEXT, SAMPLE_TEXT))
    (logits,) = measured(kir.from_torch(model, (ids,)), [{"input_ids": ids}], options, {"input_ids": sample})
    exact = model(ids).logits.detach().numpy()
    print(f"  logits {distance(logits, exact)}")
    kl, ratio, agreement = language_scores(logits[0], exact[0], ids[0].numpy())
    print(
        f"  {ids.shape[1]} tokens: KL {kl:.4f}, perplexity {ratio - 1:+.1%}, top-1 agreement {agreement:.1%}"
    )


def minilm(options) -> None:
    from minilm import SENTENCES, embeddings, onnx_file, tokenize
    from support.onnx_models import run_onnxruntime

    inputs = tokenize(SENTENCES)
    shape = inputs["input_ids"].shape
    (states,) = measured(kir.load(onnx_file(), {"input_ids": shape}), [inputs], options)
    found, exact = (
        embeddings(each, inputs["attention_mask"]) for each in (states, *run_onnxruntime(onnx_file(), inputs))
    )
    print(f"  {shape[0]} sentences padded to {shape[1]}: least cosine {(found * exact).sum(1).min():.4f}")


def llama(options) -> None:
    """Two layers, with random weights."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 1000, "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2)).eval()
    ids = torch.randint(1000, (1, 128))
    (logits,) = measured(kir.from_torch(model, (ids,)), [{"input_ids": ids}], options)
    print(f"  logits {distance(logits, model(ids).logits.detach().numpy())}")


def whisper(options) -> None:
    """The encoder, on a rising tone."""
    from transformers import AutoFeatureExtractor, WhisperModel

    name, seconds = "openai/whisper-tiny", np.arange(30 * 16000) / 16000
    model = WhisperModel.from_pretrained(name).encoder.eval()
    extract = AutoFeatureExtractor.from_pretrained(name)
    x = extract(np.sin(400 * seconds**2), sampling_rate=16000, return_tensors="pt").input_features
    (states,) = measured(kir.from_torch(model, (x,)), [{"input_features": x}], options)
    print(f"  states {distance(states, model(x)[0].detach().numpy())}")


def vit(options) -> None:
    import resnets
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    # This model takes pixels between -1 and 1.
    photos = [
        resnets.photograph(name).transpose(0, 2, 3, 1) * resnets.DEVIATION + resnets.MEAN
        for name in PHOTOGRAPHS
    ]
    images = [torch.tensor(2 * photo - 1, dtype=torch.float32).permute(0, 3, 1, 2) for photo in photos]
    outputs = measured(kir.from_torch(model, (images[0],)), [{"pixel_values": x} for x in images], options)
    for name, image, logits in zip(PHOTOGRAPHS, images, outputs, strict=True):
        exact = model(image).logits.detach().numpy()
        found, expected = (model.config.id2label[int(each.argmax())] for each in (logits, exact))
        print(f"  {name}: {found!r}, in FP32 {expected!r}; logits {distance(logits, exact)}")


def dinov2(options) -> None:
    import resnets
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    sample, *images = (torch.from_numpy(resnets.photograph(name)) for name in ("astronaut", *PHOTOGRAPHS))
    batches = [{"pixel_values": x} for x in images]
    outputs = measured(kir.from_torch(model, (sample,)), batches, options, {"pixel_values": sample})
    for name, image, states in zip(PHOTOGRAPHS, images, outputs, strict=True):
        print(f"  {name}: states {distance(states, model(image)[0].detach().numpy())}")


def distance(found: np.ndarray, exact: np.ndarray) -> str:
    found, exact = (each.astype(np.float64).ravel() for each in (found, exact))
    size = np.linalg.norm(exact)
    cosine = found @ exact / np.linalg.norm(found) / size
    return f"differ by {np.linalg.norm(found - exact) / size:.1%}, cosine {cosine:.4f}"


def main() -> None:
    models = {model.__name__: model for model in (distilgpt2, minilm, vit, whisper, llama, smollm2, dinov2)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(models))
    parser.add_argument("--without", action="append", default=[], metavar="PASS")
    parser.add_argument("--rescale", action="store_true")
    options = parser.parse_args()
    if not set(options.models) <= set(models):
        parser.error(f"the models are {', '.join(models)}")
    for name in options.models:
        print(name, flush=True)
        with ProcessPoolExecutor(1) as process:
            process.submit(models[name], options).result()


if __name__ == "__main__":
    main()
