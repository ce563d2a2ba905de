"""One statement of text as tokens, and errors that point into it."""

import re

from kohaku_ir.support.errors import KohakuError

_TOKEN = re.compile(
    r"""[A-Za-z_][\w.]*+(?:-\w++)*+                      # a word, an op's name or a pass's
      | %[\w.]++
      | [-+]?\d++[ \t]*+\*[ \t]*+%[\w.]++                 # a term of an affine index
      | [-+][ \t]*+(?:\d++[ \t]*+\*[ \t]*+)?%[\w.]++
      | (?:[-+][ \t]*+)?(?:\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?|inf\b)
      | "(?:[^"\\]++|\\.)*+"?                       # unclosed too, or each later quote would scan again
      | '[^']*+'
      | (?://|\#).*
      | \S""",
    re.VERBOSE,
)
_COMMENT = ("//", "#")
END = ""
CONTINUED = "\\"
_SHOWN_WIDTH = 120


class ParseError(KohakuError):
    """Text that cannot be read. `line` and `column` count from 1."""

    def __init__(self, message: str, source: str, line: int, column: int, text: str) -> None:
        super().__init__(message, source, line, column, text)
        self.message, self.source, self.line, self.column, self.text = message, source, line, column, text

    def __str__(self) -> str:
        start = max(0, self.column - _SHOWN_WIDTH * 3 // 4) if len(self.text) > _SHOWN_WIDTH else 0
        shown = "".join(c if c.isprintable() else " " for c in self.text[start : start + _SHOWN_WIDTH])
        pointer = " " * (self.column - 1 - start) + "^"
        return f"{self.source}:{self.line}:{self.column}: {self.message}\n  {shown}\n  {pointer}"


class Tokens:
    """A cursor over the tokens of a line and of those that continue it. The last token is always `END`."""

    __slots__ = ("at", "items", "line", "source", "text")

    def __init__(self, text: str, source: str, line: int = 1) -> None:
        self.text, self.source, self.line = text, source, line
        self.items = [*_tokens(text), END]
        self.at = 0

    @property
    def is_continued(self) -> bool:
        return self.items[-2:-1] == [CONTINUED]

    def extend(self, line: str) -> None:
        """Take the next line in place of the backslash that ends this one."""
        self.items[-2:] = [*_tokens(line), END]
        self.text += "\n" + line

    def peek(self) -> str:
        return self.items[self.at]

    def take(self, what: str) -> str:
        token = self.items[self.at]
        if not token:
            raise self.expected(what)
        self.at += 1
        return token

    def accept(self, token: str) -> bool:
        if self.items[self.at] != token:
            return False
        self.at += 1
        return True

    def expect(self, token: str) -> None:
        if self.items[self.at] != token:
            raise self.expected(repr(token) if token else "the end of the line")
        self.at += 1

    def expected(self, what: str, at: int | None = None) -> ParseError:
        token = self.items[self.at if at is None else at]
        return self.error(f"expected {what}, " + (f"not {token!r:.40}" if token else "but the line ends"), at)

    def error(self, message: object, at: int | None = None) -> ParseError:
        """An error at the token with index `at`, or at the cursor."""
        lines = self.text.split("\n")
        places = []
        for row, line in enumerate(lines):
            starts = [match.start() for match in _TOKEN.finditer(line)]
            places += [
                (row, start)
                for start in (starts if row + 1 == len(lines) else starts[: len(_tokens(line)) - 1])
            ]
        places.append((len(lines) - 1, len(lines[-1].rstrip())))
        row, start = places[self.at if at is None else at]
        return ParseError(str(message), self.source, self.line + row, start + 1, lines[row])


def _tokens(line: str) -> list[str]:
    items: list[str] = _TOKEN.findall(line)
    return items[:-1] if items and items[-1].startswith(_COMMENT) else items


def comment_of(line: str) -> str:
    """The comment that ends a line, with its marker, or "" if there is none."""
    tokens: list[str] = _TOKEN.findall(line)
    return tokens[-1] if tokens and tokens[-1].startswith(_COMMENT) else ""
