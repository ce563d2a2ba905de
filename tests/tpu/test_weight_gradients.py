"""Weight gradients, and convolutions whose weights the machine computes, against PyTorch's autograd."""

import numpy as np
import pytest
import torch
from support.lowered import error, runs_in_dirty_memory
from support.lowering_judge import check_lowering
from support.scatter import Geometry
from support.weight_gradients import random_case, torch_convolution, torch_weight_gradient, weight_gradient

import kohaku_ir as kir
from kohaku_ir.dialects import plan
from kohaku_ir.passes.lowering.turn.kind import TurnSchedule


def arrays(images, channels, outputs, size, kernel, stride=1):
    rng, side = np.random.default_rng(0), (size - 1) // stride + 1
    shapes = (
        (images, outputs, side, side),
        (images, channels, size, size),
        (outputs, channels, kernel, kernel),
    )
    d, x, w = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return d, x, w, Geometry(x.shape, (stride, stride), (kernel // 2,) * 4, (1, 1), 1)


def fusions(module, precision="high"):
    steps = list(kir.default_pipeline())
    planning = kir.Pipeline(steps[: [step.name for step in steps].index("choreograph")])
    return list(planning.run(module, precision=precision).walk(plan.Fusion))


@pytest.mark.parametrize(
    ("seed", "computed", "precision"),
    [
        (0, "", "high"),
        (7, "", "high"),
        (2, "dx", "fast"),
        (18, "x", "fast"),
        (12, "dx", "high"),
    ],
)
def test_every_element_on_random_geometries(seed, computed, precision):
    d, x, w, geometry = random_case(seed, (3, 20, 70)[seed % 3], 14, (None, None, 5, 8, 33)[seed % 5])
    module = weight_gradient(d, x, w, geometry, computed)
    dw = check_lowering(module, {"d": d, "x": x}, precision=precision)["dw"]
    assert error(dw, torch_weight_gradient(d, x, w, geometry)) < (0.025 if precision == "fast" else 0.02)


def test_all_three_products_of_a_layer_in_dirty_memory(tmp_path):
    """Clusters turn the input and the weights from the layouts in which the forward pass reads them."""
    d, x, w, geometry = arrays(2, 40, 64, 5, 3, stride=2)
    b = kir.Builder()
    y = b.conv2d(*(b.relu(b.input(name, a.shape)) for name, a in (("x", x), ("w", w))), stride=2, padding=1)
    module, inputs = kir.grad(b.finish({"y": y})), {"x": x, "w": w, "d_y": d}
    planned = fusions(module, "fast")
    assert sum(isinstance(fusion.schedule, TurnSchedule) for fusion in planned) == 2
    assert not any(fusion.root.name == "tensor.relayout" and fusion.shape == x.shape for fusion in planned)
    executable = kir.compile(module, precision="fast")
    result, given = executable.run(inputs), [torch.tensor(a, requires_grad=True) for a in (x, w)]
    torch_convolution(*(each.relu() for each in given), geometry).backward(torch.tensor(d))
    assert error(result["d_x"], given[0].grad.numpy()) < 0.025
    assert error(result["d_w"], given[1].grad.numpy()) < 0.025
    assert runs_in_dirty_memory(executable, inputs, tmp_path)


def test_a_single_element_is_turned():
    d, x, w, geometry = arrays(1, 1, 1, 1, 1)
    result = kir.compile(weight_gradient(d, x, w, geometry, "dx"), precision="fast").run({"d": d, "x": x})
    assert error(result["dw"], d * x) < 0.025


def test_it_takes_at_most_one_and_a_half_forward_passes():
    d, x, w, geometry = arrays(8, 128, 128, 7, 3)
    b = kir.Builder()
    forward = b.finish({"y": b.conv2d(b.input("x", x.shape), w, padding=1)})
    cycles = [
        kir.compile(each).estimate().total_cycles for each in (forward, weight_gradient(d, x, w, geometry))
    ]
    assert cycles[1] <= 1.5 * cycles[0]


def test_computed_weights_meet_an_unfolded_input_and_feed_a_stream():
    _, x, w, geometry = arrays(1, 3, 32, 32, 7, stride=2)
    b = kir.Builder()
    y = b.conv2d(b.input("x", x.shape), b.relu(b.input("w", w.shape)), stride=2, padding=3)
    module = b.finish({"y": b.tanh(b.mul(y, 0.05))})
    (product,) = (fusion for fusion in fusions(module) if fusion.kind == "gemm")
    assert "patches" in product.schedule.mapping and product.stream is not None
    expected = (torch_convolution(torch.tensor(x), torch.tensor(w).relu(), geometry) * 0.05).tanh()
    assert error(kir.compile(module).run({"x": x, "w": w})["y"], expected.numpy()) < 0.02


@pytest.mark.parametrize(
    ("fields", "cause"), [({"tile_n": 20, "adapt": False}, "multiple of 12"), ({"halo": 4}, "halo=0")]
)
def test_a_pinned_schedule_is_checked(fields, cause):
    def pin(module, ctx):
        (fusion,) = module.walk("plan.fusion")
        rows = next(each for each in kir.candidates(fusion, ctx) if each.schedule.mapping == "tap-rows")
        ctx.rewriter.update(fusion, schedule=rows.schedule.replace(**fields))

    pipeline = kir.default_pipeline().insert_after("form-fusions", pin)
    with pytest.raises(kir.KohakuError, match=cause):
        kir.compile(weight_gradient(*arrays(1, 8, 8, 4, 3)), pipeline=pipeline)


def test_computed_depthwise_weights_keep_their_groups():
    """Each word of their filters holds one weight, and must be zero in its other lanes."""
    _, x, w, geometry = arrays(1, 48, 48, 4, 3)
    w, geometry, b = w[:, :1], geometry._replace(groups=48), kir.Builder()
    y = b.conv2d(b.input("x", x.shape), b.relu(b.input("w", w.shape)), padding=1, groups=48)
    module = b.finish({"y": y})
    assert [fusion.root.groups for fusion in fusions(module) if fusion.kind == "gemm"] == [48]
    expected = torch_convolution(torch.tensor(x), torch.tensor(w).relu(), geometry)
    assert error(kir.compile(module).run({"x": x, "w": w})["y"], expected.numpy()) < 0.02
