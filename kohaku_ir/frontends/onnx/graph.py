"""Checks the nodes of an ONNX graph, and hands each to its converter."""

import contextlib
import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import inliner

from kohaku_ir.frontends.importing import MALFORMED, missing_ops_error
from kohaku_ir.frontends.onnx import reading, schemas
from kohaku_ir.frontends.onnx.building import OnnxBuilder, Subgraph, TensorSequence, Typed
from kohaku_ir.frontends.onnx.element_types import WIDENED_DTYPES
from kohaku_ir.frontends.onnx.narrow import converted
from kohaku_ir.frontends.onnx.ordering import described, names_read, needed_in_order, nodes_within
from kohaku_ir.frontends.onnx.registry import CONVERTERS, plain_domain
from kohaku_ir.frontends.sizes import bind_shapes
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.plugins import load_plugins

Scope = ChainMap[str, Any]
"""Values by name. A weight stays ONNX's tensor until it is needed."""


def import_file(path: Path, shapes: Mapping[str, Any] | None) -> Module:
    model = reading.read_model(path)
    try:
        return Importer(model, path).run(shapes)[0]
    except KohakuError as error:
        raise KohakuError(f"{path}: {error}") from error


class Importer:
    """A model whose ops are all supported. Without a path, it can have no external data."""

    def __init__(self, model: Any, path: Path | None) -> None:
        load_plugins()
        self.model, self.path = _inlined(model), path
        weights = {tensor.name for tensor in self.model.graph.initializer}
        self.inputs = [value for value in self.model.graph.input if value.name not in weights]
        self._graph = _Graph(self.model.graph, _opsets(self.model), path, ChainMap())

    def run(
        self, shapes: Mapping[str, Any] | None, given: Mapping[str, np.ndarray] | None = None
    ) -> tuple[Module, dict[str, np.ndarray]]:
        """The module, and those of the given values of inputs that had to be known when compiling."""
        b, inputs = OnnxBuilder(), {}
        bound = bind_shapes({value.name: reading.declared_dims(value) for value in self.inputs}, shapes)
        for value in self.inputs:
            element_type = value.type.tensor_type.elem_type
            dtype = reading.dtype_for(element_type, f"input {value.name!r}")
            inputs[value.name] = _typed(b.input(value.name, bound[value.name], dtype), element_type)
            if given and value.name in given:
                b.given[inputs[value.name].value] = given[value.name]
        results = self._graph.evaluate(b, inputs, ChainMap(self._graph.weights()))
        outputs = {
            value.name: each.value for value, each in zip(self.model.graph.output, results, strict=True)
        }
        for name, value in outputs.items():
            if isinstance(value, TensorSequence):
                raise KohakuError(f"output {name!r} is a sequence; only tensors can leave a model")
        return b.finish(outputs), b.taken


def _inlined(model: Any) -> Any:
    if not model.functions:
        return model
    kept = [(f.domain, f.name) for f in model.functions if (f.domain, f.name) in CONVERTERS]
    try:
        return inliner.inline_selected_functions(model, kept, exclude=True)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise KohakuError(f"its functions cannot be inlined: {error}") from error


def _opsets(model: Any) -> dict[str, int]:
    return {plain_domain(entry.domain): entry.version for entry in model.opset_import}


def _typed(value: Any, element_type: int) -> Typed:
    return Typed(value, element_type if element_type in WIDENED_DTYPES else None)


@functools.cache
def _keywords(convert: Callable[..., Any]) -> frozenset[str] | None:
    """The attributes that a converter honours; None for all."""
    parameters = list(inspect.signature(convert).parameters.values())[1:]
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters) else frozenset(p.name for p in parameters)


