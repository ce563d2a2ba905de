"""Reads the values of fields: numbers, strings, lists, types, indices, constants and records."""

import base64
import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from kohaku_ir.ir.affine import Affine
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.records import RECORDS, fields_of, mistyped_field
from kohaku_ir.ir.types import TensorType, as_shape
from kohaku_ir.support.errors import KohakuError, unknown
from kohaku_ir.support.limits import limits
from kohaku_ir.support.plugins import load_plugins
from kohaku_ir.text.printer import EMBEDDED
from kohaku_ir.text.tokens import ParseError, Tokens

_WORDS = {"none": None, "true": True, "false": False, "inf": math.inf, "nan": math.nan}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DATA_DTYPES = ("bool", "float16", "float32", "float64", *_INTEGERS)


class ValueReader:
    """Reads values, resolving `%names` through `scope` and digests through `constants`."""

    def __init__(
        self,
        scope: Mapping[str, Op],
        constants: Mapping[str, np.ndarray] | None = None,
        *,
        bare_strings: bool = False,
    ) -> None:
        self._bare_strings = bare_strings
        self._scope = scope
        self._constants = constants
        self._data: dict[str, Data] = {}
        self._types: dict[tuple[str, tuple[int, ...]], TensorType] = {}

    def value(self, tokens: Tokens, depth: int = 0) -> Any:
        start = tokens.at
        token = tokens.take("a value")
        first = token[0]
        if first == "%" and tokens.peek()[:1] not in ("+", "-"):
            return self._op(tokens, token, start)
        if first in "0123456789+-%":
            return self._number(tokens, start)
        if first in "\"'":
            while tokens.peek().startswith('"'):
                tokens.at += 1
            return "".join(_string(tokens, at) for at in range(start, tokens.at))
        if token in _WORDS:
            return _WORDS[token]
        try:
            limits.require("nesting", depth + 1, "the depth of this value")
            if first == "[":
                return self._items(tokens, depth + 1)
            if token.isidentifier() and tokens.accept("["):
                return self._type(tokens, start, depth + 1)
            if token.isidentifier() and tokens.accept("("):
                return self._constant(tokens) if token == "Data" else self._record(tokens, start, depth + 1)
        except ParseError:
            raise
        except KohakuError as error:
            raise tokens.error(error, start) from None
        if self._bare_strings and first.isalpha():
            return _WORDS.get(token.lower(), token)
        raise tokens.expected("a value (strings go in double quotes)", start)

    def field(self, tokens: Tokens, cls: type, fields: dict[str, Any], depth: int = 0) -> None:
        """Read `name=value` into `fields`, for an instance of the attrs class `cls`."""
        name = tokens.peek()
        if not name.isidentifier():
            raise tokens.expected("field=value")
        known = _settable(cls)
        if name not in known:
            raise tokens.error(unknown(f"field of {_title(cls)}:", name, known))
        if name in fields:
            raise tokens.error(f"{name} is given twice")
        tokens.at += 1
        tokens.expect("=")
        fields[name] = self.value(tokens, depth)

    def _op(self, tokens: Tokens, name: str, at: int) -> Op:
        if name not in self._scope:
            raise tokens.error(f"{name} is not defined before this line, or only in another body", at)
        return self._scope[name]

    def _number(self, tokens: Tokens, start: int) -> int | float | Affine:
        while tokens.peek()[:1] in ("+", "-"):
            tokens.at += 1
        constant, terms = 0, []
        for at in range(start, tokens.at):
            text, percent, name = "".join(tokens.items[at].split()).partition("%")
            try:
                if percent:
                    step = int(text[:-1] if text.endswith("*") else text + "1")
                    terms.append((self._op(tokens, percent + name, at), step))
                elif tokens.at == start + 1 and not text.lstrip("+-").isdigit():
                    return float(text)
                else:
                    constant += int(text)
            except ValueError:
                raise tokens.expected("a number, or an index such as 8+4*%i0", at) from None
        return Affine(constant, tuple(terms)) if terms else constant

    def _items(self, tokens: Tokens, depth: int) -> tuple[Any, ...]:
        items = []
        while not tokens.accept("]"):
            items.append(self.value(tokens, depth))
            separator(tokens, "]")
        return tuple(items)

    def _type(self, tokens: Tokens, start: int, depth: int) -> TensorType:
        key = (tokens.items[start], self._shape(tokens))
        if key not in self._types:
            self._types[key] = TensorType(key[1], key[0])
        if not tokens.accept("<"):
            return self._types[key]
        laid_out = self._types[key].with_layout(self.value(tokens, depth))
        tokens.expect(">")
        return laid_out

    def _shape(self, tokens: Tokens) -> tuple[int, ...]:
        sizes = []
        while not tokens.accept("]"):
            if not (tokens.peek().isdecimal() and len(tokens.peek()) < 20):
                raise tokens.expected("a size")
            sizes.append(int(tokens.take("a size")))
            separator(tokens, "]")
        return as_shape(sizes)

    def _record(self, tokens: Tokens, start: int, depth: int) -> Any:
        cls = look_up(RECORDS, "record", tokens, start)
        fields: dict[str, Any] = {}
        while not tokens.accept(")"):
            self.field(tokens, cls, fields, depth)
            separator(tokens, ")")
        return construct(cls, fields, tokens, start)

    def _constant(self, tokens: Tokens) -> Data:
        dtype = tokens.take("a dtype")
        if dtype not in _DATA_DTYPES:
            raise unknown("dtype", dtype, _DATA_DTYPES)
        tokens.expect("[")
        shape = self._shape(tokens)
        tokens.expect(",")
        content = self.value(tokens, limits.nesting - 1)
        tokens.expect(")")
        if not isinstance(content, str):
            return Data(_array(content, dtype, shape))
        if content.startswith(EMBEDDED):
            return Data(_decode(content.removeprefix(EMBEDDED), dtype, shape))
        if content not in self._data:
            self._data[content] = self._stored(content)
        data = self._data[content]
        if (data.array.dtype.name, data.array.shape) != (dtype, shape):
            raise KohakuError(f"the constant {content} is {data!r}, not {dtype}{list(shape)}")
        return data

    def _stored(self, digest: str) -> Data:
        if self._constants is None:
            return Data.find(digest)
        if digest not in self._constants:
            raise KohakuError(f"the constant {digest} is not among those stored with this text")
        data = Data(self._constants[digest])
        if data.digest != digest:
            raise KohakuError(f"the stored constant {digest} is damaged: its contents have another digest")
        return data


