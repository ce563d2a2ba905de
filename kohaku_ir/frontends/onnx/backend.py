"""ONNX's Backend interface."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from kohaku_ir.frontends.onnx import reading
from kohaku_ir.frontends.onnx.graph import Importer
from kohaku_ir.runtime.compiler import compile
from kohaku_ir.runtime.executable import Executable
from kohaku_ir.support.errors import KohakuError, unknown

_TARGETS = {"CPU": "reference", "TPU": "tpu"}


class Backend(base.Backend):
    """The device "CPU" is the target `reference`, and "TPU" is `tpu`. Keywords go to `kir.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] in _TARGETS

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **options: Any) -> bool:
        """Whether it has that device, and all of the model's ops."""
        try:
            cls.prepare(model, device, **options)
        except KohakuError:
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> "PreparedModel":
        if not isinstance(model, onnx.ModelProto):
            raise KohakuError(f"prepare takes a model from onnx.load, not {model!r:.80}")
        if not cls.supports_device(device):
            raise unknown("device", device, _TARGETS)
        # ONNX's test runner hands its own tolerances to the backend too.
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return PreparedModel(model, {"target": _TARGETS[device.partition(":")[0]], **options})

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[np.ndarray, ...]:
        """`opset_version` is the newest by default."""
        arrays = _by_name(list(filter(None, node.input)), inputs)
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opsets = {node.domain: 1, "": options.pop("opset_version", onnx.defs.onnx_opset_version())}
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid(*each) for each in opsets.items()]
        )
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device, **options).run(arrays)


class PreparedModel(base.BackendRep):
    """Compiles when it runs: once for each set of shapes, and of values of the inputs that decide shapes."""

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self.executable: Executable | None = None
        """The one that ran last."""
        self.report: Any = None
        """The report of that run."""
        self._importer, self._options = Importer(model, None), options
        self._compiled: dict[tuple[Any, ...], list[tuple[dict[str, np.ndarray], Executable]]] = {}
        self._dtypes = {}
        for value in self._importer.inputs:
            reading.declared_dims(value)
            self._dtypes[value.name] = reading.dtype_for(
                value.type.tensor_type.elem_type, f"input {value.name!r}"
            )

    def run(self, inputs: Any, **kwargs: Any) -> tuple[np.ndarray, ...]:
        """Takes arrays in order or by name. The outputs have their declared types, and names too."""
        arrays = {
            name: self._held(name, array) for name, array in _by_name(list(self._dtypes), inputs).items()
        }
        self.executable = self._executable_for(arrays)
        result = self.executable.run(arrays, **kwargs)
        self.report, outputs = result.report, self._importer.model.graph.output
        named = base.namedtupledict("Outputs", [value.name for value in outputs])
        return named(*(_as_declared(result[value.name], value) for value in outputs))

    def _held(self, name: str, array: np.ndarray) -> np.ndarray:
        """numpy knows no safe casts from uint64, nor from the narrow types that other packages add."""
        if array.dtype == np.uint64 and array.max(initial=0) >= 1 << 63:
            raise KohakuError(f"input {name!r} holds {array.max()}, which int64 cannot")
        is_foreign = array.dtype == np.uint64 or array.dtype.type.__module__ != "numpy"
        return array.astype(self._dtypes[name]) if is_foreign else array

    def _executable_for(self, arrays: Mapping[str, np.ndarray]) -> Executable:
        shapes = {name: array.shape for name, array in arrays.items()}
        compiled = self._compiled.setdefault(tuple(shapes.values()), [])
        for taken, executable in compiled:
            if all(np.array_equal(arrays[name], value) for name, value in taken.items()):
                return executable
        # Shapes, axes, counts and scales are numbers or lists of them. Nothing larger becomes a constant.
        lists = {name: array.copy() for name, array in arrays.items() if array.ndim <= 1}
        module, taken = self._importer.run(shapes, lists)
        compiled.append((taken, compile(module, **self._options)))
        return compiled[-1][1]


def _by_name(names: Sequence[str], inputs: Any) -> dict[str, np.ndarray]:
    if isinstance(inputs, Mapping):
        for name in inputs:
            if name not in names:
                raise unknown("input", name, names)
        inputs = [inputs[name] for name in dict.fromkeys(names) if name in inputs]
        names = list(dict.fromkeys(names))
    arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(arrays) != len(names):
        raise KohakuError(f"the model takes the inputs {list(names)}, but {len(arrays)} were given")
    return {name: np.asarray(array) for name, array in zip(names, arrays, strict=True)}


def _as_declared(array: np.ndarray, value: Any) -> np.ndarray:
    element_type = value.type.tensor_type.elem_type
    with np.errstate(over="ignore"):
        return array.astype(helper.tensor_dtype_to_np_dtype(element_type)) if element_type else array
