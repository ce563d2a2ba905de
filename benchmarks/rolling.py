"""What depth costs the compiler: residual MLP layers with their weights as inputs.

    python benchmarks/rolling.py

Each model is compiled in a new process, so that no schedule or proof is known. Times are CPU time.
Ops are counted without the declarations `choreo.tensor` and `host.input`; the inputs have a column.
"""

import concurrent.futures
import multiprocessing
import resource
import time
import warnings

import numpy as np

import kohaku_ir as kir
from kohaku_ir.dialects import choreo
from kohaku_ir.targets.tpu import Simulator

ROWS = 64


def residual_mlp(layers, width, hidden):
    b = kir.Builder()
    x = b.input("x", (ROWS, width))
    for n in range(layers):
        up, down = b.input(f"up{n}", (width, hidden)), b.input(f"down{n}", (hidden, width))
        x = b.add(x, b.matmul(b.relu(b.matmul(x, up)), down))
    return b.finish({"y": x})


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def measure(layers, width, hidden, run):
    Simulator().estimate([])  # loads the simulator, which is no part of compiling
    module = residual_mlp(layers, width, hidden)
    kir.default_pipeline()
    exe, compiling = timed(kir.compile, module)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    ops = sum(not isinstance(op, choreo.Tensor | choreo.Input) for op in exe.module.walk())
    activations = [t for t in exe.module.walk(choreo.Tensor) if t.role == "activation"]
    words = max(t.address + t.words for t in activations) - min(t.address for t in activations)
    estimate, estimating = timed(exe.estimate)
    error = ""
    if run:
        warnings.simplefilter("ignore", kir.KohakuWarning)  # cycles do not depend on the numbers
        rng = np.random.default_rng(0)
        inputs = {
            name: rng.standard_normal(kind.shape, np.float32) / 64 for name, kind in module.inputs.items()
        }
        error = f"{estimate.total_cycles / exe.run(inputs).report.total_cycles - 1:+.4%}"
    return (
        f"{layers:6} {width:5} {hidden:6} {ops:6} {len(module.inputs):6} {compiling:9.2f} "
        f"{megabytes:5.0f} {words // 32:14} {estimating:10.3f} {estimate.total_cycles:13,} {error:>8}"
    )


def separate_sections(count):
    c = kir.Choreography()
    layout = kir.layouts.Flat()
    value = c.input("x", (64,), layout)
    for _ in range(count):
        source, value = value, c.tensor((64,), layout)
        with c.section() as s:
            page = s.fifo("core0", 2, 4)
            with s.engine("core0", "read") as e:
                e.reserve(page), e.read_tiles(source, choreo.Pattern.run(0, 4), page)
                e.read_barrier(), e.push(page)
            with s.engine("core0", "write") as e:
                e.wait(page), e.write_tiles(page, value, choreo.Pattern.run(0, 4))
                e.write_barrier(), e.pop(page)
    return c.finish({"y": value})


def main():
    print(
        "layers width hidden    ops inputs compile s    MB activations KB estimate s        cycles    error"
    )
    cases = [(layers, 256, 256, True) for layers in (1, 8, 64, 512)] + [(64, 1024, 4096, False)]
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for case in cases:
            print(pool.submit(measure, *case).result(), flush=True)
    few, many = (
        min(timed(kir.section_shapes, module)[1] for _ in range(5))
        for module in map(separate_sections, (500, 5000))
    )
    print(f"section_shapes: {few:.3f} s for 500 sections, {many / few:.1f} times that for 5,000")


if __name__ == "__main__":
    main()
