"""Modules and values as text."""

import base64
import functools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from kohaku_ir.ir.affine import Affine
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op, flatten
from kohaku_ir.ir.records import stored_name
from kohaku_ir.ir.signature import ModuleOutput
from kohaku_ir.ir.types import TensorType
from kohaku_ir.text.wrapping import wrapped

VERSION = 2
"""The newest. A module is written in the oldest version that has all its ops, so its text never changes."""
EMBEDDED = "base64:"
_INLINE_ELEMENTS = 16


def print_module(module: BaseModule, *, embed: bool = False) -> str:
    """The text. With `embed` it holds large constants too, and so stands alone."""
    ops = flatten(module.body)
    lines = Printer(name_ops(module), embed).lines(module.body)
    if any(op.wraps_lines for op in ops):
        lines = map(wrapped, lines)
    return "\n".join([f"kir {max((op.since for op in ops), default=1)}", *lines, ""])


def large_constants(module: BaseModule) -> dict[str, np.ndarray]:
    """The arrays that the text names by digest."""
    printer = Printer({})
    for op in module.walk():
        printer.fields(op, op.fields)
    return printer.constants


def name_ops(module: BaseModule) -> dict[Op, str]:
    """What the text calls each value. Numbers start afresh in each top-level op's body."""
    names: dict[Op, str] = {}
    outer: Counter[str] = Counter()
    _number(module.body, outer, names)
    for op in module.body:
        if op.has_body:
            _number(flatten(op.body), outer.copy(), names)
    return names


def _number(ops: Iterable[Op], counts: Counter[str], names: dict[Op, str]) -> None:
    for op in ops:
        if op._place.users or not (op.type is None or isinstance(op, ModuleOutput)):
            stem = _stem(op.prefix or op.name.rpartition(".")[2])
            names[op] = f"%{stem}{counts[stem]}"
            counts[stem] += 1


@functools.cache
def _stem(prefix: str) -> str:
    stem = re.sub(r"\W", "_", prefix, flags=re.ASCII)
    return stem + ("_" if stem[-1:].isdigit() else "")


class Printer:
    """Writes ops and values, calling ops by the given names."""

    def __init__(self, names: Mapping[Op, str], embed: bool = False) -> None:
        self.names = names
        self._embed = embed
        self.constants: dict[str, np.ndarray] = {}

    def lines(self, ops: Iterable[Op]) -> Iterator[str]:
        stack = [iter(ops)]
        while stack:
            indent = "  " * (len(stack) - 1)
            for op in stack[-1]:
                yield indent + self.line(op) + (" {" if op.has_body else "")
                if op.has_body:
                    stack.append(iter(op.body))
                    break
            else:
                stack.pop()
                if stack:
                    yield indent[2:] + "}"

    def line(self, op: Op) -> str:
        parts = [self.names[op], "="] if op in self.names else []
        parts += [op.name, *self.fields(op, op.fields)]
        if op.type is not None:
            parts += [":", self.value(op.type)]
        if op.origin:
            parts.append("@" + self.value(op.origin))
        return " ".join(parts)

    def fields(self, owner: Any, names: Iterable[str]) -> list[str]:
        """`field=value` for each of the named fields that differs from its default."""
        defaults = default_texts(owner.__class__)
        parts = []
        for name in names:
            text = self.value(getattr(owner, name))
            if text != defaults.get(name):
                parts.append(f"{name}={text}")
        return parts

    def value(self, value: Any) -> str:
        if type(value) is int or type(value) is float:
            return repr(value)
        if isinstance(value, Op):
            return self.names.get(value, "%undefined")
        if isinstance(value, tuple):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, str):
            return json.dumps(value, ensure_ascii=not value.isprintable())
        if value is None or isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, TensorType):
            return str(value) if value.layout is None else f"{value}<{self.value(value.layout)}>"
        if isinstance(value, Affine) and value.terms:
            terms = "".join(f"{step:+}*{self.value(loop)}" for loop, step in value.terms)
            return f"{value.constant}{terms}" if value.constant else terms.removeprefix("+")
        if isinstance(value, Data):
            return self._data(value)
        if attrs.has(type(value)):
            names = [field.name for field in value.__attrs_attrs__ if field.init]
            return f"{stored_name(type(value))}({', '.join(self.fields(value, names))})"
        # The verifier refuses such a value, but a broken module must still print.
        return repr(value)

    def _data(self, data: Data) -> str:
        array = data.array
        content = _inline(array)
        if content is None and self._embed:
            raw = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
            content = f'"{EMBEDDED}{base64.b64encode(raw).decode()}"'
        elif content is None:
            self.constants[data.digest] = array
            content = f'"{data.digest}"'
        return f"Data({array.dtype.name}[{','.join(map(str, array.shape))}], {content})"


def _inline(array: np.ndarray) -> str | None:
    """The elements as text, if they are few and would read back bit for bit."""
    if array.size > _INLINE_ELEMENTS:
        return None
    items = [str(item).lower() for item in array.flat]
    if (
        array.dtype.kind == "f"
        and np.array(list(map(float, items)), array.dtype).tobytes() != array.tobytes()
    ):
        return None
    return f"[{', '.join(items)}]"


@functools.cache
def default_texts(cls: Any) -> dict[str, str]:
    """Defaults as text, which tells 0 from -0.0 and 1 from true."""
    printer = Printer({})
    defaults = {}
    for field in attrs.fields(cls):
        default = field.default
        if field.init and default is not attrs.NOTHING and not getattr(default, "takes_self", False):
            defaults[field.name] = printer.value(
                default.factory() if hasattr(default, "factory") else default
            )
    return defaults
