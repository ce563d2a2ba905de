"""The host turns integers into addresses, counts and masks, and computes nothing else."""

import numpy as np
import pytest
from support.lowered import error_of

import kohaku_ir as kir

IMAGE = np.random.default_rng(0).integers(0, 256, (1, 8, 12, 12))


def on_integers(build, **arrays):
    b = kir.Builder()
    inputs = {name: b.input(name, array.shape, array.dtype.name) for name, array in arrays.items()}
    return b.finish({"y": build(b, **inputs)})


def host_ops(module):
    planned = kir.default_pipeline().until("outline-host").run(module)
    ops = [op.name for prologue in planned.walk("host.prologue") for op in prologue.ops]
    return [name.removeprefix("tensor.") for name in ops if name not in ("tensor.constant", "tensor.reshape")]


@pytest.mark.parametrize(
    "follow",
    [
        lambda b, x: b.softmax(b.tanh(b.mul(x, 0.01))),
        lambda b, x: b.div(b.sub(x, 128.0), 64.0),
        lambda b, x: b.max_pool2d(x, 2),
        lambda b, x: b.max_pool2d(b.relu(b.sub(x, 100.0)), 3, 2, 1),
        lambda b, x: b.mean(x, (2, 3)),
        lambda b, x: b.pad(x, (1, 1, 2, 2)),
        lambda b, x: b.layer_norm(b.flatten(x, 1), (1152,)),
    ],
)
def test_an_integer_image_runs_on_the_machine(follow):
    module = on_integers(lambda b, x: follow(b, b.cast(x, "float32")), x=IMAGE)
    assert host_ops(module) == ["cast"]
    result = kir.compile(module).run({"x": IMAGE})
    assert result.report.total_cycles > 0
    assert error_of(result, module, {"x": IMAGE}) < 0.003


def attention_like(b, ids, mask):
    table = np.random.default_rng(1).standard_normal((40, 6)).astype(np.float32)
    scores = b.embedding(b.add(ids, 1), b.constant(table))
    bias = b.mul(b.sub(1.0, b.cast(mask, "float32")), -3.4e38)
    return b.softmax(b.add(scores, bias))


INDICES = {"ids": np.arange(5), "mask": np.array([1, 1, 1, 1, 0, 0])}


def test_addresses_and_masks_are_the_hosts():
    module = on_integers(attention_like, **INDICES)
    assert sorted(host_ops(module)) == ["add", "cast", "mul", "sub"]
    executable = kir.compile(module)
    assert [op.name for op in executable.module.body if op.name.startswith("tensor.")] == []
    assert error_of(executable.run(INDICES), module, INDICES) < 0.003


def test_the_report_says_what_the_host_computed():
    executable = kir.compile(on_integers(attention_like, **INDICES))
    for report in (executable.estimate(), executable.run(INDICES).report):
        assert sorted((step.op, step.elements) for step in report.host) == [
            ("tensor.add", 5),
            ("tensor.cast", 6),
            ("tensor.mul", 6),
            ("tensor.sub", 6),
        ]
        assert "the host first computes 4 ops" in report._repr_html_()


def test_a_prologue_cannot_take_floats():
    text = """kir 2
        %x = tensor.input key="x" : float32[4]
        %p = host.prologue inputs=[%x] : float32[4] {
          %a = plan.argument : float32[4]
          %t = tensor.tanh value=%a
          plan.yield values=[%t]
        }
        tensor.output key="y" value=%p
    """
    with pytest.raises(kir.VerifyError, match="only from integer and bool inputs"):
        kir.verify(kir.parse(text))


def test_seeds_are_known_by_their_mark_and_not_by_their_names():
    b = kir.Builder()
    x, other = b.input("d_a", (4, 16)), b.input("d_b", (4, 16))
    module = b.finish({"y": b.tanh(b.add(x, other)), "z": b.mul(x, other)})
    assert list(kir.default_pipeline().until("scale-seeds").run(module).walk("host.unscale")) == []
    planned = kir.default_pipeline().until("scale-seeds").run(kir.grad(module))
    unscaled = {op.users[0].key: [seed.key for seed in op.seeds] for op in planned.walk("host.unscale")}
    assert unscaled == {"d_d_a": ["d_y", "d_z"], "d_d_b": ["d_y", "d_z"]}
