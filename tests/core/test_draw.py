import json
import re
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from support import relay, toy

import kohaku_ir as kir
from kohaku_ir.draw import rendering

needs_dot = pytest.mark.skipif(not rendering.can_render(), reason="Graphviz is not installed")


def named(*names):
    inputs = [toy.Input(name, type=toy.VECTOR) for name in names]
    scaled = [toy.Scale(value, origin=value.key) for value in inputs]
    return kir.Module([*inputs, *(toy.Output(value.origin, value) for value in scaled)])


def texts(diagram):
    root = ElementTree.fromstring(rendering.render(diagram.source, "svg"))
    return [element.text for element in root.iter("{http://www.w3.org/2000/svg}text")]


def node_count(diagram):
    return len(re.findall(r"^\tn\d+ \[", diagram.source, re.MULTILINE))


def ladder(count):
    ops = [toy.Input("x", type=toy.VECTOR)]
    for at in range(count):
        ops.append(toy.Add(ops[-1], ops[at * 7919 % len(ops) // 2]))
    return kir.Module([*ops, toy.Output("y", ops[-1])])


@needs_dot
@pytest.mark.parametrize("module", [named("onnx::Conv_5", "x:0", "node", "0"), kir.parse(toy.SAMPLE)])
def test_each_op_is_one_node(module):
    plain = subprocess.run(
        ["dot", "-Tplain"], input=kir.to_dot(module).source, capture_output=True, text=True
    )
    assert plain.stderr == ""
    assert len(re.findall("^node ", plain.stdout, re.MULTILINE)) == module.graph.number_of_nodes()


@needs_dot
def test_names_appear_unchanged():
    names = ["<lambda> <map>", 'say "hi"', "back\\", "a\\Nb\\n\\\\G", "&amp; {a|b} ]]> %s", "größe 模型"]
    shown = texts(kir.to_dot(named(*names)))
    assert [shown.count(name) for name in names] == [3] * len(names)
    assert "a\ufffdb\ufffd" in texts(kir.to_dot(named("a\0b\n", "", " ")))


@needs_dot
def test_a_huge_graph_collapses():
    module = ladder(20_000)
    assert node_count(kir.to_dot(module, max_nodes=None)) == 20_002
    diagram = kir.to_dot(module)
    assert 10 < node_count(diagram) <= 60
    assert any("20002 nodes are collapsed" in text for text in texts(diagram))


@needs_dot
def test_a_layout_that_takes_too_long_stops_with_advice(monkeypatch):
    monkeypatch.setattr(kir.limits, "render_seconds", 1)
    with pytest.raises(kir.KohakuError, match="--around"):
        rendering.render(kir.to_dot(ladder(3000), max_nodes=None).source, "svg")


def test_a_neighbourhood_is_picked_by_op_name_or_key():
    module = toy.chain(1000)
    middle = list(module.walk())[501]
    diagram = kir.to_dot(module, around=middle, radius=3)
    assert node_count(diagram) == 7
    assert kir.to_dot(module, around="scale500", radius=3).source == diagram.source
    assert node_count(kir.to_dot(module, around="y")) == 3
    with pytest.raises(kir.KohakuError, match="did you mean '%scale5'"):
        kir.to_dot(module, around="%scal5")


@needs_dot
def test_a_choreography_shows_lanes_buffers_loops_and_layouts():
    shown = texts(kir.to_dot(relay.module((8,))))
    assert {"core0", "core1", "read", "write", "%buf1", "%sem0", "loop %i0 x 8", "float32[512] flat"} <= set(
        shown
    )


def test_equal_sections_have_equal_colours():
    source = kir.to_dot(relay.module((8, 4, 8, 4, 2)), max_nodes=20).source
    colours = re.findall(r'<b>layer\d</b>.*fillcolor="(#\w+)"', source)
    assert colours[:2] == colours[2:4]
    assert len(set(colours)) == 3
    assert "read_tiles" not in source


def test_a_section_is_picked_by_number_name_layer_or_one_of_its_ops():
    module = relay.module()
    sources = {kir.to_dot(module, section=key).source for key in (2, "%section2", "layer2")}
    assert len(sources) == 1
    assert "x 4" in (source := sources.pop()) and "x 8" not in source
    last = list(module.walk("choreo.pop"))[-1]
    assert (
        kir.to_dot(module, around=last).source == kir.to_dot(module, section=2, mark=[last]).source != source
    )
    with pytest.raises(kir.KohakuError, match="0 to 2"):
        kir.to_dot(module, section=3)


def test_without_graphviz_there_is_text_and_advice(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    module = toy.chain(1)
    rendering.save_diagram(kir.to_dot(module).source, tmp_path / "a.dot")
    assert (tmp_path / "a.dot").read_text().startswith("digraph")
    assert module._repr_svg_() is None
    with pytest.raises(kir.KohakuError, match="apt install graphviz"):
        rendering.save_diagram(kir.to_dot(module).source, tmp_path / "a.svg")


@needs_dot
def test_a_module_displays_in_jupyter():
    assert "<svg" in toy.chain(1)._repr_svg_()


def tower(blocks):
    b = kir.Builder()
    y = b.input("x", (4, 8))
    for block in range(blocks):
        for layer in ("first", "second"):
            with b.layer(f"body.blocks.{block}.{layer}"):
                y = b.relu(b.add(y, np.ones(8)))
    with b.layer("head"):
        return b.finish({"y": b.exp(y)})


def titles(diagram, kind="n"):
    return re.findall(rf"^\t{kind}\d+ .*?<b>(.*?)</b>", diagram.source, re.MULTILINE)


def test_a_whole_model_is_opened_as_far_as_fits_a_screen():
    assert titles(kir.to_dot(tower(30))) == ["x", "body.blocks", "head", "y"]
    blocks = [f"body.blocks.{block}" for block in range(9)]
    assert titles(kir.to_dot(tower(9))) == ["x", *blocks, "head", "y"]
    assert titles(kir.to_dot(tower(9)), "title") == ["body", "body.blocks"]
    assert titles(kir.to_dot(tower(9), depth=1)) == ["x", "body", "head", "y"]
    for options in ({"depth": 5}, {"max_nodes": None}, {"max_nodes": 100}):
        assert titles(kir.to_dot(tower(9), **options)).count("tensor.relu") == 18
    with pytest.raises(kir.KohakuError, match="from 1"):
        kir.to_dot(tower(9), depth=0)


def test_around_a_layer_shows_all_of_it_and_its_gradient():
    module = kir.grad(tower(12))
    diagram = kir.to_dot(module, around="body.blocks.1")
    assert titles(diagram).count("tensor.relu") == titles(diagram).count("tensor.fused") == 2
    assert titles(diagram, "title") == ["body.blocks.1", "body.blocks.1.grad"]
    assert ">body.blocks.2<" in diagram.source and "blocks.10" not in diagram.source
    with pytest.raises(kir.KohakuError, match=re.escape("did you mean 'body.blocks'")):
        kir.to_dot(module, around="body.bloks")


@needs_dot
def test_no_edge_crosses_the_title_of_a_box():
    plan = kir.default_pipeline().until("form-fusions").run(kir.grad(tower(1)))
    drawn = subprocess.run(["dot", "-Tjson0"], input=kir.to_dot(plan).source, capture_output=True, text=True)
    graph = json.loads(drawn.stdout)
    boxes = [each for each in graph["objects"] if each["name"].startswith("title")]
    assert len(boxes) == len(list(plan.walk("plan.fusion")))
    points = np.array([point for edge in graph["edges"] for point in along(edge["pos"])])
    for box in boxes:
        centre, size = (
            np.array(box["pos"].split(","), float),
            72 * np.array([box["width"], box["height"]], float),
        )
        assert not (abs(points - centre) < size / 2).all(1).any()


def along(spline):
    """Points on Graphviz's cubic Bézier curves."""
    controls = np.array([each.split(",") for each in spline.split() if each[0] not in "es"], float)
    t = np.linspace(0, 1, 30)[:, None]
    for a, b, c, d in zip(controls[::3], controls[1::3], controls[2::3], controls[3::3], strict=False):
        yield from (1 - t) ** 3 * a + 3 * (1 - t) ** 2 * t * b + 3 * (1 - t) * t**2 * c + t**3 * d
