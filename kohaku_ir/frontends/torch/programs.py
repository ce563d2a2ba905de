"""A graph from AOTAutograd, compiled for one set of sizes."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Node
from torch.fx.node import map_arg
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from kohaku_ir.dialects.tensor import Input
from kohaku_ir.frontends.builder.core import dtype_name
from kohaku_ir.frontends.importing import ImportBuilder
from kohaku_ir.frontends.torch.graph import convert_nodes, needed_nodes
from kohaku_ir.frontends.torch.values import holding_dtype
from kohaku_ir.ir.rewriter import Rewriter
from kohaku_ir.ir.types import TensorType
from kohaku_ir.runtime.compiler import compile
from kohaku_ir.support.errors import KohakuError

# The machine makes no random numbers. These read no tensor's values, so the host can draw them beforehand.
_DRAWS = tuple(
    f"aten.{name}"
    for name in (
        "bernoulli.p",
        "normal_functional.",
        "rand.",
        "rand_like.",
        "randint",
        "randn",
        "randperm.",
        "uniform.",
    )
)


def signature(args: Sequence[Any]) -> tuple[Any, ...]:
    """What a program is fixed to: the forms of the tensors, and the values of all else."""
    return tuple((arg.shape, arg.stride(), arg.dtype) if torch.is_tensor(arg) else arg for arg in args)


class Program:
    def __init__(self, graph: Any, args: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._examples = _examples(graph, args)
        self._placeholders = list(graph.graph.find_nodes(op="placeholder"))
        self._outputs = graph.graph.output_node().args[0]
        self._views, bases = self._views_and_bases(graph)
        is_tensor = {node: torch.is_tensor(example) for node, example in self._examples.items()}
        results = [node for node in bases if node.op != "placeholder"]
        nodes = needed_nodes(graph.graph, results)
        self._draws = [node for node in nodes if str(node.target).startswith(_DRAWS)]
        given = [node for node in nodes if node.op == "placeholder" and is_tensor[node]] + self._draws
        known = {
            node: self._examples[node] for node in nodes if node.op == "placeholder" and node not in given
        }
        known |= {node: operator.attrgetter(node.target)(graph) for node in nodes if node.op == "get_attr"}
        b = ImportBuilder()
        values = convert_nodes(b, nodes, {node: b.emit(self._input(node)) for node in given}, known)
        self._constants = {node: values.known[node] for node in results if node in values.known}
        self._results = [node for node in results if node not in self._constants and node not in given]
        module = b.finish({node.name: values.for_builder(node) for node in self._results})
        # One that gives only its shape need not be packed, nor fit the machine's numbers.
        unread = [op for op in module.walk(Input) if not op.user_count]
        for op in unread:
            Rewriter(module).erase(op)
        self._inputs = [node for node in given if node.name in module.inputs]
        self.executable = compile(module, **options) if self._results else None

    def run(self, args: Sequence[Any]) -> tuple[list[Any], Any]:
        """The graph's outputs, and the report."""
        values, report = dict(zip(self._placeholders, args, strict=True)), None
        values |= {node: constant.clone() for node, constant in self._constants.items()}
        for node in self._draws:
            positional, keywords = map_arg((node.args, node.kwargs), self._like)
            values[node] = node.target(*positional, **keywords)
        if self.executable is not None:
            result = self.executable.run({node.name: values[node].cpu() for node in self._inputs})
            values |= {
                node: self._like(node).copy_(torch.tensor(result[node.name])) for node in self._results
            }
            report = result.report

        def value_of(node: Node) -> Any:
            return values[node] if node in values else self._examples[node]

        for node in self._views:
            positional, keywords = map_arg((node.args, node.kwargs), value_of)
            values[node] = node.target(*positional, **keywords)
        return list(map_arg(self._outputs, value_of)), report

    def _views_and_bases(self, graph: Any) -> tuple[list[Node], list[Node]]:
        """An output that is a view is made as one, of its base: torch relies on what shares memory."""
        views, bases = [], []
        wanted = {node for node in self._outputs if isinstance(node, Node)}
        for node in reversed(graph.graph.nodes):
            if node in wanted and _is_view(node):
                views.append(node)
                wanted.add(node.args[0])
            elif node in wanted and torch.is_tensor(self._examples[node]):
                bases.append(node)
        return views[::-1], bases[::-1]

    def _input(self, node: Node) -> Input:
        example = self._examples[node]
        kind = TensorType(tuple(example.shape), dtype_name(holding_dtype(example.dtype)))
        return Input(node.name, seed=node.name.startswith("tangents_"), type=kind)

    def _like(self, node: Node) -> Any:
        """A tensor with the node's form, or the node's own value if it is a size."""
        x = self._examples[node]
        return (
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            if torch.is_tensor(x)
            else x
        )


def _examples(graph: Any, args: Sequence[Any]) -> dict[Node, Any]:
    """Each node's value for these arguments, with tensors that have no data. The nodes note them too."""
    try:
        FakeTensorProp(graph, FakeTensorMode(allow_non_fake_inputs=True)).propagate(*args)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise KohakuError(f"a size or a Python number in it depends on data: {cause}") from error
    return {node: node.meta.get("val") for node in graph.graph.nodes}


def _is_view(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False))
