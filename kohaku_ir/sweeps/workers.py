"""What a worker does for one point, and the executors that workers run on."""

import contextlib
import hashlib
import inspect
import pickle
import threading
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kohaku_ir.machine import Machine
from kohaku_ir.manager.pipeline import FixedPoint, Pipeline
from kohaku_ir.module import Module
from kohaku_ir.runtime.compiler import compile
from kohaku_ir.support.errors import KohakuError, describe_exception
from kohaku_ir.support.plugins import load_file, loaded_files

if TYPE_CHECKING:
    from concurrent.futures import Executor

FIGURES = ("total_cycles", "share_of_peak", "rounds", "host_waits")
Figures = dict[str, Any]
"""The `FIGURES` of an estimate, or an "error"."""
Finished = Generator[tuple[int, Figures], None, None]

_CONNECT_SECONDS = 10
_loading = threading.Lock()


class Parcel(NamedTuple):
    """A module or a pipeline, pickled once for all its points. Passes of a script or notebook go by value."""

    raw: bytes
    digest: str
    files: tuple[Path, ...]
    """Those given to `--load`, which a worker must run before it can unpickle."""

    @classmethod
    def of(cls, value: Module | Pipeline) -> "Parcel":
        import cloudpickle

        try:
            raw = cloudpickle.dumps(value)
        except Exception as error:
            raise KohakuError(f"a pass cannot be sent to the workers: {error}") from error
        files = loaded_files()
        texts = [str(value), *(path.read_bytes().hex() for path in files if path.is_file())]
        texts += _sources(value) if isinstance(value, Pipeline) else []
        return cls(raw, hashlib.sha256(repr(texts).encode()).hexdigest(), files)

    def open(self) -> Any:
        with _loading:
            for path in self.files:
                if path not in loaded_files() and path.is_file():
                    load_file(path)
            return pickle.loads(self.raw)


def _sources(pipeline: Pipeline) -> Iterator[str]:
    for step in pipeline:
        if isinstance(step, FixedPoint):
            yield from _sources(Pipeline(step.passes))
        with contextlib.suppress(OSError, TypeError):
            yield inspect.getsource(step.run)


class Task(NamedTuple):
    module: Parcel
    machine: Machine
    pipeline: Parcel


def estimate(task: Task) -> Figures:
    """Errors come back as text, since not every exception survives pickling."""
    try:
        report = compile(task.module.open(), machine=task.machine, pipeline=task.pipeline.open()).estimate()
    except Exception as error:
        return {"error": describe_exception(error)}
    return {name: getattr(report, name) for name in FIGURES}


@contextlib.contextmanager
def finished_tasks(
    tasks: Mapping[int, Task], executor: "Executor | str | None", workers: int | None
) -> Iterator[Finished]:
    """Each task's key and figures as it ends. Leaving the block cancels the rest."""
    if executor is None:
        finished = _locally(tasks, workers)
    elif isinstance(executor, str):
        finished = _on_dask(tasks, executor)
    elif hasattr(executor, "submit"):
        finished = _on(tasks, executor)
    else:
        raise KohakuError(f"executor is an Executor or a Dask scheduler's address, not {executor!r:.80}")
    with contextlib.closing(finished):
        yield finished


def _on(tasks: Mapping[int, Task], executor: "Executor", *, cancel: bool = True) -> Finished:
    from concurrent.futures import as_completed

    futures = {}
    try:
        for key, task in tasks.items():
            try:
                futures[executor.submit(estimate, task)] = key
            except RuntimeError as error:  # it is broken or shut down
                yield key, _lost(error)
        for future in as_completed(futures):
            try:
                figures = future.result()
            except Exception as error:
                figures = _lost(error)
            yield futures[future], figures
    finally:
        for future in futures if cancel else ():
            future.cancel()


_LOST = "its worker was lost, perhaps for want of memory"


def _lost(error: Exception) -> Figures:
    return {"error": f"{_LOST} ({type(error).__name__}: {' '.join(str(error).split()):.200})"}


def _locally(tasks: Mapping[int, Task], workers: int | None) -> Finished:
    """A process that dies takes its pool along, so the tasks lost with it run again one at a time."""
    import loky

    lost = []
    with contextlib.closing(_in_processes(tasks, workers or loky.cpu_count())) as finished:
        for key, figures in finished:
            if figures.get("error", "").startswith(_LOST):
                lost.append(key)
            else:
                yield key, figures
    for key in sorted(lost):
        yield from _in_processes({key: tasks[key]}, 1)


def _in_processes(tasks: Mapping[int, Task], workers: int) -> Finished:
    # Unlike the standard pool, loky's needs no `__main__` guard in the user's script and can kill workers.
    import signal

    import loky

    if not tasks:
        return
    ignore_ctrl_c = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
    pool = loky.ProcessPoolExecutor(min(workers, len(tasks)), **ignore_ctrl_c)
    try:
        yield from _on(tasks, pool, cancel=False)
    finally:
        pool.shutdown(kill_workers=True)


def _on_dask(tasks: Mapping[int, Task], address: str) -> Finished:
    if not tasks:
        return
    try:
        import distributed
    except ImportError:
        raise KohakuError("a Dask cluster needs Dask; run `pip install 'kohaku_ir[dask]'`") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise KohakuError(f"cannot reach a Dask scheduler at {address!r}: {error}") from error
    with client:
        yield from _on(tasks, client.get_executor(pure=False))
