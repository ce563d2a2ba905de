"""Tables, JSON and progress bars. Results go to standard output, and all else to standard error."""

import contextlib
import json
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from kohaku_ir.runtime import summary
from kohaku_ir.runtime.executable import Progress
from kohaku_ir.support.tables import Table

_QUIET_SECONDS = 0.5


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], align: str, file: TextIO | None = None
) -> None:
    """`align` has "<" or ">" for each column. On a terminal, text folds to fit."""
    file = file or sys.stdout
    width = shutil.get_terminal_size().columns if file.isatty() else None
    print(Table(headings, list(rows), align).text(width), file=file)


def print_report(report: Any, *, fusions: bool = False) -> None:
    by_fusion = fusions and summary.has_fusions(report)
    print_table(*(summary.fusion_table(report) if by_fusion else summary.layer_table(report)))
    print(f"\n{summary.headline(report)}", *summary.shares(report), sep="\n")


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Progress | None]:
    """A callback for `Executable.run`, whose bar appears on a terminal once the run proves long."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    bar = progress.Progress(console=console.Console(stderr=True), transient=True)
    task, started = bar.add_task(title), time.monotonic()

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total or None)
        if time.monotonic() - started > _QUIET_SECONDS:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
