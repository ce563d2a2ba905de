"""Train the demo's CNN on scikit-learn's 8x8 digits, and write it with some held-out digits.

    python examples/train_digits.py kohaku_ir/demo

The digits are a copy of the UCI hand-written digits data, created by E. Alpaydin.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from kohaku_ir.support.archives import npz_bytes

SIZE = 16
HELD_OUT = 300
SHIPPED = 100


def convolution(into: int, out: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(into, out, 3, stride, 1, bias=False), nn.BatchNorm2d(out))


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.a, self.b = convolution(channels, channels), convolution(channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.b(self.a(x).relu()) + x).relu()


class Digits(nn.Module):
    """16x16 pixels, a strided stem, three equal residual blocks at 8x8, a strided layer and a linear head."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = convolution(1, 32, stride=2)
        self.block1, self.block2, self.block3 = Residual(32), Residual(32), Residual(32)
        self.down = convolution(32, 64, stride=2)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.block3(self.block2(self.block1(self.stem(x).relu())))
        return self.head(self.pool(self.down(x).relu()).flatten(1))


def shuffled_digits() -> tuple[torch.Tensor, torch.Tensor]:
    """The images and their labels. The first `HELD_OUT` are not for training."""
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    small = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
    return nn.functional.interpolate(small, SIZE, mode="bilinear"), torch.tensor(digits.target)[order]


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> None:
    batch_size = 64
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = epochs * -(-len(images) // batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(batch_size):
            noisy = images[batch] + 0.1 * torch.randn_like(images[batch])
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(noisy), labels[batch]).backward()
            optimiser.step()
            schedule.step()
    model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where digits.onnx and digits.npz go")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    images, labels = shuffled_digits()
    model = Digits()
    train(model, images[HELD_OUT:], labels[HELD_OUT:], arguments.epochs)
    right = (model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).sum()
    print(f"{right} of {HELD_OUT} held-out digits right")

    arguments.folder.mkdir(parents=True, exist_ok=True)
    path = arguments.folder / "digits.onnx"
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            model, (images[:1],), path, input_names=["x"], output_names=["logits"], dynamo=False
        )
    samples = {"images": images[:SHIPPED].numpy().astype(np.float16), "labels": labels[:SHIPPED].numpy()}
    path.with_suffix(".npz").write_bytes(npz_bytes(samples))


if __name__ == "__main__":
    main()
