"""Bit fields and the formats made of them: the one source of encoding, decoding and disassembly."""

import operator
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from kohaku_ir.support.errors import KohakuError, unknown


class EncodingError(KohakuError):
    """A value does not fit its field."""


class Field(NamedTuple):
    """`width` bits from bit `low` up. A split field has `upper_width` more bits from `upper_low` up.

    It is a tuple of integers so that compiled code can take it as a constant.
    """

    low: int
    width: int
    signed: int = 0
    upper_low: int = 0
    upper_width: int = 0

    @property
    def values(self) -> range:
        size = 1 << (self.width + self.upper_width)
        return range(-size // 2, size // 2) if self.signed else range(size)

    def read(self, word: int) -> int:
        value = (word >> self.low) & ((1 << self.width) - 1)
        value |= ((word >> self.upper_low) & ((1 << self.upper_width) - 1)) << self.width
        return value if value in self.values else value - len(self.values)


def bits(high: int, low: int, *, signed: bool = False, upper: tuple[int, int] | None = None) -> Field:
    """The field in bits `high:low`, continued in bits `upper` if it is split."""
    upper_low, upper_width = (upper[1], upper[0] - upper[1] + 1) if upper else (0, 0)
    return Field(low, high - low + 1, int(signed), upper_low, upper_width)


def bit(position: int) -> Field:
    return bits(position, position)


def node_byte(node: tuple[int, int]) -> int:
    """How instructions name the node at (x, y)."""
    x, y = node
    if not (0 <= x < 16 and 0 <= y < 16):
        raise EncodingError(f"node {node} does not fit a node byte: x and y must be 0 to 15")
    return 16 * y + x


_SHOWN_IN_HEX = frozenset({"addr", "base", "peers", "pattern", "seed", "word"})


class Format:
    """One kind of instruction or register. Calling it encodes one; fields left out are zero."""

    def __init__(self, name: str, code: int, code_field: Field | None, /, **fields: Field) -> None:
        self.name = name
        self.code = code
        """The opcode, or a register's offset."""
        self.fields: Mapping[str, Field] = fields
        self._blank = code << code_field.low if code_field else 0
        self._placing = {
            key: (f.values.start, f.values.stop, (1 << f.width) - 1, f.low, f.upper_width and f)
            for key, f in fields.items()
        }

    def __repr__(self) -> str:
        return f"<format {self.name}>"

    def __call__(self, **values: int) -> int:
        word = self._blank
        placing = self._placing
        for key, value in values.items():
            try:
                least, limit, mask, low, split = placing[key]
                value = operator.index(value)
            except KeyError:
                raise unknown(f"{self.name} field", key, placing) from None
            except TypeError:
                raise EncodingError(f"{self.name}: {key} must be an integer, not {value!r}") from None
            if not least <= value < limit:
                raise EncodingError(f"{self.name}: {key}={value} is outside {least} to {limit - 1}")
            word |= (value & mask) << low
            if split:
                word |= (value >> split.width) << split.upper_low
        return word

    def decode(self, word: int) -> "Instruction":
        return Instruction(self, {key: field.read(word) for key, field in self.fields.items()})


@attrs.frozen
class Instruction:
    """A decoded word. Its text lists the fields that are not zero."""

    format: Format
    values: Mapping[str, int]

    def __getitem__(self, key: str) -> int:
        return self.values[key]

    def encode(self) -> int:
        return self.format(**self.values)

    def __str__(self) -> str:
        shown = (
            f"{key}={value:#x}" if key in _SHOWN_IN_HEX else f"{key}={value}"
            for key, value in self.values.items()
            if value
        )
        return " ".join([self.format.name, *shown])


FLIT_OPCODE = bits(255, 252)


def decode_flit(payload: int, formats: Mapping[int, Format]) -> Instruction:
    """Both kinds of unit do nothing on an opcode that they do not know."""
    code = FLIT_OPCODE.read(payload)
    return (formats.get(code) or Format("NOP", code, FLIT_OPCODE)).decode(payload)
