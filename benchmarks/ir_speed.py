"""Building, rewriting and verifying a long chain of ops, beside xDSL and torch.fx; and how cost grows.

    pip install -e '.[benchmarks]'
    python benchmarks/ir_speed.py [--ops 100000]

Times are CPU seconds, the best of three. Rewriting replaces every tenth op.
"""

import argparse
import gc
import operator
import os
import pickle
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import kohaku_ir as kir
from kohaku_ir.dialects import tensor

REPEATS = 3


class Kohaku:
    def build(self, count: int) -> None:
        b = kir.Builder()
        x = y = b.input("x", (8,))
        for _ in range(count):
            y = b.add(y, x)
        self.module = b.finish({"y": y})

    def rewrite(self) -> None:
        rewriter = kir.Rewriter(self.module)
        for op in list(self.module.walk(tensor.Add))[::10]:
            rewriter.replace(op, tensor.Mul(op.a, op.b))

    def forget(self) -> None:
        """The verifier remembers what it has checked; make it look at every op, as xDSL's does."""
        for op in self.module.walk():
            op._place.checked = op._place.inferred = False
        self.module.version += 1

    def verify(self) -> None:
        kir.verify(self.module)


class Xdsl:
    def __init__(self) -> None:
        from xdsl import ir, rewriter
        from xdsl.dialects import arith, builtin, func

        self.ir, self.rewriter, self.arith, self.builtin, self.func = ir, rewriter, arith, builtin, func

    def build(self, count: int) -> None:
        vector = self.builtin.TensorType(self.builtin.f32, [8])
        block = self.ir.Block(arg_types=[vector])
        x = y = block.args[0]
        for _ in range(count):
            add = self.arith.AddfOp(y, x)
            block.add_op(add)
            y = add.result
        block.add_op(self.func.ReturnOp(y))
        self.module = self.builtin.ModuleOp(
            [self.func.FuncOp("f", ([vector], [vector]), self.ir.Region(block))]
        )

    def rewrite(self) -> None:
        for op in [op for op in self.module.walk() if isinstance(op, self.arith.AddfOp)][::10]:
            self.rewriter.Rewriter.replace_op(op, self.arith.MulfOp(op.lhs, op.rhs))

    def verify(self) -> None:
        self.module.verify()


class Fx:
    def __init__(self) -> None:
        import torch.fx

        self.fx = torch.fx

    def build(self, count: int) -> None:
        self.module = graph = self.fx.Graph()
        x = y = graph.placeholder("x")
        for _ in range(count):
            y = graph.call_function(operator.add, (y, x))
        graph.output(y)

    def rewrite(self) -> None:
        for node in [node for node in self.module.nodes if node.target is operator.add][::10]:
            with self.module.inserting_after(node):
                node.replace_all_uses_with(self.module.call_function(operator.mul, node.args))
            self.module.erase_node(node)

    def verify(self) -> None:
        self.module.lint()


def seconds(work: Callable[..., Any], *args: Any) -> float:
    gc.collect()
    started = time.process_time()
    work(*args)
    return time.process_time() - started


def measure(framework: Any, count: int) -> list[float]:
    runs = []
    for _ in range(REPEATS):
        framework.module = None
        built, rewritten = seconds(framework.build, count), seconds(framework.rewrite)
        getattr(framework, "forget", list)()
        runs.append((built, rewritten, seconds(framework.verify)))
    framework.module = None
    return [min(column) for column in zip(*runs, strict=True)]


def compare(count: int) -> None:
    frameworks = {"kohaku_ir": Kohaku(), "xDSL": Xdsl(), "torch.fx": Fx()}
    gc.freeze()  # or each collection would walk all of torch
    times = {name: measure(framework, count) for name, framework in frameworks.items()}
    print(f"{count} ops".ljust(14) + "".join(title.rjust(18) for title in ("build", "rewrite", "verify")))
    for name, row in times.items():
        cells = [
            f"{taken:.2f} s ({taken / ours:.1f}x)"
            for taken, ours in zip(row, times["kohaku_ir"], strict=True)
        ]
        print(name.ljust(14) + "".join(cell.rjust(18) for cell in cells))


def growth(count: int) -> None:
    jobs: dict[str, Callable[[kir.Module, str], Any]] = {
        "print": lambda module, text: str(module),
        "parse": lambda module, text: kir.parse(text),
        "copy": lambda module, text: module.copy(),
        "pickle": lambda module, text: pickle.dumps(module),
        "DOT text": lambda module, text: kir.to_dot(module).source,
    }
    columns = []
    for size in (count // 10, count):
        framework = Kohaku()
        tracemalloc.start()
        framework.build(size)
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        module, text = framework.module, str(framework.module)
        times = [min(seconds(job, module, text) for _ in range(REPEATS)) for job in jobs.values()]
        columns.append([*times, megabytes])
    print(f"\n{'':14}{count // 10:>10}{count:>10}     ratio")
    for name, small, large in zip([*(f"{name}, s" for name in jobs), "memory, MB"], *columns, strict=True):
        print(f"{name:14}{small:10.2f}{large:10.2f}{large / small:10.1f}")


def start_up() -> None:
    """With bytecode cached, as it is once a package is installed."""
    print()
    commands = {"import": ["-c", "import kohaku_ir"], "--help": ["-m", "kohaku_ir", "--help"]}
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        for title, arguments in commands.items():
            best = float("inf")
            for _ in range(6):
                started = time.perf_counter()
                subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=env)
                best = min(best, time.perf_counter() - started)
            print(f"{title:14}{best:10.2f} s of wall time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", type=int, default=100_000)
    ops = parser.parse_args().ops
    compare(ops)
    growth(ops)
    start_up()
