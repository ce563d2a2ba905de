"""Training steps: a small transformer's loss against torch's, and ResNet-18's cycles and memory.

python benchmarks/training.py transformer
python benchmarks/training.py resnet18 [--precision fast]
python benchmarks/training.py same-masks
"""

import argparse
import copy
import resource
import sys
import time
from pathlib import Path

# This folder's transformers.py would hide Hugging Face's.
sys.path.remove(str(Path(__file__).resolve().parent))
sys.path += [str(Path(__file__).resolve().parents[1] / folder) for folder in ("examples", "tests")]

import numpy as np
import torch
import transformers
from resnets import PHOTOGRAPHS, photograph, pretrained
from support.same_masks import Classifying, errors_of_a_step

import kohaku_ir as kir


def transformer(precision: str) -> None:
    """A GPT-2 of two layers learns the characters of Python's `argparse`."""
    text = torch.tensor(list(Path(argparse.__file__).read_bytes())).clamp(max=127)
    sizes = {"vocab_size": 128, "n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
    undropped = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **undropped))
    batches = [text[torch.randint(len(text) - 32, (8, 1)) + torch.arange(32)] for _ in range(100)]
    start = time.process_time()
    module = kir.from_torch(model, {"input_ids": batches[0], "labels": batches[0]}, trainable=True)
    exe = kir.compile(kir.training_step(module, "loss", optimizer=kir.optim.AdamW(2e-3)), precision=precision)
    print(f"compiled in {time.process_time() - start:.0f} s")
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-3), []
    for ids in batches:
        result = exe.run({"input_ids": ids, "labels": ids})
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append((float(result["loss"]), loss.item()))
    ours, theirs = np.transpose(losses)
    print(f"loss from {theirs[0]:.3f} to {ours[-1]:.3f}, and in torch to {theirs[-1]:.3f}")
    print(f"at most {np.abs(ours / theirs - 1).max():.1%} apart in {exe.state['optimizer.step']:.0f} steps")
    print(result.report.parts, f"{time.process_time() - start:.0f} s in all")


def resnet18_and_batch() -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    model = pretrained().train().requires_grad_()
    photographs = torch.from_numpy(np.concatenate([photograph(name) for name in PHOTOGRAPHS]))
    return model, {"x": torch.cat([photographs, photographs.flip(3)]), "labels": torch.randint(1000, (8,))}


def resnet18(precision: str) -> None:
    network, inputs = resnet18_and_batch()
    model = Classifying(network)
    start = time.process_time()
    step = kir.training_step(
        kir.from_torch(model, inputs, trainable=True), optimizer=kir.optim.SGD(0.01, 0.9)
    )
    exe = kir.compile(step, precision=precision)
    compiled = time.process_time()
    result = exe.run(inputs)
    print(f"compiled in {compiled - start:.0f} s, and run in {time.process_time() - compiled:.0f} s")
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB at the most")
    print(f"{result.report.total_cycles:,} cycles:", result.report.parts)
    twin = copy.deepcopy(model)
    (loss := twin(**inputs)).backward()
    print(f"loss {float(result['output']):.3f}, in torch {loss.item():.3f}")
    cosines = []
    for name, weight in twin.named_parameters():
        change = weight.detach() - torch.from_numpy(exe.state[name])
        cosines.append(torch.cosine_similarity(change.ravel(), weight.grad.ravel(), 0).item())
    print(f"cosine of each change with torch's: median {np.median(cosines):.3f}, least {min(cosines):.3f}")


def same_masks(precision: str) -> None:
    """ResNet-18's gradients against torch's through the machine's own ReLU masks and pool winners."""
    errors = errors_of_a_step(*resnet18_and_batch(), precision)
    for name, error in errors.items():
        print(f"{name}: {error:.1%}")
    print(f"median {np.median(list(errors.values())):.1%}")


def main() -> None:
    models = {"transformer": transformer, "resnet18": resnet18, "same-masks": same_masks}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=models)
    parser.add_argument("--precision", choices=["high", "fast"], default="high")
    options = parser.parse_args()
    torch.manual_seed(0)
    models[options.model](options.precision)


if __name__ == "__main__":
    main()
