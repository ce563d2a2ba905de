"""Cycles of compiled schedules beside those measured on the RTL for other compilers' and bespoke ones.

    python benchmarks/schedules.py [--latency]

Every program is run in strict mode, and its result is compared with the reference target's.
"""

import argparse
import math
from functools import partial

import numpy as np

import kohaku_ir as kir


def weights(b, *shape):
    values = np.random.default_rng(len(shape)).standard_normal(shape) / math.sqrt(math.prod(shape[1:]))
    return b.constant(values.astype(np.float32))


def matmul(m, k, n, b):
    return b.matmul(b.input("a", (m, k)), weights(b, k, n))


def conv(channels, size, b):
    return b.conv2d(b.input("x", (1, channels, size, size)), weights(b, channels, channels, 3, 3), padding=1)


def gradient(kernel, channels, outputs, size, b):
    d, w = b.input("d", (1, outputs, size // 2, size // 2)), weights(b, outputs, channels, kernel, kernel)
    return b.conv2d_input_grad(d, w, (1, channels, size, size), stride=2, padding=1)


def basic_block(b):
    def layer(x):
        return b.add(b.conv2d(x, weights(b, 128, 128, 3, 3), padding=1), weights(b, 128, 1, 1))

    x = b.input("x", (1, 128, 28, 28))
    return b.relu(b.add(layer(b.relu(layer(x))), x))


# The work, then the cycles of KohakuTPU's own compiler and of the best bespoke schedule.
TABLE = [
    ("matmul 256x256x256", partial(matmul, 256, 256, 256), 26_970, 19_201),
    ("matmul 512x512x512", partial(matmul, 512, 512, 512), 138_358, 74_497),
    ("matmul 256x1024x256", partial(matmul, 256, 1024, 256), 97_117, 58_560),
    ("matmul 128x768x768", partial(matmul, 128, 768, 768), 76_462, 62_578),
    ("matmul 128x768x3072", partial(matmul, 128, 768, 3072), 284_490, 195_759),
    ("matmul 1024x1024x1024", partial(matmul, 1024, 1024, 1024), None, 463_370),
    ("conv 3x3, 64 to 64, 28x28", partial(conv, 64, 28), 73_845, 23_512),
    ("conv 3x3, 128 to 128, 14x14", partial(conv, 128, 14), 106_740, 26_385),
    ("gradient 3x3 / 2, C 64, O 128, 56x56", partial(gradient, 3, 64, 128, 56), 929_551, 37_414),
    ("gradient 3x3 / 2, C 256, O 512, 14x14", partial(gradient, 3, 256, 512, 14), 537_846, 84_566),
    ("gradient 4x4 / 2, C 64, O 128, 32x32", partial(gradient, 4, 64, 128, 32), None, 25_196),
]
BLOCK = ("ResNet basic block, 128 channels, 28x28", basic_block, None, 332_898)


def module_of(build):
    b = kir.Builder()
    return b.finish({"y": build(b)})


def checked_cycles(module):
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal(kind.shape) for name, kind in module.inputs.items()}
    result = kir.compile(module).run(inputs)
    exact = kir.compile(module, target="reference").run(inputs)["y"]
    error = np.linalg.norm(result["y"] - exact) / np.linalg.norm(exact)
    assert error < 0.025, f"the result is off by {error:.1%}"
    return result.report.total_cycles


def print_table():
    print("| work | KohakuTPU's compiler | bespoke | kohaku_ir | to bespoke |\n|---|---:|---:|---:|---:|")
    ratios = []
    for name, build, theirs, bespoke in [*TABLE, BLOCK]:
        ours = checked_cycles(module_of(build))
        ratios.append(ours / bespoke)
        print(
            f"| {name} | {f'{theirs:,}' if theirs else ''} | {bespoke:,} | {ours:,} | {ratios[-1]:.2f} |",
            flush=True,
        )
    print(f"\ngeometric mean without the block: {math.prod(ratios[:-1]) ** (1 / len(TABLE)):.3f}")


def print_latency():
    print("\n| at DRAM latency 32 | made for 2 | made for 32 |\n|---|---:|---:|")
    for name, build, _, _ in [*TABLE, BLOCK]:
        module = module_of(build)
        lowered = kir.compile(module).module
        cycles = [kir.compile(each, dram_latency=32).estimate().total_cycles for each in (lowered, module)]
        print(f"| {name} | {cycles[0]:,} | {cycles[1]:,} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--latency", action="store_true", help="also compare schedules at DRAM latency 32")
    options = parser.parse_args()
    print_table()
    if options.latency:
        print_latency()
