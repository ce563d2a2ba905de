"""The plan as text, as a picture and as a program for the other targets."""

import re

import numpy as np
import pytest
from support.lowered import error_of, model, residual_block

import kohaku_ir as kir
from kohaku_ir.dialects import plan, tensor
from kohaku_ir.draw import rendering
from kohaku_ir.layouts import Entry
from kohaku_ir.text.tokens import ParseError

RELEASED_PIPELINE = (
    "eliminate-dead-code, simplify, fold-constants, simplify, eliminate-common-subexpressions, "
    "fold-batch-norm, recognize-gelu, center-lm-head, fuse-elementwise, hoist-max-pools, fuse-elementwise, "
    "hoist-slices, recompute-rows, conv-grad-to-phases, legalize, assign-layouts, choreograph, "
    "order-dispatch, canonicalize-sections, roll-loops, plan-memory"
)


@pytest.fixture(scope="module")
def planned():
    def build(b, weights, x):
        return b.matmul(b.mean(residual_block(b, weights, x), (2, 3)), weights(32, 10))

    module, inputs = model(build, x=(1, 32, 16, 16))
    module, inputs = kir.grad(module), inputs | {"d_y": np.full((1, 10), 1e-6)}
    return module, inputs, kir.default_pipeline().until("scale-seeds").run(module)


def test_it_prints_in_short_lines_and_parses_back(planned):
    text = str(planned[2])
    assert text.startswith("kir 2\n") and "plan.stream" in text and "host.unscale" in text
    assert max(map(len, text.splitlines())) <= 110
    assert str(kir.parse(text)) == str(kir.parse(text.replace(" \\\n", " \\  // on\r\n"))) == text


def test_an_error_points_into_a_continued_line(planned):
    lines = str(planned[2]).splitlines()
    number = next(at for at, line in enumerate(lines) if "tile_m" in line and "plan.fusion" not in line)
    lines[number] = lines[number].replace("tile_m", "tile_q")
    with pytest.raises(ParseError, match="tile_q") as caught:
        kir.parse("\n".join(lines))
    assert (caught.value.line, caught.value.column) == (number + 1, lines[number].index("tile_q") + 1)


def test_each_fusion_is_a_box(planned):
    source = kir.to_dot(planned[2]).source
    assert source.count("subgraph cluster_") == len(list(planned[2].walk(plan.Fusion))) + source.count(
        "plan.group"
    )
    assert "tile_m=" in source and "plan.argument" not in source
    if rendering.can_render():
        assert b"gemm fusion" in rendering.render(source, "svg")


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_plan_runs_on_the_other_targets(planned, target):
    module, inputs, plan_level = planned
    expected, actual = (
        kir.compile(module, "reference").run(inputs),
        kir.compile(plan_level, target).run(inputs),
    )
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], atol=1e-5 * np.abs(expected[key]).max())


def test_a_plan_is_kept_by_the_default_pipeline_and_by_the_released_one(planned):
    module, _, plan_level = planned
    lowered = str(kir.compile(module).module)
    assert str(kir.compile(plan_level).module) == lowered
    older = kir.default_pipeline().without("store-masks", "hoist-bases")
    expected = str(kir.compile(module, pipeline=older).module)
    assert str(kir.compile(module, pipeline=RELEASED_PIPELINE).module) == expected


def test_a_pass_can_fuse_ops_itself():
    def fuse_all(module, ctx):
        plan.fuse(ctx.rewriter, [op for op in module.walk(tensor.TensorOp) if op.operands])

    module, inputs = model(lambda b, w, x: b.tanh(b.exp(b.sum(b.mul(b.relu(x), x), -1))), x=(8, 40))
    pipeline = kir.Pipeline([fuse_all, "assign-layouts, choreograph, order-dispatch, plan-memory"])
    executable = kir.compile(module, pipeline=pipeline)
    assert len(list(executable.module.walk("choreo.call"))) == 1
    assert error_of(executable.run(inputs), module, inputs) < 0.002


def test_a_fusion_that_the_machine_has_no_program_for_is_refused():
    def fuse_all(module, ctx):
        plan.fuse(ctx.rewriter, [op for op in module.walk(tensor.TensorOp) if op.operands])

    for build in (lambda b, w, x: b.sum(b.amax(x, 0)), lambda b, w, x: b.relu(b.matmul(x, w(40, 8)))):
        with pytest.raises(
            kir.VerifyError, match=r"error\[unsupported\]: a \w+( fusion)? holds (one|a matmul)"
        ):
            kir.compile(model(build, x=(8, 40))[0], pipeline=[fuse_all, "assign-layouts"])


SEVERAL_RESULTS = """kir 2
%x = tensor.input key="x" : float32[4]
%f = plan.fusion inputs=[%x] kind="vector" {
  %a = plan.argument : float32[4]
  %r = tensor.relu value=%a
  %n = tensor.neg value=%r
  plan.yield values=[%r, %n]
}
%second = plan.result of=%f index=1
tensor.output key="y" value=%second
"""


def test_a_fusion_may_have_several_results():
    result = kir.compile(kir.parse(SEVERAL_RESULTS), "reference").run({"x": [-1, 0, 2, 3]})
    assert result["y"].tolist() == [0, 0, -2, -3]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("value=%a", "value=%x", "from outside"),
        ("argument : float32[4]", "argument : float32[1,4]", "does not match the argument"),
        ('"vector" {', '"vector" : float32[4] {', "its type must be"),
        ("index=1", "index=2 : float32[4]", "picks none"),
        ("inputs=[%x]", "inputs=[%x, %x]", "2 arguments"),
    ],
)
def test_a_malformed_fusion_is_refused(old, new, message):
    with pytest.raises(kir.KohakuError, match=re.escape(message)):
        kir.verify(kir.parse(SEVERAL_RESULTS.replace(old, new)))


def test_every_record_has_replace():
    assert Entry(2, 1).replace(blocks=3) == Entry(2, 3)
    assert tensor.Window(3).replace(stride=2) == tensor.Window(3, 2)
    with pytest.raises(kir.KohakuError, match="did you mean 'blocks'"):
        Entry(2, 1).replace(block=3)