class _Graph:
    """A model's graph, a subgraph or a function's body, with its nodes in order."""

    def __init__(self, graph: Any, opsets: Mapping[str, int], path: Path | None, outer: Scope) -> None:
        self.graph, self.opsets, self.path = graph, opsets, path
        self.nodes = needed_in_order(graph, outer)
        self.used = {name for node in self.nodes for name in names_read(node)} | {
            v.name for v in graph.output
        }
        # A branch that is never taken may lack ops. Those within are only named beside others.
        if not all(map(self._is_supported, self.nodes)):
            missing: dict[str, list[str]] = {}
            for node in (each for outermost in self.nodes for each in (outermost, *nodes_within(outermost))):
                if not self._is_supported(node):
                    name = f"{plain_domain(node.domain)}.{node.op_type}".lstrip(".")
                    missing.setdefault(name, []).append(reading.layer_name(node))
            raise missing_ops_error(missing, "kohaku_ir.frontends.onnx.register_converter")

    def _is_supported(self, node: Any) -> bool:
        has_converter = (plain_domain(node.domain), node.op_type) in CONVERTERS
        return has_converter or schemas.has_definition(node, self.opsets)

    def weights(self) -> dict[str, Any]:
        return {tensor.name: tensor for tensor in self.graph.initializer}

    def evaluate(self, b: OnnxBuilder, inputs: Mapping[str, Typed], outer: Scope) -> list[Typed]:
        """Add the graph's ops. `outer` holds its weights, and the values of the graphs around it."""
        scope = outer.new_child(dict(inputs))
        for node in self.nodes:
            try:
                with self._layer(b, node):
                    results = self._convert(b, node, scope)
                for at, name in enumerate(node.output):
                    if name and at < len(results):
                        scope[name] = results[at]
                    elif name in self.used:
                        raise KohakuError(f"its output {at}, {name!r}, is not supported")
            except (*MALFORMED, onnx.checker.ValidationError, onnx.defs.SchemaError) as error:
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
                raise KohakuError(f"{described(node)}: {cause}") from error
        return [self._value(b, scope, value.name) for value in self.graph.output]

    def _layer(self, b: OnnxBuilder, node: Any) -> contextlib.AbstractContextManager[None]:
        return b.layer(reading.layer_name(node))

    def _value(self, b: OnnxBuilder, scope: Scope, name: str) -> Typed:
        values = next(each for each in scope.maps if name in each)
        if not isinstance(tensor := values[name], Typed):
            values[name] = _typed(b.constant(reading.read_tensor(tensor, self.path)), tensor.data_type)
        return values[name]

    def _convert(self, b: OnnxBuilder, node: Any, scope: Scope) -> list[Typed]:
        domain = plain_domain(node.domain)
        convert, opset = CONVERTERS.get((domain, node.op_type)), self.opsets.get(domain, 0)
        if not domain and (convert is None or convert.__module__.startswith("kohaku_ir.")):
            schemas.check_node(node, opset)
        inputs = [self._value(b, scope, name) if name else Typed(None) for name in node.input]
        if convert is None:
            return self._expand(b, node, inputs)
        while inputs and inputs[-1].value is None:
            inputs.pop()
        honoured, attributes = _keywords(convert), {}
        for attribute in node.attribute:
            if honoured is not None and attribute.name not in honoured:
                raise KohakuError(f"the attribute {attribute.name!r} is not supported")
            attributes[attribute.name] = (
                self._subgraph(b, attribute.g, scope)
                if attribute.HasField("g")
                else reading.attribute_value(attribute, self.path)
            )
        b.opset, b.output_count, b.narrow_types = opset, len(node.output), [each.narrow for each in inputs]
        return converted(b, node, functools.partial(convert, b, **attributes), inputs)

    def _expand(self, b: OnnxBuilder, node: Any, inputs: Sequence[Typed]) -> list[Typed]:
        """By the function that defines the op."""
        model = schemas.definition(node, self.opsets, inputs)
        body = _Definition(model.graph, {**self.opsets, **_opsets(model)}, self.path, ChainMap())
        given = [each for each in inputs if each.value is not None]
        results = iter(body.evaluate(b, body.by_name(given), ChainMap()))
        return [next(results) if name else Typed(None) for name in node.output]

    def _subgraph(self, b: OnnxBuilder, graph: Any, scope: Scope) -> Subgraph:
        @functools.cache
        def prepared() -> tuple[_Graph, Scope]:
            inner = type(self)(graph, self.opsets, self.path, scope)
            return inner, scope.new_child(inner.weights())

        def run(inputs: Sequence[Typed]) -> list[Typed]:
            inner, outer = prepared()
            return inner.evaluate(b, inner.by_name(inputs), outer)

        return Subgraph(run, len(graph.output))

    def by_name(self, inputs: Sequence[Typed]) -> dict[str, Typed]:
        weights = self.weights()
        names = [
            value.name
            for at, value in enumerate(self.graph.input)
            if inputs[at:] or value.name not in weights
        ]
        if len(names) != len(inputs):
            raise KohakuError(f"its graph takes {len(names)} inputs, not {len(inputs)}")
        return dict(zip(names, inputs, strict=True))


class _Definition(_Graph):
    """The body of one of ONNX's own functions. Its nodes' names would mean nothing to the model's author."""

    def _layer(self, b: OnnxBuilder, node: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
