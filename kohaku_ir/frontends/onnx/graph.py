"""Orders the nodes of an ONNX graph, checks them, and hands each to its converter."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import networkx as nx
import onnx
from onnx import inliner

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.frontends.importing import MALFORMED, missing_ops_error
from kohaku_ir.frontends.onnx import reading
from kohaku_ir.frontends.onnx.narrow import narrow_result, narrowed
from kohaku_ir.frontends.onnx.registry import CONVERTERS, WIDENED_DTYPES, OnnxBuilder, plain_domain
from kohaku_ir.frontends.sizes import bind_shapes
from kohaku_ir.ir.op import Op
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.plugins import load_plugins

# The converters follow the specification between these opsets. Outside them, unchanged ops still load.
OLDEST_OPSET, NEWEST_OPSET = 7, 29


def import_model(path: Path, shapes: Mapping[str, Any] | None) -> Module:
    load_plugins()
    model = reading.read_model(path)
    try:
        return _Importer(_inlined(model), path).run(shapes)
    except KohakuError as error:
        raise KohakuError(f"{path}: {error}") from error


def _inlined(model: Any) -> Any:
    if not model.functions:
        return model
    kept = [(f.domain, f.name) for f in model.functions if (f.domain, f.name) in CONVERTERS]
    try:
        return inliner.inline_selected_functions(model, kept, exclude=True)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise KohakuError(f"its functions cannot be inlined: {error}") from error


def _needed_in_order(graph: Any) -> list[Any]:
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
    reads = [list(filter(None, node.input)) for node in nodes] + [[value.name for value in graph.output]]
    for at, names in enumerate(reads):
        for name in names:
            if name in producers:
                order.add_edge(producers[name], at, name=name)
            elif name not in given:
                user = "an output" if at == end else f"an input of {_described(nodes[at])}"
                raise KohakuError(f"{name!r}, {user}, is not defined by any node, input or dense initializer")
    try:
        ordered = list(nx.lexicographical_topological_sort(order))
    except nx.NetworkXUnfeasible:
        names = [repr(order.edges[edge[0], edge[1]]["name"]) for edge in nx.find_cycle(order)]
        raise KohakuError(f"the graph has a cycle through {', '.join(names[:10])}") from None
    needed = nx.ancestors(order, end)
    return [nodes[at] for at in ordered if at in needed]


def _described(node: Any) -> str:
    return f"{node.op_type} node {node.name or reading.layer_name(node)!r}"


@functools.cache
def _keywords(convert: Callable[..., Any]) -> frozenset[str] | None:
    """The attributes that a converter honours; None for all."""
    parameters = list(inspect.signature(convert).parameters.values())[1:]
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters) else frozenset(p.name for p in parameters)


class _Importer:
    def __init__(self, model: Any, path: Path) -> None:
        self.graph, self.path, self.b = model.graph, path, OnnxBuilder()
        self.opsets = {plain_domain(entry.domain): entry.version for entry in model.opset_import}
        self.weights = {tensor.name: tensor for tensor in self.graph.initializer}
        self.values: dict[str, Op] = {}
        self.narrow = {name: t.data_type for name, t in self.weights.items() if t.data_type in WIDENED_DTYPES}
        self.used = {name for node in self.graph.node for name in node.input} | {
            v.name for v in self.graph.output
        }

    def run(self, shapes: Mapping[str, Any] | None) -> Module:
        nodes = _needed_in_order(self.graph)
        missing: dict[str, list[str]] = {}
        for node in nodes:
            if (plain_domain(node.domain), node.op_type) not in CONVERTERS:
                name = f"{plain_domain(node.domain)}.{node.op_type}".lstrip(".")
                missing.setdefault(name, []).append(reading.layer_name(node))
        if missing:
            raise missing_ops_error(missing, "kohaku_ir.frontends.onnx.register_converter")
        self._add_inputs(shapes)
        for node in nodes:
            try:
                with self.b.layer(reading.layer_name(node)):
                    self._convert(node)
            except (*MALFORMED, onnx.checker.ValidationError, onnx.defs.SchemaError) as error:
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
                raise KohakuError(f"{_described(node)}: {cause}") from error
        return self.b.finish({value.name: self._value(value.name) for value in self.graph.output})

    def _add_inputs(self, shapes: Mapping[str, Any] | None) -> None:
        inputs = [value for value in self.graph.input if value.name not in self.weights]
        bound = bind_shapes({value.name: reading.declared_dims(value) for value in inputs}, shapes)
        for value in inputs:
            element_type = value.type.tensor_type.elem_type
            dtype = reading.dtype_for(element_type, f"input {value.name!r}")
            self.values[value.name] = self.b.input(value.name, bound[value.name], dtype)
            if element_type in WIDENED_DTYPES:
                self.narrow[value.name] = element_type

    def _value(self, name: str) -> Op:
        if name not in self.values:
            self.values[name] = self.b.constant(reading.read_tensor(self.weights[name], self.path))
        return self.values[name]

    def _convert(self, node: Any) -> None:
        domain = plain_domain(node.domain)
        convert = CONVERTERS[domain, node.op_type]
        self.b.opset, self.b.output_count = self.opsets.get(domain, 0), len(node.output)
        if not domain and convert.__module__.startswith("kohaku_ir."):
            self._check(node)
        honoured = _keywords(convert)
        for attribute in node.attribute:
            if honoured is not None and attribute.name not in honoured:
                raise KohakuError(f"the attribute {attribute.name!r} is not supported")
        names = list(node.input)
        while names and not names[-1]:
            names.pop()
        attributes = {
            attribute.name: reading.attribute_value(attribute, self.path) for attribute in node.attribute
        }
        element_type = narrow_result(node, self.narrow)
        results = convert(self.b, *(self._value(name) if name else None for name in names), **attributes)
        results = [results] if isinstance(results, Op) else list(results)
        for at, name in enumerate(node.output):
            if name and at < len(results):
                self.values[name] = results[at]
                if element_type is not None and dtype_of(results[at]) == WIDENED_DTYPES[element_type]:
                    self.values[name] = narrowed(self.b, node, results[at], element_type)
                    self.narrow[name] = element_type
            elif name and name in self.used:
                raise KohakuError(f"its output {at}, {name!r}, is not supported")

    def _check(self, node: Any) -> None:
        """Refuse a node that does not follow its opset's schema, or whose schema the converters predate."""
        opset = self.b.opset
        if not 0 < opset <= onnx.defs.onnx_opset_version():
            raise KohakuError(f"the installed onnx package does not know opset {opset}; upgrade it")
        version = onnx.defs.get_schema(node.op_type, opset).since_version
        outdated = (
            opset < OLDEST_OPSET and onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version != version
        )
        if outdated or version > NEWEST_OPSET:
            raise KohakuError(
                f"its form in opset {opset} is not supported; export at an opset from 11 to {NEWEST_OPSET}"
            )
        # The checker would look for a constant's external data in the working directory, and it refuses
        # the withdrawn form of GroupNormalization, which exporters still write.
        if node.op_type != "Constant" and (node.op_type, version) != ("GroupNormalization", 18):
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, {node.domain: opset}
            onnx.checker.check_node(node, context)
