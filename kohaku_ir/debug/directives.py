"""Comments such as `// pipeline: fold-constants`, by which a `.kir` file says what to do with it."""

import re
from collections.abc import Iterable

import attrs

from kohaku_ir.machine import Machine, resolve_machine
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.text.parser import split_lines
from kohaku_ir.text.tokens import comment_of

_DIRECTIVE = re.compile(r"//\s*([a-z][\w-]*):(?:\s(.*))?")


@attrs.frozen
class Directive:
    line: int
    key: str
    text: str
    trailing: bool
    """Whether an op stands before it on its line."""


def read_directives(text: str) -> list[Directive]:
    found = []
    for number, line in enumerate(split_lines(text), 1):
        comment = comment_of(line) if "//" in line else ""
        match = _DIRECTIVE.fullmatch(comment)
        if match:
            found.append(Directive(number, match[1], (match[2] or "").strip(), comment != line.lstrip()))
    return found


def setting(directives: Iterable[Directive], key: str) -> str | None:
    return next((directive.text for directive in directives if directive.key == key), None)


def machine_of(directives: list[Directive], given: str | None = None) -> Machine:
    latency = setting(directives, "dram-latency")
    if latency is not None and not (latency.isdecimal() and len(latency) < 10):
        raise KohakuError(f"the directive dram-latency takes a whole number, not {latency!r:.40}")
    return resolve_machine(
        given or setting(directives, "machine") or "6+4", int(latency) if latency else None
    )
