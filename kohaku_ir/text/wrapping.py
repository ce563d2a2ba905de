"""Breaks a long line of the text form. A backslash at the end of a line continues it."""

import re
from typing import NamedTuple

from kohaku_ir.text.tokens import CONTINUED

WIDTH = 110
_STRING_OR_MARK = re.compile(r'"(?:[^"\\]|\\.)*"|[ (\[<)\]>]')


class _Space(NamedTuple):
    at: int
    depth: int
    """The brackets around it."""
    in_string: bool = False


def wrapped(line: str) -> str:
    if len(line) <= WIDTH:
        return line
    start = len(line) - len(line.lstrip())
    rows, prefix, indent = [], line[:start], line[:start] + "    "
    spaces = _spaces(line, start)
    while len(prefix) + len(line) - start > WIDTH and spaces:
        room = WIDTH - len(prefix) - len(f' " {CONTINUED}')
        fitting = [space for space in spaces if space.at - start <= room] or spaces[:1]
        # The last of the least nested, so that a record stays whole if it can.
        chosen = min(reversed(fitting), key=lambda space: space.depth)
        # Strings that follow each other are read as one.
        close, reopen = (' "', '"') if chosen.in_string else ("", "")
        rows.append(f"{prefix}{line[start : chosen.at]}{close} {CONTINUED}")
        start, prefix, spaces = chosen.at + 1, indent + reopen, spaces[spaces.index(chosen) + 1 :]
    return "\n".join([*rows, prefix + line[start:]])


def _spaces(line: str, start: int) -> list[_Space]:
    """Where the line may be broken. A string is broken only between the steps of a formula."""
    spaces, depth = [], 0
    for match in _STRING_OR_MARK.finditer(line, start):
        mark, at = match[0], match.start()
        if mark.startswith('"'):
            spaces += [_Space(at + step.end() - 1, depth + 1, True) for step in re.finditer("; ", mark)]
        elif mark in "([<":
            depth += 1
        elif mark in ")]>":
            depth -= 1
        elif line[at + 1] not in "={" and line[at - 1] not in ":=":
            spaces.append(_Space(at, depth))
    return spaces
