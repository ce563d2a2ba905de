"""Text as ops."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kohaku_ir.ir.op import OPS, Op
from kohaku_ir.ir.types import TensorType
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.limits import limits
from kohaku_ir.text.printer import VERSION
from kohaku_ir.text.tokens import END, Tokens
from kohaku_ir.text.values import ValueReader, construct, look_up


def parse_ops(text: str, constants: Mapping[str, np.ndarray] | None, source: str) -> list[Op]:
    """The top-level ops of the text, in no module yet."""
    if not isinstance(text, str):
        raise KohakuError(f"parse takes the text of a module, not {text!r:.80}; kir.load reads a file")
    lines = _lines(text, source)
    _read_header(next(lines, Tokens("", source)))
    reader = _OpReader(constants)
    for tokens in lines:
        reader.read(tokens)
    return reader.finish()


def split_lines(text: str) -> list[str]:
    return re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))


def _lines(text: str, source: str) -> Iterator[Tokens]:
    lines = enumerate(split_lines(text), 1)
    for number, line in lines:
        tokens = Tokens(line, source, number)
        while tokens.is_continued and (following := next(lines, None)):
            tokens.extend(following[1])
        if tokens.peek() != END:
            yield tokens


def _read_header(tokens: Tokens) -> None:
    if not tokens.accept("kir"):
        raise tokens.error("this is not the text of a module, which starts with a line such as 'kir 1'")
    if not tokens.peek().isdecimal():
        raise tokens.expected("a version")
    if tokens.peek() not in map(str, range(1, VERSION + 1)):
        raise tokens.error(f"this kohaku_ir reads versions 1 to {VERSION} of the text form; upgrade it")
    tokens.take("a version")
    tokens.expect(END)


class _OpReader:
    def __init__(self, constants: Mapping[str, np.ndarray] | None) -> None:
        self._scope: dict[str, Op] = {}
        self._values = ValueReader(self._scope, constants)
        self._top: list[Op] = []
        self._open: list[tuple[Op, Tokens, int]] = []
        """Each op whose body is being read, its line, and how many names are in scope outside it."""
        self._count = 0

    def read(self, tokens: Tokens) -> None:
        if tokens.accept("}"):
            self._close(tokens)
            return
        name = tokens.take("a name") if tokens.peek()[0] == "%" else None
        if name in self._scope:
            raise tokens.error(f"{name} is already defined, at {self._scope[name].location}", 0)
        if name is not None:
            tokens.expect("=")
        op = self._op(tokens)
        if self._open:
            self._open[-1][0].body.append(op)
        else:
            self._top.append(op)
        if name is not None:
            self._scope[name] = op
        if op.has_body:
            tokens.expect("{")
            if not tokens.accept("}"):
                self._open.append((op, tokens, len(self._scope)))
        tokens.expect(END)
        self._count += 1
        try:
            limits.require("ops", self._count, "the number of ops")
            limits.require("nesting", len(self._open), "the depth of this body")
        except KohakuError as error:
            raise tokens.error(error, 0) from None

    def finish(self) -> list[Op]:
        if self._open:
            tokens = self._open[-1][1]
            raise tokens.error("this body is never closed; is the text cut short?", len(tokens.items) - 2)
        return self._top

    def _close(self, tokens: Tokens) -> None:
        if not self._open:
            raise tokens.error("this closes no body", 0)
        tokens.expect(END)
        outside = self._open.pop()[2]
        while len(self._scope) > outside:
            self._scope.popitem()

    def _op(self, tokens: Tokens) -> Op:
        start = tokens.at
        if not tokens.take("an op")[0].isidentifier():
            raise tokens.expected("an op", start)
        cls = look_up(OPS, "op", tokens, start)
        fields: dict[str, Any] = {}
        while tokens.peek() not in (":", "@", "{", END):
            self._values.field(tokens, cls, fields)
        if tokens.accept(":"):
            fields["type"] = self._typed(tokens, TensorType, "a type such as float32[1,8]")
        if tokens.accept("@"):
            fields["origin"] = self._typed(tokens, str, "an origin in quotes")
        fields["location"] = f"{tokens.source}:{tokens.line}"
        op: Op = construct(cls, fields, tokens, start)
        return op

    def _typed(self, tokens: Tokens, kind: type, what: str) -> Any:
        start = tokens.at
        value = self._values.value(tokens)
        if not isinstance(value, kind):
            raise tokens.expected(what, start)
        return value
