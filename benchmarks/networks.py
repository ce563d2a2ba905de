"""Cycles and accuracy of convolutional networks at both precisions, in strict mode.

    python benchmarks/networks.py [NAME ...]

Errors are relative L2 against torch in float64, over scikit-image's four photographs. The gradient's is taken
through the machine's own ReLU masks and pool winners. MobileNetV2 has random weights.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch

import kohaku_ir as kir

# transformers.py in this folder would hide the library of that name.
sys.path.remove(str(Path(__file__).resolve().parent))
sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "tests")]
import resnets
from support.lowered import error
from support.same_masks import compile_showing_masks, torch_gradient

PHOTOGRAPHS = [resnets.photograph(name) for name in resnets.PHOTOGRAPHS]


class MobileNet(torch.nn.Module):
    def __init__(self):
        from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

        super().__init__()
        torch.manual_seed(0)
        self.model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000, tf_padding=False))
        # With the library's own small weights, the signal dies out within a few layers.
        for layer in self.modules():
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.model(x).logits


def logit_errors(model, executable):
    errors, same = [], 0
    for x in PHOTOGRAPHS:
        (logits,) = executable.run({"x": x}).values()
        expected = model.double()(torch.from_numpy(x).double()).numpy()
        errors.append(error(logits, expected))
        same += logits.argmax() == expected.argmax()
    return f"{np.mean(errors):.1%}, at most {max(errors):.1%}; top class {same} of {len(errors)}"


def gradient_errors(model, module, precision):
    executable, errors = compile_showing_masks(module, precision), []
    for x in PHOTOGRAPHS:
        seed = np.eye(1000)[[int(model.double()(torch.from_numpy(x).double()).argmax())]]
        result = executable.run({"x": x, "d_logits": seed})
        errors.append(error(result["d_x"], torch_gradient(model, x, seed, result)))
    return f"{np.mean(errors):.1%}, at most {max(errors):.1%}"


def resnet(depth):
    return resnets.pretrained(depth), kir.load(resnets.onnx_file(depth))


def resnet_gradient():
    model, module = resnet(18)
    return model, kir.grad(module, wrt=["x"])


def mobilenet():
    model = MobileNet()
    return model, kir.from_torch(model, (torch.from_numpy(PHOTOGRAPHS[0]),))


NETWORKS = {
    "ResNet-18": lambda: resnet(18),
    "ResNet-18-gradient": resnet_gradient,
    "ResNet-50": lambda: resnet(50),
    "MobileNetV2": mobilenet,
}


def print_row(name, model, module, precision):
    inputs = {"x": PHOTOGRAPHS[0], "d_logits": np.eye(1000)[[285]]}
    start = time.process_time()
    executable = kir.compile(module, precision=precision)
    compiled = time.process_time()
    report = executable.run({key: inputs[key] for key in module.inputs}).report
    ran = time.process_time()
    assert report.crossings == 0
    is_gradient = "d_logits" in module.inputs
    errors = gradient_errors(model, module, precision) if is_gradient else logit_errors(model, executable)
    print(
        f"| {name} | {precision} | {report.total_cycles:,} | {report.share_of_peak:.0%} | {errors} "
        f"| {report.host_waits:,} | {compiled - start:.0f} | {ran - compiled:.1f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[*NETWORKS], metavar="NAME", help=", ".join(NETWORKS))
    names = parser.parse_args().names
    print("| network | precision | cycles | of peak | error | host waits | compile, s | run, s |")
    print("|---|---|---:|---:|---|---:|---:|---:|")
    for name in names:
        model, module = NETWORKS[name]()
        for precision in ("high", "fast"):
            print_row(name, model, module, precision)


if __name__ == "__main__":
    main()
