"""Hands each node of an exported program to its converter, or to torch if no input reaches it."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from kohaku_ir.frontends.importing import MALFORMED, ImportBuilder, missing_ops_error
from kohaku_ir.frontends.sizes import bind_shapes
from kohaku_ir.frontends.torch.exporting import decomposed
from kohaku_ir.frontends.torch.registry import converter_for
from kohaku_ir.ir.op import Op
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.plugins import load_plugins

# Where a tensor lives and how it is strided mean nothing here; its dtype is taken from the node's result.
_STORAGE_KEYWORDS = ("device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory")
# Their results follow from their operand's shape.
_SHAPE_READERS = ("aten.sym_size", "aten.sym_numel", "aten.full_like", "aten.empty_like")


def import_program(program: Any, shapes: Mapping[str, Any] | None) -> Module:
    load_plugins()
    input_names = _input_names(program)
    program = decomposed(program)
    outputs = _outputs(program)
    nodes = _needed(program.graph, outputs)
    b = ImportBuilder()
    values = _add_inputs(b, program, input_names, shapes)
    _require_converters(nodes, set(values))
    weights = {**program.state_dict, **program.constants}
    sources = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    for node in nodes:
        try:
            if node.op == "placeholder" and node not in values:
                spec = sources[node.name]
                values[node] = node.meta["val"] if spec.target is None else b.constant(weights[spec.target])
            elif node.op == "call_function":
                with b.layer(_layer_name(node)):
                    values[node] = _convert(b, node, *map_arg((node.args, node.kwargs), values.__getitem__))
        except (*MALFORMED, RuntimeError) as error:
            raise KohakuError(f"{node.target} in {_layer_name(node)!r}: {error}") from error
    return b.finish({name: map_arg(source, values.__getitem__) for name, source in outputs.items()})


def _leaf_paths(spec: Any) -> list[list[Any]]:
    """The keys that lead to each leaf of a nest of tuples and mappings."""
    leaves, _ = pytree.tree_flatten_with_path(pytree.tree_unflatten([torch.empty(0)] * spec.num_leaves, spec))
    return [[dataclasses.astuple(key)[0] for key in path] for path, _ in leaves]


def _input_names(program: Any) -> list[str]:
    """A name for each of the user's inputs. torch's own are changed to be lower-case identifiers."""
    signature = program.module_call_graph[0].signature
    arguments, paths = signature.forward_arg_names or [], _leaf_paths(signature.in_spec)
    given = [
        spec.arg.name for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT
    ]
    names = []
    for fallback, (is_keyword, key, *rest) in zip(given, paths, strict=True):
        argument = key if is_keyword else arguments[key] if key < len(arguments) else None
        names.append(fallback if argument is None else "_".join(map(str, [argument, *rest])))
    return names if len(set(names)) == len(names) else given


def _outputs(program: Any) -> dict[str, Any]:
    specs, sources = program.graph_signature.output_specs, program.graph.output_node().args[0]
    for spec in specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise KohakuError(
                f"the model changes {spec.target!r} as it runs; call model.eval(), and modify no input"
            )
    outputs = {}
    for path, source in zip(_leaf_paths(program.call_spec.out_spec), sources, strict=True):
        if source is not None:
            name = "_".join(map(str, path if path and isinstance(path[0], str) else ["output", *path]))
            outputs[name + ("_" if name in outputs else "")] = source
    if not outputs:
        raise KohakuError("the model returns no tensor")
    return outputs


def _needed(graph: Any, outputs: Mapping[str, Any]) -> list[Any]:
    needed = {source for source in outputs.values() if isinstance(source, torch.fx.Node)}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed]


def _add_inputs(
    b: ImportBuilder, program: Any, names: list[str], shapes: Mapping[str, Any] | None
) -> dict[Any, Any]:
    placeholders = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    given = [node for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    nodes = {
        name: node for name, node in zip(names, given, strict=True) if torch.is_tensor(node.meta.get("val"))
    }
    declared = {
        name: [n if isinstance(n, int) else str(n) for n in node.meta["val"].shape]
        for name, node in nodes.items()
    }
    bound = bind_shapes(declared, shapes)
    ranges = {str(symbol): allowed for symbol, allowed in program.range_constraints.items()}
    for name, dims in declared.items():
        for dim, size in zip(dims, bound[name], strict=True):
            # torch traces as if sizes were at least 2, but allows 0 and 1.
            if dim in ranges and not ranges[dim].lower <= max(size, 2) <= ranges[dim].upper:
                raise KohakuError(f"input {name!r} was exported for sizes in {ranges[dim]}, not for {size}")
    return {node: b.input(name, bound[name], node.meta["val"].dtype) for name, node in nodes.items()}


def _require_converters(nodes: list[Any], varying: set[Any]) -> None:
    missing: dict[str, list[str]] = {}
    for node in nodes:
        if node.op != "call_function" or str(node.target).startswith(_SHAPE_READERS):
            continue
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_control_flow = any(used.op == "get_attr" for used in node.all_input_nodes)
        if is_random or is_control_flow or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
            if node.target is not operator.getitem and converter_for(node.target) is None:
                missing.setdefault(str(node.target), []).append(_layer_name(node))
    if missing:
        raise missing_ops_error(missing, "kohaku_ir.frontends.torch.register_converter")


def _layer_name(node: Any) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return str(paths[-1] if paths and paths[-1] else node.name)


def _convert(b: ImportBuilder, node: Any, args: Any, kwargs: Any) -> Any:
    if node.target is operator.getitem:
        if args[1] >= len(args[0]):
            raise KohakuError(f"result {args[1]} of {node.args[0].target} is not supported")
        result = args[0][args[1]]
    elif convert := converter_for(node.target):
        result = convert(b, *args, **{name: kwargs[name] for name in kwargs if name not in _STORAGE_KEYWORDS})
    else:
        args, kwargs = map_aggregate((args, kwargs), lambda value: _for_torch(b, value))
        result = pytree.tree_map_only(torch.Tensor, b.constant, node.target(*args, **kwargs))
    expected = node.meta.get("val")
    if not torch.is_tensor(expected):
        return result
    result = b.cast(result, expected.dtype)
    if all(isinstance(size, int) for size in expected.shape) and result.shape != tuple(expected.shape):
        raise KohakuError(f"the converter gave the shape {result.shape}, not {tuple(expected.shape)}")
    return result


def _for_torch(b: ImportBuilder, value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return torch.from_numpy(b.known(value, "its operand").copy()) if isinstance(value, Op) else value
