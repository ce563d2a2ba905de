"""Draw digits with a small generator of transposed convolutions on the simulated TPU.

    pip install -e '.[examples]'
    python examples/generator.py [--output out]

It first trains the generator for a few seconds to draw the mean of each class of scikit-learn's digits,
a copy of the UCI hand-written digits data, created by E. Alpaydin.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import kohaku_ir as kir

SIZE = 32


class Generator(nn.Module):
    """From a weight for each digit to 32x32 pixels, in the manner of DCGAN."""

    def __init__(self) -> None:
        super().__init__()
        self.seed = nn.Sequential(nn.ConvTranspose2d(10, 64, 4), nn.BatchNorm2d(64), nn.ReLU())
        self.up1 = nn.Sequential(nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.BatchNorm2d(32), nn.ReLU())
        self.up2 = nn.Sequential(nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.pixels = nn.ConvTranspose2d(16, 1, 4, 2, 1)

    def forward(self, code: torch.Tensor) -> torch.Tensor:
        return self.pixels(self.up2(self.up1(self.seed(code[:, :, None, None])))).sigmoid()


def trained(steps: int = 150) -> Generator:
    torch.manual_seed(0)
    digits = load_digits()
    means = torch.tensor(
        np.array([digits.images[digits.target == digit].mean(0) / 16 for digit in range(10)])
    )
    targets = nn.functional.interpolate(means[:, None].float(), SIZE, mode="bicubic").clamp(0, 1)
    model = Generator()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy(model(torch.eye(10)), targets).backward()
        optimiser.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("out"), help="the folder for the picture")
    folder = parser.parse_args().output
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))

    model, codes = trained(), torch.eye(10)
    result = kir.compile(kir.from_torch(model, (codes,))).run({"code": codes})
    drawn, exact = result["output"], model(codes).detach().numpy()
    for layer in result.report.layers:
        print(f"{layer.name:10}{layer.cycles:10,} cycles")
    print(
        f"\nthe pictures differ from PyTorch's by {np.linalg.norm(drawn - exact) / np.linalg.norm(exact):.1%}"
    )

    sheet = np.block([list(images[:, 0]) for images in (drawn, exact)])
    Image.fromarray(np.uint8(255 * sheet).repeat(3, 0).repeat(3, 1)).save(folder / "generator.png")
    print(f"wrote {folder / 'generator.png'}: the TPU above, PyTorch below")


if __name__ == "__main__":
    main()
