"""Diagrams of modules at every level."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from kohaku_ir.dialects import choreo
from kohaku_ir.draw.diagrams import MAX_NODES, Diagrams
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.signature import Boundary
from kohaku_ir.support.errors import KohakuError, unknown

if TYPE_CHECKING:
    import graphviz


def to_dot(
    module: BaseModule,
    *,
    section: Op | str | int | None = None,
    around: Op | str | None = None,
    radius: int | None = None,
    mark: Iterable[Op] = (),
    max_nodes: int | Literal["auto"] | None = "auto",
    depth: int | None = None,
    report: Any = None,
) -> graphviz.Digraph:
    """A diagram of the module. Its `source` needs no Graphviz program.

    A large model is drawn by its modules, opened as far as fits a screen, or to `depth`. With a number for
    `max_nodes`, or None for no limit, every op or call is drawn unless there are more than that.
    `report`, from the executable of this module, adds cycles and shades each node by its share.

    `section` picks one section of a choreography. `around` picks a layer, or the ops within `radius` edges
    of one op. Ops and sections may be given by their names in the text. Ops in `mark` are highlighted.
    """
    if not isinstance(module, BaseModule):
        raise KohakuError(f"expected a Module, not {module!r:.80}; kir.load reads one from a file")
    if max_nodes not in ("auto", None) and not (isinstance(max_nodes, int) and max_nodes >= 2):
        raise KohakuError(f"a diagram needs room for at least 2 nodes, not {max_nodes!r}")
    if depth is not None and not (isinstance(depth, int) and depth >= 1):
        raise KohakuError(f"depth counts levels of modules from 1, and cannot be {depth!r}")
    marked = list(mark)
    diagrams = Diagrams(module, report, marked, MAX_NODES if max_nodes == "auto" else max_nodes)
    paths = diagrams.modules.named(around) if isinstance(around, str) and section is None else []
    if paths:
        sheet = diagrams.layer(paths, 1 if radius is None else radius, depth)
    elif around is not None or section is not None:
        centre = None if around is None else _find(diagrams, around, "op")
        if centre is not None:
            diagrams.marked.add(centre)
            holder = centre if isinstance(centre, choreo.Section) else centre.enclosing(choreo.Section)
            section = holder or section
        if section is not None:
            sheet = diagrams.section(_find_section(diagrams, section))
        else:
            assert centre is not None
            sheet = diagrams.neighbours([centre], 2 if radius is None else radius)
    elif depth is not None or (max_nodes == "auto" and not marked and diagrams.is_large):
        sheet = diagrams.by_module(depth)
    else:
        sheet = diagrams.in_full()
    return sheet.finish()


def _find(diagrams: Diagrams, wanted: Op | str, kind: str, among: type | tuple[type, ...] = Op) -> Op:
    ops: list[Op] = [op for op in diagrams.module.walk() if issubclass(op.__class__, among)]
    if isinstance(wanted, Op):
        if wanted not in ops:
            raise KohakuError(f"{wanted!r} is not {'an' if kind == 'op' else 'a'} {kind} of this module")
        return wanted
    names = diagrams.printer.names
    known: dict[str, Op] = {name: op for op in ops if isinstance(op, choreo.Call) for name in op.origins}
    known |= {op.origin: op for op in ops if op.origin}
    # A layer's name stands for its contraction, and not for the copies that follow it.
    contractions = [op for op in ops if isinstance(op, choreo.Call) and op.macs]
    known |= {name: op for op in contractions for name in (op.origin, *op.origins) if name}
    known |= {op.key: op for op in ops if isinstance(op, Boundary)}
    known |= {names[op]: op for op in reversed(ops) if op in names}
    found = known.get(wanted) or known.get(f"%{wanted}")
    if found is None:
        raise unknown(kind, wanted, {*known, *(map(str, diagrams.modules.members) if kind == "op" else ())})
    return found


def _find_section(diagrams: Diagrams, wanted: Op | str | int) -> choreo.Section:
    sections = list(diagrams.module.walk(choreo.Section))
    if not sections:
        raise KohakuError("this module has no sections; lower it to a choreography first")
    if isinstance(wanted, int):
        if not 0 <= wanted < len(sections):
            raise KohakuError(f"there is no section {wanted}; they are numbered 0 to {len(sections) - 1}")
        return sections[wanted]
    found = _find(diagrams, wanted, "section", (choreo.Section, choreo.Call))
    return found.section if isinstance(found, choreo.Call) else sections[sections.index(found)]  # type: ignore[arg-type]
