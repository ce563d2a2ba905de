"""Hands each node of an exported program to its converter, or to torch if no input reaches it."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from kohaku_ir.frontends.builder.stateful import SEED
from kohaku_ir.frontends.importing import MALFORMED, ImportBuilder, missing_ops_error
from kohaku_ir.frontends.sizes import bind_shapes
from kohaku_ir.frontends.torch.autograd import gradient_obstacle, keeping_gradients
from kohaku_ir.frontends.torch.exporting import decomposed
from kohaku_ir.frontends.torch.registry import converter_for
from kohaku_ir.frontends.torch.states import add_states, changed_buffers
from kohaku_ir.frontends.torch.values import as_constant, converted, holding_dtype
from kohaku_ir.ir.op import Op
from kohaku_ir.module import Module
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.plugins import load_plugins

# Where a tensor lives and how it is strided mean nothing here; its dtype is taken from the node's result.
_STORAGE_KEYWORDS = ("device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory")
# Their results follow from their operand's shape.
_SHAPE_READERS = ("aten.sym_size", "aten.sym_numel", "aten.full_like", "aten.empty_like")
# Wrapping their results would not make up for operands that did not wrap.
_PROMOTING = (
    *("aten.eq.", "aten.ne.", "aten.lt.", "aten.le.", "aten.gt.", "aten.ge."),
    *("aten.div.", "aten.floor_divide.", "aten.fmod.", "aten.remainder.", "aten.maximum.", "aten.minimum."),
)


def import_program(
    program: Any, shapes: Mapping[str, Any] | None, *, is_traced_here: bool, trainable: bool = False
) -> Module:
    load_plugins()
    input_names = _input_names(program)
    with keeping_gradients(program):
        obstacle = gradient_obstacle(program, is_traced_here)
        program = decomposed(program)
    outputs = _outputs(program)
    changes = changed_buffers(program)
    nodes = needed_nodes(program.graph, [*outputs.values(), *changes.values()])
    b = ImportBuilder()
    inputs = _add_inputs(b, program, input_names, shapes)
    states = add_states(b, program, changes, trainable)
    inputs |= states
    weights = {**program.state_dict, **program.constants}
    sources = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    known = {
        node: node.meta["val"] if sources[node.name] is None else weights[sources[node.name]].cpu()
        for node in nodes
        if node.op == "placeholder" and node not in inputs
    }
    values = convert_nodes(b, nodes, inputs, known)
    if SEED in b._input_names - set(input_names) and not trainable:
        raise KohakuError(
            "the model has dropout in training mode; call model.eval() first, or give trainable=True"
        )
    for node, source in changes.items():
        b.assign(states[node], values.for_builder(source))
    results = {name: map_arg(source, values.for_builder) for name, source in outputs.items()}
    for name, result in results.items():
        if obstacle and isinstance(result, Op):
            results[name] = b.without_known_gradient(result, list(inputs.values()), obstacle)
    return b.finish(results)


def convert_nodes(
    b: ImportBuilder, nodes: list[Any], inputs: Mapping[Any, Op], known: Mapping[Any, Any]
) -> "_Values":
    """`inputs` gives the ops that stand for some nodes, and `known` torch's values of others."""
    varying = _varying(nodes, set(inputs))
    calls = [
        node for node in nodes if node.op == "call_function" and node not in inputs and node not in known
    ]
    _require_converters([node for node in calls if node in varying])
    values = _Values(b, inputs)
    values.known.update(known)
    for node in calls:
        with _errors_of(node), b.layer(_layer_name(node)):
            if node in varying:
                values.built[node] = _convert(b, node, *map_arg((node.args, node.kwargs), values.for_builder))
            else:
                values.known[node] = _compute(node, values)
    return values


class _Values:
    """Each node's result: ops if an input reaches it, and else torch's own value."""

    def __init__(self, b: ImportBuilder, inputs: Mapping[Any, Op]) -> None:
        self.b = b
        self.built: dict[Any, Any] = dict(inputs)
        self.known: dict[Any, Any] = {}

    def for_builder(self, node: Any) -> Any:
        if node not in self.built:
            with _errors_of(node):
                self.built[node] = pytree.tree_map_only(
                    torch.Tensor, lambda x: as_constant(self.b, x, node.op != "placeholder"), self.known[node]
                )
        return self.built[node]

    def for_torch(self, node: Any) -> Any:
        if node in self.known:
            return self.known[node]
        # Only its shape and dtype are read.
        return torch.zeros((), dtype=node.meta["val"].dtype).expand(self.built[node].shape)


