"""How time and memory grow with a model, and how soon Ctrl-C stops the work.

    python benchmarks/scale.py [--interrupt]

Each figure comes from a new process, which a small model has warmed up. Memory is the rise of the peak.
"""

import argparse
import json
import resource
import signal
import subprocess
import sys
import time

import numpy as np

import kohaku_ir as kir


def deep(size):
    """Layers that all differ in a scalar, so that no two can share a section."""
    b = kir.Builder()
    value, w = b.input("x", (32, 64)), b.constant(np.eye(64, dtype=np.float32))
    for layer in range(10 * size):
        value = b.tanh(b.add(b.matmul(value, w), 0.001 * layer + size))
    return b.finish({"y": value})


def wide(size):
    b = kir.Builder()
    w = b.constant(np.full((64, 64, 3, 3), 0.01, np.float32))
    return b.finish({"y": b.relu(b.conv2d(b.relu(b.input("x", (size, 64, 56, 56))), w, padding=1))})


MODELS = {"deep": deep, "wide": wide}
USUAL = 4


def ones(module):
    return {name: np.ones(kind.shape, np.float32) for name, kind in module.inputs.items()}


def measure(name, target, size):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    kir.compile(deep(1), target).run(ones(deep(1)))
    before, start = peak(), time.process_time()
    module = kir.parse(str(MODELS[name](size)))
    executable = kir.compile(module, target)
    compiled = time.process_time()
    executable.run(ones(module))
    print(json.dumps([compiled - start, time.process_time() - compiled, peak() - before]))


def print_growth():
    print("| model | target | compile, s | run, s | memory, MB |\n|---|---|---|---|---|")
    for name in MODELS:
        for target in ("reference", "cpu", "tpu"):
            usual, large = (
                json.loads(
                    subprocess.check_output([sys.executable, __file__, "measure", name, target, str(size)])
                )
                for size in (USUAL, 10 * USUAL)
            )
            cells = [f"{a:.{n}f} to {b:.{n}f}" for a, b, n in zip(usual, large, (2, 2, 0), strict=True)]
            print(f"| {name} | {target} | {' | '.join(cells)} |", flush=True)


def toil(target, phase):
    """Say when the long part begins, and when an interrupt has ended it."""
    module = wide(2 if target == "interp" else 60) if phase == "run" else deep(200)
    executable, inputs = kir.compile(module if phase == "run" else deep(1), target), ones(module)
    if phase == "run":
        executable.run(inputs)
    try:
        print(flush=True)
        while True:
            executable.run(inputs) if phase == "run" else kir.compile(module, target)
    except KeyboardInterrupt:
        print(flush=True)


def print_interrupts():
    print("| target | compile, s | run, s |\n|---|---|---|")
    for target in ("reference", "cpu", "interp", "tpu"):
        delays = []
        for phase in ("compile", "run"):
            command = [sys.executable, __file__, "toil", target, phase]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
                child.stdout.readline()
                time.sleep(1.5)
                start = time.perf_counter()
                child.send_signal(signal.SIGINT)
                child.stdout.readline()
                delays.append(f"{time.perf_counter() - start:.2f}")
        print(f"| {target} | {' | '.join(delays)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    elif sys.argv[1:2] == ["toil"]:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        toil(*sys.argv[2:])
    else:
        parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
        parser.add_argument("--interrupt", action="store_true", help="time Ctrl-C instead")
        print_interrupts() if parser.parse_args().interrupt else print_growth()
