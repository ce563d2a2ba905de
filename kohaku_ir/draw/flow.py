"""Nodes joined by their data, and ways to show less of them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import attrs

from kohaku_ir.dialects.fusion_note import op_names
from kohaku_ir.draw.labels import GROUP, colour_of, counted, field_texts, op_label, shade
from kohaku_ir.draw.sheet import RULE, Link, Sheet, bold, escape, faint, stacked
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.signature import Boundary
from kohaku_ir.support.integers import ceil_div
from kohaku_ir.text.printer import Printer

_MOST_RUNS = 60
_EDGES_INTO_A_RUN = 4
_KINDS_LISTED = 3


class Box(NamedTuple):
    key: Hashable
    title: str
    fill: str = ""
    """Without one it is the outline of an op's body, and the op has a node in it."""
    link: Link | None = None


@attrs.frozen(eq=False)
class Node:
    ops: tuple[Op, ...]
    """All that it stands for. It is marked if one of them is."""
    colour: str
    lines: tuple[str, ...]
    boxes: tuple[Box, ...] = ()
    """The outermost first."""
    layer: str = ""
    work: tuple[str, ...] = ()
    """The name of each op or call that it stands for. Inputs, constants and outputs do no work."""
    cycles: int | None = None
    link: Link | None = None
    upward: bool = False
    """It is in a backward pass that is drawn beside the forward one, and runs against it."""


