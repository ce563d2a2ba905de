"""Small models for the TPU back end, and ways to look at what it makes of them."""

import json
import math

import numpy as np

import kohaku_ir as kir
from kohaku_ir.targets.tpu import Simulator, cases


def model(build, seed=0, **shapes):
    """The module whose output "y" is `build(b, weights, **inputs)`, and Gaussian inputs for it."""
    rng, b = np.random.default_rng(seed), kir.Builder()

    def weights(*shape):
        return b.constant((rng.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))).astype(np.float32))

    module = b.finish(
        {"y": build(b, weights, **{name: b.input(name, shape) for name, shape in shapes.items()})}
    )
    return module, {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}


def residual_block(b, weights, x):
    channels = x.shape[1]

    def layer(value):
        return b.add(b.conv2d(value, weights(channels, channels, 3, 3), padding=1), weights(channels, 1, 1))

    return b.relu(b.add(layer(b.relu(layer(x))), x))


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def error_of(result, module, inputs):
    return error(result["y"], kir.compile(module, target="reference").run(inputs)["y"])


def exported_rounds(executable, inputs, folder):
    executable.export(folder / "case.json", inputs)
    return json.loads((folder / "case.json").read_text())["rounds"]


def runs_in_dirty_memory(executable, inputs, folder, **options):
    """Whether the exported program gives its bytes when all else in DRAM is NaN."""
    executable.export(folder / "case.json", inputs)
    case = cases.load_case(folder / "case.json")
    simulator = Simulator(case.machine, **options)
    top = max(address + len(raw) for address, raw in (*case.memory, *case.expect))
    tensors = [op for op in executable.module.walk("choreo.tensor") if op.address is not None]
    top = max([top, *(32 * (op.address + op.words) for op in tensors)])
    simulator.write(0, b"\xff" * top)
    for address, raw in case.memory:
        simulator.write(address, raw)
    simulator.run(case.rounds)
    return all(simulator.read(address, len(raw)) == raw for address, raw in case.expect)
