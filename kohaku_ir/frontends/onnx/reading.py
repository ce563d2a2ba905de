"""From an ONNX file to its messages, arrays and Python values."""

import ast
import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from kohaku_ir.frontends.onnx.element_types import DTYPES, WIDENED_DTYPES
from kohaku_ir.frontends.sizes import Dims
from kohaku_ir.support.errors import KohakuError
from kohaku_ir.support.files import require_readable
from kohaku_ir.support.limits import limits
from kohaku_ir.support.overwriting import note_input


def read_model(path: Path) -> Any:
    require_readable(path)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except Exception as error:  # protobuf's backends raise classes of their own
        raise KohakuError(f"{path} is not an ONNX model, or is cut short") from error
    if not model.graph.output or not model.opset_import:
        raise KohakuError(f"{path} is not an ONNX model, or is cut short: it lists no outputs or no opset")
    limits.require("ops", len(model.graph.node), f"{path}, with {len(model.graph.node)} nodes,")
    # The files of weights that no node uses are never read, but the model is broken without them.
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    for location in dict.fromkeys(str(entry.value) for entry in entries if entry.key == "location"):
        note_input(path.parent / location)
    return model


def dtype_for(element_type: int, what: str) -> str:
    dtype = DTYPES.get(element_type) or WIDENED_DTYPES.get(element_type)
    if dtype is None:
        names = {number: name for name, number in onnx.TensorProto.DataType.items()}
        raise KohakuError(
            f"{what} has the element type {names.get(element_type, element_type)}, which is not supported"
        )
    return dtype


def declared_dims(value: Any) -> Dims | None:
    if not value.type.HasField("tensor_type"):
        raise KohakuError(
            f"input {value.name!r} is not a tensor; sequences, maps and optionals are not supported"
        )
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in value.type.tensor_type.shape.dim
    ]


def read_tensor(tensor: Any, model_path: Path | None) -> np.ndarray:
    what = f"the tensor {tensor.name!r}"
    dtype = dtype_for(tensor.data_type, what)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        if model_path is None:
            raise KohakuError(f"{what} is in an external file; load the model with its external data")
        raw = _external_bytes(tensor, model_path)
        tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw)
    try:
        array = np.asarray(numpy_helper.to_array(tensor))
    except (ValueError, TypeError, OverflowError) as error:
        raise KohakuError(f"{what} is damaged: {error}") from error
    if array.dtype == np.uint64 and array.max(initial=0) >= 1 << 63:
        raise KohakuError(f"{what} holds {array.max()}, which int64 cannot")
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def _external_bytes(tensor: Any, model_path: Path) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = str(entries.get("location", ""))
    path = model_path.parent / location
    try:
        # A hub's cache links both files into one other folder, so that of the model's target counts too.
        folders = (model_path.parent.resolve(), model_path.resolve().parent)
        if Path(location).is_absolute() or not any(map(path.resolve().is_relative_to, folders)):
            raise KohakuError(f"{path} is outside the model's folder; move it there")
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", -1))
        if length == 0:
            return b""
        require_readable(path)
        if not 0 <= offset <= path.stat().st_size - max(length, 0):
            raise KohakuError(f"{path} is cut short")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length if length > 0 else _byte_count(tensor))
    except (KohakuError, OSError, ValueError, RuntimeError) as error:
        raise KohakuError(f"the external data of tensor {tensor.name!r}: {error}") from error


def _byte_count(tensor: Any) -> int:
    return (
        int(np.prod(tensor.dims, dtype=np.int64))
        * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    )


def attribute_value(attribute: Any, model_path: Path | None) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return read_tensor(value, model_path)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def layer_name(node: Any) -> str:
    """The path of the PyTorch module that made the node, as either exporter notes it, or its own name."""
    # A convolution that the exporter merged with its batch norm has the norm's scope, but its own weights.
    weights = str(node.input[1]) if node.op_type in ("Conv", "ConvTranspose") and len(node.input) > 1 else ""
    if node.metadata_props and weights.endswith(".weight"):
        return weights.removesuffix(".weight")
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            with contextlib.suppress(
                ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError
            ):
                scopes = ast.literal_eval(entry.value)
                return str(scopes[-2] or scopes[-1])
    name = str(node.name)
    if not name.startswith("/"):
        return name or str(node.output[0] if node.output else node.op_type)
    *scopes, last = name[1:].split("/")
    # "/layer1/layer1.0/conv1/Conv": a container's name is repeated in its child's.
    kept = [
        scope
        for scope, child in zip(scopes, [*scopes[1:], ""], strict=False)
        if not child.startswith(scope + ".")
    ]
    return ".".join(kept) or last
