"""Machines described in TOML."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from kohaku_ir.machine.hardware import Machine, range_fault
from kohaku_ir.machine.keys import KEYS, KeyConflict, described, key_fault
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.files import read_text
from kohaku_ir.text.tokens import ParseError

VERSION = 2
"""Version 2 adds the keys for bursts, for what is in flight, and for where cores attach."""


def load_machine(path: str | os.PathLike[str]) -> Machine:
    """Read a machine's file. What it leaves out is as on "6+4", but for rows, which hold two clusters."""
    if not isinstance(path, str | os.PathLike):
        raise KohakuError(f"load_machine takes the path of a .toml file, not {path!r:.80}")
    file = _File(Path(path).expanduser())
    given = file.table()
    # A newer file may have keys that are unknown here, so its version is the first thing to say.
    for key in sorted(given, key=lambda key: key != "version"):
        if fault := _fault(key, given[key]):
            raise file.error_at(key, fault)
    if not given.keys() - {"name", "version"}:
        raise KohakuError(f"{path} describes no machine; give at least clusters and cores")
    try:
        return described(given.get("name", file.path.stem), given)
    except KeyConflict as conflict:
        raise file.error_at(conflict.key, str(conflict)) from None


def _fault(key: str, value: object) -> str | None:
    if key == "name":
        is_name = isinstance(value, str) and value.strip() and value.isprintable()
        return None if is_name else f"name must be one line of text in quotes, not {value!r:.40}"
    if key == "version":
        return range_fault(key, value, 1, VERSION, "upgrade kohaku_ir to read this file")
    if key in KEYS:
        return key_fault(key, value)
    if isinstance(value, dict):
        return f"a machine's file has no tables such as {key!r:.40}; write each key at the top"
    return str(unknown("key", key, [*KEYS, "name", "version"]))


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines = re.split(r"\r\n|\r|\n", read_text(path))

    def table(self) -> dict[str, Any]:
        try:
            return tomllib.loads("\n".join(self._lines))
        except tomllib.TOMLDecodeError as error:
            # Before Python 3.14 the place is only in the message.
            message, _, place = str(error).rpartition(" (at ")
            numbers = [*map(int, re.findall(r"\d+", place))] or [len(self._lines), len(self._lines[-1]) + 1]
            raise self._error(f"not valid TOML: {message:.200}", *numbers) from None
        except (RecursionError, ValueError):
            raise KohakuError(f"{self.path} holds a value that is too deep or too long to read") from None

    def error_at(self, key: str, message: str) -> KohakuError:
        pattern = re.compile(rf"""[ \t\[]*+(["']?{re.escape(key)}["']?)[ \t]*[=.\]]""")
        for number, line in enumerate(self._lines, 1):
            if match := pattern.match(line):
                return self._error(message, number, match.start(1) + 1)
        return KohakuError(f"{self.path}: {message}")

    def _error(self, message: str, line: int, column: int) -> ParseError:
        return ParseError(message, str(self.path), line, column, self._lines[line - 1])
