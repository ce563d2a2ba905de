"""Tables, JSON and progress bars. Results go to standard output, and all else to standard error."""

import contextlib
import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from kohaku_ir.runtime import summary
from kohaku_ir.runtime.executable import Progress

_QUIET_SECONDS = 0.5


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], align: str, file: TextIO | None = None
) -> None:
    """`align` has "<" or ">" for each column. Cells are plain text, whatever characters they hold."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading, side in zip(headings, align, strict=True):
        table.add_column(
            heading, justify="left" if side == "<" else "right", overflow="fold", no_wrap=side == ">"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    file = file or sys.stdout
    console = Console(file=file, width=None if file.isatty() else 160)
    with console.capture() as captured:
        console.print(table)
    print(*map(str.rstrip, captured.get().splitlines()), sep="\n", file=file)


def print_report(report: Any) -> None:
    print_table(summary.HEADINGS, summary.layer_rows(report), summary.ALIGN)
    print(f"\n{summary.headline(report)}")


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
