"""Continue a prompt on the simulated TPU, always taking the likeliest token.

    pip install -e '.[examples]'
    python examples/generate_text.py ["The prompt"] [--tokens 20] [--model smollm2]

The weights are downloaded once: 350 MB for distilgpt2, and 270 MB for SmolLM2-135M.
"""

import argparse

import torch
from rich.console import Console
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

import kohaku_ir as kir

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The best way to learn a new language is to")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add")
    parser.add_argument("--model", choices=MODELS, default="distilgpt2")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODELS[arguments.model])
    model = AutoModelForCausalLM.from_pretrained(MODELS[arguments.model], dtype=torch.float32).eval()
    prompt, most = tokenizer(arguments.prompt).input_ids, model.config.max_position_embeddings
    if not prompt or not 0 < arguments.tokens <= most - len(prompt):
        parser.error(f"give a prompt and some tokens to add, at most {most} in all")

    with Console().status("compiling"):
        lm = kir.CausalLM(model, max_length=len(prompt) + arguments.tokens)
    ids = list(prompt)
    for _ in track(range(arguments.tokens), "generating"):
        result = lm.step(ids[-1:]) if lm.length else lm.prefill([prompt])
        ids.append(int(result["tokens"][0]))

    with torch.no_grad():
        choices = model(torch.tensor([ids])).logits[0, len(prompt) - 1 : -1].argmax(-1)
    same = int((choices == torch.tensor(ids[len(prompt) :])).sum())
    print(f"\n{tokenizer.decode(ids)}\n\n{result.report.total_cycles:,} cycles for the last token")
    print(f"PyTorch in FP32 takes the same token at {same} of {arguments.tokens} steps")


if __name__ == "__main__":
    main()
