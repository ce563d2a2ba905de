"""Small ONNX files, and ONNX's own node tests in a form that any target can run."""

import functools
import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper

import kohaku_ir as kir
from kohaku_ir.frontends.onnx import supported_ops


def make_model(nodes, inputs, outputs=("y",), weights=None, opset=17):
    """`inputs` maps names to arrays, or to shapes of float32; `weights` maps names to arrays."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape)
        if isinstance(like, np.ndarray)
        else helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, like)
        for name, like in inputs.items()
    ]
    initializers = [
        numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()
    ]
    graph = helper.make_graph(
        nodes, "test", declared, [onnx.ValueInfoProto(name=name) for name in outputs], initializers
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def load_model(model, folder, shapes=None):
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return kir.load(path, shapes)


def run_onnxruntime(model, inputs, optimised=True):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Without VNNI, products of unsigned with signed bytes saturate, and a quantised LSTM always has those.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, inputs)


@functools.cache
def node_cases():
    """ONNX's node tests that use supported ops alone."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    known = set(supported_ops())
    return [case for case in cases if all(not n.domain and n.op_type in known for n in case.model.graph.node)]


def load_node_case(case, folder):
    """The module, its inputs and the expected outputs. Shapes, axes and the like become constants."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    given, expected = (
        {
            value.name: numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
            for value, x in zip(values, arrays, strict=True)
        }
        for values, arrays in zip((model.graph.input, model.graph.output), case.data_sets[0], strict=True)
    )
    # From the last input on, since the data comes first.
    while True:
        try:
            return load_model(model, folder), given, expected
        except kir.KohakuError as error:
            if "must be known when compiling" not in str(error) or not given:
                raise
        name, array = given.popitem()
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
