"""Rank sentences by their likeness to a query, with the published MiniLM ONNX file on the simulated TPU.

    pip install -e '.[examples]'
    python examples/minilm.py ["A query" "A sentence" "Another sentence" ...]

The model (90 MB) is downloaded once.
"""

import argparse
from collections.abc import Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import kohaku_ir as kir

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = (
    "How do I make my program run faster?",
    "The soup needs more salt.",
    "Profile the code first, and then optimise the loops that take the most time.",
    "She ran the marathon in under three hours.",
    "Compilers can speed up software.",
    "It rained all week.",
)


def onnx_file() -> str:
    return hf_hub_download(MODEL, "onnx/model.onnx")


def tokenize(sentences: Sequence[str]) -> dict[str, np.ndarray]:
    """The model's inputs, padded to the longest sentence."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(list(sentences))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}


def embeddings(states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The mean over each sentence's own tokens, at unit length."""
    sums = (states * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="the query, then those to rank")
    sentences = parser.parse_args().sentences
    if len(sentences) < 2:
        parser.error("give a query and at least one sentence")

    inputs = tokenize(sentences)
    module = kir.load(onnx_file(), shapes={"input_ids": inputs["input_ids"].shape})
    results = [kir.compile(module, target).run(inputs) for target in ("tpu", "reference")]
    found, exact = (embeddings(result["last_hidden_state"], inputs["attention_mask"]) for result in results)

    print(f"{sentences[0]}\n\n   TPU  reference")
    for at in 1 + np.argsort(-found[1:] @ found[0]):
        print(f"{found[at] @ found[0]:6.3f} {exact[at] @ exact[0]:10.3f}  {sentences[at]}")
    print(f"\n{results[0].report.total_cycles:,} cycles")
    print(f"the least cosine between an embedding and the reference's is {(found * exact).sum(1).min():.4f}")


if __name__ == "__main__":
    main()
