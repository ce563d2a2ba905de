"""Classify a photograph with pretrained ResNet-18 on the simulated TPU, and draw what decided it.

    pip install -e '.[examples]'
    python examples/resnet18.py [PHOTO] [--output out]

Without PHOTO it takes scikit-image's cat. The weights (47 MB) are downloaded once.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import resnets
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from skimage.filters import gaussian

import kohaku_ir as kir


def class_names() -> dict[str, str]:
    """ImageNet's, which timm's repository does not list."""
    return json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]


def saliency(gradient: np.ndarray) -> np.ndarray:
    """The gradient's magnitude, smoothed and scaled to between 0 and 1."""
    smooth = gaussian(np.abs(gradient[0]).max(0), sigma=3)
    return np.clip(smooth / np.percentile(smooth, 99.5), 0, 1)


def picture(x: np.ndarray, maps: list[np.ndarray]) -> Image.Image:
    """The photograph, and beside it a dimmed copy under each saliency map."""
    photo = np.clip(x[0].transpose(1, 2, 0) * resnets.DEVIATION + resnets.MEAN, 0, 1)
    heats = [np.clip(3 * heat[..., None] ** 2 - np.arange(3), 0, 1) for heat in maps]
    panels = [photo, *(0.3 * photo.mean(2, keepdims=True) + 0.7 * heat for heat in heats)]
    return Image.fromarray(np.uint8(255 * np.concatenate(panels, axis=1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", type=Path)
    parser.add_argument("--output", type=Path, default=Path("out"), help="the folder for the pictures")
    parser.add_argument("--size", type=int, default=224, help="the side of the crop, in pixels")
    arguments = parser.parse_args()
    try:
        image = arguments.photo and ImageOps.exif_transpose(Image.open(arguments.photo))
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    x = resnets.preprocess(image, arguments.size) if image else resnets.photograph("chelsea", arguments.size)

    started = time.perf_counter()
    module = kir.grad(kir.load(resnets.onnx_file(18, arguments.size)), wrt=["x"])
    executable = kir.compile(module)
    print(f"loaded and compiled in {time.perf_counter() - started:.1f} s")

    # The first run finds the class, and the second takes the gradient of its logit.
    seed = np.zeros((1, 1000), np.float32)
    logits = executable.run({"x": x, "d_logits": seed})["logits"][0]
    seed[0, logits.argmax()] = 1
    started = time.perf_counter()
    result = executable.run({"x": x, "d_logits": seed})
    report = result.report
    print(f"simulated forward and backward in {time.perf_counter() - started:.1f} s")
    print(f"{report.total_cycles:,} cycles, {report.share_of_peak:.1%} of peak\n")

    exact = kir.compile(module, "reference").run({"x": x, "d_logits": seed})
    names = class_names()
    print("   TPU  reference")
    for label in logits.argsort()[::-1][:3]:
        print(f"{logits[label]:6.2f} {exact['logits'][0, label]:10.2f}  {names[str(label)]}")
    error = np.linalg.norm(logits - exact["logits"]) / np.linalg.norm(exact["logits"])
    maps = [saliency(result["d_x"]), saliency(exact["d_x"])]
    correlation = np.corrcoef(*(heat.ravel() for heat in maps))[0, 1]
    print(f"\nlogits differ by {error:.1%}; the saliency maps correlate {correlation:.2f}")

    picture(x, maps).save(arguments.output / "resnet18_saliency.png")
    (arguments.output / "resnet18.dot").write_text(kir.to_dot(executable.module).source, "utf-8")
    print(f"wrote {arguments.output / 'resnet18_saliency.png'}: photograph, TPU, reference")
    print(f"wrote {arguments.output / 'resnet18.dot'}: the compiled program, for `dot -Tsvg -O`")


if __name__ == "__main__":
    main()
