"""A language model's decoding: accuracy against torch, cycles of a step, and what the simulator takes.

python benchmarks/decoding.py [--model smollm2] [--batch 16]
"""

import argparse
import sys
import time
from pathlib import Path

# This folder's transformers.py would hide Hugging Face's.
sys.path.remove(str(Path(__file__).resolve().parent))
sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

import numpy as np
import torch
import transformers
from generate_text import MODELS

import kohaku_ir as kir
from kohaku_ir.dialects import choreo

TEXT = (
    "The old lighthouse keeper climbed the stairs every evening, counting each step as he went, and when he "
    "reached the top he would look out over the sea and think about the ships that had passed by in the many "
    "years since he first came to the island as a young man."
)
PROMPT = 10


def megabytes_of_constants(*executables: kir.Executable) -> float:
    tensors = (op for each in executables for op in each.module.walk(choreo.Tensor) if op.role == "constant")
    return sum({op.address: op.words for op in tensors}.values()) * 32e-6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="distilgpt2")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODELS[options.model], dtype=torch.float32
    ).eval()
    ids = transformers.AutoTokenizer.from_pretrained(MODELS[options.model])(
        TEXT, return_tensors="pt"
    ).input_ids
    with torch.no_grad():
        exact = model(ids).logits[0].log_softmax(-1)
    ids = ids.repeat(options.batch, 1)

    start = time.process_time()
    lm = kir.CausalLM(model, max_length=256, batch=options.batch)
    print(f"compiled in {time.process_time() - start:.0f} s")
    alone, both = megabytes_of_constants(lm._step), megabytes_of_constants(lm._step, lm._prefill)
    print(f"constants: {alone:.1f} MB for a step, {both:.1f} MB with the prompt's program")
    print(f"prompt of {PROMPT} tokens: {lm.prefill(ids[:, :PROMPT]).report.total_cycles:,} cycles")

    divergences, cycles, seconds = [], [], []
    for at in range(PROMPT, PROMPT + options.steps):
        start = time.process_time()
        result = lm.step(ids[:, at])
        seconds.append(time.process_time() - start)
        cycles.append(result.report.total_cycles)
        assert (result["tokens"] == result["logits"].argmax(-1)).all()
        ours = torch.from_numpy(result["logits"][0]).log_softmax(-1)
        divergences.append(float((exact[at].exp() * (exact[at] - ours)).sum()))
    print(f"KL {np.mean(divergences):.4f} over {options.steps} steps of {np.median(seconds):.2f} s")
    full = lm._step.estimate().total_cycles
    for name, count in (("first", cycles[0]), ("last", cycles[-1]), ("with a full cache", full)):
        print(f"step, {name}: {count:,} cycles, {count // options.batch:,} a token")
    by_kind: dict[str, int] = {}
    for fusion in result.report.fusions:
        by_kind[fusion.kind] = by_kind.get(fusion.kind, 0) + fusion.cycles
    print("the last by kind:", by_kind)


if __name__ == "__main__":
    main()