def separator(tokens: Tokens, closing: str) -> None:
    if not tokens.accept(",") and tokens.peek() != closing:
        raise tokens.expected(f"',' or {closing!r}" if closing else "','")


def look_up(table: Mapping[str, Any], kind: str, tokens: Tokens, at: int) -> Any:
    """The class that the token at `at` names. Plugins are loaded only if it is not known yet."""
    name = tokens.items[at]
    if name not in table:
        load_plugins()
        if name not in table:
            raise tokens.error(unknown(kind, name, table), at)
    return table[name]


def construct(cls: type, fields: dict[str, Any], tokens: Tokens, start: int) -> Any:
    """An op, record or pass from the fields that were read; a fault is reported at its name."""
    try:
        for name, required in _settable(cls).items():
            if required and name not in fields:
                raise KohakuError(f"the field {name!r} is missing")
        made = cls(**fields)
        fault = mistyped_field(made)
    except KohakuError as error:
        fault = str(error)
    except Exception as error:  # converters and `infer` see the fields before their types are checked
        fault = f"these fields do not fit ({type(error).__name__}: {error})"
    if fault is not None:
        raise tokens.error(f"in {_title(cls)}, {fault}", start)
    return made


@functools.cache
def _settable(cls: Any) -> dict[str, bool]:
    """The fields that text may give, and whether it must."""
    return {
        name: field.default is attrs.NOTHING
        for name, field in fields_of(cls).items()
        if not issubclass(cls, Op) or name in cls.fields
    }


def _title(cls: type) -> str:
    name = getattr(cls, "name", None)
    return name if isinstance(name, str) else cls.__name__


def _string(tokens: Tokens, at: int) -> str:
    token = tokens.items[at]
    backslashes = len(token) - 1 - len(token[:-1].rstrip("\\"))
    if len(token) < 2 or token[-1] != token[0] or (token[0] == '"' and backslashes % 2):
        raise tokens.error("this string is not closed", at)
    if "\\" not in token or token[0] == "'":
        return token[1:-1]
    try:
        return str(json.loads(token, strict=False))
    except ValueError:
        raise tokens.error("this string has a bad escape; write a backslash as \\\\", at) from None


def _array(items: Any, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    allowed = (int, float) if dtype.startswith("float") else (bool,) if dtype == "bool" else (int,)
    if type(items) is not tuple or any(type(item) not in allowed for item in items):
        raise KohakuError(f"a constant holds a flat list of {dtype} values, or a digest in quotes")
    if len(items) != math.prod(shape):
        raise KohakuError(
            f"a constant of shape {list(shape)} has {math.prod(shape)} values, not {len(items)}"
        )
    try:
        with np.errstate(over="raise"):
            return np.array(items, dtype).reshape(shape)
    except (OverflowError, FloatingPointError, ValueError):
        raise KohakuError(f"these values do not fit {dtype}{list(shape)}") from None


def _decode(text: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(text), np.dtype(dtype).newbyteorder("<")).reshape(shape)
    except ValueError:
        raise KohakuError(f"these bytes are not those of a {dtype}{list(shape)}") from None
