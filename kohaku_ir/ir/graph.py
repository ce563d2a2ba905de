"""A module as a networkx graph."""

import networkx as nx

from kohaku_ir.ir.module import Module


def build_graph(module: Module) -> nx.MultiDiGraph:
    """All ops as nodes, with a "data" edge from each operand and the edges that ops add themselves."""
    graph: nx.MultiDiGraph = nx.MultiDiGraph()
    ops = list(module.walk())
    graph.add_nodes_from(ops)
    for op in ops:
        for index, used in enumerate(op.operands):
            graph.add_edge(used, op, kind="data", operand=index)
        for source, target, kind in op.graph_edges():
            graph.add_edge(source, target, kind=kind)
    nx.freeze(graph)
    return graph
