"""Rows of text, set in columns. Cells are plain text, whatever characters they hold."""

import io
from collections.abc import Sequence
from typing import NamedTuple

_UNLIMITED = 100_000
_RULE_UNDER_HEADINGS = "\n".join(["    ", "    ", " -- ", *["    "] * 5])


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str
    """A "<" or a ">" for each column."""

    def without(self, *headings: str) -> "Table":
        kept = [at for at, heading in enumerate(self.headings) if heading not in headings]
        return Table(
            [self.headings[at] for at in kept],
            [[row[at] for at in kept] for row in self.rows],
            "".join(self.align[at] for at in kept),
        )

    def text(self, width: int | None = None) -> str:
        """With a `width`, the columns that are set left fold to fit it."""
        from rich import box, console, table, text

        made = table.Table(box=box.Box(_RULE_UNDER_HEADINGS, ascii=True), show_edge=False, pad_edge=False)
        for heading, side in zip(self.headings, self.align, strict=True):
            justify: console.JustifyMethod = "left" if side == "<" else "right"
            made.add_column(heading, justify=justify, overflow="fold", no_wrap=side == ">")
        for row in self.rows:
            made.add_row(*(text.Text(printable(cell)) for cell in row))
        written = io.StringIO()
        plain = console.Console(
            file=written, width=width or _UNLIMITED, color_system=None, force_jupyter=False
        )
        plain.print(made)
        return "\n".join(map(str.rstrip, written.getvalue().splitlines()))
