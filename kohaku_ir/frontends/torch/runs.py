"""The record of what models under `torch.compile` have run."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from kohaku_ir.runtime.executable import Executable


class Run(NamedTuple):
    kind: str
    """One of "forward" and "backward", or "inference" where no gradient is wanted."""
    executable: Executable
    report: Any


_RECORDS: dict[object, list[Run]] = {}


@contextlib.contextmanager
def record_runs() -> Iterator[list[Run]]:
    """A list that gains a `Run` whenever a graph of `torch.compile` runs within the block."""
    key = object()
    try:
        yield _RECORDS.setdefault(key, [])
    finally:
        del _RECORDS[key]


def note(run: Run) -> None:
    for record in list(_RECORDS.values()):
        record.append(run)