@attrs.frozen
class Flow:
    """Nodes in the order of the text, and edges by their positions."""

    nodes: list[Node]
    edges: list[tuple[int, int]]
    notes: tuple[str, ...] = ()
    unit: str = "op"
    """What one piece of work is called."""
    total_cycles: int = 0

    @staticmethod
    def of_ops(module: BaseModule, printer: Printer) -> Flow:
        positions = {op: at for at, op in enumerate(module.walk())}
        edges = [
            (positions[used], at) for op, at in positions.items() for used in op.operands if used in positions
        ]
        outlines = {
            op: Box(op, " ".join([bold(op.name), *map(escape, field_texts(op, printer))]))
            for op in positions
            if op.has_body
        }
        return Flow([op_node(op, printer, boxes_around(op, outlines.__getitem__)) for op in positions], edges)

    def near(self, centres: Iterable[int], radius: int) -> set[int]:
        found = set(centres)
        for _ in range(min(radius, len(self.nodes))):
            found |= {end for edge in self.edges if edge[0] in found or edge[1] in found for end in edge}
        return found

    def only(self, places: Iterable[int]) -> Flow:
        kept = {old: new for new, old in enumerate(sorted(places))}
        edges = [(kept[a], kept[b]) for a, b in self.edges if a in kept and b in kept]
        return attrs.evolve(self, nodes=[self.nodes[at] for at in kept], edges=edges)

    def noting(self, *notes: str) -> Flow:
        return attrs.evolve(self, notes=(*self.notes, *notes))

    def merged(self, keys: Sequence[Hashable], make: Callable[[Hashable, list[Node]], Node]) -> Flow:
        """One node for all those that have the same key."""
        members: dict[Hashable, list[Node]] = {}
        for key, node in zip(keys, self.nodes, strict=True):
            members.setdefault(key, []).append(node)
        places = {key: at for at, key in enumerate(members)}
        edges = dict.fromkeys((places[keys[a]], places[keys[b]]) for a, b in self.edges if keys[a] != keys[b])
        return attrs.evolve(self, nodes=[make(*each) for each in members.items()], edges=list(edges))

    def without_parameters(self) -> Flow:
        """Each constant and state is part of the first node that reads or writes it."""
        hosts: dict[int, int] = {}
        for edge in sorted(self.edges):
            for guest, host in (edge, edge[::-1]):
                if _is_parameter(self.nodes[guest]) and not _is_parameter(self.nodes[host]):
                    hosts.setdefault(guest, host)
        nodes = list(self.nodes)
        for guest, host in hosts.items():
            nodes[host] = attrs.evolve(nodes[host], ops=(*nodes[guest].ops, *nodes[host].ops))
        kept = (at for at, node in enumerate(self.nodes) if not _is_parameter(node))
        return attrs.evolve(self, nodes=nodes).only(kept)

    def summary(self, title: str, members: Sequence[Node]) -> Node:
        """One node in place of several."""
        work = tuple(name for node in members for name in node.work)
        timed = [node.cycles for node in members if node.cycles is not None]
        kinds = [name for name, _ in Counter(work).most_common()]
        listed = ", ".join([*kinds[:_KINDS_LISTED], "…"] if len(kinds) > _KINDS_LISTED else kinds)
        contents = f"{counted(len(work), self.unit)}: {listed}" if len(work) > 1 else listed
        return Node(
            tuple(op for node in members for op in node.ops),
            GROUP,
            (bold(title), faint(contents)) if title else (escape(contents or "…"),),
            work=work,
            cycles=sum(timed) if timed else None,
        )

    def collapsed(self, max_nodes: int | None) -> Flow:
        """At most that many nodes, each for a run of them."""
        if max_nodes is None or len(self.nodes) <= max_nodes:
            return self

        def run(_: Hashable, members: list[Node]) -> Node:
            layers = [node.layer for node in members if node.layer and node.work]
            keys = [op.key for node in members for op in node.ops[-1:] if isinstance(op, Boundary)]
            title = " … ".join(dict.fromkeys((layers or keys)[:1] + (layers or keys)[-1:]))
            return attrs.evolve(self.summary(title, members), link=Link(layers[0]) if layers else None)

        size = ceil_div(len(self.nodes), min(max_nodes, _MOST_RUNS))
        flow = self.merged([at // size for at in range(len(self.nodes))], run)
        joined = sorted((target, -source) for source, target in flow.edges)
        edges = [
            (-source, target)
            for _, into in itertools.groupby(joined, lambda edge: edge[0])
            for target, source in itertools.islice(into, _EDGES_INTO_A_RUN)
        ]
        notes = [f"{len(self.nodes)} nodes are collapsed into {len(flow.nodes)}."]
        if len(edges) < len(joined):
            notes.append(f"The {len(joined) - len(edges)} longest edges are left out.")
        return attrs.evolve(flow, edges=edges).noting(*notes)

    def draw(self, sheet: Sheet) -> None:
        sheet.notes += self.notes
        ranks: dict[Hashable, int] = {}
        for node in self.nodes:
            for key in (*(box.key for box in node.boxes), node):
                ranks.setdefault(key, len(ranks))
        most = max((node.cycles or 0 for node in self.nodes), default=0)
        boxes: tuple[Box, ...] = ()
        for node in sorted(
            self.nodes, key=lambda node: [*(ranks[box.key] for box in node.boxes), ranks[node]]
        ):
            while boxes != node.boxes[: len(boxes)]:
                boxes = boxes[:-1]
                sheet.close_box()
            for box in node.boxes[len(boxes) :]:
                _open(box, sheet)
            boxes = node.boxes
            if not sheet.marked.isdisjoint(node.ops):
                sheet.marked.add(node)
            lines, colour = node.lines, node.colour
            if node.cycles is not None:
                lines = (f"{lines[0]}&nbsp;&nbsp; {self.cycles_text(node.cycles)}", *lines[1:])
                colour = shade(node.cycles / max(1, most))
            sheet.node(node, stacked(lines), node.link, fillcolor=colour)
        for _ in boxes:
            sheet.close_box()
        for source, target in ((self.nodes[a], self.nodes[b]) for a, b in self.edges):
            if source.upward and target.upward:
                sheet.edge(sheet.id(target), sheet.id(source), dir="back")
            elif source.upward or target.upward:
                sheet.edge(sheet.id(source), sheet.id(target), style="dashed", color=RULE, minlen=0)
            else:
                sheet.edge(sheet.id(source), sheet.id(target))

    def cycles_text(self, cycles: int) -> str:
        return f"{cycles:,} cycles, {cycles / max(1, self.total_cycles):.1%}"


def op_node(op: Op, printer: Printer, boxes: tuple[Box, ...] = ()) -> Node:
    work = tuple(op_names(op)[:1]) if op.operand_fields and not isinstance(op, Boundary) else ()
    link = Link(op.origin) if op.origin and work else None
    return Node((op,), colour_of(op), op_label(op, printer), boxes, op.origin, work, link=link)


def boxes_around(op: Op, box_of: Callable[[Op], Box]) -> tuple[Box, ...]:
    owner = op if op.has_body else op.parent
    boxes = []
    while owner is not None:
        boxes.append(box_of(owner))
        owner = owner.parent
    return tuple(boxes[::-1])


def _is_parameter(node: Node) -> bool:
    op = node.ops[-1]
    return op.is_state if isinstance(op, Boundary) else not node.work


def _open(box: Box, sheet: Sheet) -> None:
    if box.fill:
        sheet.open_box("", style="rounded,filled", color=RULE, fillcolor=box.fill)
        sheet.title(box.key, box.title, box.link)
    else:
        sheet.open_box(box.title, style="rounded", color=RULE)
