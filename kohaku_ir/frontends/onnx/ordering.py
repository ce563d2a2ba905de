"""Which nodes of a graph are needed, and in what order."""

from collections.abc import Container, Iterator
from typing import Any

import networkx as nx

from kohaku_ir.frontends.onnx import reading
from kohaku_ir.support.errors import KohakuError


def needed_in_order(graph: Any, outer: Container[str]) -> list[Any]:
    """The nodes that the outputs depend on, each after its inputs and otherwise in the file's order."""
    nodes = list(graph.node)
    given = {value.name for value in (*graph.input, *graph.initializer)}
    producers: dict[str, int] = {}
    for at, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in given or producers.setdefault(name, at) != at:
                raise KohakuError(f"the value {name!r} is defined twice")
    end = len(nodes)
    order: nx.DiGraph[int] = nx.DiGraph()
    order.add_nodes_from(range(end + 1))
    for at, names in enumerate([*map(names_read, nodes), [value.name for value in graph.output]]):
        for name in names:
            if name in producers:
                order.add_edge(producers[name], at, name=name)
            elif name not in given and name not in outer:
                user = "an output" if at == end else f"an input of {described(nodes[at])}"
                raise KohakuError(f"{name!r}, {user}, is not defined by any node, input or dense initializer")
    try:
        ordered = list(nx.lexicographical_topological_sort(order))
    except nx.NetworkXUnfeasible:
        names = [repr(order.edges[edge[0], edge[1]]["name"]) for edge in nx.find_cycle(order)]
        raise KohakuError(f"the graph has a cycle through {', '.join(names[:10])}") from None
    needed = nx.ancestors(order, end)
    return [nodes[at] for at in ordered if at in needed]


def names_read(node: Any) -> list[str]:
    """Its inputs, and what the graphs within it take from outside."""
    names = list(node.input)
    for graph, inner in _graphs_within(node):
        reads = [*(name for each in graph.node for name in each.input), *(v.name for v in graph.output)]
        names += [name for name in reads if name not in inner]
    return list(filter(None, names))


def nodes_within(node: Any) -> Iterator[Any]:
    for graph, _ in _graphs_within(node):
        yield from graph.node


def _graphs_within(node: Any) -> Iterator[tuple[Any, set[str]]]:
    """At any depth, each with the names that it and the graphs between it and the node define."""
    waiting: list[tuple[Any, set[str]]] = [(node, set())]
    while waiting:
        node, around = waiting.pop()
        for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            defined = around | {value.name for value in (*graph.input, *graph.initializer)}
            defined.update(name for each in graph.node for name in each.output)
            yield graph, defined
            waiting += [(each, defined) for each in graph.node]


def described(node: Any) -> str:
    return f"{node.op_type} node {node.name or reading.layer_name(node)!r}"
