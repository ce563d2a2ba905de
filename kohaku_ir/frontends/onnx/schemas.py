"""What the installed `onnx` package says of an op: its form, and for some the function that defines it."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, inliner

from kohaku_ir.dialects.tensor import dtype_of
from kohaku_ir.frontends.onnx.building import TensorSequence, Typed
from kohaku_ir.frontends.onnx.element_types import FLOAT, PLAIN_TYPES
from kohaku_ir.frontends.onnx.registry import plain_domain
from kohaku_ir.support.errors import KohakuError

# The converters follow the specification between these opsets. Outside them, unchanged ops still load.
OLDEST_OPSET, NEWEST_OPSET = 7, 29

_OWN_DOMAIN = "kohaku_ir.function"


def check_node(node: Any, opset: int) -> None:
    """Refuse a node that does not follow its opset's schema, or whose schema the converters predate."""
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
    # The checker would look for a constant's external data in the working directory, it does not know what a
    # subgraph takes from outside, and it refuses the withdrawn forms that exporters still write.
    is_withdrawn = (node.op_type, version) == ("GroupNormalization", 18)
    if node.op_type not in ("Constant", "If", "Loop", "Scan") and not is_withdrawn:
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {node.domain: opset}
        onnx.checker.check_node(node, context)


def has_definition(node: Any, opsets: Mapping[str, int]) -> bool:
    domain = plain_domain(node.domain)
    try:
        schema = onnx.defs.get_schema(node.op_type, opsets.get(domain, 0), domain)
    except (onnx.defs.SchemaError, TypeError):
        return False
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition(node: Any, opsets: Mapping[str, int], inputs: Sequence[Typed]) -> Any:
    """A model of simpler ops that does what the node does. It lacks the inputs and outputs that are empty."""
    domain = plain_domain(node.domain)
    schema, function = onnx.defs.get_schema(node.op_type, opsets[domain], domain), onnx.FunctionProto()
    call = onnx.NodeProto()
    call.CopyFrom(node)
    call.input[:] = [name and f"input {at}" for at, name in enumerate(node.input)]
    call.output[:] = [name and f"output {at}" for at, name in enumerate(node.output)]
    given = {attribute.name for attribute in node.attribute}
    defaults = (each.default_value for name, each in sorted(schema.attributes.items()) if name not in given)
    call.attribute.extend(default for default in defaults if default.name)
    try:
        if schema.has_context_dependent_function:
            version = _nearest(schema.context_dependent_function_opset_versions, opsets[domain])
            types = [_type_of(each).SerializeToString() for each in inputs]
            make = schema.get_context_dependent_function_with_opset_version
            function.ParseFromString(make(version, call.SerializeToString(), types))
        else:
            version = _nearest(schema.function_opset_versions, opsets[domain])
            function.ParseFromString(schema.get_function_with_opset_version(version))
        if not function.node:
            raise KohakuError("onnx has no definition of it for these inputs and attributes")
        call.domain = function.domain = _OWN_DOMAIN
        ends = (
            [onnx.ValueInfoProto(name=name) for name in each if name] for each in (call.input, call.output)
        )
        imports = [*function.opset_import, helper.make_opsetid(_OWN_DOMAIN, 1)]
        graph = helper.make_graph([call], node.op_type, *ends)
        return inliner.inline_local_functions(
            helper.make_model(graph, opset_imports=imports, functions=[function])
        )
    except (RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise KohakuError(f"onnx cannot spell it in simpler ops: {error}") from error


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(typed: Typed) -> Any:
    value, narrow = typed
    if isinstance(value, TensorSequence):
        plain = PLAIN_TYPES[dtype_of(value.items[0])] if value.items else FLOAT
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(narrow or plain, None))
    if value is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(narrow or PLAIN_TYPES[dtype_of(value)], value.shape)
