"""A choreography from afar: one node for each call, joined by the tensors that they pass on."""

import colorsys
import re
from collections import Counter

from kohaku_ir.dialects import choreo
from kohaku_ir.draw.flow import BOUNDARY, PLAIN, Flow, Node, op_label
from kohaku_ir.draw.sheet import Sheet, bold, escape, faint, type_text
from kohaku_ir.ir.module import Module
from kohaku_ir.ir.op import Op, flatten
from kohaku_ir.ir.signature import Boundary
from kohaku_ir.text.printer import Printer

_GOLDEN_TURN = 0.381966
_TENSORS_LISTED = 3


def section_colours(module: Module, printer: Printer) -> dict[choreo.Section, str]:
    """A colour of its own for each body that is called more than once, and white for the others."""
    bodies = {
        section: tuple((op.name, *printer.fields(op, op.fields)) for op in flatten(section.body))
        for section in module.walk(choreo.Section)
    }
    numbers: dict[object, int] = {}
    kinds = {section: numbers.setdefault(body, len(numbers)) for section, body in bodies.items()}
    calls = Counter(kinds[call.section] for call in module.walk(choreo.Call) if call.section in kinds)
    repeated = {kind: _pastel(at) for at, kind in enumerate(k for k, count in calls.items() if count > 1)}
    return {section: repeated.get(kind, PLAIN) for section, kind in kinds.items()}


def _pastel(number: int) -> str:
    channels = colorsys.hls_to_rgb((0.58 + number * _GOLDEN_TURN) % 1, 0.88 - 0.05 * (number // 8 % 3), 0.85)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def choreography_flow(module: Module, sheet: Sheet, colours: dict[choreo.Section, str]) -> Flow:
    nodes: list[Node] = []
    edges: dict[tuple[int, int], None] = {}
    writers: dict[Op, list[int]] = {}
    for op in module.walk():
        if isinstance(op, choreo.Tensor) and op.source is not None:
            writers[op] = list(writers.get(op.source, ()))
        elif isinstance(op, Boundary):
            edges |= {(writer, len(nodes)): None for used in op.operands for writer in writers.get(used, ())}
            writers[op] = [len(nodes)]
            nodes.append(Node((op,), BOUNDARY, op_label(op, sheet)))
        elif isinstance(op, choreo.Call):
            read, written = _tensors(op)
            edges |= {(writer, len(nodes)): None for tensor in read for writer in writers.get(tensor, ())}
            for tensor in written:
                # Whoever reads and rewrites a tensor stands for those who wrote it before.
                writers[tensor] = [*(() if tensor in read else writers.get(tensor, ())), len(nodes)]
            constants = [tensor for tensor in read if tensor.data is not None]
            label = _call_label(op, constants, written, sheet)
            nodes.append(Node((*constants, *written, op), colours.get(op.section, PLAIN), label))
    return Flow(nodes, list(edges))


def _tensors(call: choreo.Call) -> tuple[list[choreo.Tensor], list[choreo.Tensor]]:
    """Those that the call reads, and those that it writes."""
    read: dict[choreo.Tensor, None] = {}
    written: dict[choreo.Tensor, None] = {}
    for param, tensor in zip(call.section.params, call.tensors, strict=False):
        for user in param.users:
            (written if isinstance(user, choreo.WriteTiles) and user.tensor is param else read)[tensor] = None
    return list(read), list(written)


def _call_label(
    call: choreo.Call, constants: list[choreo.Tensor], written: list[choreo.Tensor], sheet: Sheet
) -> tuple[str, ...]:
    section = call.section
    sites = sorted({engine.site for engine in section.engines} - {choreo.HOST})
    kinds = Counter(re.sub(r"\d+$", "", site) for site in sites)
    units = ", ".join(f"{count} {kind}{'s' * (count > 1)}" for kind, count in kinds.items())
    name = sheet.printer.value(section)
    lines = [bold(call.origin or section.origin or name), faint(f"{name} on {units}")]
    lines += [faint(f"with {type_text(tensor.tensor_type)}") for tensor in constants[:_TENSORS_LISTED]]
    lines += [escape(type_text(tensor.tensor_type)) for tensor in written[:_TENSORS_LISTED]]
    hidden = len(constants[_TENSORS_LISTED:]) + len(written[_TENSORS_LISTED:])
    return (*lines, faint(f"and {hidden} more tensors")) if hidden else tuple(lines)
