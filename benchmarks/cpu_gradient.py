"""The gradients of a convolution on `cpu`, against oneDNN through PyTorch.

    python benchmarks/cpu_gradient.py [--more] [--work WORK] [--weights-as-input] [--plot FILE]
    python benchmarks/cpu_gradient.py --scaling

Each time is the best of several calls, and the contestants take turns. On one thread the clock is that
thread's CPU time. `--scaling` compares two threads with one by the wall clock, so it needs two idle cores.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import kohaku_ir as kir
from kohaku_ir.dialects.tensor.contraction import Conv2dWeightGrad


class Layer(NamedTuple):
    kernel: int
    stride: int
    channels: int
    filters: int
    size: int
    padding: int
    groups: int = 1
    dilation: int = 1

    def __str__(self) -> str:
        extras = f" g{self.groups}" * (self.groups > 1) + f" d{self.dilation}" * (self.dilation > 1)
        return f"{self.kernel}/{self.stride}, {self.channels}>{self.filters}, {self.size}{extras}"


WIDE = [
    Layer(3, 1, 64, 64, 56, 1),
    Layer(3, 1, 256, 256, 14, 1),
    Layer(3, 1, 512, 512, 7, 1),
    Layer(3, 2, 64, 128, 56, 1),
    Layer(3, 2, 256, 512, 14, 1),
    Layer(1, 2, 64, 128, 56, 0),
    Layer(4, 2, 64, 128, 32, 1),
]
NARROW = [
    Layer(7, 2, 3, 64, 224, 3),
    Layer(16, 16, 3, 768, 224, 0),
    Layer(5, 1, 6, 16, 14, 0),
    Layer(5, 1, 1, 6, 28, 2),
]
MORE = [
    Layer(1, 1, 64, 256, 56, 0),
    Layer(1, 1, 256, 64, 56, 0),
    Layer(1, 1, 2048, 512, 7, 0),
    Layer(1, 2, 512, 1024, 28, 0),
    Layer(1, 1, 24, 144, 56, 0),
    Layer(3, 1, 128, 128, 28, 1),
    Layer(3, 1, 16, 16, 32, 1),
    Layer(3, 1, 37, 53, 19, 1),
    Layer(3, 1, 512, 512, 2, 1),
    Layer(3, 1, 3, 64, 128, 1),
    Layer(3, 2, 3, 32, 224, 1),
    Layer(11, 4, 3, 64, 224, 2),
    Layer(5, 2, 32, 64, 33, 2),
    Layer(2, 2, 96, 192, 56, 0),
    Layer(3, 1, 128, 128, 32, 4, dilation=4),
    Layer(3, 1, 128, 128, 56, 1, groups=32),
    Layer(3, 1, 144, 144, 56, 1, groups=144),
    Layer(3, 2, 96, 96, 112, 1, groups=96),
    Layer(7, 1, 384, 384, 14, 3, groups=384),
]
FORMATS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}


class Case:
    def __init__(self, layer: Layer, batch: int, work: str = "input", weights_as_input: bool = False) -> None:
        self.layer, self.work = layer, work
        kernel, stride, channels, filters, size, padding, groups, dilation = layer
        side = (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        torch.manual_seed(0)
        self.x = torch.randn(batch, channels, size, size)
        self.d = torch.randn(batch, filters, side, side)
        self.w = torch.randn(filters, channels // groups, kernel, kernel)
        self.flops = 2 * self.d.numel() * self.w[0].numel() * (2 if work == "forward+weights" else 1)
        b = kir.Builder()
        geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        if work == "input":
            w = b.input("w", self.w.shape) if weights_as_input else b.constant(self.w.numpy())
            dx = b.conv2d_input_grad(b.input("d_y", self.d.shape), w, self.x.shape, **geometry)
            self.module = b.finish({"d_x": dx})
        elif work == "weights":
            d, x = b.input("d_y", self.d.shape), b.input("x", self.x.shape)
            dw = Conv2dWeightGrad(d, x, self.w.shape, [stride] * 2, [padding] * 4, [dilation] * 2, groups)
            self.module = b.finish({"d_w": b.emit(dw)})
        else:
            y = b.conv2d(b.input("x", self.x.shape), b.input("w", self.w.shape), **geometry)
            self.module = kir.grad(b.finish({"y": y}), wrt=["w"])

    def ours(self, order: str, threads: int = 1) -> Callable[[], np.ndarray]:
        exe = kir.compile(self.module, target="cpu", threads=threads)
        tensors, key = {"d_y": self.d, "x": self.x, "w": self.w}, "d_x" if self.work == "input" else "d_w"
        inputs = {
            name: tensors[name].contiguous(memory_format=FORMATS[order]).numpy()
            for name in self.module.inputs
        }
        return lambda: exe.run(inputs)[key]

    def theirs(self, order: str, dtype: torch.dtype = torch.float32) -> Callable[[], torch.Tensor]:
        layer = self.layer
        tensors = [t.to(dtype).contiguous(memory_format=FORMATS[order]) for t in (self.d, self.x, self.w)]
        geometry = (
            [layer.stride] * 2,
            [layer.padding] * 2,
            [layer.dilation] * 2,
            False,
            [0, 0],
            layer.groups,
        )
        wanted = [self.work == "input", self.work != "input", False]

        def call() -> torch.Tensor:
            if self.work == "forward+weights":
                torch.ops.aten.convolution(*tensors[1:], None, *geometry)
            return torch.ops.aten.convolution_backward(*tensors, None, *geometry, wanted)[wanted.index(True)]

        return call


def best_times(
    calls: Sequence[Callable[[], object]], clock: Callable[[], float], seconds: float
) -> list[float]:
    best, rounds, start = [float("inf")] * len(calls), 0, clock()
    while rounds < 3 or clock() - start < seconds:
        rounds += 1
        for at, call in enumerate(calls):
            for _ in range(3):
                before = clock()
                call()
                best[at] = min(best[at], clock() - before)
    return best


def against_onednn(layers: list[Layer], options: argparse.Namespace) -> dict[tuple[str, int, Layer], float]:
    torch.set_num_threads(1)
    ratios, compiles = {}, []
    print("GFLOP/s: ours, oneDNN's, and the ratio")
    print(f"{'kernel/stride, C>O, H':26}batch{'NCHW':>20}{'channels-last':>21}   compile")
    for layer in layers:
        for batch in options.batch:
            case, line = Case(layer, batch, options.work, options.weights_as_input), f"{layer!s:26}{batch:5}"
            expected = case.theirs("NCHW", torch.float64)().numpy()
            for order in FORMATS:
                start = time.thread_time()
                ours, theirs = case.ours(order), case.theirs(order)
                compiles += [time.thread_time() - start] * (order == "NCHW")
                np.testing.assert_allclose(ours(), expected, atol=1e-5 * abs(expected).max())
                mine, other = best_times([ours, theirs], time.thread_time, options.seconds)
                ratios[order, batch, layer] = other / mine
                line += f"{case.flops / mine / 1e9:8.1f}{case.flops / other / 1e9:6.1f}{other / mine:6.2f}x"
            print(f"{line}{compiles[-1] * 1e3:6.0f} ms", flush=True)
    for order, name, chosen in (
        ("NCHW", "all", layers),
        ("channels-last", "all", layers),
        ("channels-last", "wide", WIDE),
    ):
        for batch in options.batch:
            if found := [ratios[order, batch, layer] for layer in chosen if layer in layers]:
                mean = statistics.geometric_mean(found)
                print(f"{order}, {name}, batch {batch}: geometric mean {mean:.2f}x, least {min(found):.2f}x")
    print(f"compile: median {statistics.median(compiles) * 1e3:.0f} ms, longest {max(compiles) * 1e3:.0f} ms")
    return ratios


def scaling(layers: list[Layer], options: argparse.Namespace) -> None:
    rows, calls = [(layer, batch) for layer in layers for batch in options.batch], []
    for layer, batch in rows:
        case = Case(layer, batch, options.work, options.weights_as_input)
        calls += [case.ours(order, threads) for order in FORMATS for threads in (1, 2)]
    # All rows take turns, so that a moment's disturbance spoils none of them.
    times = np.reshape(best_times(calls, time.perf_counter, 2 * options.seconds * len(rows)), (-1, 2, 2))
    print(f"{'kernel/stride, C>O, H':26}batch  one thread   gain from a second: NCHW, channels-last")
    gains: dict[bool, list[float]] = {True: [], False: []}
    for (layer, batch), (one, two) in zip(rows, times.transpose(0, 2, 1), strict=True):
        both = list(one / two)
        gains[bool(one[0] >= 1e-3)] += both
        print(f"{layer!s:26}{batch:5}{one[0] * 1e3:9.3f} ms{both[0]:8.2f}x{both[1]:8.2f}x")
    for large, name in ((True, "1 ms or more"), (False, "under 1 ms")):
        if found := gains[large]:
            print(f"{name}: geometric mean {statistics.geometric_mean(found):.2f}x, least {min(found):.2f}x")


def plot(ratios: dict[tuple[str, int, Layer], float], path: Path) -> None:
    from matplotlib.figure import Figure

    layers = list(dict.fromkeys(layer for _, _, layer in ratios))
    batches = list(dict.fromkeys(batch for _, batch, _ in ratios))
    figure = Figure(figsize=(9, 1.2 + 0.36 * len(layers)), layout="constrained")
    for axes, order in zip(figure.subplots(1, 2, sharex=True, sharey=True), FORMATS, strict=True):
        height = 0.8 / len(batches)
        for at, batch in enumerate(batches):
            found = np.array([ratios[order, batch, layer] for layer in layers])
            places = np.arange(len(layers)) + (at + 0.5) * height - 0.4
            bars = axes.barh(places, found - 1, height, left=1, label=f"batch {batch}")
            axes.bar_label(bars, [f"{ratio:.2f}" for ratio in found], padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=order, xlabel="times as fast as oneDNN, one thread", xscale="log")
        axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
        axes.minorticks_off()
        axes.set_xlim(min(0.9, *ratios.values()) / 1.3, max(ratios.values()) * 1.4)
        axes.set_yticks(range(len(layers)), map(str, layers))
        axes.set_ylim(len(layers) - 0.4, -0.6)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--more", action="store_true", help="other kinds of layer, in place of the eleven")
    works = "input", "weights", "forward+weights"
    parser.add_argument("--work", choices=works, default="input", help="which gradient, and what else")
    parser.add_argument("--weights-as-input", action="store_true", help="pack the weights in every run")
    parser.add_argument("--scaling", action="store_true", help="two threads against one")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--seconds", type=float, default=0.5, help="for each comparison")
    parser.add_argument("--plot", type=Path, help="draw the ratios into this file")
    options = parser.parse_args()
    Case(Layer(1, 1, 1, 1, 1, 0), 1).ours("NCHW")()  # loads LLVM
    gc.freeze()  # or a collection of PyTorch's objects would be timed now and then
    layers = MORE if options.more else WIDE + NARROW
    if options.scaling:
        scaling(layers, options)
        return
    ratios = against_onednn(layers, options)
    if options.plot:
        plot(ratios, options.plot)


if __name__ == "__main__":
    main()
