"""Records: the frozen values, other than numbers, strings and tuples, that an op's fields may hold."""

import functools
import types
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import attrs

from kohaku_ir.support.errors import KohakuError, unknown

__all__ = ["RECORDS", "fields_of", "mistyped_field", "record", "register", "stored_name"]

RECORDS: dict[str, type] = {}


def register(table: dict[str, Any], kind: str, name: str, entry: Any) -> None:
    """Enter a definition by name. Running the same definition again, as in a notebook, replaces it."""
    known = table.get(name)
    if known is not None and (known.__module__, known.__qualname__) != (entry.__module__, entry.__qualname__):
        raise KohakuError(
            f"the {kind} {name!r} is already defined by {known.__module__}.{known.__qualname__}"
        )
    table[name] = entry


if TYPE_CHECKING:
    # Type checkers know what attrs makes of a class only under its own name.
    from attrs import frozen as record
else:

    def record(cls: type) -> type:
        """Make a frozen attrs class that prints and parses as `Name(field=value, ...)`.

        It gains `replace(**fields)`. A class that is renamed keeps its old name in files by `stored_name`.
        """
        frozen = attrs.frozen(cls)
        if not hasattr(frozen, "replace"):
            frozen.replace = replace
        register(RECORDS, "record", stored_name(frozen), frozen)
        return frozen


def stored_name(cls: type) -> str:
    name: str = vars(cls).get("stored_name", cls.__name__)
    return name


def replace(self: Any, /, **fields: Any) -> Any:
    """A copy with those fields changed."""
    known = fields_of(type(self))
    for name in fields:
        if name not in known:
            raise unknown(f"field of {type(self).__name__}", name, known)
    return attrs.evolve(self, **fields)


def fields_of(cls: Any) -> dict[str, Any]:
    """The attrs fields that an op, record or pass is made from, by name."""
    return {field.name: field for field in attrs.fields(cls) if field.init}


def _test_for(hint: Any) -> Callable[[Any], bool]:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda value: True
    if hint is int:
        return lambda value: type(value) is int and -(1 << 63) <= value < 1 << 63
    if hint is float:
        return lambda value: type(value) is float or (type(value) is int and value.bit_length() < 1024)
    if origin is Literal:
        return lambda value: isinstance(value, str | int) and value in args
    if origin in (typing.Union, types.UnionType):
        options = [_test_for(arg) for arg in args]
        return lambda value: any(option(value) for option in options)
    if origin is tuple and args[-1] is ...:
        each = _test_for(args[0])
        return lambda value: type(value) is tuple and all(map(each, value))
    if origin is tuple:
        parts = [_test_for(arg) for arg in args]
        return lambda value: (
            type(value) is tuple
            and len(value) == len(parts)
            and all(part(item) for part, item in zip(parts, value, strict=True))
        )
    kind = origin or hint
    return lambda value: (
        isinstance(value, kind) and (stored_name(type(value)) not in RECORDS or mistyped_field(value) is None)
    )


def _sure_kinds(hint: Any) -> tuple[type, ...]:
    """Classes whose instances all match the hint, which spares most fields the full test."""
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    return tuple(
        kind for kind in options if kind in (str, types.NoneType) or getattr(kind, "trusted_in_fields", False)
    )


@functools.cache
def _field_tests(cls: type) -> list[tuple[str, tuple[type, ...], Callable[[Any], bool], Any]]:
    hints = typing.get_type_hints(cls)
    return [(name, _sure_kinds(hints[name]), _test_for(hints[name]), hints[name]) for name in fields_of(cls)]


def mistyped_field(value: Any) -> str | None:
    """Describe the first field of an attrs instance that does not match its annotation, if any."""
    cls: type = type(value)
    for name, sure, test, hint in _field_tests(cls):
        field = getattr(value, name)
        if not (isinstance(field, sure) or test(field)):
            expected = hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
            if type(field) is int and field.bit_length() > 63:
                expected += " of at most 64 bits"
            return f"{name} must be {expected}, not {field!r:.80}"
    return None
