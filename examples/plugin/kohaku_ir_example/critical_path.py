"""A networkx analysis."""

import math
import sys

import networkx as nx

import kohaku_ir as kir
from kohaku_ir.dialects import tensor


def multiplies(op: kir.Op) -> int:
    if isinstance(op, tensor.Matmul):
        return math.prod(op.shape) * op.a.shape[-1]
    if isinstance(op, tensor.Conv2d):
        return math.prod(op.shape) * math.prod(op.operands[1].shape[1:])
    return 0


def critical_path(module: kir.Module) -> list[kir.Op]:
    """The chain of dependent ops with the most multiplies, which no parallelism between ops can shorten."""
    weighted: nx.DiGraph = nx.DiGraph()
    for source, target, kind in module.graph.edges(data="kind"):
        if kind == "data":
            weighted.add_edge(source, target, weight=multiplies(target))
    return nx.dag_longest_path(weighted)


@kir.register_pass("print-critical-path")
def print_critical_path(module: kir.Module, ctx: kir.Context) -> None:
    """Say what share of the multiplies lies on the critical path."""
    on_path, total = (sum(map(multiplies, ops)) for ops in (ctx.analysis(critical_path), module.walk()))
    print(f"{on_path:,} of {total:,} multiplies are on the critical path", file=sys.stderr)
