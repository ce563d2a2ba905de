"""Estimates of one model over machines, batch sizes and pipelines."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from kohaku_ir.machine import MachineLike, require_programmable, resolve_machine
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.runtime.compiler import default_pipeline
from kohaku_ir.runtime.executable import Progress
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.sweeps.executors import finished_tasks
from kohaku_ir.sweeps.journal import Journal
from kohaku_ir.sweeps.models import Model, modules_of
from kohaku_ir.sweeps.points import SweepPoint
from kohaku_ir.sweeps.results import Sweep
from kohaku_ir.sweeps.workers import Task

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from distributed import Client

__all__ = ["Sweep", "SweepPoint", "sweep"]


def sweep(
    model: Model,
    *,
    machines: Iterable[MachineLike] | MachineLike = "6+4",
    dram_latencies: Iterable[int] | int | None = None,
    batches: Iterable[int] | int | None = None,
    pipelines: Mapping[str, Any] | Iterable[Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    grad: Iterable[str] | str = (),
    executor: "Executor | Client | str | None" = None,
    workers: int | None = None,
    journal: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Sweep:
    """Compile a model for "tpu" and estimate its cycles at every combination of the values given.

    `model` is a file, a module, or a function from a batch size to a module. `pipelines` maps labels to
    pipelines. `executor` is any `concurrent.futures.Executor`, a Dask client or the address of a Dask
    scheduler; without one, `workers` local processes do the work. Each finished point is kept in `journal`,
    a JSON file, and is not computed again. A point that fails has an `error`, and the others go on.
    """
    latencies = _axis("dram_latencies", dram_latencies)
    hardware = [*dict.fromkeys(resolve_machine(m, n) for m in _axis("machines", machines) for n in latencies)]
    for machine in hardware:
        require_programmable(machine)
    for (name, _), count in Counter((each.name, each.dram_latency) for each in hardware).items():
        if count > 1:
            raise KohakuError(f"{count} different machines are named {name!r}; give each a name of its own")
    sizes = _axis("batches", batches)
    for size in sizes:
        if size is not None and (not hasattr(size, "__index__") or isinstance(size, bool) or size < 1):
            raise KohakuError(f"a batch size is a whole number from 1 up, not {size!r:.40}")
    if workers is not None and (executor is not None or not isinstance(workers, int) or workers < 1):
        raise KohakuError("workers is a number of local processes from 1 up, and goes with no executor")
    kept = Journal(journal)
    passes = {label: kept.parcel(pipeline) for label, pipeline in _labelled(pipelines).items()}
    modules = modules_of(model, [size and int(size) for size in sizes], shapes, grad, kept.parcel)

    points: list[SweepPoint] = []
    tasks: dict[int, Task] = {}
    for machine, (batch, module), label in itertools.product(hardware, modules.items(), passes):
        figures: dict[str, Any] | None
        if isinstance(module, str):
            figures = {"error": module}
        elif (figures := kept.find(task := Task(module, machine, passes[label]))) is None:
            tasks[len(points)] = task
        place = (machine.name, machine.dram_latency, batch, label, machine.extrapolated)
        points.append(SweepPoint(*place, **figures or {}))

    advance: Callable[[int, int], None] = progress or (lambda done, total: None)
    done = len(points) - len(tasks)
    advance(done, len(points))
    with finished_tasks(tasks, executor, workers) as finished:
        for index, figures in finished:
            points[index] = attrs.evolve(points[index], **figures)
            kept.add(tasks[index], figures)
            done += 1
            advance(done, len(points))
    return Sweep(tuple(points))


def _axis(name: str, values: Any) -> list[Any]:
    listed = [*values] if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not listed:
        raise KohakuError(f"{name} is empty, so there is nothing to sweep")
    return listed


def _labelled(pipelines: Any) -> dict[str, Pipeline]:
    """None stands for the default pipeline. Those that come without labels are numbered."""
    if not isinstance(pipelines, Mapping):
        listed = _axis("pipelines", [pipelines] if isinstance(pipelines, Pipeline) else pipelines)
        pipelines = {"default" if each is None else str(n): each for n, each in enumerate(listed, 1)}
    return {
        str(label): default_pipeline() if each is None else Pipeline(each)
        for label, each in _axis("pipelines", pipelines.items())
    }
