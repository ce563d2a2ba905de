"""The first difference between two calls, or two units of calls."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

from kohaku_ir.dialects.choreo.canonical import Form
from kohaku_ir.dialects.choreo.sections import Invocation
from kohaku_ir.ir.op import Op
from kohaku_ir.repetition.runs import numbered
from kohaku_ir.text.printer import Printer


class Difference(NamedTuple):
    op: Op
    """Of the second call."""
    field: str
    values: tuple[str, str]


def between_tensors(first: Invocation, second: Invocation) -> Iterator[Difference]:
    """Other shapes or layouts make other sections, so they are the better reason where there are both."""
    plain = Printer({})
    for (a, _), (b, _) in zip(first.bindings, second.bindings, strict=False):
        for field in ("role", "type"):
            if getattr(a, field) != getattr(b, field):
                yield _within(b, field, (getattr(a, field), getattr(b, field)), (plain, plain))


def between_sections(first: Form, second: Form) -> Iterator[Difference]:
    if first.lines == second.lines:
        return
    at = next(n for n, (a, b) in enumerate(itertools.zip_longest(first.lines, second.lines)) if a != b)
    a, b = (form.ops[at] if at < len(form.ops) else None for form in (first, second))
    if a is None or b is None or a.name != b.name:
        names = (a.name if a else "nothing", b.name if b else "nothing")
        yield Difference(b or first.ops[at], "name", names)
        return
    for field in (*a.fields, "parent"):
        values = getattr(a, field), getattr(b, field)
        if first.printer.value(values[0]) != second.printer.value(values[1]):
            yield _within(b, field, values, (first.printer, second.printer))


def _within(op: Op, field: str, values: tuple[Any, Any], printers: tuple[Printer, Printer]) -> Difference:
    """Narrowed to the innermost field of a record that differs."""
    a, b = values
    while type(a) is type(b) and attrs.has(type(a)) and not isinstance(a, Op):
        names = (each.name for each in attrs.fields(type(a)))
        name = next(
            (n for n in names if printers[0].value(getattr(a, n)) != printers[1].value(getattr(b, n))), ""
        )
        if not name:
            break
        field, a, b = f"{field}.{name}", getattr(a, name), getattr(b, name)
    return Difference(op, field, (printers[0].value(a), printers[1].value(b)))


def in_sharing(first: list[Invocation], second: list[Invocation]) -> Iterator[tuple[int, Difference]]:
    """Where one unit uses a tensor again and the other does not, with the call's place in the unit."""
    places = [(at, number) for at, call in enumerate(first) for number in range(len(call.bindings))]
    patterns = [numbered(t for call in unit for t, _ in call.bindings) for unit in (first, second)]

    def described(pattern: list[int], use: int) -> str:
        at, number = places[pattern.index(pattern[use])]
        back = places[use][0] - at
        where = f" of the call {back} before" if back > 0 else ""
        return (
            "a tensor of its own" if (at, number) == places[use] else f"the same as tensors[{number}]{where}"
        )

    for use, ((at, number), a, b) in enumerate(zip(places, *patterns, strict=False)):
        if a != b:
            values = described(patterns[0], use), described(patterns[1], use)
            yield at, Difference(second[at].call, f"tensors[{number}]", values)
