"""A module as a networkx graph."""

import networkx as nx

from kohaku_ir.ir.op import Op


def build_graph(ops: list[Op]) -> nx.MultiDiGraph:
    """All ops as nodes, with a "data" edge from each operand and the edges that ops add themselves."""
    graph: nx.MultiDiGraph = nx.MultiDiGraph()
    graph.add_nodes_from(ops)
    for op in ops:
        for index, used in enumerate(op.operands):
            graph.add_edge(used, op, kind="data", operand=index)
        for source, target, kind in op.graph_edges():
            graph.add_edge(source, target, kind=kind)
    nx.freeze(graph)
    return graph
