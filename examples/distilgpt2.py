"""Continue a prompt with distilgpt2 on the simulated TPU, always taking the likeliest token.

    pip install -e '.[examples]'
    python examples/distilgpt2.py ["The prompt"] [--tokens 12]

The weights (350 MB) are downloaded once.
"""

import argparse
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kohaku_ir as kir

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The best way to learn a new language is to")
    parser.add_argument("--tokens", type=int, default=12, help="how many to add")
    arguments = parser.parse_args()
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL).eval(),
    )
    prompt = tokenizer(arguments.prompt).input_ids
    if not prompt or not 0 < arguments.tokens <= model.config.n_positions - len(prompt):
        parser.error(f"give a prompt and some tokens to add, at most {model.config.n_positions} in all")

    # Shapes are fixed, so one program takes the whole length. No position sees the ones after it.
    ids = np.array([prompt + [0] * arguments.tokens])
    started = time.perf_counter()
    executable = kir.compile(kir.from_torch(model, (torch.from_numpy(ids),)))
    print(f"imported and compiled in {time.perf_counter() - started:.1f} s\n")

    print(arguments.prompt, end="", flush=True)
    for position in range(len(prompt), ids.shape[1]):
        result = executable.run({"input_ids": ids})
        ids[0, position] = result["logits"][0, position - 1].argmax()
        print(tokenizer.decode(ids[0, position]), end="", flush=True)

    with torch.no_grad():
        choices = model(torch.from_numpy(ids)).logits[0, len(prompt) - 1 : -1].argmax(-1).numpy()
    same = (choices == ids[0, len(prompt) :]).sum()
    print(f"\n\n{result.report.total_cycles:,} cycles a token")
    print(f"PyTorch in FP32 takes the same token at {same} of {arguments.tokens} steps")


if __name__ == "__main__":
    main()
