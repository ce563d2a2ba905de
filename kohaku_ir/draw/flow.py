"""Ops as nodes joined by their data, and ways to show less of them."""

from __future__ import annotations

import itertools
from collections import Counter

import attrs

from kohaku_ir.draw.sheet import RULE, Sheet, bold, escape, faint, stacked, type_text
from kohaku_ir.formula import Formula
from kohaku_ir.ir.data import Data
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.signature import Boundary
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.integers import ceil_div

PLAIN, BOUNDARY = "#ffffff", "#d8f3dc"
_SOURCE, _GROUP = "#f1f3f5", "#e9e3f8"
_BY_DIALECT = {"tensor": "#e3effd", "phase": "#ffeccc"}
_MOST_RUNS = 60
_EDGES_INTO_A_RUN = 4
_LONGEST_FIELD = 60


@attrs.frozen
class Node:
    ops: tuple[Op, ...]
    """The ops that it stands for. The last gives its value."""
    colour: str
    lines: tuple[str, ...] = ()
    """Its label, unless that is the usual one for its ops."""


@attrs.frozen
class Flow:
    """Nodes in the order of the text, and edges by their positions."""

    nodes: list[Node]
    edges: list[tuple[int, int]]
    notes: tuple[str, ...] = ()
    boxes: dict[Op, tuple[str, str]] = attrs.field(factory=dict, kw_only=True)
    """The label and the fill of the box around an op's body, unless they are the usual ones."""

    @staticmethod
    def of_ops(module: BaseModule) -> Flow:
        positions = {op: at for at, op in enumerate(module.walk())}
        edges = [
            (positions[used], at) for op, at in positions.items() for used in op.operands if used in positions
        ]
        return Flow([Node((op,), colour_of(op)) for op in positions], edges)

    def around(self, centre: Op, radius: int) -> Flow:
        near = {at for at, node in enumerate(self.nodes) if centre in node.ops}
        if not near:
            raise KohakuError(f"{centre!r} is not in the diagram, as no call uses it")
        for _ in range(min(radius, len(self.nodes))):
            near |= {end for edge in self.edges if edge[0] in near or edge[1] in near for end in edge}
        kept = {old: new for new, old in enumerate(sorted(near))}
        edges = [(kept[a], kept[b]) for a, b in self.edges if a in kept and b in kept]
        note = f"{len(kept)} of {len(self.nodes)} nodes are shown."
        return Flow([self.nodes[at] for at in kept], edges, (note,), boxes=self.boxes)

    def collapsed(self, max_nodes: int | None) -> Flow:
        """At most that many nodes: one for each layer if that is few enough, or else one for each run."""
        if max_nodes is None or len(self.nodes) <= max_nodes:
            return self
        # A node without operands, such as a weight, joins its first user.
        has_operands = {target for _, target in self.edges}
        hosts = {source: target for source, target in reversed(self.edges) if source not in has_operands}
        leaders = [at for at in range(len(self.nodes)) if at not in hosts]
        layers = itertools.groupby(leaders, lambda at: self.nodes[at].ops[-1].origin or at)
        runs = [list(members) for _, members in layers]
        if len(runs) > max_nodes:
            size = ceil_div(len(runs), min(max_nodes, _MOST_RUNS))
            runs = [list(itertools.chain(*runs[at : at + size])) for at in range(0, len(runs), size)]
        run_of = {at: number for number, run in enumerate(runs) for at in run}
        guests: list[list[Op]] = [[] for _ in runs]
        for guest, host in sorted(hosts.items()):
            run_of[guest] = run_of[host]
            guests[run_of[host]] += self.nodes[guest].ops
        nodes = [
            self.nodes[run[0]]
            if len(run) == 1
            else Node((*guests[number], *(op for at in run for op in self.nodes[at].ops)), _GROUP)
            for number, run in enumerate(runs)
        ]
        joined = sorted({(run_of[b], -run_of[a]) for a, b in self.edges if run_of[a] != run_of[b]})
        edges = [
            (-source, target)
            for _, into in itertools.groupby(joined, lambda edge: edge[0])
            for target, source in itertools.islice(into, _EDGES_INTO_A_RUN)
        ]
        notes = [
            f"{len(self.nodes)} nodes are collapsed into {len(nodes)}; pick an op to see its neighbours."
        ]
        if len(edges) < len(joined):
            notes.append(f"The {len(joined) - len(edges)} longest edges are left out.")
        return Flow(nodes, edges, (*self.notes, *notes), boxes=self.boxes)

    def draw(self, sheet: Sheet) -> None:
        sheet.notes += self.notes
        boxes: list[Op] = []
        for node in self.nodes:
            wanted = _boxes_around(node)
            while boxes != wanted[: len(boxes)]:
                boxes.pop()
                sheet.close_box()
            for owner in wanted[len(boxes) :]:
                boxes.append(owner)
                if owner in self.boxes:
                    label, fill = self.boxes[owner]
                    sheet.open_box(label, style="rounded,filled", color=RULE, fillcolor=fill)
                else:
                    label = " ".join([bold(owner.name), *map(escape, _fields(owner, sheet))])
                    sheet.open_box(label, style="rounded", color=RULE)
            if not sheet.marked.isdisjoint(node.ops):
                sheet.marked.add(node.ops[-1])
            lines = node.lines or (
                op_label(node.ops[0], sheet) if len(node.ops) == 1 else _run_label(node.ops)
            )
            sheet.node(node.ops[-1], stacked(lines), fillcolor=node.colour)
        for _ in boxes:
            sheet.close_box()
        for source, target in self.edges:
            sheet.edge(sheet.id(self.nodes[source].ops[-1]), sheet.id(self.nodes[target].ops[-1]))


def _boxes_around(node: Node) -> list[Op]:
    op: Op | None = node.ops[-1]
    owners = []
    while op is not None and (len(node.ops) == 1 or node.lines):
        if op.has_body:
            owners.append(op)
        op = op.parent
    return owners[::-1]


def colour_of(op: Op) -> str:
    if isinstance(op, Boundary):
        return BOUNDARY
    return _BY_DIALECT.get(op.name.partition(".")[0], PLAIN) if op.operand_fields else _SOURCE


def _fields(op: Op, sheet: Sheet) -> list[str]:
    texts = []
    for name, value in op.attributes.items():
        if isinstance(value, Formula):
            texts.append(", ".join(step.kind for step in value.steps if step.args))
        elif not (isinstance(value, Data) and value.array.size > 4) and (
            name != "key" or not isinstance(op, Boundary)
        ):
            texts += sheet.printer.fields(op, [name])
    return texts


def op_label(op: Op, sheet: Sheet) -> tuple[str, ...]:
    title = bold(op.name) + (f" {faint(sheet.printer.names[op])}" if op in sheet.printer.names else "")
    lines = [title, escape(op.key)] if isinstance(op, Boundary) else [title]
    fields = _fields(op, sheet)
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


def _run_label(ops: tuple[Op, ...]) -> tuple[str, ...]:
    origins = [op.origin for op in ops if op.origin and op.operand_fields]
    counts = Counter(op.name for op in ops).most_common()
    kinds = [f"{count} {name}" for name, count in counts[:3]] + (["…"] if len(counts) > 3 else [])
    lines = [bold(f"{len(ops)} ops"), faint(", ".join(kinds))]
    lines += [escape(" … ".join(dict.fromkeys(origins[:1] + origins[-1:])))] if origins else []
    lines += [escape(op.key) for op in ops if isinstance(op, Boundary)][:3]
    return (*lines, escape(type_text(ops[-1].type))) if ops[-1].type else tuple(lines)
