"""Imports run one way. Those inside functions and under `TYPE_CHECKING` count too."""

import ast
import functools
import itertools
from pathlib import Path

import networkx as nx

ROOT = Path(__file__).parents[1]
FOLDERS = {"kohaku_ir": "kohaku_ir", "passes": "kohaku_ir.passes", "targets": "kohaku_ir.targets"}
LAYERS = (
    *("support", "ir", "text", "formula", "machine", "layouts", "dialects", "draw", "module", "safety"),
    *("manager", "repetition", "runtime", "autodiff", "training", "optim", "frontends", "decoding"),
    *("debug", "reporting", "sweeps", "demo"),
    *("api", "cli", "passes", "targets"),
)
"""Each may import only those before it."""


@functools.cache
def import_graph():
    files = {
        ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(
            ".__init__"
        ): path
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("*.py")
        if path.resolve().is_relative_to(ROOT / folder)
    }
    graph = nx.DiGraph()
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph.add_edges_from((name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                graph.add_edges_from((name, each if each in files else node.module) for each in members)
    return graph.subgraph(files)


def test_there_is_no_cycle():
    assert list(itertools.islice(nx.simple_cycles(import_graph()), 3)) == []


def test_each_folder_imports_only_those_below_it():
    def layer(name):
        return LAYERS.index(name.split(".")[1])

    inner = import_graph().subgraph(set(import_graph()) - {"kohaku_ir", "kohaku_ir.__main__"})
    assert len(inner) > 200
    assert [(user, used) for user, used in inner.edges if layer(user) < layer(used)] == []
