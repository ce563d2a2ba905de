"""Cycles of the three products of ResNet-18's convolutions on `tpu`, from packed and computed operands.

    python benchmarks/weight_gradient.py [--batch 8]

Every program is run in strict mode, and its result is compared with the `cpu` target's. The cycles leave out
the tanh that stands for whatever computes an operand, but count every copy of its result.
"""

import argparse
import statistics
from typing import NamedTuple

import numpy as np

import kohaku_ir as kir
from kohaku_ir.dialects.tensor.contraction import Conv2d, Conv2dInputGrad, Conv2dWeightGrad, conv_output_shape


class Layer(NamedTuple):
    kernel: int
    stride: int
    channels: int
    filters: int
    size: int
    times: int

    def __str__(self) -> str:
        return f"{self.kernel}/{self.stride}, {self.channels}>{self.filters}, {self.size}"


STEM = Layer(7, 2, 3, 64, 224, 1)
LAYERS = [STEM, Layer(3, 1, 64, 64, 56, 4)] + [
    layer
    for width, size in ((64, 56), (128, 28), (256, 14))
    for layer in (
        Layer(3, 2, width, 2 * width, size, 1),
        Layer(1, 2, width, 2 * width, size, 1),
        Layer(3, 1, 2 * width, 2 * width, size // 2, 3),
    )
]
# The heading, the value that is wanted, the operands that the machine computes, and the precision.
COLUMNS = [
    ("forward", "y", "", "high"),
    ("weight gradient", "dw", "", "high"),
    ("forward, computed w", "y", "w", "high"),
    ("input gradient", "dx", "", "high"),
    ("computed w, fast", "dx", "w", "fast"),
    ("weight gradient, computed, fast", "dw", "dx", "fast"),
    ("the same, high", "dw", "dx", "high"),
]


def module_of(layer: Layer, batch: int, wanted: str, computed: str) -> kir.Module:
    kernel, stride, channels, filters, size, _ = layer
    geometry = (stride, stride), (kernel // 2,) * 4, (1, 1), 1
    shapes = {"x": (batch, channels, size, size), "w": (filters, channels, kernel, kernel)}
    shapes["d"] = conv_output_shape(shapes["x"], shapes["w"], *geometry)
    b = kir.Builder()

    def operand(name):
        value = b.input(name, shapes[name])
        # The host packs the image.
        return b.tanh(value) if name in computed and (layer, name) != (STEM, "x") else value

    if wanted == "y":
        product = Conv2d(operand("x"), operand("w"), *geometry)
    elif wanted == "dx":
        product = Conv2dInputGrad(operand("d"), operand("w"), shapes["x"], *geometry)
    else:
        product = Conv2dWeightGrad(operand("d"), operand("x"), shapes["w"], *geometry)
    return b.finish({"y": b.emit(product)})


def checked_cycles(module: kir.Module, precision: str) -> int:
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal(kind.shape, np.float32) for name, kind in module.inputs.items()}
    result = kir.compile(module, precision=precision).run(inputs)
    exact = kir.compile(module, target="cpu").run(inputs)["y"]
    error = np.linalg.norm(result["y"] - exact) / np.linalg.norm(exact)
    assert error < 0.025, f"the result is off by {error:.1%}"
    return sum(each.cycles for each in result.report.fusions if not any("tanh" in op for op in each.ops))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=8)
    batch = parser.parse_args().batch
    print("| layer |", " | ".join(heading for heading, *_ in COLUMNS), "|\n|---|" + "---:|" * len(COLUMNS))
    rows = []
    for layer in LAYERS:
        row = [
            0
            if (layer, wanted) == (STEM, "dx")
            else checked_cycles(module_of(layer, batch, wanted, computed), precision)
            for _, wanted, computed, precision in COLUMNS
        ]
        rows.append(row)
        print(f"| {layer} |", " | ".join(f"{cycles:,}" if cycles else "" for cycles in row), "|", flush=True)
    totals = np.array([layer.times for layer in LAYERS]) @ np.array(rows)
    print("| all 20 layers |", " | ".join(f"{cycles:,}" for cycles in totals), "|")
    mean = statistics.geometric_mean(row[1] / row[0] for row in rows)
    print(f"\nweight gradient over forward: {totals[1] / totals[0]:.2f} in all, geometric mean {mean:.2f}")


if __name__ == "__main__":
    main()
