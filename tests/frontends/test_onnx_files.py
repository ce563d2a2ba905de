"""Models as people save them, and files that are damaged."""

import contextlib
import copy
import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from support.onnx_models import load_model, make_model

import kohaku_ir as kir
from kohaku_ir.frontends.onnx import register_converter, registry
from kohaku_ir.passes.pipelines import TENSOR_PASSES

X = np.float32([-1, 2])
W = np.float32([10, 20])


def run(module, **inputs):
    result = kir.compile(module, "reference", pipeline=TENSOR_PASSES).run(inputs)
    return {name: array.tolist() for name, array in result.items()}


def adder(weight=W, shape=(2,)):
    return make_model([node("Add", ["x", "w"], ["y"])], {"x": shape}, weights={"w": weight})


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "mes modèles" / "A MODEL.ONNX"
    path.parent.mkdir()
    onnx.save(adder(), path, "protobuf", save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def test_external_data(external):
    assert run(kir.load(external), x=X) == {"y": [9, 22]}
    (external.parent / "w.bin").write_bytes(b"1234")
    with pytest.raises(kir.KohakuError, match=r"'w'.*w\.bin is cut short"):
        kir.load(external)
    (external.parent / "w.bin").unlink()
    with pytest.raises(kir.KohakuError, match=r"'w'.*modèles.w\.bin"):
        kir.load(external)


def test_external_data_linked_as_in_a_hub_cache(external, tmp_path):
    for name in (external.name, "w.bin"):
        (tmp_path / name).symlink_to(external.parent / name)
    assert run(kir.load(tmp_path / external.name), x=X) == {"y": [9, 22]}


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(external, tmp_path, way):
    outside = (external.parent / "w.bin").rename(tmp_path / "w.bin")
    (external.parent / "link").symlink_to(outside)
    model = onnx.load(external, "protobuf", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = {
        "relative": "../w.bin",
        "absolute": str(outside),
    }.get(way, way)
    with pytest.raises(kir.KohakuError, match="outside the model's folder"):
        load_model(model, external.parent)


@pytest.mark.parametrize("element_type", [TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE])
def test_every_float_becomes_float32(element_type, tmp_path):
    model = adder()
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w", element_type, [2], [10, 20]))
    model.graph.input[0].type.tensor_type.elem_type = element_type
    assert run(load_model(model, tmp_path), x=X) == {"y": [9, 22]}


def test_bytes_stay_bytes(tmp_path):
    pixels = np.uint8([3, 250])
    cast = make_model([node("Cast", ["x"], ["y"], to=TensorProto.FLOAT)], {"x": pixels})
    assert run(load_model(cast, tmp_path), x=pixels) == {"y": [3, 250]}
    wrapping = make_model([node("Identity", ["x"], ["t"]), node("Add", ["t", "t"], ["y"])], {"x": pixels})
    assert run(load_model(wrapping, tmp_path), x=pixels) == {"y": [6, 244]}
    wide = make_model([node("Identity", ["x"], ["t"]), node("Add", ["t", "t"], ["y"])], {"x": np.uint64([3])})
    with pytest.raises(kir.KohakuError, match="arithmetic on the element type of 't'"):
        load_model(wide, tmp_path)


def test_a_weight_that_is_also_an_input(tmp_path):
    model = make_model([node("Add", ["x", "w"], ["y"])], {"x": X, "w": W}, weights={"w": W})
    assert run(load_model(model, tmp_path), x=X) == {"y": [9, 22]}


def test_open_dimensions(tmp_path):
    model = make_model([node("Add", ["x", "z"], ["y"])], {"x": ("N", 3, 8, 8), "z": ("N", 1, 1, 1)})
    with pytest.raises(kir.KohakuError, match=r"leaves N open.*shapes=\{'x': \(1, 3, 8, 8\)\}"):
        load_model(model, tmp_path)
    for shapes in ({"x": (2, 3, 8, 8)}, {"N": 2}):
        assert load_model(model, tmp_path, shapes).inputs["z"].shape == (2, 1, 1, 1)
    for shapes, message in (({"x": (2, 4, 8, 8)}, r"as \(N, 3, 8, 8\)"), ({"X": (1,)}, "unknown input 'X'")):
        with pytest.raises(kir.KohakuError, match=message):
            load_model(model, tmp_path, shapes)
    for shape, message in (
        ((None,), "leaves axis 0 open"),
        ((-1,), "leaves axis 0 open"),
        (None, "no declared shape"),
    ):
        with pytest.raises(kir.KohakuError, match=message):
            load_model(adder(shape=shape), tmp_path)
        assert run(load_model(adder(shape=shape), tmp_path, {"x": [2]}), x=X) == {"y": [9, 22]}


def test_nodes_out_of_order(tmp_path):
    relu = node("Relu", ["t"], ["y"])
    assert run(load_model(make_model([relu, node("Add", ["x", "x"], ["t"])], {"x": X}), tmp_path), x=X) == {
        "y": [0, 4]
    }
    for nodes, message in (
        ([relu, node("Add", ["x", "y"], ["t"])], "cycle through '[yt]', '[yt]'"),
        ([relu], "'t', an input of Relu node 'y', is not defined"),
        ([node("Relu", ["x"], ["y"])] * 2, "'y' is defined twice"),
    ):
        with pytest.raises(kir.KohakuError, match=message):
            load_model(make_model(nodes, {"x": X}), tmp_path)


@pytest.mark.parametrize("a, b, y", [("a/b", "a:b", "y"), ("0", "a-b", "onnx::Conv_5")])
def test_names_stay_as_they_are(a, b, y, tmp_path):
    module = load_model(make_model([node("Sub", [a, b], [y])], {a: (), b: ()}, [y]), tmp_path)
    for form in (module, kir.parse(str(module))):
        assert run(form, **{a: 5, b: 3}) == {y: 2}


def test_unusual_signatures(tmp_path):
    nodes = [
        node("Clip", ["x", "", "top"], ["t"]),
        node("Dropout", ["t", "", ""], ["y", ""]),
        node("Det", ["x"], ["dead"]),
    ]
    inputs = {"x": X, "unused": (0, 3)}
    model = make_model(nodes, inputs, ["y", "x", "top", "y", "unused"], {"top": np.float32(1)})
    result = run(load_model(model, tmp_path), x=X, unused=np.zeros((0, 3)))
    assert result == {"y": [-1, 1], "x": [-1, 2], "top": 1, "unused": []}


def test_shape_arithmetic_leaves_no_op(tmp_path):
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Gather", ["shape", "first"], ["batch"]),
        node("Concat", ["batch", "rest"], ["sizes"], axis=0),
        node("Reshape", ["x", "sizes"], ["y"]),
    ]
    model = make_model(nodes, {"x": ("N", 2, 3)}, weights={"first": [0], "rest": [-1]})
    module = load_model(model, tmp_path, {"N": 5})
    assert [op.name for op in module.walk()] == ["tensor.input", "tensor.reshape", "tensor.output"]
    assert module.outputs["y"].shape == (5, 6)


@pytest.mark.parametrize("opset, expected", [(11, 0.25), (13, 0.5)])
def test_an_op_means_what_its_opset_says(opset, expected, tmp_path):
    model = make_model([node("Softmax", ["x"], ["y"], axis=1)], {"x": (1, 2, 2)}, opset=opset)
    assert run(load_model(model, tmp_path), x=np.zeros((1, 2, 2))) == {"y": [[[expected] * 2] * 2]}


@pytest.mark.parametrize(
    "refused, opset, message",
    [
        (node("Relu", ["x"], ["y"], slope=2), 17, "slope"),
        (node("ReduceSum", ["x"], ["y"], axes=[0]), 13, "axes"),
        (node("Gelu", ["x"], ["y"]), 17, "Gelu"),
        (node("Add", ["x", "x"], ["y"], broadcast=1), 6, "opset 6"),
        (node("Relu", ["x"], ["y"]), 1000, "opset 1000"),
        (node("Reshape", ["x", "x"], ["y"]), 17, "must be known when compiling"),
        (node("Constant", [], ["y"], value_string="text"), 17, "'value_string' is not supported"),
        (node("Add", ["x"], ["y"]), 17, "Add node 'y'"),
    ],
)
def test_what_is_not_honoured_is_refused(refused, opset, message, tmp_path):
    with pytest.raises(kir.KohakuError, match=message):
        load_model(make_model([refused], {"x": X}, opset=opset), tmp_path)


def test_missing_ops_are_listed_and_can_be_registered(tmp_path, monkeypatch):
    nodes = [
        node("Det", ["x"], ["t"]),
        node("Det", ["t"], ["u"]),
        node("Twice", ["u"], ["y"], domain="my", plus=1.0),
    ]
    with pytest.raises(kir.KohakuError, match=r"Det \(2x, first in 't'\), my\.Twice \(1x"):
        load_model(make_model(nodes, {"x": X}), tmp_path)
    monkeypatch.setitem(registry.CONVERTERS, ("my", "Twice"), None)
    register_converter("Twice", domain="my")(lambda b, x, *, plus=0.0: b.add(b.add(x, x), plus))
    model = make_model([node("Twice", ["x"], ["y"], domain="my", plus=1.0)], {"x": X})
    assert run(load_model(model, tmp_path), x=X) == {"y": [-1, 5]}


def test_local_functions_are_inlined(tmp_path):
    model = make_model([node("Square", ["x"], ["y"], domain="my")], {"x": X})
    body = [node("Mul", ["a", "a"], ["b"])]
    model.functions.append(helper.make_function("my", "Square", ["a"], ["b"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("my", 1))
    assert run(load_model(model, tmp_path), x=X) == {"y": [1, 4]}
    model.functions[0].node[0].CopyFrom(node("Square", ["a"], ["b"], domain="my"))
    with pytest.raises(kir.KohakuError):
        load_model(model, tmp_path)


def test_a_long_chain(tmp_path):
    nodes = [node("Relu", [f"t{i}"], [f"t{i + 1}"]) for i in range(20_000)]
    module = load_model(make_model(nodes, {"t0": X}, ["t20000"]), tmp_path)
    restored = pickle.loads(pickle.dumps(copy.deepcopy(module)))
    assert str(restored) == str(module)
    assert run(restored, t0=X) == {"t20000": [0, 2]}


@pytest.mark.parametrize(
    "content, message",
    [
        (adder().SerializeToString()[:40], "cut short"),
        (b"PK\x03\x04 a zip file", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_damaged_files_get_one_line(content, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(kir.KohakuError, match=rf"\A.*m\.onnx.*{message}.*\Z"):
        kir.load(tmp_path / "m.onnx")


def test_changed_bytes_give_a_module_or_a_refusal(tmp_path):
    nodes = [
        node("Conv", ["x", "w"], ["a"], pads=[1] * 4, strides=[2, 2], name="/body/conv/Conv"),
        node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2], auto_pad="SAME_UPPER"),
        node("Constant", [], ["s"], value=helper.make_tensor("s", TensorProto.INT64, [2], [1, -1])),
        node("Reshape", ["b", "s"], ["c"]),
        node("Softmax", ["c"], ["y"], axis=1),
    ]
    clean = make_model(
        nodes, {"x": (1, 1, 4, 4)}, weights={"w": np.ones((1, 1, 2, 2), np.float32)}
    ).SerializeToString()
    rng, loaded = np.random.default_rng(0), 0
    for _ in range(500):
        content = bytearray(clean)
        content[rng.integers(len(content))] = rng.integers(rng.choice([12, 256]))
        (tmp_path / "m.onnx").write_bytes(content)
        with contextlib.suppress(kir.KohakuError):
            module = kir.load(tmp_path / "m.onnx")
            loaded += bool(str(module))
    assert 0 < loaded < 500
