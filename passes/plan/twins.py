"""Sorts values into classes of twins, which get one choice. So equal layers roll, and are searched once."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from kohaku_ir.dialects import plan
from kohaku_ir.dialects.tensor.state import is_written_by_machine
from kohaku_ir.ir.op import Op
from kohaku_ir.module import Module
from kohaku_ir.passes.analysis.host_values import is_host_packed, is_host_source, is_read_by_host, is_view
from kohaku_ir.passes.lowering.gemm.schedule import free_mappings
from kohaku_ir.passes.lowering.interface import chosen
from kohaku_ir.passes.lowering.kinds import KINDS

if TYPE_CHECKING:
    import networkx as nx


def stored_values(module: Module) -> nx.MultiDiGraph:
    """The values in the machine's memory, in order. An edge's key is the number of the operand."""
    import networkx as nx  # Listing the passes should not wait for it.

    graph: nx.MultiDiGraph = nx.MultiDiGraph()
    for op in module.body:
        is_value = (
            isinstance(op, plan.Fusion | plan.Result)
            or is_view(op)
            or is_written_by_machine(op)
            or (op.type is not None and is_host_source(op))
        )
        if is_value and not is_host_packed(op):
            graph.add_node(op)
            for number, used in enumerate(op.operands):
                if used in graph:
                    graph.add_edge(used, op, number)
    return graph


class Site(NamedTuple):
    """Twins whose operands are twins too, so that they cost the same."""

    op: Op
    """The first of them."""
    operands: tuple[int | None, ...]
    """The class of each; None for what the host packs."""
    count: int  # type: ignore[assignment]  # It hides a method of tuples.


class Twins:
    """Values are twins if they are computed alike and read alike."""

    def __init__(self, graph: nx.MultiDiGraph, streams: bool) -> None:
        self.senders = {op for op in graph if streams and could_stream(op)}
        """Fusions that could hand their result to their only user."""
        self.work: dict[Op, int] = {}
        """A number that is equal for values that are computed alike."""
        works: dict[Hashable, int] = {}
        for op in graph:
            self.work[op] = works.setdefault(self._work(op), len(works))
        self.classes = self._classes(graph)
        self.first: dict[int, Op] = {}
        sites: dict[Hashable, Site] = {}
        for op in graph:
            self.first.setdefault(self.classes[op], op)
            operands = tuple(self.classes.get(value) for value in op.operands)
            site = sites.get((self.classes[op], operands), Site(op, operands, 0))
            sites[self.classes[op], operands] = site._replace(count=site.count + 1)
        self.sites = list(sites.values())

    @functools.cached_property
    def rivals(self) -> list[tuple[int, int]]:
        """Pairs of classes that stand in one role in different layers, which roll only if both choose alike.

        The second of a pair is the more common. Such are the values before a first layer and after a last.
        """
        members = Counter(self.classes.values())
        roles: dict[Hashable, dict[int, None]] = {}
        for site in self.sites:
            number = self.classes[site.op]
            makers = [value for value in site.op.operands if value in self.senders] or site.op.operands[:1]
            roles.setdefault((self.work[site.op], tuple(map(self.work.get, makers))), {})[number] = None
            for operand, source in enumerate(site.operands):
                if source is not None:
                    roles.setdefault((number, operand), {})[source] = None
        repeated = set(self._in_two_layers(members))
        pairs = []
        for classes in roles.values():
            usual = max(classes, key=members.__getitem__)
            if sum(members[each] > 1 for each in classes) > 1:
                continue  # The role occurs more than once in a layer, so it tells nothing.
            pairs += [
                (other, usual)
                for other in classes
                if members[other] == 1
                and other != usual
                and (members[usual] > 1 or (other, usual) in repeated)
            ]
        return list(dict.fromkeys(pairs))

    def _in_two_layers(self, members: Counter[int]) -> Iterator[tuple[int, int]]:
        """Pairs of classes with a neighbour that occurs just twice. Neither is then the more common."""
        neighbours: dict[Hashable, list[int]] = {}
        for site in self.sites:
            number = self.classes[site.op]
            for operand, source in enumerate(site.operands):
                if source is not None and members[number] == 2:
                    neighbours.setdefault((number, operand), []).append(source)
                if source is not None and members[source] == 2:
                    neighbours.setdefault((source, operand, self.work[site.op]), []).append(number)
        for classes in neighbours.values():
            yield from itertools.permutations(classes, 2)

    def _work(self, op: Op) -> Hashable:
        if isinstance(op, plan.Fusion):
            pins = chosen(op) if op.is_planned else (op.schedule, op.tensor_type)
            packed = free_mappings(op) if op.kind == "gemm" else tuple(map(is_host_packed, op.inputs))
            return op.signature(planned=False), pins, packed, tuple(each.type for each in op.results[1:])
        if isinstance(op, plan.Result) and op.of in self.work:
            return op.name, op.index, op.type, self.work[op.of]
        if is_written_by_machine(op):
            return op.name, op.type
        if is_view(op):
            return (
                op.name,
                *op.attributes.values(),
                op.type,
                op.operands[0].shape,
                self.work.get(op.operands[0]),
            )
        return op

    def _classes(self, graph: nx.MultiDiGraph) -> dict[Op, int]:
        def made(op: Op) -> Hashable:
            return self.work[op], *(self.work[v] if v in self.senders else None for v in op.operands)

        keys: dict[Hashable, int] = {}
        classes: dict[Op, int] = {}
        for op in reversed(list(graph)):
            # What a view or the other end of a stream does is as good as done by the value's own reader.
            readers = sorted(
                (number, "class", classes[user])
                if is_view(user) or isinstance(user, plan.Result) or op in self.senders
                else (number, "work", self.work[user])
                for _, user, number in graph.out_edges(op, keys=True)
            )
            classes[op] = keys.setdefault((made(op), *readers), len(keys))
        # The host unpacks any layout, so a last layer can be the twin of those before it.
        latest: dict[Hashable, int] = {}
        for op in graph:
            if is_read_by_host(op):
                classes[op] = latest.get(made(op), classes[op])
            else:
                latest[made(op)] = classes[op]
        numbers: dict[int, int] = {}
        return {op: numbers.setdefault(classes[op], len(numbers)) for op in graph}


def could_stream(op: Op) -> bool:
    if not isinstance(op, plan.Fusion) or op.user_count != 1 or op.tensor_type.layout is not None:
        return False
    (user,) = op.users
    if not isinstance(user, plan.Fusion) or user.is_planned or user.inputs.count(op) != 1:
        return False
    return KINDS[op.kind].can_send(op) and KINDS[user.kind].can_receive(user, user.inputs.index(op))
