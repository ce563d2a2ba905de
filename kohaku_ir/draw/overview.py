"""A choreography from afar: one node for each call, joined by the tensors that they pass on."""

import colorsys
import functools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.canonical import form_digest
from kohaku_ir.dialects.choreo.sections import Invocation, invocations
from kohaku_ir.dialects.fusion_note import ops_text
from kohaku_ir.dialects.tensor import TensorOp
from kohaku_ir.draw.flow import Box, Flow, Node, boxes_around, op_node
from kohaku_ir.draw.labels import BOUNDARY, PLAIN, counted
from kohaku_ir.draw.sheet import Link, bold, escape, faint, type_text
from kohaku_ir.formula.formula import PRIMITIVES
from kohaku_ir.formula.functions import FUNCTIONS
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.origins import UNNAMED
from kohaku_ir.ir.signature import Boundary, ModuleInput, ModuleOutput
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.text.printer import Printer

_LONGEST_TYPE = 48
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
    channels = colorsys.hls_to_rgb((0.58 + number * _GOLDEN_TURN) % 1, 0.9 - 0.025 * (number // 8 % 3), 0.85)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def cycles_of_calls(module: BaseModule, report: Any) -> list[int]:
    calls = getattr(report, "calls", None)
    if calls is None or [call.name for call in calls] != [call.origin for call in invocations(module)]:
        raise KohakuError(
            "the report is not of this module; draw executable.module with report=executable.estimate()"
        )
    return [call.cycles for call in calls]


def choreography_flow(
    module: BaseModule,
    printer: Printer,
    colours: Mapping[choreo.Section, str],
    cycles: Sequence[int] | None,
    *,
    rolled: bool,
) -> Flow:
    """If `rolled`, a repeat's calls are drawn once, so what it carries is an edge that leads back."""
    try:
        for op in module.body:
            if isinstance(op, choreo.Call | choreo.Repeat):
                op.check()
    except KohakuError:
        return Flow.of_ops(module, printer)  # its calls cannot be followed
    nodes: list[Node] = []
    places: dict[Hashable, int] = {}
    edges: dict[tuple[int, int], None] = {}
    writers: dict[Op, list[int]] = {}

    def add(key: Hashable, make: Callable[[], Node]) -> int:
        if key not in places:
            places[key] = len(nodes)
            nodes.append(make())
        return places[key]

    tabled = _tabled_inputs(module) if rolled else {}
    for op in module.body:
        if isinstance(op, ModuleInput):
            inputs = tabled.get(op, (op,))
            writers[op] = [add(inputs[0], functools.partial(_inputs_node, inputs, printer))]
        elif isinstance(op, choreo.Tensor | TensorOp):
            # What the host computes has no node, so its edges start at the inputs.
            writers[op] = list(dict.fromkeys(at for used in op.operands for at in writers.get(used, ())))
    directions, units = functools.cache(choreo.Section.directions), functools.cache(_units)
    for number, call in enumerate(invocations(module)):
        read, written = _tensors(directions(call.section), (tensor for tensor, _ in call.bindings))
        about = f"{printer.value(call.section)} on {units(call.section)}"
        colour = colours.get(call.section, PLAIN)
        make = functools.partial(_call_node, call, number, read, written, about, colour, rolled)
        place = add(call.call if rolled else number, make)
        if cycles is not None:
            nodes[place] = attrs.evolve(nodes[place], cycles=(nodes[place].cycles or 0) + cycles[number])
        edges |= {(writer, place): None for tensor in read for writer in writers.get(tensor, ())}
        for tensor in written:
            # Whoever reads and rewrites a tensor stands for those who wrote it before.
            writers[tensor] = [*(() if tensor in read else writers.get(tensor, ())), place]
    for op in module.body:
        if isinstance(op, ModuleOutput):
            place = add(op, functools.partial(op_node, op, printer))
            edges |= {(writer, place): None for used in op.operands for writer in writers.get(used, ())}
    return Flow(nodes, list(edges), unit="call", total_cycles=sum(cycles or ()))


def _tabled_inputs(module: BaseModule) -> dict[Op, tuple[Boundary, ...]]:
    """Each input of a table, such as one layer's weights, with all the inputs that share its node."""
    tabled: dict[Op, tuple[Boundary, ...]] = {}
    for table in module.walk(choreo.Table):
        sources = dict.fromkeys(tensor.source for tensor in table.tensors)
        inputs = tuple(op for op in sources if isinstance(op, Boundary) and op not in tabled)
        tabled |= dict.fromkeys(inputs, inputs)
    return tabled


def _inputs_node(inputs: tuple[Boundary, ...], printer: Printer) -> Node:
    if len(inputs) == 1:
        return op_node(inputs[0], printer)
    keys, kind = f"{inputs[0].key} … {inputs[-1].key}", type_text(inputs[0].tensor_type)
    return Node(inputs, BOUNDARY, (bold(f"{len(inputs)} inputs"), escape(keys), escape(kind)))


def _tensors(
    directions: Sequence[tuple[bool, bool]], tensors: Iterable[choreo.Tensor]
) -> tuple[list[choreo.Tensor], list[choreo.Tensor]]:
    """Those that a call reads, and those that it writes."""
    uses = list(zip(tensors, directions, strict=False))
    read = dict.fromkeys(tensor for tensor, (reads, _) in uses if reads)
    return list(read), list(dict.fromkeys(tensor for tensor, (_, writes) in uses if writes))


def _units(section: choreo.Section) -> str:
    sites = sorted({engine.site for engine in section.engines} - {choreo.HOST})
    kinds = Counter(re.sub(r"\d+$", "", site) for site in sites)
    return ", ".join(kind if kind == choreo.MOVER else counted(count, kind) for kind, count in kinds.items())


def _call_node(
    run: Invocation,
    number: int,
    read: list[choreo.Tensor],
    written: list[choreo.Tensor],
    about: str,
    colour: str,
    rolled: bool,
) -> Node:
    call, layer = run.call, run.origin or run.section.origin
    constants = [tensor for tensor in read if tensor.data is not None]
    title, *others = [ops_text(note.ops) or note.kind for note in run.fusions] or [layer or "call"]
    lines = [bold(title), *(bold(f"+ {other}") for other in others)]
    if layer != title:
        lines.append(escape(" … ".join([layer, *(call.origins[-1:] if rolled else ())])))
    lines.append(faint(about))
    if run.iteration and not rolled:
        lines.append(faint(f"choreo.repeat, iteration {', '.join(map(str, run.iteration))}"))
    lines += [faint(type_text(tensor.tensor_type), _LONGEST_TYPE) for tensor in written[:_TENSORS_LISTED]]
    if hidden := len(written[_TENSORS_LISTED:]):
        lines.append(faint(f"and {counted(hidden, 'more result')}"))
    slots = [slot for slot in call.tensors if slot.parent] if rolled else []
    looping = [*(used for slot in slots for used in slot.operands), *slots, *filter(None, [call.parent])]
    return Node(
        (*constants, *written, *looping, call),
        colour,
        tuple(lines),
        boxes_around(call, _repeat_box) if rolled else (),
        layer,
        (_chief_op(run),),
        link=Link(run.origin or UNNAMED, number),
    )


def _chief_op(run: Invocation) -> str:
    names = [name for note in run.fusions for name in note.ops]
    return min(names, key=lambda name: name in PRIMITIVES or name in FUNCTIONS, default="call")


def _repeat_box(repeat: Op) -> Box:
    assert isinstance(repeat, choreo.Repeat)
    return Box(repeat, bold(f"{repeat.name} x {repeat.count}"), "#fafbfc")
