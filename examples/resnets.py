"""ResNet-18 and ResNet-50 with timm's pretrained weights, their ONNX files, and photographs to classify.

The architecture is that of He et al., "Deep Residual Learning for Image Recognition". The layers are
named as in timm, so that its weights load as they are.
"""

import os
import warnings
from pathlib import Path

import numpy as np
import skimage.data
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import nn

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
PHOTOGRAPHS = ("chelsea", "coffee", "rocket", "astronaut")
"""Those that scikit-image installs with itself."""


class Block(nn.Module):
    """A residual block: two 3x3 convolutions, or a 1x1, 3x3, 1x1 bottleneck."""

    def __init__(self, channels: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.out_channels = width * 4 if bottleneck else width
        if bottleneck:
            layers = [(channels, width, 1, 1), (width, width, 3, stride), (width, self.out_channels, 1, 1)]
        else:
            layers = [(channels, width, 3, stride), (width, width, 3, 1)]
        self.depth = len(layers)
        for number, (into, out, kernel, step) in enumerate(layers, 1):
            self.add_module(f"conv{number}", nn.Conv2d(into, out, kernel, step, kernel // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(out))
        self.downsample = nn.Sequential()
        if stride != 1 or channels != self.out_channels:
            self.downsample.append(nn.Conv2d(channels, self.out_channels, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(self.out_channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn1(self.conv1(x))
        for number in range(2, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y.relu()))
        return (y + self.downsample(x)).relu()


class ResNet(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        channels = 64
        for stage, count in enumerate(BLOCKS[depth]):
            blocks = nn.Sequential()
            for index in range(count):
                blocks.append(Block(channels, 64 << stage, 2 if stage and not index else 1, depth >= 50))
                channels = blocks[-1].out_channels
            self.add_module(f"layer{stage + 1}", blocks)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(channels, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.pool(x).flatten(1))


def pretrained(depth: int = 18) -> ResNet:
    """ResNet-18 or ResNet-50 for ImageNet, in evaluation mode. The weights are downloaded once."""
    model = ResNet(depth)
    model.load_state_dict(load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")))
    return model.eval().requires_grad_(False)


def onnx_file(depth: int = 18, size: int = 224, batch: int = 1, folder: Path | None = None) -> Path:
    """The model as ONNX, from input "x" to output "logits". It is exported once into a cache folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = (folder or cache / "kohaku_ir" / "models") / f"resnet{depth}_{batch}x{size}.onnx"
    if not path.exists():
        model = pretrained(depth)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.tmp")  # another process may be exporting too
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            example = (torch.zeros(batch, 3, size, size),)
            torch.onnx.export(
                model, example, partial, input_names=["x"], output_names=["logits"], dynamo=False
            )
        partial.replace(path)
    return path


def preprocess(image: Image.Image, size: int = 224) -> np.ndarray:
    """The centre of a picture as the models expect it: float32 of shape (1, 3, size, size)."""
    side = 0.95 * min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    centre = image.convert("RGB").resize((size, size), Image.BICUBIC, (left, top, left + side, top + side))
    pixels = (np.asarray(centre, np.float32) / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


def photograph(name: str = "chelsea", size: int = 224) -> np.ndarray:
    """One of `PHOTOGRAPHS`, preprocessed."""
    return preprocess(Image.fromarray(getattr(skimage.data, name)()), size)
