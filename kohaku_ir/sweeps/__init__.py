"""Estimates of one model over machines, their keys, batch sizes and pipelines."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from kohaku_ir.machine import MachineLike
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.runtime.compiler import default_pipeline
from kohaku_ir.runtime.executable import Progress
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.sweeps.executors import finished_tasks
from kohaku_ir.sweeps.journal import Journal
from kohaku_ir.sweeps.machines import axis, variants_of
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
    vary: Mapping[str, Any] | None = None,
    rank: bool = False,
) -> Sweep:
    """Compile a model for "tpu" and estimate its cycles at every combination of the values given.

    `model` is a file, a module, or a function from a batch size to a module. `pipelines` maps labels to
    pipelines. `executor` is any `concurrent.futures.Executor`, a Dask client or the address of a Dask
    scheduler; without one, `workers` local processes do the work. Each finished point is kept in `journal`,
    a JSON file, and is not computed again. A point that fails has an `error`, and the others go on.

    `vary` maps keys of a machine's file to the values that they take. With `rank`, only one key changes at a
    time, and the change that saves most comes first; without `vary`, each resource is doubled in turn.
    """
    variants = variants_of(machines, dram_latencies, vary, rank)
    sizes = axis("batches", batches)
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
    series: defaultdict[Hashable, list[int]] = defaultdict(list)
    for (base, changes, machine), (batch, module), label in itertools.product(
        variants, modules.items(), passes
    ):
        figures: dict[str, Any] | None
        if isinstance(machine, str) or isinstance(module, str):
            figures = {"error": machine if isinstance(machine, str) else module}
        elif (figures := kept.find(task := Task(module, machine, passes[label]))) is None:
            tasks[len(points)] = task
        series[base, batch, label].append(len(points))
        latency = changes.get("dram_latency", base.dram_latency)
        place = (base.name, latency, batch, label, isinstance(machine, str) or machine.extrapolated)
        points.append(SweepPoint(*place, changes=dict(changes), **figures or {}))

    advance: Callable[[int, int], None] = progress or (lambda done, total: None)
    done = len(points) - len(tasks)
    advance(done, len(points))
    with finished_tasks(tasks, executor, workers) as finished:
        for index, figures in finished:
            points[index] = attrs.evolve(points[index], **figures)
            kept.add(tasks[index], figures)
            done += 1
            advance(done, len(points))
    if not rank and not vary:
        return Sweep(tuple(points))
    for indices in series.values():
        first = points[indices[0]].total_cycles
        for index in indices:
            if first and (cycles := points[index].total_cycles):
                points[index] = attrs.evolve(points[index], speedup=first / cycles)
    if rank:
        points = [each for indices in series.values() for each in _ranked([points[at] for at in indices])]
    return Sweep(tuple(points))


def _ranked(points: list[SweepPoint]) -> list[SweepPoint]:
    """The machine as it is stays in front, and failures come last."""
    return [points[0], *sorted(points[1:], key=lambda point: point.total_cycles or math.inf)]


def _labelled(pipelines: Any) -> dict[str, Pipeline]:
    """None stands for the default pipeline. Those that come without labels are numbered."""
    if not isinstance(pipelines, Mapping):
        listed = axis("pipelines", [pipelines] if isinstance(pipelines, Pipeline) else pipelines)
        pipelines = {"default" if each is None else str(n): each for n, each in enumerate(listed, 1)}
    return {
        str(label): default_pipeline() if each is None else Pipeline(each)
        for label, each in axis("pipelines", pipelines.items())
    }
