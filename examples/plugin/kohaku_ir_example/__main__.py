"""Use each part of the plugin, and print what it did."""

from pathlib import Path

import numpy as np

import kohaku_ir as kir
from kohaku_ir_example.softsign import Softsign

rng = np.random.default_rng(0)

builder = kir.Builder()
x = builder.input("x", (32, 64))
products = [builder.matmul(x, rng.standard_normal((64, 64)) / 8) for _ in range(2)]
module = builder.finish({"y": builder.emit(Softsign(builder.add(*products), knee=2.0))})
module = kir.Pipeline("print-critical-path, factor-matmuls, print-critical-path").run(module)

module = kir.parse(str(kir.grad(module, wrt=["x"])))
inputs = {name: rng.standard_normal((32, 64)) for name in module.inputs}
exact = kir.compile(module, "reference").run(inputs)["d_x"]
on_tpu = kir.compile(module, "tpu").run(inputs)["d_x"]
error = np.linalg.norm(on_tpu - exact) / np.linalg.norm(exact)
print(f"the gradient through softsign differs by {error:.1%} on the TPU")

naive = kir.load(Path(__file__).with_name("naive.kir"))
inputs = {name: rng.standard_normal((128, 1024)) for name in naive.inputs}
before = kir.compile(naive).run(inputs)
after = kir.compile(naive, pipeline=["double-buffer", kir.default_pipeline()]).run(inputs)
same = "the same" if np.array_equal(before["c"], after["c"]) else "DIFFERENT"
print(f"double-buffer: {before.report.total_cycles} -> {after.report.total_cycles} cycles, with {same} bits")
