"""Diagrams of modules at every level."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.plan.regions import Region
from kohaku_ir.draw.flow import Flow
from kohaku_ir.draw.lanes import draw_section
from kohaku_ir.draw.overview import choreography_flow, section_colours
from kohaku_ir.draw.regions import plan_flow
from kohaku_ir.draw.sheet import Sheet
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.signature import Boundary
from kohaku_ir.support.errors import KohakuError, unknown

if TYPE_CHECKING:
    import graphviz

MAX_NODES = 300


def to_dot(
    module: BaseModule,
    *,
    section: Op | str | int | None = None,
    around: Op | str | None = None,
    radius: int = 2,
    mark: Iterable[Op] = (),
    max_nodes: int | None = MAX_NODES,
) -> graphviz.Digraph:
    """A diagram of the module. Its `source` needs no Graphviz program.

    `section` picks one section of a choreography, and `around` the ops within `radius` edges of one op.
    Either takes an op, its name in the text, or the layer it came from. Ops in `mark` are highlighted.
    Beyond `max_nodes`, sections collapse to one node a call, and runs of ops to one node a run.
    """
    if not isinstance(module, BaseModule):
        raise KohakuError(f"expected a Module, not {module!r:.80}; kir.load reads one from a file")
    if max_nodes is not None and max_nodes < 2:
        raise KohakuError(f"a diagram needs room for at least 2 nodes, not {max_nodes}")
    sheet = Sheet(module, mark)
    colours = section_colours(module)
    centre = None if around is None else _find(module, sheet, around, "op")
    if centre is not None:
        sheet.marked.add(centre)
        section = (
            centre if isinstance(centre, choreo.Section) else centre.enclosing(choreo.Section) or section
        )
    if section is not None:
        chosen = _find_section(module, sheet, section)
        draw_section(sheet, chosen, colours[chosen], max_nodes)
        return sheet.finish("LR")

    if colours:
        flow = choreography_flow(module, sheet, colours)
    elif any(isinstance(op, Region) for op in module.body):
        flow = plan_flow(module, sheet)
    else:
        flow = Flow.of_ops(module)
    if centre is not None:
        flow = flow.around(centre, radius)
    flow.collapsed(max_nodes).draw(sheet)
    in_full = centre is None and (
        max_nodes is None or sum(len(each.nested()) for each in colours) <= max_nodes
    )
    for each in reversed(colours) if in_full else ():  # Graphviz stacks them from the bottom
        draw_section(sheet, each, colours[each], max_nodes)
    if colours and not in_full:
        sheet.notes.append(
            "A node is a call, and equal sections share a colour. Pick a section to see its engines."
        )
    return sheet.finish("LR" if colours and in_full else "TB")


def _find(
    module: BaseModule, sheet: Sheet, wanted: Op | str, kind: str, among: type | tuple[type, ...] = Op
) -> Op:
    ops: list[Op] = [op for op in module.walk() if issubclass(op.__class__, among)]
    if isinstance(wanted, Op):
        if wanted not in ops:
            raise KohakuError(f"{wanted!r} is not {'an' if kind == 'op' else 'a'} {kind} of this module")
        return wanted
    known: dict[str, Op] = {name: op for op in ops if isinstance(op, choreo.Call) for name in op.origins}
    known |= {op.origin: op for op in ops if op.origin}
    # A layer's name stands for its contraction, and not for the copies that follow it.
    known |= {op.origin: op for op in ops if op.origin and isinstance(op, choreo.Call) and op.macs}
    known |= {op.key: op for op in ops if isinstance(op, Boundary)}
    known |= {sheet.printer.names[op]: op for op in reversed(ops) if op in sheet.printer.names}
    found = known.get(wanted) or known.get(f"%{wanted}")
    if found is None:
        raise unknown(kind, wanted, known)
    return found


def _find_section(module: BaseModule, sheet: Sheet, wanted: Op | str | int) -> choreo.Section:
    sections = list(module.walk(choreo.Section))
    if not sections:
        raise KohakuError("this module has no sections; lower it to a choreography first")
    if isinstance(wanted, int):
        if not 0 <= wanted < len(sections):
            raise KohakuError(f"there is no section {wanted}; they are numbered 0 to {len(sections) - 1}")
        return sections[wanted]
    found = _find(module, sheet, wanted, "section", (choreo.Section, choreo.Call))
    return found.section if isinstance(found, choreo.Call) else sections[sections.index(found)]  # type: ignore[arg-type]
