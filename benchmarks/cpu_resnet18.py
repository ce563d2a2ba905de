"""ResNet-18's logits and input gradient on `cpu`, beside PyTorch's eager forward and backward passes.

    python benchmarks/cpu_resnet18.py [--threads 1] [--batch 1]

Times are the best of several, taken in turns: CPU time on one thread, and otherwise the wall clock.
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from cpu_gradient import FORMATS, best_times

import kohaku_ir as kir

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import resnets


def eager(model: torch.nn.Module, x: np.ndarray, seed: np.ndarray, order: str) -> Callable[[], np.ndarray]:
    model = copy.deepcopy(model).to(memory_format=FORMATS[order])
    image = torch.from_numpy(x).contiguous(memory_format=FORMATS[order]).requires_grad_()
    return lambda: torch.autograd.grad(model(image), image, torch.from_numpy(seed))[0].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    clock = time.thread_time if options.threads == 1 else time.perf_counter
    x = np.repeat(resnets.photograph(), options.batch, 0)
    seed = np.repeat(np.eye(1, 1000, 285, np.float32), options.batch, 0)

    module = kir.grad(kir.load(resnets.onnx_file(batch=options.batch)), wrt=["x"])
    start = clock()
    exe = kir.compile(module, target="cpu", threads=options.threads)
    print(f"compiled in {clock() - start:.1f} s")
    model = resnets.pretrained()
    calls = {"cpu": lambda: exe.run({"x": x, "d_logits": seed})["d_x"]}
    calls |= {f"torch, {order}": eager(model, x, seed, order) for order in FORMATS}
    exact = eager(copy.deepcopy(model).double(), x.astype(np.float64), seed.astype(np.float64), "NCHW")()
    for (name, call), seconds in zip(calls.items(), best_times(list(calls.values()), clock, 5), strict=True):
        error = np.linalg.norm(call() - exact) / np.linalg.norm(exact)
        print(f"{name:22}{seconds * 1e3:8.1f} ms   error against float64 {error:.1e}")


if __name__ == "__main__":
    main()
