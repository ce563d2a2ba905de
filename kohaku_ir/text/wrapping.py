"""Breaks a long line of the text form. A backslash at the end of a line continues it."""

import re

from kohaku_ir.text.tokens import CONTINUED

WIDTH = 110
_STRING_OR_MARK = re.compile(r'"(?:[^"\\]|\\.)*"|[ (\[<)\]>]')


def wrapped(line: str) -> str:
    if len(line) <= WIDTH:
        return line
    start = len(line) - len(line.lstrip())
    indent = line[:start] + "    "
    spaces = _spaces(line, start)
    rows, prefix = [], line[:start]
    while len(prefix) + len(line) - start > WIDTH:
        later = [(at, depth) for at, depth in spaces if at > start]
        if not later:
            break
        fitting = [(at, depth) for at, depth in later if len(prefix) + at - start <= WIDTH - 2] or later[:1]
        # The last of the least nested, so that a record stays whole if it can.
        end, _ = min(reversed(fitting), key=lambda space: space[1])
        rows.append(f"{prefix}{line[start:end]} {CONTINUED}")
        start, prefix = end + 1, indent
    return "\n".join([*rows, prefix + line[start:]])


def _spaces(line: str, start: int) -> list[tuple[int, int]]:
    """Where the line may be broken, and within how many brackets."""
    spaces, depth = [], 0
    for match in _STRING_OR_MARK.finditer(line, start):
        mark, at = match[0], match.start()
        if mark in "([<":
            depth += 1
        elif mark in ")]>":
            depth -= 1
        elif mark == " " and line[at + 1] not in "={" and line[at - 1] not in ":=":
            spaces.append((at, depth))
    return spaces