@contextlib.contextmanager
def _errors_of(node: Any) -> Iterator[None]:
    try:
        yield
    except (*MALFORMED, RuntimeError) as error:
        raise KohakuError(f"{node.target} in {_layer_name(node)!r}: {error}") from error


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
    sources = [
        source for spec, source in zip(specs, sources, strict=True) if spec.kind == OutputKind.USER_OUTPUT
    ]
    outputs = {}
    for path, source in zip(_leaf_paths(program.call_spec.out_spec), sources, strict=True):
        if source is not None:
            name = "_".join(map(str, path if path and isinstance(path[0], str) else ["output", *path]))
            outputs[name + ("_" if name in outputs else "")] = source
    if not outputs:
        raise KohakuError("the model returns no tensor")
    return outputs


def needed_nodes(graph: Any, outputs: list[Any]) -> list[Any]:
    needed = {source for source in outputs if isinstance(source, torch.fx.Node)}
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
    return {
        node: b.input(name, bound[name], holding_dtype(node.meta["val"].dtype))
        for name, node in nodes.items()
    }


def _varying(nodes: list[Any], inputs: set[Any]) -> set[Any]:
    """The nodes that torch cannot compute while importing."""
    varying = set(inputs)
    for node in nodes:
        if node.op == "call_function" and not str(node.target).startswith(_SHAPE_READERS):
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            is_control_flow = any(used.op == "get_attr" for used in node.all_input_nodes)
            if is_random or is_control_flow or not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
    return varying


def _require_converters(nodes: list[Any]) -> None:
    missing: dict[str, list[str]] = {}
    for node in nodes:
        if (
            node.op == "call_function"
            and node.target is not operator.getitem
            and not converter_for(node.target)
        ):
            missing.setdefault(str(node.target), []).append(_layer_name(node))
    if missing:
        raise missing_ops_error(missing, "kohaku_ir.frontends.torch.register_converter")


def _layer_name(node: Any) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return str(paths[-1] if paths and paths[-1] else node.name)


def _convert(b: ImportBuilder, node: Any, args: Any, kwargs: Any) -> Any:
    expected = node.meta.get("val")
    dtypes = [
        used.meta["val"].dtype for used in node.all_input_nodes if torch.is_tensor(used.meta.get("val"))
    ]
    if node.target is operator.getitem:
        if args[1] >= len(args[0]):
            raise KohakuError(f"result {args[1]} of {node.args[0].target} is not supported")
        result = args[0][args[1]]
    else:
        if kwargs.get("dtype") is not None and args and isinstance(args[0], Op):
            # A sum, say, converts its operand and not its result.
            args, dtypes = (converted(b, args[0], kwargs["dtype"], dtypes), *args[1:]), [kwargs["dtype"]]
        if str(node.target).startswith(_PROMOTING):
            args = _in_common_dtype(b, node, args)
        convert = converter_for(node.target)
        assert convert is not None
        result = convert(b, *args, **{name: kwargs[name] for name in kwargs if name not in _STORAGE_KEYWORDS})
    if not torch.is_tensor(expected):
        return result
    is_handed_on = any(result is arg for arg in args) and dtypes[:1] == [expected.dtype]
    result = result if is_handed_on else converted(b, result, expected.dtype, dtypes)
    if all(isinstance(size, int) for size in expected.shape) and result.shape != tuple(expected.shape):
        raise KohakuError(f"the converter gave the shape {result.shape}, not {tuple(expected.shape)}")
    return result


def _in_common_dtype(b: ImportBuilder, node: Any, args: Any) -> Any:
    """Beside bytes, torch takes the number -1 for 255."""
    examples = map_arg(node.args[:2], lambda used: used.meta["val"])
    common = torch.result_type(*examples)
    if holding_dtype(common) == common or node.meta["val"].is_floating_point():
        return args
    return [
        arg if getattr(example, "dtype", None) == common else converted(b, arg, common, [torch.int64])
        for arg, example in zip(args, examples, strict=True)
    ]


def _compute(node: Any, values: _Values) -> Any:
    args, kwargs = map_aggregate(
        map_arg((node.args, node.kwargs), values.for_torch),
        lambda value: torch.device("cpu") if isinstance(value, torch.device) else value,
    )
    with torch.no_grad():
        result = node.target(*args, **kwargs)
    # Whatever the memory held would differ from one process to the next.
    return result.zero_() if str(node.target).startswith("aten.empty") else result
