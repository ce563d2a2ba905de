"""Checks that more of a resource is never over 3% slower, on a convolutional network and a transformer.

    python benchmarks/hardware.py [MODEL ...] [--keys KEY ...] [--workers N]

Each key goes through its values with the others as on "6+4". A point is compared with the fastest of those
that have less. The exit code is 1 if one is too slow. The weights are random, since only cycles count.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import nn

import kohaku_ir as kir

# transformers.py in this folder would hide the library of that name.
sys.path.remove(str(Path(__file__).resolve().parent))

TOLERANCE = 0.03
STEPS = {
    "rows": [2, 3, 6],
    "clusters": [3, 6, 12],
    "cores": [2, 4, 8],
    "core_ports": [1, 2, 3],
    "core_burst_words": [1, 2, 8],
    "reads_in_flight": [1, 2, 4],
    "writes_in_flight": [1, 2, 4],
    "dram_latency": [32, 2, 1],
    "bank_entries": [128, 256],
    "l1_banks": [1, 2],
    "acc_subtiles": [1024, 4096, 8192],
    "core_l1_words": [256, 512],
    "core_program_words": [256, 512],
    "staging_slots": [64, 128, 256],
    "mover": [False, True],
}
"""From the least hardware to the most."""


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first, self.second = (
            nn.Conv2d(inputs, outputs, 3, stride, 1),
            nn.Conv2d(outputs, outputs, 3, 1, 1),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def resnet():
    """ResNet-18's stem, two of its blocks and a head, on an image of 112 x 112."""
    stem = nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    model = nn.Sequential(*stem, Block(64, 64, 1), Block(64, 128, 2), *head)
    return kir.from_torch(model.eval(), (torch.zeros(1, 3, 112, 112),))


def llama():
    """Two layers of width 512, on 128 tokens."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 1000, "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2))
    return kir.from_torch(model.eval(), (torch.randint(1000, (1, 128)),))


def check(module, keys, workers):
    """Prints a row for each key, and gives the worst slowdown."""
    usual, *changed = kir.sweep(module, vary={key: STEPS[key] for key in keys}, rank=True, workers=workers)
    points = {next(iter(point.changes.items())): point for point in changed}
    print(f'{usual.total_cycles:,} cycles on "6+4"\n\n| key | value: speedup | worst step |\n|---|---|---:|')
    worst = -1.0
    for key in keys:
        steps = {value: points.get((key, value), usual) for value in STEPS[key]}
        cycles = [point.total_cycles or float("inf") for point in steps.values()]
        slowdown = max(each / min(cycles[:at]) - 1 for at, each in enumerate(cycles) if at)
        cells = (f"{value}: {point.error or f'{point.speedup:.2f}'}" for value, point in steps.items())
        print(f"| `{key}` | {', '.join(cells)} | {slowdown:+.1%} |")
        worst = max(worst, slowdown)
    return worst


def main():
    models = {model.__name__: model for model in (resnet, llama)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=[*models], metavar="MODEL", help=", ".join(models))
    parser.add_argument("--keys", nargs="+", choices=STEPS, default=[*STEPS], metavar="KEY")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    if not set(options.models) <= set(models):
        parser.error(f"the models are {', '.join(models)}")
    slowdowns = []
    for name in options.models:
        torch.manual_seed(0)
        print(f"\n{name}: ", end="", flush=True)
        slowdowns.append(check(models[name](), options.keys, options.workers))
    sys.exit(max(slowdowns) > TOLERANCE)


if __name__ == "__main__":
    main()
