"""What is registered, described from its declarations: the source of listings and reference pages."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

import attrs

from kohaku_ir.ir.op import OPS
from kohaku_ir.ir.records import RECORDS
from kohaku_ir.manager.registry import registered_passes
from kohaku_ir.support.plugins import load_plugins
from kohaku_ir.text.printer import default_texts


@attrs.frozen
class Field:
    name: str
    type: str
    default: str | None
    """As the text form writes it, or None if the field must be given."""

    def __str__(self) -> str:
        return f"{self.name}: {self.type}" + (f" = {self.default}" if self.default is not None else "")


@attrs.frozen
class Entry:
    name: str
    module: str
    description: str
    fields: tuple[Field, ...]
    needs: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        return " ".join(self.description.partition("\n\n")[0].split())

    def as_dict(self) -> dict[str, Any]:
        return attrs.asdict(self)

    def __str__(self) -> str:
        details = [f"option {field}" for field in self.fields] + [f"needs {need}" for need in self.needs]
        return "\n\n".join(filter(None, [self.name, self.description, "\n".join(details)]))


def pass_entries() -> list[Entry]:
    return [
        _entry(name, cls, needs=[f"{need.description}, as after {need.provided_by}" for need in cls.needs])
        for name, cls in registered_passes().items()
    ]


def op_entries() -> list[Entry]:
    load_plugins()
    return [_entry(name, cls, only=cls.fields) for name, cls in sorted(OPS.items())]


def record_entries() -> list[Entry]:
    load_plugins()
    return [_entry(name, cls) for name, cls in sorted(RECORDS.items())]


def _entry(name: str, cls: Any, only: Iterable[str] | None = None, needs: Iterable[str] = ()) -> Entry:
    defaults = default_texts(cls)
    fields = tuple(
        Field(field.name, _type_text(field.type), defaults.get(field.name))
        for field in attrs.fields(cls)
        if field.init and (only is None or field.name in only)
    )
    return Entry(name, cls.__module__, inspect.cleandoc(cls.__doc__ or ""), fields, tuple(needs))


def _type_text(hint: Any) -> str:
    text = hint.__name__ if isinstance(hint, type) else str(hint)
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])", "", text)
