"""The finished points of sweeps, in a file that is whole at every moment."""

import functools
import hashlib
import json
import os
from pathlib import Path

from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.files import read_text, require_writable, write_files
from kohaku_ir.sweeps.workers import FIGURES, Figures, Task

VERSION = 1


class Journal:
    """Figures by a digest of all that they depend on. Failures are not kept, so they are tried again."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = None if path is None else Path(path)
        self._points: dict[str, Figures] = {}
        if self._path is not None:
            require_writable(self._path)
            self._points = read_journal(self._path)

    def find(self, task: Task) -> Figures | None:
        return self._points.get(_key(task)) if self._points else None

    def add(self, task: Task, figures: Figures) -> None:
        if self._path is not None and "error" not in figures:
            # Another sweep may have written to the file meanwhile.
            points = read_journal(self._path) | {_key(task): figures}
            text = json.dumps({"sweep_journal": VERSION, "points": points}, indent=1, sort_keys=True)
            write_files({self._path: f"{text}\n".encode()})


def read_journal(path: Path) -> dict[str, Figures]:
    if not path.exists():
        return {}
    try:
        stored = json.loads(read_text(path))
        if stored["sweep_journal"] != VERSION:
            raise KohakuError(f"{path} is the journal of a newer kohaku_ir; upgrade, or name another file")
        points = {key: {name: each[name] for name in FIGURES} for key, each in stored["points"].items()}
        if not all(isinstance(value, int | float) for each in points.values() for value in each.values()):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise KohakuError(f"{path} is damaged or is no sweep's journal; delete it, or name another") from None
    return points


def _key(task: Task) -> str:
    parts = (_compiler_digest(), task.module.digest, task.machine, task.pipeline.digest)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _compiler_digest() -> str:
    """Of the source, since a checkout's version number stays the same while its passes are edited."""
    package = Path(__file__).parents[1]
    folders = (package, package / "passes", package / "targets")
    digest = hashlib.sha256()
    for path in sorted({path for folder in folders for path in folder.rglob("*.py")}):
        digest.update(path.read_bytes())
    return digest.hexdigest()
