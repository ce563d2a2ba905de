"""A section's text with everything numbered by first appearance, and the keys that are made from it."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from kohaku_ir.dialects.choreo.resources import Param
from kohaku_ir.dialects.choreo.sections import Engine, Section
from kohaku_ir.ir.op import Op, flatten
from kohaku_ir.text.printer import Printer


class Form(NamedTuple):
    """Sections with equal `lines` do the same, if their `params` are bound alike."""

    ops: list[Op]
    """The engines and all in them, then the declarations in the order in which those first name them."""
    lines: tuple[str, ...]
    """One for each of `ops`."""
    printer: Printer

    @property
    def params(self) -> list[Param]:
        return [op for op in self.ops if isinstance(op, Param)]


class _Numbering(Printer):
    def __init__(self, programs: list[Op]) -> None:
        self.ops = programs
        self._numbers = {op: f"%{number}" for number, op in enumerate(programs)}
        self._declared = 0
        super().__init__(self._numbers)

    def value(self, value: Any) -> str:
        if isinstance(value, Op) and value not in self._numbers:
            self._numbers[value] = f"%{value.prefix or 'd'}{self._declared}"
            self._declared += 1
            self.ops.append(value)
        return super().value(value)

    def describe(self, op: Op) -> str:
        return f"{self._numbers.get(op.parent, '')} {op.name} {self.fields(op, op.fields)}"  # type: ignore[arg-type]


class _Forgetting(_Numbering):
    """Leaves out tensors and each op's `placement`, and numbers its `site_fields`."""

    def __init__(self, programs: list[Op]) -> None:
        super().__init__(programs)
        self._sites: dict[str, int] = {}

    def value(self, value: Any) -> str:
        return "%tensor" if isinstance(value, Param) else super().value(value)

    def fields(self, owner: Any, names: Any) -> list[str]:
        sites = getattr(owner, "site_fields", ())
        left_out = (*sites, *getattr(owner, "placement", ()))
        numbered = [str(self._sites.setdefault(getattr(owner, name), len(self._sites))) for name in sites]
        return numbered + super().fields(owner, [name for name in names if name not in left_out])


def form_of(section: Section) -> Form:
    printer = _Numbering(flatten(section.engines))
    lines: list[str] = []
    unnamed = iter(section.body)
    while True:
        # Describing an op may add to `printer.ops`.
        while len(lines) < len(printer.ops):
            lines.append(printer.describe(printer.ops[len(lines)]))
        unused = next((op for op in unnamed if op not in printer.names), None)
        if unused is None:
            return Form(printer.ops, tuple(lines), printer)
        printer.value(unused)


def shape_of(section: Section) -> int:
    """64 bits that are equal for sections of one dataflow, whatever its tensors and wherever it runs."""
    printer = _Forgetting(flatten(engine for engine in section.engines if engine.body.first))
    return int(_hashed([printer.describe(op) for op in printer.ops])[:16], 16)


def digest(section: Section) -> str:
    """Equal for sections of one form whose parameters and engines also stand in the same places."""
    if section._place.digest is None or not section._place.checked:
        form = form_of(section)
        params = [form.printer.value(param) for param in section.params]
        engines = [at for at, op in enumerate(section.body) if isinstance(op, Engine)]
        section._place.digest = f"{_hashed(form.lines)} {params} {engines}"
    return section._place.digest


def form_digest(section: Section) -> str:
    return digest(section).partition(" ")[0]


def _hashed(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()
