"""Published transformers on the simulated TPU: accuracy, cycles, CPU time and memory.

    python benchmarks/transformers.py [distilgpt2] [minilm] [vit] [--without PASS]

Each model gets a process of its own, whose peak memory includes torch and torch's copy of the weights.
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import kohaku_ir as kir

HERE = Path(__file__).resolve().parent
# This file has the name of the library that it imports.
sys.path[:] = [path for path in sys.path if Path(path).resolve() != HERE]
sys.path += [str(HERE.parent / "examples"), str(HERE.parent / "tests")]


def measured(module: kir.Module, batches: list[dict], pipeline: str) -> list[np.ndarray]:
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


def distilgpt2(pipeline: str) -> None:
    from support.transformer_checks import TEXT, language_scores
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :128]
    (logits,) = measured(kir.from_torch(model, (ids,)), [{"input_ids": ids}], pipeline)
    kl, ratio, agreement = language_scores(logits[0], model(ids).logits[0].detach().numpy(), ids[0].numpy())
    print(
        f"  {ids.shape[1]} tokens: KL {kl:.4f}, perplexity {ratio - 1:+.1%}, top-1 agreement {agreement:.1%}"
    )


def minilm(pipeline: str) -> None:
    from minilm import SENTENCES, embeddings, onnx_file, tokenize
    from support.onnx_models import run_onnxruntime

    inputs = tokenize(SENTENCES)
    shape = inputs["input_ids"].shape
    (states,) = measured(kir.load(onnx_file(), {"input_ids": shape}), [inputs], pipeline)
    found, exact = (
        embeddings(each, inputs["attention_mask"]) for each in (states, *run_onnxruntime(onnx_file(), inputs))
    )
    print(f"  {shape[0]} sentences padded to {shape[1]}: least cosine {(found * exact).sum(1).min():.4f}")


def vit(pipeline: str) -> None:
    import resnets
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    names = ("chelsea", "coffee", "rocket")
    # This model takes pixels between -1 and 1.
    photos = [
        resnets.photograph(name).transpose(0, 2, 3, 1) * resnets.DEVIATION + resnets.MEAN for name in names
    ]
    images = [torch.tensor(2 * photo - 1, dtype=torch.float32).permute(0, 3, 1, 2) for photo in photos]
    outputs = measured(kir.from_torch(model, (images[0],)), [{"pixel_values": x} for x in images], pipeline)
    for name, image, logits in zip(names, images, outputs, strict=True):
        exact = model(image).logits.detach().numpy()
        found, expected = (model.config.id2label[int(each.argmax())] for each in (logits, exact))
        error = np.linalg.norm(logits - exact) / np.linalg.norm(exact)
        print(f"  {name}: {found!r}, in FP32 {expected!r}; logits differ by {error:.1%}")


def main() -> None:
    models = {model.__name__: model for model in (distilgpt2, minilm, vit)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(models))
    parser.add_argument("--without", action="append", default=[], metavar="PASS")
    options = parser.parse_args()
    if not set(options.models) <= set(models):
        parser.error(f"the models are {', '.join(models)}")
    for name in options.models:
        print(name, flush=True)
        with ProcessPoolExecutor(1) as process:
            process.submit(models[name], str(kir.default_pipeline("tpu").without(*options.without))).result()


if __name__ == "__main__":
    main()
