"""A choreography from afar: one node for each call, joined by the tensors that they pass on."""

import colorsys
import re
from collections import Counter
from collections.abc import Iterable

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.canonical import form_digest
from kohaku_ir.dialects.choreo.repeats import first_tensor
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.draw.flow import BOUNDARY, PLAIN, Flow, Node, op_label
from kohaku_ir.draw.sheet import Sheet, bold, escape, faint, type_text
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.signature import Boundary
from kohaku_ir.support.errors import KohakuError

_GOLDEN_TURN = 0.381966
_TENSORS_LISTED = 3


def section_colours(module: BaseModule) -> dict[choreo.Section, str]:
    """A colour of its own for each body that is called more than once, and white for the others."""
    kinds = {section: form_digest(section) for section in module.walk(choreo.Section)}
    calls: Counter[str] = Counter()
    for call in module.walk(choreo.Call):
        if call.section in kinds:
            calls[kinds[call.section]] += getattr(call.parent, "iterations", 1)
    repeated = {kind: _pastel(at) for at, kind in enumerate(k for k, count in calls.items() if count > 1)}
    return {section: repeated.get(kind, PLAIN) for section, kind in kinds.items()}


def _pastel(number: int) -> str:
    channels = colorsys.hls_to_rgb((0.58 + number * _GOLDEN_TURN) % 1, 0.88 - 0.05 * (number // 8 % 3), 0.85)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def choreography_flow(module: BaseModule, sheet: Sheet, colours: dict[choreo.Section, str]) -> Flow:
    """A repeat's calls are drawn once, so what it carries is an edge that leads back."""
    try:
        for op in module.body:
            if isinstance(op, choreo.Call | choreo.Repeat):
                op.check()
    except KohakuError:
        return Flow.of_ops(module)  # its calls cannot be followed
    nodes: list[Node] = []
    edges: dict[tuple[int, int], None] = {}
    writers: dict[Op, list[int]] = {}
    places: dict[Op, int] = {}
    tabled = _tabled_inputs(module)
    for op in module.walk():
        if isinstance(op, choreo.Tensor) and op.source is not None:
            writers[op] = list(writers.get(op.source, ()))
        elif isinstance(op, Boundary):
            inputs = tabled.get(op, (op,))
            if places.setdefault(inputs[0], len(nodes)) == len(nodes):
                label = op_label(op, sheet) if len(inputs) == 1 else _inputs_label(inputs)
                nodes.append(Node(inputs, BOUNDARY, label))
            writers[op] = [places[inputs[0]]]
        elif isinstance(op, choreo.Call):
            read, written = _tensors(op.section, map(first_tensor, op.tensors))
            constants = [tensor for tensor in read if tensor.data is not None]
            label = _call_label(op, constants, written, sheet)
            slots = [slot for slot in op.tensors if slot.parent]
            looping = [
                *(used for slot in slots for used in slot.operands),
                *slots,
                *filter(None, [op.parent]),
            ]
            places[op] = len(nodes)
            nodes.append(Node((*constants, *written, *looping, op), colours.get(op.section, PLAIN), label))
    for call in invocations(module):
        read, written = _tensors(call.section, (tensor for tensor, _ in call.bindings))
        place = places[call.call]
        edges |= {(writer, place): None for tensor in read for writer in writers.get(tensor, ())}
        for tensor in written:
            # Whoever reads and rewrites a tensor stands for those who wrote it before.
            writers[tensor] = [*(() if tensor in read else writers.get(tensor, ())), place]
    for output in module.walk(choreo.Output):
        edges |= {(writer, places[output]): None for writer in writers.get(output.tensor, ())}
    return Flow(nodes, list(edges))


def _tabled_inputs(module: BaseModule) -> dict[Op, tuple[Boundary, ...]]:
    """Each input of a table, such as one layer's weights, with all the inputs that share its node."""
    tabled: dict[Op, tuple[Boundary, ...]] = {}
    for table in module.walk(choreo.Table):
        sources = dict.fromkeys(tensor.source for tensor in table.tensors)
        inputs = tuple(op for op in sources if isinstance(op, Boundary) and op not in tabled)
        tabled |= dict.fromkeys(inputs, inputs)
    return tabled


def _inputs_label(inputs: tuple[Boundary, ...]) -> tuple[str, ...]:
    keys = f"{inputs[0].key} … {inputs[-1].key}"
    return bold(f"{len(inputs)} inputs"), escape(keys), escape(type_text(inputs[0].tensor_type))


def _tensors(
    section: choreo.Section, tensors: Iterable[choreo.Tensor]
) -> tuple[list[choreo.Tensor], list[choreo.Tensor]]:
    """Those that a call reads, and those that it writes."""
    uses = list(zip(tensors, section.directions(), strict=False))
    read = dict.fromkeys(tensor for tensor, (reads, _) in uses if reads)
    return list(read), list(dict.fromkeys(tensor for tensor, (_, writes) in uses if writes))


def _call_label(
    call: choreo.Call, constants: list[choreo.Tensor], written: list[choreo.Tensor], sheet: Sheet
) -> tuple[str, ...]:
    section = call.section
    sites = sorted({engine.site for engine in section.engines} - {choreo.HOST})
    kinds = Counter(re.sub(r"\d+$", "", site) for site in sites)
    units = ", ".join(f"{count} {kind}{'s' if count > 1 else ''}" for kind, count in kinds.items())
    name = sheet.printer.value(section)
    lines = [bold(call.origin or section.origin or name), faint(f"{name} on {units}")]
    lines[1:1] = [faint(f"… {last}") for last in call.origins[-1:]]
    lines += [faint(f"with {type_text(tensor.tensor_type)}") for tensor in constants[:_TENSORS_LISTED]]
    lines += [escape(type_text(tensor.tensor_type)) for tensor in written[:_TENSORS_LISTED]]
    hidden = len(constants[_TENSORS_LISTED:]) + len(written[_TENSORS_LISTED:])
    return (*lines, faint(f"and {hidden} more tensors")) if hidden else tuple(lines)
