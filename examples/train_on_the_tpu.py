"""Train the digits network on the simulated TPU from random weights, and plot its loss beside PyTorch's.

    pip install -e '.[examples]'
    python examples/train_on_the_tpu.py [--epochs 4] [--plot loss.png]

Both start from the same weights and see the same batches.
"""

import argparse
import copy
import math
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from torch import nn
from train_digits import HELD_OUT, Digits, shuffled_digits

import kohaku_ir as kir

BATCH, RATE, DECAY = 32, 0.005, 0.05


class WithLoss(Digits):
    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(super().forward(x), labels)


def accuracy(weights: dict[str, torch.Tensor], images: torch.Tensor, labels: torch.Tensor) -> float:
    model = Digits().eval()
    model.load_state_dict(weights)
    return float((model(images).argmax(1) == labels).float().mean())


def plot(losses: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, values in losses.items():
        axes.semilogy(values, label=name, linewidth=1)
    axes.set(xlabel="step", ylabel="cross-entropy", title="Training the digits network")
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    arguments = parser.parse_args()
    if arguments.epochs < 1 or not arguments.plot.parent.is_dir():
        parser.error("give at least one epoch, and a plot in a folder that exists")

    torch.manual_seed(0)
    images, labels = shuffled_digits()
    orders = (HELD_OUT + torch.randperm(len(images) - HELD_OUT) for _ in range(arguments.epochs))
    # Shapes are fixed, so a last short batch is left out.
    batches = [batch for order in orders for batch in order.split(BATCH) if len(batch) == BATCH]
    model, started = WithLoss(), time.process_time()

    with Console().status("compiling"):
        module = kir.from_torch(model, (images[:BATCH], labels[:BATCH]), trainable=True)
        exe = kir.compile(kir.training_step(module, optimizer=kir.optim.AdamW(RATE, weight_decay=DECAY)))
    twin = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(twin.parameters(), RATE, weight_decay=DECAY)

    losses: dict[str, list[float]] = {"PyTorch": [], "KohakuTPU": []}
    for step, batch in enumerate(track(batches, "training")):
        rate = RATE * (1 + math.cos(math.pi * step / len(batches))) / 2
        exe.state["optimizer.lr"] = optimizer.param_groups[0]["lr"] = rate
        result = exe.run({"x": images[batch], "labels": labels[batch]})
        optimizer.zero_grad()
        (loss := twin(images[batch], labels[batch])).backward()
        optimizer.step()
        losses["PyTorch"].append(loss.item())
        losses["KohakuTPU"].append(float(result["output"]))

    trained = {name: torch.from_numpy(exe.state[name]) for name in model.state_dict()}
    for name, weights in (("KohakuTPU", trained), ("PyTorch", twin.state_dict())):
        print(f"{name}: {accuracy(weights, images[:HELD_OUT], labels[:HELD_OUT]):.1%} of the held-out digits")
    applied, seconds = exe.state["optimizer.step"], time.process_time() - started
    print(f"{applied:.0f} of {len(batches)} steps applied, in {seconds:.0f} s")
    print("cycles of a step:", ", ".join(f"{part} {n:,}" for part, n in result.report.parts.items()))
    plot(losses, arguments.plot)


if __name__ == "__main__":
    main()
