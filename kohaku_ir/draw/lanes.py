"""One section from near: a lane for each site, holding its engines' programs and its buffers."""

from collections.abc import Iterator, Set

from kohaku_ir.dialects import choreo
from kohaku_ir.draw.sheet import FAINT, RULE, Sheet, bold, escape, faint, stacked, type_text
from kohaku_ir.ir.op import Op, flatten

_ENGINE = {"read": "#d6e8fd", "compute": "#ffe3b8", "write": "#d8f3dc", "host": "#e9e3f8"}
_BUFFER, _TENSOR, _SEMAPHORE, _SIGNAL = "#fff8d6", "#f1f3f5", "#fde2ef", "#d46a9e"
_LANE, _MARKED_ROW, _DISPATCH_ROW = "#fafbfc", "#ffb4ab", "#f1edfb"
_LONGEST_STEP = 64
_LEAST_ROWS = 40


def draw_section(sheet: Sheet, section: choreo.Section, colour: str, max_nodes: int | None) -> None:
    sheet.direction = "LR"
    engines = section.engines
    rows = None if max_nodes is None else max(_LEAST_ROWS, max_nodes // max(1, len(engines)))
    placed = [op for op in section.body if isinstance(op, choreo.Engine | choreo.Fifo)]
    # The host signals to every engine. As edges that would hide all else, so those rows are tinted instead.
    hosts = [engine for engine in engines if engine.site == choreo.HOST]
    dispatch = {used for op in flatten(hosts) for used in op.operands if isinstance(used, choreo.Semaphore)}
    semaphores = [op for op in section.body if isinstance(op, choreo.Semaphore) and op not in dispatch]
    sites = sorted({op.site for op in placed} | {site for each in semaphores for site in each.sites})
    calls = [user for user in section.users if isinstance(user, choreo.Call)]
    layers = [section.origin, *(name for call in calls for name in (call.origin, *call.origins))]
    origins = ", ".join(dict.fromkeys(filter(None, layers)))
    title = f"{bold(sheet.printer.value(section))} {faint(origins, 120)}"

    # A page that cannot show the whole picture begins at this engine.
    starts = {engine: {"id": "start"} for engine in sorted(engines, key=lambda engine: engine.site)[:1]}
    shown: set[Op] = set()
    with sheet.box(title, style="filled,rounded", fillcolor=colour, color=RULE):
        for number, param in enumerate(section.params):
            bound = [
                type_text(tensor.tensor_type)
                for call in calls[:1]
                for slot in call.tensors[number : number + 1]
                for tensor in ([slot] if isinstance(slot, choreo.Tensor) else slot.operands[-1:])
                if tensor.type
            ]
            label = stacked([bold(sheet.printer.value(param)), *map(faint, bound)])
            sheet.node(param, label, shape="cylinder", style="filled", fillcolor=_TENSOR)
        for site in reversed(sites):  # Graphviz stacks them from the bottom
            with sheet.box(bold(site), style="filled,rounded", fillcolor=_LANE, color=RULE):
                for op in placed:
                    if op.site == site and isinstance(op, choreo.Engine):
                        program = _program(sheet, op, rows, shown, dispatch)
                        sheet.node(op, program, shape="plain", style="", link=None, **starts.get(op, {}))
                    elif op.site == site and isinstance(op, choreo.Fifo):
                        size = faint(f"{op.depth} x {op.page_tiles} tiles, {op.space}")
                        sheet.node(op, stacked([bold(sheet.printer.value(op)), size]), fillcolor=_BUFFER)
                for semaphore in semaphores:
                    if site in semaphore.sites:
                        label = escape(sheet.printer.value(semaphore))
                        sheet.node(
                            (semaphore, site),
                            label,
                            shape="hexagon",
                            style="filled",
                            fillcolor=_SEMAPHORE,
                            margin=0,
                        )
    for engine in engines:
        _draw_links(sheet, engine, shown, dispatch)


def _program(sheet: Sheet, engine: choreo.Engine, rows: int | None, shown: set[Op], dispatch: Set[Op]) -> str:
    """The engine's program as a table, with a table inside for each loop."""
    steps = flatten(engine.body)
    kept = steps if rows is None or not sheet.marked.isdisjoint(steps) else steps[:rows]
    shown.update(kept)
    parts = [_table(bold(engine.kind), _ENGINE.get(engine.kind, _TENSOR), FAINT)]
    open_loops: list[Op] = [engine]
    for step in kept:
        while step.parent is not open_loops[-1]:
            open_loops.pop()
            parts.append("</table></td></tr>")
        marked = step in sheet.marked
        if step.has_body:
            open_loops.append(step)
            title = bold(_step_text(sheet, step))
            parts.append(
                '<tr><td cellpadding="3">' + _table(title, _MARKED_ROW if marked else "#eceff3", RULE)
            )
        else:
            is_dispatch = any(used in dispatch for used in step.operands)
            tint = _MARKED_ROW if marked else _DISPATCH_ROW if is_dispatch else ""
            style = f' bgcolor="{tint}"' if tint else ""
            text = f'<font point-size="9">{escape(_step_text(sheet, step), _LONGEST_STEP)}</font>'
            parts.append(f'<tr><td align="left" port="{sheet.id(step)}"{style}>{text}</td></tr>')
    parts += ["</table></td></tr>"] * (len(open_loops) - 1)
    if len(kept) < len(steps):
        parts.append(f"<tr><td>{faint(f'… and {len(steps) - len(kept)} more ops')}</td></tr>")
    return "".join(parts) + "</table>"


def _table(title: str, colour: str, border: str) -> str:
    return (
        f'<table border="1" color="{border}" bgcolor="white" cellborder="0" cellspacing="0" cellpadding="2">'
        f'<tr><td align="left" bgcolor="{colour}">{title}</td></tr>'
    )


def _step_text(sheet: Sheet, step: Op) -> str:
    """A step in brief: ops by name alone, patterns by size and base."""
    printer = sheet.printer
    if isinstance(step, choreo.Loop):
        read = f"up to {step.rounds()}, from {printer.value(step.operands[0])}" if step.operands else None
        return " ".join(filter(None, ["loop", printer.names.get(step), "x", read or str(step.count)]))
    parts = [step.name.rpartition(".")[2]]
    for field in step.fields:
        value = getattr(step, field)
        if isinstance(value, Op):
            parts.append(printer.value(value))
        elif isinstance(value, choreo.Pattern):
            parts.append(f"[{value.words} words at {printer.value(value.base)}]")
        elif isinstance(value, choreo.Gemm):
            parts.append(f"gemm {value.rows}x{value.columns}x{value.blocks}")
        elif isinstance(value, choreo.Kernel):
            parts.append(f"kernel of {len(value.formula.steps)} steps x {value.points}")
        elif not (isinstance(step, choreo.Compute) and field in step.operand_fields):
            parts += printer.fields(step, [field])
    return " ".join(parts)


def _draw_links(sheet: Sheet, engine: choreo.Engine, shown: set[Op], dispatch: Set[Op]) -> None:
    """One edge for each thing that the engine reads or writes, from the first step that does."""
    steps = [step for step in flatten(engine.body) if dispatch.isdisjoint(step.operands)]
    # A buffer that the engine both fills and empties needs only its edge in.
    drawn: set[tuple[object, bool]] = {(step.buffer, True) for step in steps if isinstance(step, choreo.Wait)}
    for step in steps:
        for other, outward in _links(step, engine.site):
            if (other, outward) in drawn:
                continue
            drawn.add((other, outward))
            side = "e" if outward and not isinstance(other, tuple) else "w"
            row = sheet.id(engine) + (f":{sheet.id(step)}:{side}" if step in shown else "")
            ends = (row, sheet.id(other)) if outward else (sheet.id(other), row)
            if isinstance(other, tuple):
                # Signals go both ways between lanes; were they to rank the nodes, lanes would not align.
                sheet.edge(*ends, color=_SIGNAL, style="dashed", constraint=str(not outward).lower())
            elif isinstance(step, choreo.McastSend):
                sheet.edge(*ends, color="#2563eb", penwidth=1.5)
            else:
                sheet.edge(*ends)


def _links(step: Op, site: str) -> Iterator[tuple[object, bool]]:
    """The nodes that a step is joined to, and whether the edge leaves the step."""
    if isinstance(step, choreo.Push | choreo.Wait):
        yield step.buffer, isinstance(step, choreo.Push)
    elif isinstance(step, choreo.ReadTiles | choreo.WriteTiles) and step.tensor is not None:
        yield step.tensor, isinstance(step, choreo.WriteTiles)
    elif isinstance(step, choreo.McastSend):
        yield from ((buffer, True) for buffer in step.group.receivers)
        if step.discard:
            yield step.buffer, True
    elif isinstance(step, choreo.SemWait):
        yield (step.semaphore, site), False
    elif isinstance(step, choreo.SemInc):
        yield (step.semaphore, step.at), True
    elif isinstance(step, choreo.McastSetValid):
        yield from (((step.semaphore, buffer.site), True) for buffer in step.group.receivers)
