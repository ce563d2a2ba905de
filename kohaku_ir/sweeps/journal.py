"""The finished points of sweeps, in a file that is whole at every moment."""

import functools
import json
import os
import warnings
from pathlib import Path

from kohaku_ir.ir.op import OPS
from kohaku_ir.ir.records import RECORDS
from kohaku_ir.manager.pipeline import Pipeline
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError, KohakuWarning
from kohaku_ir.support.files import read_text, require_writable, write_files
from kohaku_ir.support.overwriting import allow_rewriting
from kohaku_ir.support.plugins import loaded_files
from kohaku_ir.sweeps.fingerprints import compiler_digest, fingerprint
from kohaku_ir.sweeps.workers import FIGURES, Figures, Parcel, Task

VERSION = 2
"""Version 2 adds each point's limit and bound. A point without them is kept, but is computed again."""
_TYPES = dict.fromkeys(FIGURES, (int, float)) | {"limit": (str,)}
_NEWER = ("limit", "bound")


class Journal:
    """Figures by a digest of all that they depend on. Failures are not kept, so they are tried again."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = None if path is None else Path(path)
        if self._path is not None:
            require_writable(self._path)

    @functools.cached_property
    def _points(self) -> dict[str, Figures]:
        """Read after the model and machines, so that one of those is refused as an input, not as damaged."""
        if self._path is None:
            return {}
        allow_rewriting(self._path)
        return read_journal(self._path)

    def parcel(self, value: Module | Pipeline) -> Parcel:
        return Parcel.of(value, None if self._path is None else _digest(value))

    def find(self, task: Task) -> Figures | None:
        figures = self._points.get(_key(task) or "", {})
        return figures if len(figures) == len(FIGURES) else None

    def add(self, task: Task, figures: Figures) -> None:
        key = _key(task)
        if self._path is not None and key is not None and "error" not in figures:
            # Another sweep may have written to the file meanwhile.
            points = read_journal(self._path) | {key: figures}
            text = json.dumps({"sweep_journal": VERSION, "points": points}, indent=1, sort_keys=True)
            write_files({self._path: f"{text}\n".encode()})


def read_journal(path: Path) -> dict[str, Figures]:
    if not path.exists():
        return {}
    try:
        stored = json.loads(read_text(path))
        if stored["sweep_journal"] not in range(1, VERSION + 1):
            raise KohakuError(f"{path} is the journal of a newer kohaku_ir; upgrade, or name another file")
        points = {
            key: {name: each[name] for name in FIGURES if name in each or name not in _NEWER}
            for key, each in stored["points"].items()
        }
        if not all(isinstance(each[name], _TYPES[name]) for each in points.values() for name in each):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise KohakuError(f"{path} is damaged or is no sweep's journal; delete it, or name another") from None
    return points


def _key(task: Task) -> str | None:
    digests = (task.module.digest, task.pipeline.digest)
    return None if None in digests else fingerprint([*digests, repr(task.machine)])[:32]


def _digest(value: Module | Pipeline) -> str | None:
    text = str(value)
    # A text gives only the names of ops and records, which may be the user's own.
    named = {name: cls for name, cls in sorted((OPS | RECORDS).items()) if name in text}
    plugins = [path.read_bytes() for path in loaded_files() if path.is_file()]
    try:
        return fingerprint(
            [compiler_digest(), plugins, named, value if isinstance(value, Pipeline) else text]
        )
    except Exception as error:  # pickling runs the user's code
        reason = f"the journal keeps no point of a pass or op whose values it cannot compare: {error}"
        warnings.warn(reason, KohakuWarning, stacklevel=2)
        return None
