"""The pictures that can be made of one module. They share what is slow to work out."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.plan.regions import Region
from kohaku_ir.draw.flow import Flow
from kohaku_ir.draw.labels import PLAIN
from kohaku_ir.draw.lanes import draw_section
from kohaku_ir.draw.modules import MOST_IN_FULL, Modules
from kohaku_ir.draw.overview import choreography_flow, cycles_of_calls, section_colours
from kohaku_ir.draw.regions import plan_flow
from kohaku_ir.draw.sheet import Sheet
from kohaku_ir.ir.module import BaseModule
from kohaku_ir.ir.op import Op
from kohaku_ir.ir.origins import ModulePath
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.text.printer import Printer, name_ops

MAX_NODES = 300


class Diagrams:
    def __init__(
        self,
        module: BaseModule,
        report: Any = None,
        marked: Iterable[Op] = (),
        max_nodes: int | None = MAX_NODES,
    ) -> None:
        self.module, self.marked, self.max_nodes = module, set(marked), max_nodes
        self.printer = Printer(name_ops(module))
        self._colours = section_colours(module)
        self._cycles = None if report is None else cycles_of_calls(module, report)

    @cached_property
    def flow(self) -> Flow:
        """Every op, or every call as the text has it."""
        if self._colours:
            return choreography_flow(self.module, self.printer, self._colours, self._cycles, rolled=True)
        if any(isinstance(op, Region) for op in self.module.body):
            return plan_flow(self.module, self.printer)
        return Flow.of_ops(self.module, self.printer)

    @cached_property
    def modules(self) -> Modules:
        # The iterations of a repeat belong to different layers.
        if self._colours:
            return Modules(
                choreography_flow(self.module, self.printer, self._colours, self._cycles, rolled=False)
            )
        return Modules(self.flow)

    @cached_property
    def is_large(self) -> bool:
        """Whether it has too much to read on one screen, and its modules show it in fewer nodes.

        They may not, since a repeat shows its layers just once.
        """
        if not self.modules.members or sum(map(bool, self.modules.paths)) <= MOST_IN_FULL:
            return False
        return len(self.modules.whole().nodes) < len(self.flow.nodes)

    def in_full(self, *, with_sections: bool = True) -> Sheet:
        """A small choreography also shows its sections."""
        if self.max_nodes is not None and len(self.flow.nodes) > self.max_nodes and self.modules.members:
            return self.by_module()
        sheet = self._drawn(self.flow)
        size = sum(len(each.nested()) for each in self._colours)
        if with_sections and (self.max_nodes is None or size <= self.max_nodes):
            for each in reversed(self._colours):  # Graphviz stacks them from the bottom
                draw_section(sheet, each, self._colours[each], self.max_nodes)
        elif self._colours and self._cycles is None:
            sheet.notes.append("A node is a call. Calls of equal sections share a colour.")
        return sheet

    def by_module(self, depth: int | None = None) -> Sheet:
        return self._drawn(self.modules.whole(depth))

    def layer(self, paths: Sequence[ModulePath], radius: int = 1, depth: int | None = None) -> Sheet:
        return self._drawn(self.modules.around(paths, radius, depth))

    def neighbours(self, ops: Collection[Op], radius: int) -> Sheet:
        """Of those ops, as many as there is room for."""
        flow, wanted = self.flow, set(ops)
        centres = [at for at, node in enumerate(flow.nodes) if not wanted.isdisjoint(node.ops)]
        if not centres:
            raise KohakuError(f"{next(iter(ops))!r} is not in the diagram, as no call uses it")
        near = flow.near(centres, radius)
        if len(ops) > 1:
            near = set(sorted(near)[: self.max_nodes])
        if len(near) < len(flow.nodes):
            flow = flow.only(near).noting(f"{len(near)} of {len(flow.nodes)} nodes are shown.")
        return self._drawn(flow)

    def section(self, section: choreo.Section) -> Sheet:
        sheet = Sheet(self.printer, self.marked)
        draw_section(sheet, section, PLAIN, self.max_nodes)
        return sheet

    def _drawn(self, flow: Flow) -> Sheet:
        sheet = Sheet(self.printer, self.marked)
        flow.collapsed(self.max_nodes).draw(sheet)
        return sheet
