"""Models from layers: they roll, stay small, and run and report as they would unrolled."""

from importlib import resources

import attrs
import numpy as np
import pytest
from support.hub import resnets
from support.random_graphs import relative_error
from support.stacks import Stack, apply, arrays_for, bits, outline, residual_mlp, unrolled

import kohaku_ir as kir
from kohaku_ir.dialects import choreo
from kohaku_ir.dialects.choreo.sections import invocations
from kohaku_ir.reporting.memory import memory_map
from kohaku_ir.targets.tpu import Simulator, scaling


def program_size(module):
    return sum(not isinstance(op, choreo.Tensor | choreo.Input) for op in module.walk())


def activation_words(module):
    tensors = [op for op in module.walk(choreo.Tensor) if op.role == "activation"]
    return max(t.address + t.words for t in tensors) - min(t.address for t in tensors)


def quick_pipeline():
    return kir.Pipeline(
        [
            "assign-layouts{effort=0}" if step.name == "assign-layouts" else step
            for step in kir.default_pipeline()
        ]
    )


def test_depth_adds_neither_ops_nor_activation_memory():
    few, many = (kir.compile(residual_mlp(layers)).module for layers in (8, 64))
    assert program_size(many) == program_size(few)
    assert activation_words(many) == activation_words(few)
    assert max(op.count for op in many.walk(choreo.Repeat)) == 63  # the first reads what the host packed


@pytest.mark.parametrize("gradient", [False, True])
def test_rolled_layers_give_the_same_bits_and_the_same_report(gradient):
    module = kir.grad(residual_mlp(6), wrt=["x0"]) if gradient else residual_mlp(6)
    inputs, exe, plain = arrays_for(module), kir.compile(module), unrolled(module)
    assert len(list(exe.module.walk(choreo.Repeat))) >= 1 + gradient
    result, expected = exe.run(inputs), plain.run(inputs)
    assert bits(result) == bits(expected) == bits(kir.compile(exe.module, "interp", pipeline=[]).run(inputs))
    for name, exact in kir.compile(module, "reference").run(inputs).items():
        assert relative_error(result[name], exact) < 0.25
    rows = [[(row.name, row.macs, row.scaled) for row in r.report.layers] for r in (result, expected)]
    assert rows[0] == rows[1] and len({name for name, *_ in rows[0]}) == 6 * (1 + gradient)
    assert memory_map(exe.module)["calls"] == memory_map(plain.module)["calls"]


def test_unrolling_returns_the_text_that_was_rolled():
    lowered = kir.default_pipeline().until("canonicalize-sections").run(residual_mlp(5, inputs=2))
    assert str(apply(lowered, "roll-loops", "unroll-loops")) == str(lowered)


def test_the_same_layers_on_several_inputs_make_a_loop_of_loops():
    module = residual_mlp(6, inputs=4)
    exe, inputs = kir.compile(module), arrays_for(module)
    ((count, body),) = outline(exe.module)
    assert count == 4 and any(part != 1 for part in body)
    assert program_size(kir.compile(residual_mlp(6, inputs=8)).module) == program_size(exe.module) + 4
    assert bits(exe.run(inputs)) == bits(unrolled(module).run(inputs))


def test_a_batch_adds_no_calls():
    def lowered(batch):
        b = kir.Builder()
        x = b.input("x", (batch, 32, 4, 4))
        for n in range(4):
            x = b.relu(b.conv2d(x, b.input(f"w{n}", (32, 32, 3, 3)), padding=1))
        return kir.compile(b.finish({"y": x})).module

    few, many = lowered(12), lowered(96)
    assert len(kir.section_shapes(many)) <= 2 * 4
    assert program_size(many) < 2 * program_size(few)


def test_an_estimate_times_two_iterations_and_reports_them_all(monkeypatch):
    timed = []

    def counting(self, rounds, **options):
        timed.append(len(rounds := list(rounds)))
        return estimate(self, rounds, **options)

    few, many = (kir.compile(residual_mlp(layers)) for layers in (8, 32))
    estimate = Simulator.estimate
    monkeypatch.setattr(Simulator, "estimate", counting)
    few.estimate()
    guess, traced, run = (
        many.estimate(),
        many.estimate(trace=True),
        many.run(arrays_for(many.module, 1)).report,
    )
    assert timed[0] == timed[1] < timed[2] == run.rounds
    assert traced.total_cycles == run.total_cycles
    assert max(span.end for span in traced.simulation.timeline) > 0.99 * run.total_cycles
    for name in ("rounds", "host_waits", "instructions", "macs"):
        assert getattr(guess, name) == getattr(run, name)
    assert guess.total_cycles == sum(layer.cycles for layer in guess.layers)
    for ours, theirs in zip(guess.layers, run.layers, strict=True):
        assert (ours.name, ours.cycles) == (theirs.name, pytest.approx(theirs.cycles, rel=0.01))


def test_the_scale_follows_what_a_section_writes_wherever_its_parameter_stands():
    stack = Stack()
    seed = stack.weights()
    stack.call(stack.top, seed, shuffle=3)
    stack.layer()
    module = stack.finish()
    calls = list(module.walk(choreo.Call))
    assert calls[1].tensors[-1] is not calls[2].tensors[0]
    source = choreo.Input("d", True, type=attrs.evolve(seed.type, layout=None))
    kir.Rewriter(module).update(seed, role="input", data=None, source=source)
    assert scaling.scaled_calls(invocations(module)) == [False, True, True]


def test_a_diagram_shows_a_loop_once():
    few, many = (kir.to_dot(kir.compile(residual_mlp(layers)).module).source for layers in (8, 40))
    assert few.count("\n") == many.count("\n") and "choreo.repeat" in many
    module = kir.compile(residual_mlp(8)).module
    assert "choreo" in kir.to_dot(module, around="layer4").source
    assert "core0" in kir.to_dot(module, section="layer4").source


def test_the_blocks_of_the_demo_roll():
    module = kir.compile(kir.load(resources.files("kohaku_ir.demo") / "digits.onnx")).module
    origins = {name for call in module.walk(choreo.Call) for name in call.origins}
    assert len({name.partition(".")[0] for name in origins if name.startswith("block")}) >= 2


def test_resnet50_rolls_and_runs():
    models = resnets(50)
    import torch

    image = models.photograph(size=96)
    exe = kir.compile(kir.load(models.onnx_file(50, size=96)), pipeline=quick_pipeline())
    stages = {
        op.origin.partition(".")[0]: op.count for op in exe.module.body if isinstance(op, choreo.Repeat)
    }
    assert stages["layer2"] >= 2 and stages["layer3"] >= 4
    logits, exact = exe.run({"x": image})["logits"], models.pretrained(50)(torch.from_numpy(image)).numpy()
    assert relative_error(logits, exact) < 0.1 and np.argmax(logits) == np.argmax(exact)
