"""What the node of an op says, and its colour."""

from kohaku_ir.draw.sheet import bold, escape, faint, type_text
from kohaku_ir.formula import Formula
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.signature import Boundary
from kohaku_ir.text.printer import Printer

PLAIN, BOUNDARY, SOURCE, GROUP = "#ffffff", "#d8f3dc", "#f1f3f5", "#e9e3f8"
_BY_DIALECT = {"tensor": "#e3effd", "phase": "#ffeccc"}
_HOTTEST = (0xFF, 0xB8, 0x70)
_LONGEST_FIELD = 60


def colour_of(op: Op) -> str:
    if isinstance(op, Boundary):
        return BOUNDARY
    return _BY_DIALECT.get(op.name.partition(".")[0], PLAIN) if op.operand_fields else SOURCE


def shade(share: float) -> str:
    """From white at 0 to orange at 1."""
    return "#" + "".join(f"{round(255 - share * (255 - channel)):02x}" for channel in _HOTTEST)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def field_texts(op: Op, printer: Printer) -> list[str]:
    texts = []
    for name, value in op.attributes.items():
        if isinstance(value, Formula):
            texts.append(", ".join(step.kind for step in value.steps if step.args))
        elif not (isinstance(value, Data) and value.array.size > 4) and (
            name != "key" or not isinstance(op, Boundary)
        ):
            texts += printer.fields(op, [name])
    return texts


def op_label(op: Op, printer: Printer) -> tuple[str, ...]:
    title = bold(op.name) + (f" {faint(printer.names[op])}" if op in printer.names else "")
    lines = [title, escape(op.key)] if isinstance(op, Boundary) else [title]
    fields = field_texts(op, printer)
    short = sum(map(len, fields)) < _LONGEST_FIELD
    lines += [
        faint(text, _LONGEST_FIELD + len(fields))
        for text in ([" ".join(fields)] if short else fields)
        if text
    ]
    lines += [escape(type_text(op.type))] if op.type else []
    if op.origin and op.origin != getattr(op, "key", None):
        lines.append(faint(op.origin))
    return tuple(lines)
