"""A plan as a diagram: each fusion, group and prologue is a box around its ops."""

import attrs

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.fusion_note import schedule_fields
from kohaku_ir.dialects.plan.regions import Region
from kohaku_ir.draw.flow import Box, Flow, boxes_around, op_node
from kohaku_ir.draw.sheet import bold, faint, stacked
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op
from kohaku_ir.text.printer import Printer

_FILLS = {"gemm": "#fff4e0", "vector": "#eefaf0", "copy": "#f4f0fb"}
_FIELDS_IN_A_LINE = 2


def plan_flow(module: BaseModule, printer: Printer) -> Flow:
    """Arguments, yields and results get no nodes: edges lead straight through the walls of the boxes."""
    sources = _sources(module)
    hidden: dict[Op, list[Op]] = {}
    for op, source in sources.items():
        hidden.setdefault(source, []).append(op)
    drawn = [op for op in module.walk() if op not in sources and not isinstance(op, Region | plan.Yield)]
    places = {op: at for at, op in enumerate(drawn)}
    edges = [
        (places[sources.get(v, v)], places[op])
        for op in drawn
        for v in op.operands
        if sources.get(v, v) in places
    ]
    boxes: dict[Op, Box] = {op: Box(op, _title(op, printer), _fill(op)) for op in module.walk(Region)}
    nodes = []
    for op in drawn:
        node = op_node(op, printer, boxes_around(op, lambda owner: boxes.get(owner, Box(owner, ""))))
        lines, layer = node.lines, op.origin or (op.parent.origin if op.parent else "")
        fusion = op.parent if isinstance(op.parent, plan.Fusion) else None
        if fusion is not None and fusion in hidden.get(op, ()) and fusion.type and fusion.type.layout:
            lines += (faint(f"in {fusion.type.layout.key}"),)
        nodes.append(attrs.evolve(node, ops=(*hidden.get(op, ()), op), lines=lines, layer=layer))
    return Flow(nodes, list(dict.fromkeys(edges)))


def _sources(module: BaseModule) -> dict[Op, Op]:
    """For each op that only hands on a value, the op that computes it. The module may be broken."""
    sources: dict[Op, Op] = {}
    for op in module.walk():
        owner = op.parent
        if isinstance(op, Region):
            sources |= {each: sources.get(v, v) for each, v in zip(op.arguments, op.inputs, strict=False)}
        elif isinstance(op, plan.Yield) and owner is not None:
            values = [sources.get(value, value) for value in op.values]
            if len(values) == 1:
                sources[owner] = values[0]
            results = [user for user in owner.users if isinstance(user, plan.Result)]
            sources |= {each: values[each.index] for each in results if 0 <= each.index < len(values)}
    return sources


def _title(region: Region, printer: Printer) -> str:
    name = f"{region.kind} fusion" if isinstance(region, plan.Fusion) else region.name
    lines = [f"{bold(name)} {faint(printer.names.get(region, ''))}"]
    if isinstance(region, plan.Fusion) and region.schedule is not None:
        fields = schedule_fields(region.schedule)
        lines += [
            faint(" ".join(fields[at : at + _FIELDS_IN_A_LINE]))
            for at in range(0, len(fields), _FIELDS_IN_A_LINE)
        ]
    return stacked(lines)


def _fill(region: Region) -> str:
    return _FILLS.get(region.kind, "#ffffff") if isinstance(region, plan.Fusion) else "#fafbfc"
