"""What a worker does for one point."""

import pickle
import threading
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from kohaku_ir.machine import Machine
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.module import Module
from kohaku_ir.runtime.compiler import compile
from kohaku_ir.support.errors import KohakuError, describe_exception
from kohaku_ir.support.plugins import load_file, loaded_files

FIGURES = ("total_cycles", "share_of_peak", "rounds", "host_waits", "limit", "bound")
Figures = dict[str, Any]
"""The `FIGURES` of an estimate, or an "error"."""

_loading = threading.Lock()


@attrs.frozen(eq=False, repr=False)
class Parcel:
    """A module or a pipeline, pickled once for all its points. Passes of a script or notebook go by value."""

    raw: bytes
    digest: str | None
    """What a journal knows it by. Without one, its points are not kept."""
    files: tuple[Path, ...]
    """Those given to `--load`, which a worker must run before it can unpickle."""
    pipeline: Pipeline | None = None
    """For threads. Unpickled in this process, a pass would keep for good the globals that it has now."""

    @classmethod
    def of(cls, value: Module | Pipeline, digest: str | None) -> "Parcel":
        import cloudpickle

        try:
            raw = cloudpickle.dumps(value)
        except Exception as error:
            raise KohakuError(f"a pass cannot be sent to the workers: {error}") from error
        return cls(raw, digest, loaded_files(), value if isinstance(value, Pipeline) else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (self.raw, self.digest, self.files)

    def open(self) -> Any:
        if self.pipeline is not None:
            return self.pipeline
        with _loading:
            for path in self.files:
                if path not in loaded_files() and path.is_file():
                    load_file(path)
            return pickle.loads(self.raw)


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
